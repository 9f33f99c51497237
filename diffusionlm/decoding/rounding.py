"""Decoding for the embedding family: a chain for each batch of rows, rounded to tokens at its end."""

import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.decoding.canvas import Canvas
from diffusionlm.decoding.chain import Chain, seeded_noise
from diffusionlm.decoding.row import Row
from diffusionlm.families.embedding import Embedding
from diffusionlm.families.prediction import Packing, Predictor
from diffusionlm.model.transformer import Transformer
from diffusionlm_kernels.head import log_totals


class ChainEngine:
    """It offers `run`, as `Engine` does. All rows take the same number of passes, so batches end together."""

    def __init__(self, transformer: Transformer, family: Embedding, canvas: Canvas) -> None:
        self.transformer, self.family, self.canvas, self.options = transformer, family, canvas, canvas.options

    @torch.inference_mode()
    def run(self, prompts: Sequence[list[int]]) -> Iterator[list[Row]]:
        """Yield the rows of each pass. Under `details`, they hold each pass's best guess."""
        for rows, chain in self.chains(prompts):
            while not chain.finished:
                output = chain.step()
                if chain.finished or self.options.details:
                    self._round(chain.predictor, rows, output)
                for row in rows:
                    row.fed += len(row.tokens)
                    if chain.finished:
                        self.canvas.advance(row)
                    else:
                        row.passes += 1
                yield rows

    def chains(self, prompts: Sequence[list[int]]) -> Iterator[tuple[list[Row], Chain]]:
        waiting, predictor = self.canvas.rows(prompts), Predictor(self.transformer, self.family)
        while rows := list(itertools.islice(waiting, self.options.batch_size)):
            tokens = torch.tensor([t for row in rows for t in row.tokens[: row.start]], device=self.transformer.device)
            lengths = [len(row.tokens) - row.start for row in rows]
            packing = Packing([row.start for row in rows], lengths, tokens.device)
            noise = seeded_noise(lengths, predictor.width, [row.key for row in rows], [*map(self._temperature, rows)])
            yield rows, Chain(predictor, packing, F.embedding(tokens, predictor.table), noise, self.options)

    def _temperature(self, row: Row) -> float:
        """With no source, the noise is all that can make a text say something."""
        free = self.options.temperature is None and row.tokens[: row.start] == [self.canvas.tokenizer.start_id]
        return 1.0 if free else self.options.draw_temperature

    def _round(self, predictor: Predictor, rows: list[Row], output: Tensor) -> None:
        stops = sorted(self.canvas.stop_ids)

        def best(logits: Tensor) -> Tensor:
            """[positions, whether stopping is banned, token and log-probability]"""
            logits = logits.to(predictor.dtype)
            totals, anything = log_totals(logits), logits.max(-1)
            if self.options.min_new_tokens:
                logits[:, stops] = -torch.inf
            choices = anything, logits.max(-1) if self.options.min_new_tokens else anything
            return torch.stack([torch.stack([c.indices.double(), c.values - totals], 1) for c in choices], 1)

        results = iter(predictor.over_logits(output, best).tolist())
        for row in rows:
            for position, choices in zip(range(row.start, len(row.tokens)), results, strict=False):
                token, log_prob = choices[position < row.stop_from]
                if position < row.limit:
                    settled = position in row.revealed and row.tokens[position] == token
                    row.revealed[position] = row.revealed[position][0] if settled else row.passes, log_prob
                    row.tokens[position] = int(token)

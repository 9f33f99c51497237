"""Lossless speculation: a pass checks a draft, and keeps the part that the model would have drawn by itself.

Each position is drawn from its own random stream, as it is in plain decoding. So at any temperature a draft
decides how many tokens a pass yields, and never which.
"""

import itertools
from collections.abc import Iterator
from operator import mul

import numpy as np
import torch

from diffusionlm.decoding.canvas import Canvas
from diffusionlm.decoding.copying import copy_after, copy_chance, searchable
from diffusionlm.decoding.engine import Engine, State, groups
from diffusionlm.decoding.row import Row
from diffusionlm.model.cache import KVCache
from diffusionlm.model.drafter import Drafter
from diffusionlm.model.transformer import Outputs, Transformer
from diffusionlm_kernels.visibility import Visibility

_LONGEST = 15  # tokens in a draft
_SEARCHED = 2048  # tokens of context that a copy can come from
_CROWDED = 1.35  # when a second token for each row makes a pass this much dearer, a drafter cannot pay for itself
_MEMORY = 0.9  # of the record of acceptance, from one draft to the next
_PATIENCE, _LONGEST_REST = 4, 16

Draft = tuple[list[int], list[float]]
"""Tokens, and for each the chance that it is right if those before it are."""


class SpeculativeEngine(Engine):
    """With no drafter, drafts are copies from the context."""

    def __init__(self, transformer: Transformer, canvas: Canvas, drafter: Drafter | None) -> None:
        super().__init__(transformer, canvas)
        self.drafter = drafter

    @torch.inference_mode()
    def step(self, state: State) -> list[Row]:
        self._reserve(state)
        rows = state.rows
        known = [row.tokens[max(0, row.settled - _SEARCHED) : row.settled] for row in rows]
        copies = [copy_after(searchable(tokens), len(tokens), _LONGEST) for tokens in known]
        drafts = [(tokens, [copy_chance(match, i) for i in range(_LONGEST)]) for tokens, match in copies]
        one, two = (_pass_cost(n * len(rows), self.transformer.device) for n in (1, 2))
        if self.drafter and two < _CROWDED * one and any(row.passes and not row.drafting.rest for row in rows):
            for i, (tokens, chances) in self._ask(self.drafter, state, copies):
                more = len(tokens) if tokens == drafts[i][0][: len(tokens)] else _LONGEST  # a copy can run on
                drafts[i] = tokens + drafts[i][0][more:], chances + drafts[i][1][more:]
        self._place(rows, drafts)
        return super().step(state)

    def _empty_cache(self) -> KVCache:
        if not (drafter := self.drafter):
            return super()._empty_cache()
        cache = KVCache.allocate(self.transformer.config, 0, 0, self.transformer.norm, drafter.config.taps)
        cache.draft = KVCache.allocate(drafter.config.transformer, 0, drafter.config.masks, self.transformer.norm)
        return cache

    def _ask(self, drafter: Drafter, state: State, copies: list[tuple[list[int], int]]) -> Iterator[tuple[int, Draft]]:
        """The drafter catches up on what the model has read, and fills a block for each row that has begun."""
        config, device = drafter.config, self.transformer.device
        window, masks = config.transformer.context, config.masks
        widths = [max(1, min(row.cached - row.drafting.read, window)) for row in state.rows]
        for a, b in groups(widths):
            rows, cache, width = state.rows[a:b], state.cache.view(a, b), max(widths[a:b])
            assert cache.draft is not None
            end, read = np.array([(row.cached, row.drafting.read) for row in rows]).T[..., None]
            positions = end + np.arange(-width, masks)
            old = np.maximum(positions[:, :width], 0)
            following = [[row.tokens[p + 1] for p in ps] for row, ps in zip(rows, old.tolist(), strict=True)]
            ranges = np.empty((*positions.shape, 1, 2), np.int64)
            ranges[:, :width, 0, 1], ranges[:, width:, 0, 1] = old + 1, end + masks
            ranges[..., 0, 0] = np.minimum(np.maximum(0, end - window), ranges[..., 0, 1] - 1)
            slots = np.where(positions < read, cache.draft.capacity - 1, positions)
            wanted = [tokens[:masks] for tokens, _ in copies[a:b]], [match for _, match in copies[a:b]]
            copied, matches, nexts, places, slot = (
                torch.as_tensor(x, device=device) for x in (*wanted, following, old, slots)
            )
            states = cache.states[torch.arange(b - a, device=device)[:, None], places]
            context = drafter.read(states.flatten(0, 1), nexts.flatten()).view(b - a, width, -1)
            x = torch.cat([context, drafter.blocks(context[:, -1], copied, matches)], 1)
            outputs = Outputs(masks, torch.arange((b - a) * masks, device=device))
            hidden = drafter.transformer(x, slot, Visibility(ranges, device), cache.draft, outputs)
            tokens, chances = (y.view(-1, masks).tolist() for y in drafter.guess(hidden, copied.flatten()))
            for i, row in enumerate(rows):
                row.drafting.read = row.cached
                if row.passes:
                    yield a + i, (tokens[i], chances[i])

    def _place(self, rows: list[Row], drafts: list[Draft]) -> None:
        """Cut the drafts to the one length that promises the most tokens for the cost of the pass."""
        gains = []
        for row, (_, chances) in zip(rows, drafts, strict=True):
            trust = min(1.0, row.drafting.kept / row.drafting.promised)
            room = chances[: row.limit - row.settled - 1]
            gains.append([trust * chance for chance in itertools.accumulate(room, mul)])
        tokens = itertools.accumulate(map(sum, itertools.zip_longest(*gains, fillvalue=0.0)), initial=len(rows))
        rates = [count / _pass_cost(len(rows) * (1 + n), self.transformer.device) for n, count in enumerate(tokens)]
        best = rates.index(max(rates))
        for row, (draft, chances), gain in zip(rows, drafts, gains, strict=True):
            length = min(best, len(gain))
            row.tokens[row.settled : row.settled + length] = draft[:length]
            row.block = range(row.settled, row.settled + length + 1)
            row.drafting.expected = sum(itertools.accumulate(chances[:length], mul))

    def _apply(self, row: Row, changes: list[float], log_probs: list[float]) -> None:
        first, record = row.block.start, row.drafting
        for position, token, log_prob in zip(row.block, map(int, changes), log_probs, strict=False):
            drafted, row.tokens[position], row.revealed[position] = row.tokens[position], token, (row.passes, log_prob)
            if token != drafted:
                break
        accepted, row.block = position - first, range(position, position + 1)
        record.promised = _MEMORY * record.promised + record.expected + 1 - _MEMORY
        record.kept = _MEMORY * record.kept + accepted + 1 - _MEMORY
        if record.rest:
            record.rest -= 1
        else:  # a drafter that keeps failing is asked less and less often
            record.misses = 0 if accepted else record.misses + 1
            record.rest = min(_LONGEST_REST, max(0, record.misses - _PATIENCE))
        self.canvas.advance(row)


def _pass_cost(tokens: int, device: torch.device) -> int:
    """In tokens' worth of arithmetic. Most of a small pass goes on reading the weights."""
    if device.type != "cpu":
        return 256 + tokens
    return 18 + (3 + tokens if tokens < 4 else tokens + -tokens % 8)  # its products work on 8 rows at a time

"""A reward model: a causal transformer with one logit at the end of each step of a solution."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffusionlm.errors import InputError
from diffusionlm.families.autoregressive import Autoregressive
from diffusionlm.families.base import Example, Noised
from diffusionlm.families.passes import measure_all
from diffusionlm.families.scoring import Scores, score
from diffusionlm.language_model import LanguageModel, Prompts
from diffusionlm.loading import choose_device, choose_dtype
from diffusionlm.model.checkpoint import read_checkpoint


class Verifier:
    def __init__(self, model: LanguageModel) -> None:
        self.model, self.labels = model, model.transformer.config.score_head

    def __call__(self, prompt: str, completion: str) -> float:
        return self.scores(prompt, completion)[0]

    def scores(self, prompts: Prompts, completions: str | Sequence[str]) -> list[float]:
        """Each solution's chance of being right: its worst step's under hard labels, and otherwise its last's."""
        return [self.overall(steps) for steps in self.step_scores(prompts, completions)]

    def step_scores(self, prompts: Prompts, completions: str | Sequence[str]) -> list[list[float]]:
        """For each line of each solution, the chance that it leads to a right answer."""
        encoded = self.model.encode(prompts)
        answers = self.model.tokenizer.encode_answers([completions] if isinstance(completions, str) else completions)
        if len(answers) != len(encoded):
            raise InputError(f"there are {len(encoded)} prompts but {len(answers)} completions")
        examples = [Example(np.array(p + a), len(p)) for p, a in zip(encoded, answers, strict=True)]
        self.model.check_context(dict(enumerate(examples)))
        return self.chances(examples)

    def overall(self, steps: Sequence[float]) -> float:
        return min(steps) if self.labels == "hard" else steps[-1]

    def step_ends(self, answer: Sequence[int]) -> list[int]:
        """The tokens that end a line which is not blank, and the last token. An outcome has only that."""
        lines = self.model.tokenizer.line_ends(answer[:-1]) if self.labels != "outcome" else []
        return [*lines, len(answer) - 1]

    def chances(self, examples: Sequence[Example]) -> list[list[float]]:
        transformer, items = self.model.transformer, [*map(self._at_ends, examples)]
        found = measure_all(
            transformer, Autoregressive(), examples, lambda i: [items[i]], lambda s: self._logits(s.hidden).sigmoid()
        )
        return [chances.tolist() for _, _, chances in sorted(found, key=lambda entry: entry[0])]

    def read(self, examples: Sequence[Example]) -> tuple[Tensor, Scores]:
        """The logit at each step's end, in order; and every answer token's scores, and then a dummy token's."""
        items = [*map(self._at_ends, examples)]
        whole = [replace(item, weights=np.ones(len(item.weights))) for item in items]
        scores = score(self.model.transformer, Autoregressive(), whole)
        ends = np.concatenate([item.weights for item in items]).nonzero()[0]
        return self._logits(scores.hidden[ends]), scores

    def _logits(self, hidden: Tensor) -> Tensor:
        assert self.model.transformer.score is not None
        return self.model.transformer.score(hidden)[:, 0].float()

    def _at_ends(self, example: Example) -> Noised:
        """The state at a step's end is the one that would predict the next token."""
        weights = np.zeros(example.answer_length + 1)
        weights[np.array(self.step_ends(example.tokens[example.prompt_length :].tolist())) + 1] = 1
        return Noised(Example(np.append(example.tokens, 0), example.prompt_length), weights)


def load_verifier(
    source: str | Path, *, dtype: str | torch.dtype | None = None, device: str | torch.device | None = None
) -> Verifier:
    place = choose_device(device)
    checkpoint = read_checkpoint(source, choose_dtype(dtype, place), place)
    if checkpoint.transformer.config.score_head is None:
        raise InputError(f"{source} is not a reward model; train one with --objective prm")
    return Verifier(LanguageModel.of(checkpoint))

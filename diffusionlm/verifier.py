"""A reward model: a causal transformer with one logit at the end of each step of a solution."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffusionlm.errors import InputError
from diffusionlm.families.autoregressive import Autoregressive
from diffusionlm.families.base import Example, Noised
from diffusionlm.families.likelihood import in_passes
from diffusionlm.families.scoring import score
from diffusionlm.language_model import LanguageModel, Prompts, choose_device, choose_dtype
from diffusionlm.model.checkpoint import read_checkpoint


class Verifier:
    def __init__(self, model: LanguageModel) -> None:
        self.model, self.labels = model, model.transformer.config.score_head
        self._breaks = functools.cache(lambda token: "\n" in model.tokenizer.decode([token]))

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
        breaks = [True, *map(self._breaks, answer[:-1] if self.labels != "outcome" else [])]
        return [*(i for i in range(len(breaks) - 1) if breaks[i + 1] and not breaks[i]), len(answer) - 1]

    @torch.no_grad()
    def chances(self, examples: Sequence[Example]) -> list[list[float]]:
        passes = in_passes(examples, lambda example: len(example.tokens))
        flat = (chance for batch in passes for chance in self.logits(batch).sigmoid().tolist())
        return [[next(flat) for _ in self._ends(example)] for example in examples]

    def logits(self, examples: Sequence[Example]) -> Tensor:
        """At each step's end, in order. That state is the one that would predict the next token."""
        items, transformer = [], self.model.transformer
        for example in examples:
            weights = np.zeros(example.answer_length + 1)
            weights[np.array(self._ends(example)) + 1] = 1
            items.append(Noised(Example(np.append(example.tokens, 0), example.prompt_length), weights))
        assert transformer.score is not None
        return transformer.score(score(transformer, Autoregressive(), items).hidden)[:, 0].float()

    def _ends(self, example: Example) -> list[int]:
        return self.step_ends(example.tokens[example.prompt_length :].tolist())


def load_verifier(
    source: str | Path, *, dtype: str | torch.dtype | None = None, device: str | torch.device | None = None
) -> Verifier:
    place = choose_device(device)
    checkpoint = read_checkpoint(source, choose_dtype(dtype, place), place)
    if checkpoint.transformer.config.score_head is None:
        raise InputError(f"{source} is not a reward model; train one with --objective prm")
    return Verifier(LanguageModel.of(checkpoint))

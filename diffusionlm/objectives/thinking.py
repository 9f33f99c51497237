"""The rollout objective: the answer's likelihood after the model's own thoughts, with gradients through them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffusionlm.data.examples import TrainingData
from diffusionlm.families.base import Example, Noised, with_likelihood
from diffusionlm.families.likelihood import loss_per_token, validation_terms
from diffusionlm.families.schedule import NoiseSchedule
from diffusionlm.families.scoring import score
from diffusionlm.objectives.base import Batch, Objective, Spread
from diffusionlm.objectives.options import ThoughtOptions
from diffusionlm.thoughts.halting import ponder_loss
from diffusionlm.thoughts.musing import Muser
from diffusionlm.thoughts.options import annealed


class Staged(NamedTuple):
    prompt: list[int]
    answers: list[list[int]]
    """For each stage of the curriculum. The last is the answer alone."""


class _Item(NamedTuple):
    prompt: list[int]
    noised: Noised
    """With placeholders for the thoughts."""
    stream: int


class Rollout(Objective):
    def __init__(
        self, muser: Muser, data: TrainingData[Staged], options: ThoughtOptions, steps: int, spread: Spread
    ) -> None:
        super().__init__()
        self.transformer, self.family, self.muser = muser.transformer, with_likelihood(muser.family), muser
        self.data, self.options, self.steps, self.spread, self.saved_state = data, options, steps, spread, {}
        self.count, self.temperature = muser.config.count, muser.config.temperature

    def batch(self, step: int) -> Batch:
        """The optimiser restarts at each stage, as Coconut's does."""
        options, rows, rng = self.options, self.data.batch(step), np.random.default_rng([self.data.seed, step])
        last = len(rows[0].answers) - 1
        stage, within = divmod(step - 1, options.curriculum or math.inf)
        self.count = self.muser.config.count if stage >= last else int(stage) * options.thoughts_per_step
        if final := options.final_thought_temperature:
            self.temperature = annealed(options.thought_temperature or 1.0, final, step / self.steps)
        answers, between = [row.answers[int(min(stage, last))] for row in rows], self.muser.placeholders(self.count)
        examples = [self._example(row.prompt + between, answer) for row, answer in zip(rows, answers, strict=True)]
        noised = self.family.training_noise([*map(self.family.filled, examples)], rng, NoiseSchedule())
        items = [*map(_Item, [row.prompt for row in rows], noised, rng.integers(2**62, size=len(rows)).tolist())]
        tokens = sum(len(example.tokens) - len(between) for example in examples)
        restart = 0 < stage <= last and not within
        return Batch(items, sum(n.example.answer_length for n in noised), tokens, {"thoughts": self.count}, restart)

    def forward(self, items: Sequence[_Item]) -> Tensor:
        options, thinker = self.options, self.muser.thinker(self.temperature)
        streams = torch.tensor([item.stream for item in items], device=self.transformer.device)
        context = thinker.start([item.prompt for item in items], streams)
        examples, mark = [item.noised.example for item in items], self.muser.mark
        answers = [example.tokens[example.prompt_length :].tolist() for example in examples]
        if self.muser.config.halting:
            steps = list(self.muser.ponder(thinker, context, self.count))
            losses = torch.stack([-thinker.log_likelihood(step.context, answers, mark) for step, _ in steps], 1)
            return ponder_loss(losses, steps[-1][1], options.halting_prior, options.halting_weight).sum()
        thoughts = thinker.think(context, self.count) if self.count else None
        if self.family.exact:
            return -thinker.log_likelihood(thoughts.context if thoughts else context, answers, mark).sum()
        tables = thoughts.embeddings if thoughts else [None] * len(items)
        noised = [
            replace(i.noised, example=replace(i.noised.example, thoughts=t)) for i, t in zip(items, tables, strict=True)
        ]
        return -score(self.transformer, self.family, noised).weighted_sum()

    def validation_loss(self) -> float | None:
        """Of the answer alone, after the thoughts that sampling gives, whatever the stage."""

        def measure(rows: Sequence[Staged]) -> list[tuple[float, int]]:
            examples = self.muser.with_thoughts([self._example(row.prompt, row.answers[-1]) for row in rows])
            return validation_terms(self.transformer, self.family, [*map(self.family.filled, examples)])

        return loss_per_token(self.spread(measure, self.data.validation))

    @staticmethod
    def _example(prompt: list[int], answer: list[int]) -> Example:
        return Example(np.array(prompt + answer), len(prompt))

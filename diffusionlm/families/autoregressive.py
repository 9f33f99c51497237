"""Next-token prediction: log p(x) is the sum of log p(x_i | x_<i)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffusionlm.families.base import Example, Noised, Position, TokenFamily
from diffusionlm.families.schedule import NoiseSchedule


@dataclass(frozen=True)
class Autoregressive(TokenFamily):
    name = "ar"
    exact = True

    @property
    def shift(self) -> int:
        return 1

    def visible_end(self, position: Position, canvas_end: Any) -> Position:
        return position + 1

    def final_end(self, position: int) -> int:
        return position

    def training_noise(
        self, examples: Sequence[Example], rng: np.random.Generator, schedule: NoiseSchedule
    ) -> list[Noised]:
        return [Noised(example, np.ones(example.answer_length)) for example in examples]

    def likelihood_noise(self, example: Example, rng: np.random.Generator, draws: int) -> list[Noised]:
        return self.training_noise([example], rng, NoiseSchedule())

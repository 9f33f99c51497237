"""Noise schedules for masked diffusion."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from diffusionlm.errors import InputError

Floats = NDArray[np.float64]
Survival = Callable[[Tensor], Tensor]
"""a(t): the chance that a token is still visible at time t. It falls from a(0) = 1 to a(1) = 0."""

SURVIVALS: dict[str, Survival] = {"linear": lambda t: 1 - t, "cosine": lambda t: torch.cos(t * math.pi / 2)}
LEAST_TIME = 0.001


def stratified(rng: np.random.Generator, count: int) -> Floats:
    """One number from each of `count` equal strata of [0, 1), in random order."""
    return (rng.permutation(count) + rng.random(count)) / max(1, count)


@dataclass(frozen=True)
class NoiseSchedule:
    """Times are uniform on [low, high]. Over a narrower range than the whole, the loss is no longer a bound."""

    survival: Survival = SURVIVALS["linear"]
    low: float = 0.0
    high: float = 1.0
    complementary: bool = False

    def times(self, rng: np.random.Generator, count: int) -> Floats:
        low = max(self.low, min(LEAST_TIME, self.high))
        return low + (self.high - low) * stratified(rng, count)

    def rates_and_weights(self, times: Floats) -> tuple[Floats, Floats]:
        """The mask rate 1 - a(t), and the loss weight -a'(t) / (1 - a(t))."""
        with torch.enable_grad():
            t = torch.tensor(times, requires_grad=True)
            rates = 1 - self.survival(t)
            (slopes,) = torch.autograd.grad(rates.sum(), t)
        if not ((rates > 0) & (rates <= 1) & (slopes >= 0)).all():
            raise InputError("noise_schedule must fall from a(0) = 1 to a(1) = 0")
        return rates.detach().numpy(), (slopes / rates.detach()).numpy()

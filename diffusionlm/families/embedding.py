"""Embedding diffusion (DiffuSeq): Gaussian noise on the target's embeddings, beside a clean source.

z_t = m + sqrt(abar_t) (z_0 - m) + sqrt(1 - abar_t) noise, where m is the absorbing vector, or zero.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffusionlm.errors import InputError
from diffusionlm.families.base import FixedCanvas
from diffusionlm.families.schedule import Floats

_MOST_BETA = 0.999
_SPARE_MARGIN = 0.5


@dataclass(frozen=True)
class Embedding(FixedCanvas):
    name = "embedding"

    noise_schedule: str | Sequence[float] = "focused"
    """A name, or abar itself at each time."""
    diffusion_steps: int = 2000
    loss: str = "cross_entropy"
    normalised: bool = True

    @property
    def regresses(self) -> bool:
        """Whether the network outputs z_0. Otherwise it outputs token probabilities, whose mean embedding is z_0."""
        return self.loss != "cross_entropy"

    def signal_shares(self, width: int, vocab_size: int) -> Floats:
        """abar at each time, from nearly clean to nearly pure noise."""
        steps, name = self.diffusion_steps, self.noise_schedule
        u = np.arange(steps + 1) / steps
        if not isinstance(name, str):
            return np.array(name)
        if name == "focused":
            # An embedding of length sqrt(width) stands sqrt(width abar / (1 - abar)) deviations above the noise,
            # and the luckiest other token about sqrt(2 ln V). That margin falls evenly from just above this to zero.
            margin = (math.sqrt(2 * math.log(vocab_size)) + _SPARE_MARGIN) * (1 - u[:-1])
            return margin**2 / (margin**2 + width)
        if name == "linear":
            betas = np.linspace(0.1 / steps, 20 / steps, steps)
        else:
            f = 1 - np.sqrt(u + 1e-4) if name == "sqrt" else np.cos((u + 0.008) / 1.008 * math.pi / 2) ** 2
            betas = 1 - f[1:] / f[:-1]
        return np.cumprod(1 - np.minimum(betas, _MOST_BETA))


def signal_table(share: Callable[[Tensor], Tensor], steps: int) -> list[float]:
    """A user's abar(t) at the middle of each step, as numbers that a checkpoint can hold."""
    shares = share((torch.arange(steps, dtype=torch.float64) + 0.5) / steps)
    if not (shares[0] < 1 and shares[-1] > 0 and (shares.diff() < 0).all()):
        raise InputError("noise_schedule must fall steadily from a(0) = 1 to a(1) = 0")
    return shares.tolist()

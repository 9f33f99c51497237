"""The embedding family's sampling chain. Without clamping it is differentiable from end to end."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.families.prediction import Packing, Predictor

DEFAULT_STEPS = 20
DEFAULT_SAMPLER = "ddpm"


class Chain:
    """Targets on their way from pure noise, all end to end."""

    def __init__(
        self,
        predictor: Predictor,
        packing: Packing,
        source: Tensor,
        noise: Callable[[], Tensor],
        options: SamplingOptions,
    ) -> None:
        """`source` is [source positions, width], and each call of `noise` gives [target positions, width]."""
        self.predictor, self.packing, self.source, self.options = predictor, packing, source, options
        self._noise = lambda: noise().to(source)
        last = predictor.family.diffusion_steps - 1
        self.times = np.linspace(last, 0, min(options.steps or DEFAULT_STEPS, last + 1)).round().astype(int)
        self.passes = 0
        self.z = predictor.centre + self._noise()
        self.estimate: Tensor | None = None
        """The latest prediction of the clean targets."""

    @property
    def finished(self) -> bool:
        return self.passes == len(self.times)

    def run(self) -> Sequence[Tensor]:
        """Take the remaining steps, and return each target's clean embeddings."""
        while not self.finished:
            self.step()
        assert self.estimate is not None
        return self.estimate.split(self.packing.targets)

    def step(self) -> Tensor:
        """One pass of the network. Returns its output, which the rounding head reads."""
        predictor, earlier = self.predictor, self.estimate
        times = np.full(len(self.packing.targets), self.times[self.passes])
        output = predictor(self.packing, self.source, self.z, times, earlier, whole=False)
        self.estimate = predictor.estimate(output)
        if self.options.clamp:
            self.estimate = predictor.table[predictor.nearest(self.estimate)]
        self.passes += 1
        if not self.finished:
            self.z = self._moved(self.estimate, earlier)
        return self.estimate if predictor.family.regresses else output

    def _moved(self, clean: Tensor, earlier: Tensor | None) -> Tensor:
        """With a = sqrt(abar), s = sqrt(1 - abar) and h the rise in log(a / s), a step from t to u is

        z_u = (s_u / s_t) e^(-eta h) z_t + a_u (1 - e^(-(1 + eta) h)) z_0 + s_u sqrt(1 - e^(-2 eta h)) noise

        about the absorbing vector. eta = 0 is DDIM and eta = 1 is DDPM. DPM-Solver++(2M) is DDIM with z_0
        extrapolated from the last two predictions, except in the last step, where that is unstable.
        """
        sampler, centre, u = self.options.sampler or DEFAULT_SAMPLER, self.predictor.centre, self.passes
        shares = self.predictor.signal_shares[self.times]
        rises = np.diff(np.log(shares / (1 - shares)) / 2)
        h, eta, deviation = rises[u - 1], float(sampler == "ddpm"), math.sqrt(1 - shares[u])
        if sampler == "dpm_solver" and earlier is not None and u < len(rises):
            clean = clean + (clean - earlier) * (h / (2 * rises[u - 2]))
        kept = deviation / math.sqrt(1 - shares[u - 1]) * math.exp(-eta * h)
        z = centre + kept * (self.z - centre) - math.sqrt(shares[u]) * math.expm1(-(1 + eta) * h) * (clean - centre)
        return z + deviation * math.sqrt(-math.expm1(-2 * h)) * self._noise() if eta else z


def seeded_noise(
    lengths: Sequence[int], width: int, keys: Sequence[int], scales: Sequence[float]
) -> Callable[[], Tensor]:
    """Each target has its own random stream, started from its key."""
    targets = list(zip(lengths, [torch.Generator().manual_seed(key) for key in keys], scales, strict=True))
    return lambda: torch.cat([scale * torch.randn(n, width, generator=g) for n, g, scale in targets])

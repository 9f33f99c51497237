"""The ends that let the transformer read and write noisy embeddings, which are narrower than it is."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusionlm.model.config import LatentConfig
from diffusionlm_kernels.linear import Linear

_WAVES = 32


class Latent(nn.Module):
    def __init__(self, config: LatentConfig, width: int, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.inward = Linear(config.width * (2 if config.self_conditioning else 1), width)
        self.time = nn.Sequential(Linear(2 * _WAVES, width), nn.SiLU(), Linear(width, width))
        self.source = nn.Parameter(torch.zeros(width))  # stands where a target has its time, so it marks the boundary
        self.outward = Linear(width, config.width)
        self.bias = nn.Parameter(torch.zeros(vocab_size))
        self.absorbing = nn.Parameter(torch.zeros(config.width)) if config.absorbing else None

    @property
    def head_bias(self) -> Tensor:
        """Scaled, since log-frequencies span many nats and Adam moves a weight by about its rate in each update."""
        return 10 * self.bias

    def forward(self, source: Tensor, target: Tensor, estimate: Tensor | None, times: Tensor, owner: Tensor) -> Tensor:
        """The transformer's input for every source position, and then every target position.

        `times`, in [0, 1], has an entry for each example, and `owner` gives each target position's example.
        `estimate` is an earlier prediction of the clean target, for self-conditioning.
        """
        dtype = self.source.dtype
        z = torch.cat([source, target])
        if self.config.self_conditioning:
            z = torch.cat([z, torch.cat([source, torch.zeros_like(target) if estimate is None else estimate])], 1)
        angles = times[:, None] * torch.logspace(0, 6, _WAVES, base=2, device=times.device) * math.pi / 2
        clock = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(dtype))
        marks = torch.cat([self.source.expand(len(source), -1), F.embedding(owner, clock.to(dtype))])
        return self.inward(z.to(dtype)) + marks

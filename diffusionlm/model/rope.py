"""Rotary position embeddings, with linear, Llama 3 and YaRN scaling."""

import math

import torch
from torch import Tensor

from diffusionlm.model.config import TransformerConfig


class Rope:
    """Not a module: its frequencies must stay float32 when the weights are cast."""

    def __init__(self, config: TransformerConfig) -> None:
        self.frequencies = _frequencies(config)
        self.size = (config.rope_scaling or {}).get("attention_factor")

    def __call__(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The cosines and sines, [*positions.shape, head size / 2], in at least float32."""
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[..., None].to(torch.promote_types(dtype, torch.float32)) * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos * self.size, sin * self.size) if self.size else (cos, sin)


def _frequencies(config: TransformerConfig) -> Tensor:
    """Scaling slows the waves that turn few times within the original context, and keeps those that turn often."""
    size, theta, scaling = config.head_size, config.rope_theta, config.rope_scaling
    frequencies = 1.0 / theta ** (torch.arange(0, size, 2, device="cpu").float() / size)
    if scaling is None:
        return frequencies
    kept = torch.zeros(size // 2)
    if "low_freq_factor" in scaling:
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = (turns - scaling["low_freq_factor"]) / (scaling["high_freq_factor"] - scaling["low_freq_factor"])
    elif "beta_fast" in scaling:
        fast, slow = (
            size / 2 * math.log(scaling["original_max_position_embeddings"] / (2 * math.pi * scaling[beta]), theta)
            for beta in ("beta_fast", "beta_slow")
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
        kept = 1 - (torch.arange(size // 2, device="cpu") - low) / (high - low or 0.001)
    return torch.lerp(frequencies / scaling["factor"], frequencies, kept.clamp(0, 1))

"""Masked diffusion (LLaDA): one noise level for the whole answer, and every position sees every other."""

from dataclasses import dataclass

from diffusionlm.families.base import FixedCanvas
from diffusionlm.families.diffusion import MaskingFamily


@dataclass(frozen=True)
class Masked(FixedCanvas, MaskingFamily):
    name = "masked"

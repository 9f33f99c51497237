"""Families by name."""

from diffusionlm.families.autoregressive import Autoregressive
from diffusionlm.families.base import Family
from diffusionlm.families.block import Block
from diffusionlm.families.embedding import Embedding
from diffusionlm.families.masked import Masked

FAMILIES: dict[str, type[Family]] = {"ar": Autoregressive, "masked": Masked, "block": Block, "embedding": Embedding}

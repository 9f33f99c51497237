"""Pretrain, sample and benchmark language diffusion models against their autoregressive twins.

`load` and `train` import torch on first use, so that the command line can answer `--help` without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from diffusionlm.errors import InputError
from diffusionlm.model.config import ModelSize

if TYPE_CHECKING:
    from diffusionlm.language_model import load
    from diffusionlm.training.trainer import train

__all__ = ["InputError", "ModelSize", "load", "train"]
_HOMES = {"load": "diffusionlm.language_model", "train": "diffusionlm.training.trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'diffusionlm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)

"""Pretrain, sample and benchmark language diffusion models against their autoregressive twins.

The functions import torch on first use, so that the command line can answer `--help` without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from diffusionlm.errors import InputError
from diffusionlm.model.config import ModelSize

if TYPE_CHECKING:
    from diffusionlm.evaluation.evaluate import evaluate
    from diffusionlm.evaluation.throughput import bench
    from diffusionlm.loading import convert, export, load
    from diffusionlm.reasoning.study import study
    from diffusionlm.searching.searcher import search
    from diffusionlm.training.trainer import train
    from diffusionlm.verifier import load_verifier

__all__ = [
    "InputError",
    "ModelSize",
    "bench",
    "convert",
    "evaluate",
    "export",
    "load",
    "load_verifier",
    "search",
    "study",
    "train",
]
_HOMES = {
    "bench": "evaluation.throughput",
    "convert": "loading",
    "evaluate": "evaluation.evaluate",
    "export": "loading",
    "load": "loading",
    "load_verifier": "verifier",
    "search": "searching.searcher",
    "study": "reasoning.study",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'diffusionlm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"diffusionlm.{_HOMES[name]}"), name)

"""The one attention call, and the choice of the backend behind it.

Queries and outputs are [rows, queries, heads, head size]. Keys and values are [rows, key heads, keys, head size],
so a cache is read in place. `reference.attention` defines the result.
"""

import functools
import importlib
import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffusionlm_kernels import reference
from diffusionlm_kernels.errors import BackendError
from diffusionlm_kernels.visibility import Visibility

log = logging.getLogger(__name__)


class _Backend(NamedTuple):
    module: str
    device: str | None = None
    dtypes: tuple[torch.dtype, ...] = tuple(reference.TOLERANCES)
    head_sizes: range | None = None


_HALVES = torch.bfloat16, torch.float16
BACKENDS = {
    "cpu": _Backend("cpu.attention", "cpu", (torch.float32, torch.bfloat16)),
    "triton": _Backend("gpu.triton_attention", "cuda", (torch.float32, *_HALVES), range(1, 129)),
    "flex": _Backend("gpu.flex", "cuda", (torch.float32, *_HALVES), range(16, 257)),
    "flash": _Backend("gpu.flash", "cuda", _HALVES, range(8, 257, 8)),
    "portable": _Backend("portable"),
    "reference": _Backend("reference"),
}


class Job(NamedTuple):
    """What the choice of a backend depends on."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    head_size: int
    gradients: bool


def attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, backend: str = "auto") -> Tensor:
    low, high = visibility.shared("extent", lambda: (visibility.ranges.min(), visibility.ranges.max()))
    if low < 0 or high > k.shape[2] or visibility.ranges.shape[1] != q.shape[1]:  # the kernels check no index
        raise ValueError(f"the ranges do not fit {q.shape[1]} queries and {k.shape[2]} keys")
    job = Job(q.device, q.dtype, q.shape[2], k.shape[1], q.shape[3], torch.is_grad_enabled())
    return _load(resolve(backend, job), job)(q, k, v, visibility)


@functools.cache
def resolve(backend: str, job: Job) -> str:
    """The backend that will run. One that is named and cannot run is an error; `auto` logs what it picks."""
    if backend != "auto":
        _load(backend, job)
        return backend
    candidates = ["triton", "flex"] if job.device.type == "cuda" else ["cpu"]
    choice = next((name for name in candidates if _usable(name, job)), "portable")
    log.info("Attention %s gradients runs on the %s backend", "with" if job.gradients else "without", choice)
    return choice


@functools.cache
def _load(name: str, job: Job) -> reference.Attention:
    if name not in BACKENDS:
        raise BackendError(f"attention must be one of auto, {', '.join(BACKENDS)}, not {name!r}")
    backend = BACKENDS[name]
    if backend.device not in (None, job.device.type):
        raise BackendError(f"{name} attention needs a {backend.device} device, and the model is on {job.device}")
    if job.dtype not in backend.dtypes:
        raise BackendError(f"{name} attention takes {', '.join(map(str, backend.dtypes))}, not {job.dtype}")
    if backend.head_sizes and job.head_size not in backend.head_sizes:
        raise BackendError(f"{name} attention does not take heads of size {job.head_size}")
    try:
        return importlib.import_module(f"diffusionlm_kernels.{backend.module}").attention
    except ImportError as error:
        raise BackendError(f"{name} attention needs a package that is not installed: {error}") from error


def _usable(name: str, job: Job) -> bool:
    """A GPU kernel must first agree with the reference, on this device and at this shape of heads."""
    try:
        function = _load(name, job)
    except BackendError as error:
        log.info("%s", error)
        return False
    if job.device.type == "cpu":
        return True
    patterns = [(reference.block_training(300, 12, job.device), 600)]
    if not job.gradients:  # a block against a long cache, with a length for each row
        patterns.append((Visibility(np.array([[[[0, end]]] * 5 for end in (7, 1001)]), job.device), 1100))
    try:
        for visibility, keys in patterns:
            shape = 2, job.heads, job.key_heads, keys, job.head_size
            error_size = reference.disagreement(function, visibility, shape, job.dtype, job.gradients)
            if not error_size <= reference.TOLERANCES[job.dtype]:
                raise BackendError(f"it is {error_size:.2g} away from the reference")
    except Exception as error:  # compilers and drivers share no base class
        log.warning("Not using %s attention: %s", name, error)
        return False
    return True

"""What the device can do."""

import ctypes
import os
import platform

import torch
from torch import Tensor


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def has_paired_bfloat16() -> bool:
    """Whether this CPU has AVX-512's bfloat16 dot product."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product with `x` runs, under autocast or without it."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def has_cpu_kernel(x: Tensor) -> bool:
    """Whether the Numba kernels take `x`. Other tensors, and `torch.compile`, get the references."""
    return x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) and not torch.compiler.is_compiling()


def keep_freed_memory() -> None:
    """Have glibc reuse this process's large freed blocks, where it would unmap them.

    Otherwise every update faults all of its activations in again, which costs a fifth of the time on a CPU.
    oneDNN is told to keep few plans, if it has not run yet: each new number of masks would pin more of the heap.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "48")
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)

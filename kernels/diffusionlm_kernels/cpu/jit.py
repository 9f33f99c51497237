"""The bridge from PyTorch to Numba: tensors as arrays, bfloat16 as 16-bit integers, one thread count."""

import functools
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

Array = np.ndarray[Any, Any]

# Sums may be reordered, so that loops vectorise, but NaN and infinity must still reach the loss.
_FLAGS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}
routine = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_FLAGS)
helper = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_FLAGS)

_caller = threading.local()
_launch = threading.Lock()  # Numba's portable thread pool aborts when two threads enter it


@contextmanager
def launching() -> Iterator[int]:
    """Hold the thread pool, with as many threads as torch uses, and yield that number."""
    threads = torch.get_num_threads()
    if getattr(_caller, "threads", None) != threads:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # starting Numba's pool resets the OpenMP count that both share
        _caller.threads = threads
    with _launch:
        yield threads


class kernel:
    """Compiles a function on first use, cached on disk. Call it with contiguous tensors for its arrays."""

    def __init__(self, function: Callable[..., None]) -> None:
        # Numba would notice a change to the kernel's own file, but not to the routines that it inlines.
        function.__qualname__ += f"_{_sources_digest()}"
        self.compiled = numba.njit(parallel=True, cache=True, **_FLAGS)(function)

    def __call__(self, *arguments: Any) -> None:
        with launching():
            self.compiled(*[as_array(x) if isinstance(x, Tensor) else x for x in arguments])


@functools.cache
def _sources_digest() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def as_array(x: Tensor) -> Array:
    if x.requires_grad:
        x = x.detach()
    return (x.view(torch.uint16) if x.dtype is torch.bfloat16 else x).numpy()


def load(row: Array, i: int) -> Any:
    """`row[i]` as float32. An unsigned index spares the check for a negative one."""
    raise TypeError("load runs only inside a kernel")


def store(row: Array, i: int, value: Any) -> None:
    """Set `row[i]`, rounding to the nearest even value for bfloat16."""
    raise TypeError("store runs only inside a kernel")


@overload(load)
def _load(row, i):  # type: ignore[no-untyped-def]  # Numba wants the annotations of its lambdas
    if row.dtype == numba.uint16:
        return lambda row, i: np.uint32(np.uint32(row[np.uint64(i)]) << np.uint32(16)).view(np.float32)
    return lambda row, i: row[np.uint64(i)]


@overload(store)
def _store(row, i, value):  # type: ignore[no-untyped-def]
    def narrow(row, i, value):  # type: ignore[no-untyped-def]
        bits = np.float32(value).view(np.uint32)
        row[np.uint64(i)] = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 if value == value else 0x7FC0

    def plain(row, i, value):  # type: ignore[no-untyped-def]
        row[np.uint64(i)] = value

    return narrow if row.dtype == numba.uint16 else plain

"""Describing the machine, and measuring memory on it."""

import platform
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from diffusionlm.model.transformer import Transformer
from diffusionlm_kernels.linear import Linear


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads"


def weight_bytes(transformer: Transformer, *, packed: bool) -> int:
    """With `packed`, the copies that CPU decoding has made count too."""
    copies = [m.packed.panels for m in transformer.modules() if packed and isinstance(m, Linear) and m.packed]
    return sum(p.nbytes for p in transformer.parameters()) + sum(copy.nbytes for copy in copies)


def working_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most bytes that tensors made by `run` hold at one time. It slows `run`, so time that separately.

    The process's resident size would not do: it includes every other contender's weights and freed memory.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with _LiveTensors() as live:
        run()
    return live.peak


class _LiveTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.total = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                inputs = (x.untyped_storage() for x in args if isinstance(x, torch.Tensor))
                if id(storage) not in self.sizes and all(storage is not other for other in inputs):
                    self.sizes[id(storage)] = storage.nbytes()
                    self.total += storage.nbytes()
                    self.peak = max(self.peak, self.total)
                    weakref.finalize(storage, self._release, id(storage))
        return result

    def _release(self, key: int) -> None:
        self.total -= self.sizes.pop(key)

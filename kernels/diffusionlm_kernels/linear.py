"""A weight matrix that packs itself for CPU decoding."""

import functools
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusionlm_kernels import recurrence
from diffusionlm_kernels.hardware import has_cpu_kernel

if TYPE_CHECKING:
    from diffusionlm_kernels.cpu.linear import PackedWeight

_MOST_PACKED_ROWS = 2048  # beyond this, rows no longer stay in the processor's caches, and BLAS is faster
_MOST_ROWS_BESIDE_MATRIX_UNITS = 32  # BLAS catches up sooner on bfloat16 instructions that our kernel lacks


class Linear(nn.Linear):
    """x W^T + b for x [rows, inputs], by default with no bias. The weight starts uninitialised.

    Under `torch.inference_mode` on the CPU, few rows are multiplied by a packed copy of the weight. The copy
    is dropped by a call that tracks gradients, and by any change that PyTorch tracks. With `wide`, that product stays
    in float32.
    """

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False, wide: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        self.wide = wide
        self.packed: PackedWeight | None = None
        self._packed_from = (0, 0)

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        if prefers_packed(x):
            y = self.pack().multiply(x)
            return (y if self.bias is None else y.add_(self.bias)).to(torch.float32 if self.wide else x.dtype)
        if torch.is_grad_enabled():
            self.packed = None  # fused optimisers change weights without counting a version
            if not torch.compiler.is_compiling() and (shared := recurrence.current.get()):
                y = shared.linear(x, self.weight)
                return y if self.bias is None else y + self.bias.to(y.dtype)
        return F.linear(x, self.weight, self.bias)

    def pack(self) -> "PackedWeight":
        weight = self.weight
        source = weight.data_ptr(), 0 if weight.is_inference() else weight._version
        if self.packed is None or self._packed_from != source:
            from diffusionlm_kernels.cpu.linear import PackedWeight  # a GPU job never loads Numba

            self.packed, self._packed_from = PackedWeight(weight), source
        return self.packed


def prefers_packed(x: Tensor) -> bool:
    return has_cpu_kernel(x) and torch.is_inference_mode_enabled() and x.shape[0] <= _most_rows(x.dtype)


@functools.cache
def _most_rows(dtype: torch.dtype) -> int:
    features = torch.cpu.get_capabilities()
    outrun = dtype is torch.bfloat16 and (features.get("amx_bf16") or features.get("bf16"))
    return _MOST_ROWS_BESIDE_MATRIX_UNITS if outrun else _MOST_PACKED_ROWS

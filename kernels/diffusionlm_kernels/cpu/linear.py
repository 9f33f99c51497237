"""x W^T for the few rows of a decoding pass, where BLAS spends most of its time rearranging W.

W is stored once as panels of output columns, in the order in which the product reads them. Weights that
bfloat16 holds exactly, as most published ones are, are stored in 16 bits and widened in registers. That
halves the memory traffic, which is what bounds decoding, and the arithmetic is still float32. A bfloat16 model
on a processor that multiplies pairs of bfloat16 values does that instead, at twice the rate.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from diffusionlm_kernels.cpu.jit import Array, as_array, helper, kernel
from diffusionlm_kernels.cpu.product import product
from diffusionlm_kernels.cpu.vector import WIDTH
from diffusionlm_kernels.hardware import has_paired_bfloat16


class PackedWeight:
    """A weight [outputs, inputs], rearranged for `multiply`."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        narrow = weight.detach().bfloat16()
        exact = weight.dtype is torch.bfloat16 or torch.equal(narrow.float(), weight)
        padded = F.pad(narrow if exact else weight.detach(), (0, 0, 0, -self.outputs % WIDTH))
        paired = weight.dtype is torch.bfloat16 and has_paired_bfloat16() and self.inputs % 2 == 0
        self.input_dtype = torch.bfloat16 if paired else torch.float32
        """The kernel takes rows of this type, viewed as float32."""
        words = padded.view(torch.int32) if paired else padded
        halves = words.view(-1, 2, WIDTH // 2, words.shape[1])
        panels = as_array(halves.permute((0, 3, 2, 1) if exact and not paired else (0, 3, 1, 2)).reshape(-1))
        self.panels = panels.view(np.uint32) if paired else panels

    def multiply(self, x: Tensor) -> Tensor:
        """[rows, inputs] to float32 [rows, outputs]."""
        rows, inputs = x.shape
        if inputs != self.inputs:
            raise ValueError(f"rows of width {inputs} do not fit a weight of width {self.inputs}")
        out = torch.empty(rows, self.outputs + -self.outputs % WIDTH)
        multiply(as_array(x.to(self.input_dtype).contiguous()).view(np.float32), self.panels, out, False)
        return out[:, : self.outputs] if self.outputs % WIDTH else out


@kernel
def multiply(x: Array, panels: Array, out: Array, add: bool) -> None:
    for panel in prange(out.shape[1] // WIDTH):
        _panel(x, panels, out, np.int64(panel) * WIDTH, add)


@helper
def _panel(x: Array, panels: Array, out: Array, column: int, add: bool) -> None:
    (rows, inputs), outputs = x.shape, out.shape[1]
    weights, results = (panels, column * inputs, WIDTH), (out.reshape(-1), column, outputs)
    product((x.reshape(-1), 0, inputs), 1, weights, results, rows, inputs, add, inputs * WIDTH)

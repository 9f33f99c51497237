"""x W^T for the few rows of a decoding pass, where BLAS spends most of its time rearranging W.

W is stored once as panels of output columns, in the order in which the product reads them. Weights that
bfloat16 holds exactly, as most published ones are, are stored in 16 bits and widened in registers. That
halves the memory traffic, which is what bounds decoding, and the arithmetic is still float32.
"""

from typing import Any

import numba
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import prange
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from diffusionlm_kernels.cpu.jit import Array, kernel

# A tile of ROWS x 2 vectors must fit the vector registers. Numba keys its disk cache on the processor.
LANES, ROWS = (16, 8) if torch.cpu.get_capabilities().get("avx512_f") else (8, 4)
PANEL = 2 * LANES
_STRIP = 128  # rows of x that stay in the cache while all panels go by


class PackedWeight:
    """A weight [outputs, inputs], rearranged for `multiply`."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, inputs = weight.shape
        narrow = weight.detach().bfloat16()
        exact = weight.dtype is torch.bfloat16 or torch.equal(narrow.float(), weight)
        padded = F.pad(narrow if exact else weight.detach(), (0, 0, 0, -self.outputs % PANEL))
        halves = padded.view(-1, 2, LANES, inputs)
        # In 16 bits, each 32-bit lane holds a column of the first half below one of the second.
        panels = halves.permute(0, 3, 2, 1) if exact else halves.permute(0, 3, 1, 2)
        self.panels = panels.contiguous().view(-1, inputs, PANEL)

    def multiply(self, x: Tensor) -> Tensor:
        """[rows, inputs] to float32 [rows, outputs]. A row's result does not depend on the other rows."""
        if x.shape[1] != self.panels.shape[1]:
            raise ValueError(f"rows of width {x.shape[1]} do not fit a weight of width {self.panels.shape[1]}")
        out = torch.empty(x.shape[0], self.panels.shape[0] * PANEL)
        _multiply(x.float().contiguous(), self.panels, out)
        return out if out.shape[1] == self.outputs else out[:, : self.outputs]


@kernel
def _multiply(x: Array, panels: Array, out: Array) -> None:
    count, panel_bytes = len(panels), panels.strides[0]
    for start in range(0, len(x), _STRIP):
        end = min(start + _STRIP, len(x))
        tiles = (end - start + ROWS - 1) // ROWS
        for index in prange(count):
            panel = numba.int64(index)
            for tile in range(tiles):
                row = start + tile * ROWS
                # Each tile fetches its share of the next panel, so memory and arithmetic overlap.
                ahead = panel_bytes + tile * panel_bytes // tiles
                _tile(x[row:end], panels[panel], out[row:end], panel * PANEL, ahead, panels.strides[1] // tiles)


@intrinsic
def _tile(typing: Any, x: Any, panel: Any, out: Any, column: Any, ahead: Any, pace: Any) -> Any:
    """Set `out[:ROWS, column : column + PANEL]` to `x[:ROWS] @ panel`, with the sums held in registers.

    Written in LLVM's vector types, since its loop vectoriser will not keep a tile in registers.
    """
    narrow = panel.dtype == numba.uint16
    i32, i64 = ir.IntType(32), ir.IntType(64)
    floats, words = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(i32, LANES)

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        x, panel, out = (context.make_array(signature.args[i])(context, b, arguments[i]) for i in range(3))
        column, ahead, pace = arguments[3:]
        available, inputs = cgutils.unpack_tuple(b, x.shape)
        outputs = cgutils.unpack_tuple(b, out.shape)[1]
        fma = cgutils.get_or_insert_function(
            b.module, ir.FunctionType(floats, [floats] * 3), f"llvm.fmuladd.v{LANES}f32"
        )
        prefetch = cgutils.get_or_insert_function(
            b.module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32]), "llvm.prefetch.p0"
        )

        def vector_at(array: Any, offset: Any, kind: Any) -> Any:
            return b.bitcast(b.gep(array.data, [offset]), kind.as_pointer())

        def columns(k: Any) -> list[Any]:
            offset = b.mul(k, i64(PANEL))
            if not narrow:
                return [b.load(vector_at(panel, b.add(offset, i64(i)), floats), align=4) for i in (0, LANES)]
            pairs = b.load(vector_at(panel, offset, words), align=2)
            halves = b.shl(pairs, words([16] * LANES)), b.and_(pairs, words([-65536] * LANES))
            return [b.bitcast(half, floats) for half in halves]

        def multiply(rows: int) -> None:
            sums = [[cgutils.alloca_once_value(b, floats(None)) for _ in range(2)] for _ in range(rows)]
            with cgutils.for_range(b, inputs) as loop:
                wanted = b.add(ahead, b.mul(loop.index, pace))
                for line in range(0, PANEL * (2 if narrow else 4), 64):
                    address = b.gep(b.bitcast(panel.data, cgutils.voidptr_t), [b.add(wanted, i64(line))])
                    b.call(prefetch, [address, i32(0), i32(2), i32(1)])
                weights = columns(loop.index)
                for row in range(rows):
                    value = b.load(b.gep(x.data, [b.add(b.mul(inputs, i64(row)), loop.index)]))
                    spread = b.shuffle_vector(b.insert_element(floats(None), value, i32(0)), floats(None), words(None))
                    for total, weight in zip(sums[row], weights, strict=True):
                        b.store(b.call(fma, [spread, weight, b.load(total)]), total)
            for row in range(rows):
                for half, total in enumerate(sums[row]):
                    offset = b.add(b.mul(outputs, i64(row)), b.add(column, i64(half * LANES)))
                    b.store(b.load(total), vector_at(out, offset, floats), align=4)

        for rows in range(1, ROWS + 1):
            with b.if_then(b.icmp_signed(">=" if rows == ROWS else "==", available, i64(rows))):
                multiply(rows)
        return context.get_dummy_value()

    return numba.void(x, panel, out, numba.int64, numba.int64, numba.int64), generate

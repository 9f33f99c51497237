"""A SIMD vector type for Numba, whose loop vectoriser will not keep a tile of sums in registers.

A vector is WIDTH float32 values, which LLVM maps to the processor's registers. Arrays are flat, and
nothing checks an index.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

# ROWS vectors of sums, and a few more, must fit the registers. Numba keys its disk cache on the processor.
WIDTH, ROWS = (32, 8) if torch.cpu.get_capabilities().get("avx512_f") else (16, 4)

_INT, _FLOAT = ir.IntType(32), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_FLOAT, WIDTH), ir.VectorType(_INT, WIDTH)


class _Vector(numba.types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_vector = _Vector()


def _address(context: Any, b: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    array = context.make_array(signature.args[0])(context, b, arguments[0])
    return b.bitcast(b.gep(array.data, [arguments[1]]), kind.as_pointer())


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.shuffle_vector(b.insert_element(_FLOATS(None), arguments[0], _INT(0)), _FLOATS(None), _INTS(None))

    return _vector(numba.float32), generate


@intrinsic
def read(typing: Any, array: Any, index: Any) -> Any:
    """WIDTH 32-bit values; or WIDTH bfloat16 values, of which each pair holds one from each half of the vector."""

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype.bitwidth == 32:
            return b.load(_address(context, b, signature, arguments, _FLOATS), align=4)
        half = ir.VectorType(_INT, WIDTH // 2)
        pairs = b.load(_address(context, b, signature, arguments, half), align=2)
        low, high = b.shl(pairs, half(16)), b.and_(pairs, half(-65536))
        return b.bitcast(b.shuffle_vector(low, high, _INTS(list(range(WIDTH)))), _FLOATS)

    return _vector(array, numba.int64), generate


@intrinsic
def write(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        b.store(arguments[2], _address(context, b, signature, arguments, _FLOATS), align=4)

    return numba.void(array, numba.int64, _vector), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to fetch the vector at `index`, which may be beyond the array."""

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        start = _address(context, b, signature, arguments, ir.IntType(8))
        for line in range(0, WIDTH * array.dtype.bitwidth // 8, 64):
            b.call(function, [b.gep(start, [_INT(line)]), _INT(0), _INT(2), _INT(1)])

    return numba.void(array, numba.int64), generate


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 32)


@intrinsic
def multiply_add(typing: Any, source: Any, total: Any, x: Any, y: Any) -> Any:
    """total + x y, where y was read from the array `source`.

    If that is of uint32, each lane of x and y holds a pair of bfloat16 values, and AVX-512 adds both products.
    """

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        if source.dtype != numba.uint32:
            return b.fadd(arguments[1], b.fmul(*arguments[2:], flags=["contract"]), flags=["contract"])
        register = ir.VectorType(_FLOAT, 16)
        kind = ir.FunctionType(register, [register, _PAIRS, _PAIRS])
        dot = cgutils.get_or_insert_function(b.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
        halves = []
        for start in (0, 16):
            lanes = ir.VectorType(_INT, 16)(list(range(start, start + 16)))
            so_far, *factors = (b.shuffle_vector(vector, vector, lanes) for vector in arguments[1:])
            halves.append(b.call(dot, [so_far, *(b.bitcast(factor, _PAIRS) for factor in factors)]))
        return b.shuffle_vector(*halves, _INTS(list(range(WIDTH))))

    return _vector(source, _vector, _vector, _vector), generate


@intrinsic
def lane_sum(typing: Any, x: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, _FLOATS])
        reduce = cgutils.get_or_insert_function(b.module, kind, f"llvm.vector.reduce.fadd.v{WIDTH}f32")
        return b.call(reduce, [_FLOAT(-0.0), arguments[0]], fastmath=["reassoc"])

    return numba.float32(_vector), generate


@intrinsic
def if_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.select(b.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return _vector(_vector, _vector, _vector, _vector), generate


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    """e^x to float32 precision, for a vector or a float32. Unlike the C library's, it vectorises.

    It is exactly zero below -60, which keeps slow denormal numbers out of later products, and flat above 87.
    """
    floats, ints = (_FLOATS, _INTS) if x == _vector else (_FLOAT, _INT)

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        def fused(x: Any, y: Any, z: float | Any) -> Any:
            return b.fadd(
                b.fmul(x, y, flags=["contract"]), floats(z) if isinstance(z, float) else z, flags=["contract"]
            )

        x = b.select(b.fcmp_ordered(">", arguments[0], floats(87.0)), floats(87.0), arguments[0])
        # Adding 1.5 x 2^23 rounds x / ln 2 to a whole n, and leaves n + 127 in the low bits.
        shift = 1.5 * 2**23 + 127
        rounded = fused(x, floats(1 / math.log(2)), shift)
        rest = fused(b.fsub(rounded, floats(shift), flags=["contract"]), floats(-math.log(2)), x)
        series = floats(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = fused(series, rest, 1 / math.factorial(power))
        result = b.fmul(series, b.bitcast(b.shl(b.bitcast(rounded, ints), ints(23)), floats), flags=["contract"])
        return b.select(b.fcmp_ordered("<", x, floats(-60.0)), floats(0.0), result)

    return x(x), generate


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, x: Any, y: Any) -> Any:
        return x(x, y), lambda context, b, signature, values: getattr(b, instruction)(*values, flags=["contract"])

    overload(operation, inline="always")(lambda x, y: (lambda x, y: apply(x, y)) if x == y == _vector else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")

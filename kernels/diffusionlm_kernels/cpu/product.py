"""The matrix product under both the packed linear layer and attention."""

from typing import Any

from diffusionlm_kernels.cpu.jit import Array, helper, load, routine
from diffusionlm_kernels.cpu.vector import ROWS, multiply_add, prefetch, read, splat, write

View = tuple[Array, int, int]
"""A flat array, where a matrix starts in it, and the distance between that matrix's rows."""


@routine
def product(a: View, a_step: int, b: View, c: View, rows: int, depth: int, add: bool, ahead: int) -> None:
    """C = A B, or C += A B, for A [rows, depth] whose columns are `a_step` apart, and B and C one vector wide.

    If `ahead` is not zero, as much memory as B fills is fetched from that far beyond it, spread over the
    whole product so that memory and arithmetic overlap.
    """
    pace = b[2] // max(1, (rows + ROWS - 1) // ROWS) if ahead else 0
    row = 0
    while row < rows:
        a_rows, c_rows = (a[0], a[1] + row * a[2], a[2]), (c[0], c[1] + row * c[2], c[2])
        fetch = b[1] + ahead + row // ROWS * pace * depth
        if rows - row >= ROWS:
            row += _tile(ROWS, a_rows, a_step, b, c_rows, depth, add, fetch, pace)
        elif rows - row >= 3:
            row += _tile(3, a_rows, a_step, b, c_rows, depth, add, fetch, pace)
        else:
            row += _row(a_rows, a_step, b, c_rows, depth, add)


@helper
def _tile(count: int, a: View, a_step: int, b: View, c: View, depth: int, add: bool, fetch: int, pace: int) -> int:
    """The first `count` rows. Inlined with a constant count, the sums for the other rows are compiled away."""
    zero = splat(0)
    sums = zero, zero, zero, zero, zero, zero, zero, zero
    for k in range(0, depth - 3, 4):  # unrolled, or working out addresses takes as long as the arithmetic
        sums = _add_column(count, sums, a, a_step, b, k, fetch, pace)
        sums = _add_column(count, sums, a, a_step, b, k + 1, fetch, pace)
        sums = _add_column(count, sums, a, a_step, b, k + 2, fetch, pace)
        sums = _add_column(count, sums, a, a_step, b, k + 3, fetch, pace)
    for k in range(depth - depth % 4, depth):
        sums = _add_column(count, sums, a, a_step, b, k, fetch, pace)
    for row in range(count):
        i = c[1] + row * c[2]
        write(c[0], i, sums[row] + read(c[0], i) if add else sums[row])
    return count


@helper
def _add_column(count: int, sums: Any, a: View, a_step: int, b: View, k: int, fetch: int, pace: int) -> Any:
    if pace:
        prefetch(b[0], fetch + k * pace)
    (values, at, gap), (s0, s1, s2, s3, s4, s5, s6, s7) = a, sums
    vector, i = read(b[0], b[1] + k * b[2]), at + k * a_step
    s0 = multiply_add(b[0], s0, splat(load(values, i)), vector)
    s1 = multiply_add(b[0], s1, splat(load(values, i + gap)), vector)
    s2 = multiply_add(b[0], s2, splat(load(values, i + 2 * gap)), vector)
    if count > 3:
        s3 = multiply_add(b[0], s3, splat(load(values, i + 3 * gap)), vector)
    if count > 4:
        s4 = multiply_add(b[0], s4, splat(load(values, i + 4 * gap)), vector)
        s5 = multiply_add(b[0], s5, splat(load(values, i + 5 * gap)), vector)
        s6 = multiply_add(b[0], s6, splat(load(values, i + 6 * gap)), vector)
        s7 = multiply_add(b[0], s7, splat(load(values, i + 7 * gap)), vector)
    return s0, s1, s2, s3, s4, s5, s6, s7


@helper
def _row(a: View, a_step: int, b: View, c: View, depth: int, add: bool) -> int:
    """One row, which is bound by memory. Reading B as four streams keeps more of it in flight."""
    s0 = s1 = s2 = s3 = splat(0)
    quarter = depth // 4
    for k in range(quarter):
        i, j, a_gap, b_gap = a[1] + k * a_step, b[1] + k * b[2], quarter * a_step, quarter * b[2]
        s0 = multiply_add(b[0], s0, splat(load(a[0], i)), read(b[0], j))
        s1 = multiply_add(b[0], s1, splat(load(a[0], i + a_gap)), read(b[0], j + b_gap))
        s2 = multiply_add(b[0], s2, splat(load(a[0], i + 2 * a_gap)), read(b[0], j + 2 * b_gap))
        s3 = multiply_add(b[0], s3, splat(load(a[0], i + 3 * a_gap)), read(b[0], j + 3 * b_gap))
    for k in range(4 * quarter, depth):
        s0 = multiply_add(b[0], s0, splat(load(a[0], a[1] + k * a_step)), read(b[0], b[1] + k * b[2]))
    total = s0 + s1 + s2 + s3
    write(c[0], c[1], total + read(c[0], c[1]) if add else total)
    return 1

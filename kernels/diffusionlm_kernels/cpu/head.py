"""The passes over a chunk of logits, fused. `diffusionlm_kernels.head` defines them."""

import numpy as np
from numba import prange

from diffusionlm_kernels.cpu.jit import Array, helper, kernel, load, routine, store
from diffusionlm_kernels.cpu.vector import WIDTH, exp, if_less, read, splat, write


@kernel
def log_totals(logits: Array, out: Array) -> None:
    for n in prange(len(logits)):
        peak, total = _peak_and_total(logits[n])
        out[n] = peak + np.log(total)


@kernel
def softmax_error(logits: Array, targets: Array, picked: Array) -> None:
    for n in prange(len(logits)):
        picked[n] = _row_error(logits[n], targets[n])


@helper
def _row_error(row: Array, target: int) -> float:
    peak, total = _peak_and_total(row)
    log_p = load(row, target) - peak - np.log(total)
    for i in range(len(row)):
        store(row, i, exp(load(row, i) - peak) / total)
    store(row, target, np.expm1(log_p))
    return log_p


@routine
def _peak_and_total(row: Array) -> tuple[np.float32, np.float32]:
    """The largest value, and the sum of exp(value - largest)."""
    whole, lanes = len(row) - len(row) % WIDTH, np.empty(WIDTH, np.float32)
    peaks, totals = splat(-np.inf), splat(0)
    for i in range(0, whole, WIDTH):
        peaks = if_less(peaks, read(row, i), read(row, i), peaks)
    write(lanes, 0, peaks)
    peak = lanes[0]
    for value in lanes:
        peak = max(peak, value)
    for i in range(whole, len(row)):
        peak = max(peak, load(row, i))
    for i in range(0, whole, WIDTH):
        totals = totals + exp(read(row, i) - splat(peak))
    write(lanes, 0, totals)
    total = np.float32(0)
    for value in lanes:
        total += value
    for i in range(whole, len(row)):
        total += exp(load(row, i) - peak)
    return peak, total


@kernel
def accumulate(x: Array, total: Array) -> None:
    for n in prange(len(x)):
        row, result = x[n], total[n]
        for i in range(len(row)):
            result[i] += load(row, i)

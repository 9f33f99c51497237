"""Attention for a token or two against a cache, where a vector of queries would be nearly empty.

Here a vector holds part of one key or value. bfloat16 is read with its even and odd entries apart, in the
queries as in the keys, and the output is put back in order.
"""

import numpy as np

from diffusionlm_kernels.cpu.jit import Array, routine, store
from diffusionlm_kernels.cpu.product import product
from diffusionlm_kernels.cpu.vector import WIDTH, exp, lane_sum, prefetch, read, splat, write

MOST_QUERIES = 12  # for a key head
_AHEAD = 16  # keys


@routine
def attend(
    q: Array, k: Array, v: Array, ranges: Array, out: Array, log_totals: Array, worker: int, workers: int
) -> None:
    """Each query has one range, and the head size is a whole number of vectors."""
    rows, key_heads, capacity, size = k.shape
    tokens, group = q.shape[1], q.shape[2] // key_heads
    count, stride, keys, values = tokens * group, capacity + WIDTH, k.reshape(-1), v.reshape(-1)
    queries, mixed = np.empty(count * size, np.float32), np.empty(count * size, np.float32)
    scores, totals = np.empty(count * stride, np.float32), np.empty(count, np.float32)
    for head in range(worker, rows * key_heads, workers):
        row, first = head // key_heads, head % key_heads * group
        own = ranges[row % len(ranges), :, 0]
        start = own[:, 0].min()
        length, at = own[:, 1].max() - start, (head * capacity + start) * size
        for n in range(count):
            for column in range(0, size, WIDTH):
                write(
                    queries, n * size + column, read(q[row, n // group, first + n % group], column) * splat(size**-0.5)
                )
        for i in range(length):
            for column in range(at + i * size, at + (i + 1) * size, WIDTH):
                prefetch(keys, column + _AHEAD * size)
                prefetch(values, column)
            for n in range(count):
                dot = splat(0)
                for column in range(0, size, WIDTH):
                    dot = dot + read(keys, at + i * size + column) * read(queries, n * size + column)
                scores[np.uint64(n * stride + i)] = lane_sum(dot)
        for n in range(count):
            line, low, high = scores[n * stride :], own[n // group, 0] - start, own[n // group, 1] - start
            line[:low], line[high : length + WIDTH] = -np.inf, -np.inf
            peak, total = line[low], splat(0)
            for i in range(low, high):
                peak = max(peak, line[np.uint64(i)])
            for i in range(0, length, WIDTH):
                weights = exp(read(line, i) - splat(peak))
                write(line, i, weights)
                total = total + weights
            totals[n] = lane_sum(total)
            log_totals[row, n // group, first + n % group, 0] = peak + np.log(totals[n])
        for column in range(0, size, WIDTH):
            product((scores, 0, stride), 1, (values, at + column, size), (mixed, column, size), count, length, False, 0)
        for n in range(count):
            target, share = out[row, n // group, first + n % group], np.float32(1) / totals[n]
            for i in range(size):
                lane = i - i % WIDTH + i % WIDTH // 2 + i % 2 * (WIDTH // 2) if v.itemsize == 2 else i
                store(target, i, mixed[np.uint64(n * size + lane)] * share)

"""Attention over key ranges with an online softmax, for training and decoding alike.

A tile is one vector of queries that share a key head. With queries along the vector, keys and values are read
in place, masks and softmax need no sums across a vector, and grouped heads fill the vector in decoding.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from diffusionlm_kernels.cpu.few_queries import MOST_QUERIES, attend
from diffusionlm_kernels.cpu.jit import Array, helper, kernel, load, routine, store
from diffusionlm_kernels.cpu.product import product
from diffusionlm_kernels.cpu.vector import WIDTH, exp, if_less, prefetch, read, splat, write
from diffusionlm_kernels.visibility import Visibility

KEYS = 64  # at a time, so that their scores stay in the first-level cache
Place = tuple[int, int, int, int, int]
"""A tile's row, key head, first folded query and number of queries, and the heads in a group."""


def attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    inputs = q.contiguous(), k.contiguous(), v.contiguous(), visibility.ranges
    return (_Attention.apply if torch.is_grad_enabled() else _Attention.forward)(*inputs)[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, ranges: Array) -> tuple[Tensor, Array]:
        out, log_totals = torch.empty_like(q), np.empty((*q.shape[:3], 1), np.float32)
        forward(q, k, v, ranges, out, log_totals, torch.get_num_threads())
        return out, log_totals

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:3], output[0])
        ctx.ranges, ctx.log_totals = inputs[3], output[1]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out = ctx.saved_tensors
        # A key head's gradient has one writer. When heads do not divide among threads, each is split in shares.
        heads, threads, size = k.shape[0] * k.shape[1], torch.get_num_threads(), k.shape[3]
        shares = 1 if heads >= 8 * threads else min(8, threads // int(np.gcd(heads, threads)))
        dq, d_kv = torch.empty_like(q), torch.zeros(shares, 2, *k.shape[:3], size + -size % WIDTH)
        backward(q, k, v, ctx.ranges, out, ctx.log_totals, d_out.contiguous(), dq, d_kv)
        dk, dv = (d_kv.sum(0) if shares > 1 else d_kv[0])[..., :size].to(k.dtype)
        return dq, dk, dv, None


@kernel
def forward(q: Array, k: Array, v: Array, ranges: Array, out: Array, log_totals: Array, workers: int) -> None:
    few = q.shape[1] * q.shape[2] <= MOST_QUERIES * k.shape[1] and ranges.shape[2] == 1 and k.shape[3] % WIDTH == 0
    for worker in prange(workers):
        if few:
            attend(q, k, v, ranges, out, log_totals, np.int64(worker), workers)
        else:
            _forward_tiles(q, k, v, ranges, out, log_totals, np.int64(worker), workers)


@kernel
def backward(
    q: Array, k: Array, v: Array, ranges: Array, out: Array, log_totals: Array, d_out: Array, dq: Array, d_kv: Array
) -> None:
    for job in prange(len(d_kv) * k.shape[0] * k.shape[1]):
        _backward_tiles(q, k, v, ranges, out, log_totals, d_out, dq, d_kv, np.int64(job))


@routine
def _forward_tiles(
    q: Array, k: Array, v: Array, ranges: Array, out: Array, log_totals: Array, worker: int, workers: int
) -> None:
    rows, key_heads, capacity, size = k.shape
    group, keys, values = q.shape[2] // key_heads, k.reshape(-1), v.reshape(-1)
    tiles = (q.shape[1] * group + WIDTH - 1) // WIDTH
    queries, mixed, scores, sums = _vectors(size), _vectors(size), _vectors(KEYS), _vectors(2)
    bounds, spans = _vectors(2 * ranges.shape[2]), np.empty((ranges.shape[2], 2), np.int64)
    for job in range(worker, rows * key_heads * tiles, workers):  # interleaved, since later tiles see more keys
        head, first = job // tiles, job % tiles * WIDTH
        place = head // key_heads, head % key_heads, first, min(WIDTH, q.shape[1] * group - first), group
        _gather(q, place, np.float32(size**-0.5), queries, 1, WIDTH)
        _plan(ranges, place, bounds, spans)
        mixed[:] = 0
        peak, total = splat(-1e30), splat(0)
        start, end = _next_keys(spans, 0)
        while start < end:
            at, count, previous = (head * capacity + start) * size, end - start, peak
            product((keys, at, size), 1, (queries, 0, WIDTH), (scores, 0, WIDTH), count, size, False, 0)
            for i in range(count):
                if tiles <= 2:  # in decoding no other tile has brought these values, or the next keys, from memory
                    for column in range(at + i * size, at + (i + 1) * size, WIDTH):
                        prefetch(values, column)
                        prefetch(keys, column + KEYS * size)
                score = _masked(read(scores, i * WIDTH), start + i, bounds)
                write(scores, i * WIDTH, score)
                peak = if_less(peak, score, score, peak)
            decay = exp(previous - peak)
            total = total * decay
            for i in range(count):
                weight = exp(read(scores, i * WIDTH) - peak)
                write(scores, i * WIDTH, weight)
                total = total + weight
            for i in range(size):
                write(mixed, i * WIDTH, read(mixed, i * WIDTH) * decay)
            product((values, at, 1), size, (scores, 0, WIDTH), (mixed, 0, WIDTH), size, count, True, 0)
            start, end = _next_keys(spans, end)
        write(sums, 0, total)
        write(sums, WIDTH, peak)
        for lane in range(place[3]):
            _of(log_totals, place, lane)[0] = sums[WIDTH + lane] + np.log(sums[lane])
            _scatter(mixed, lane, np.float32(1) / sums[lane], _of(out, place, lane))


@routine
def _backward_tiles(
    q: Array,
    k: Array,
    v: Array,
    ranges: Array,
    out: Array,
    log_totals: Array,
    d_out: Array,
    dq: Array,
    d_kv: Array,
    job: int,
) -> None:
    _, key_heads, capacity, size = k.shape
    shares, padded, scale = len(d_kv), d_kv.shape[5], np.float32(size**-0.5)
    share, head = job % shares, job // shares
    group, keys, values = q.shape[2] // key_heads, k.reshape(-1), v.reshape(-1)
    dk, dv = d_kv[share, 0].reshape(-1), d_kv[share, 1].reshape(-1)
    queries, incoming, d_queries = _vectors(size), _vectors(size), _vectors(size)
    query_rows, incoming_rows = _vectors(padded), _vectors(padded)  # the same, transposed
    weights, d_scores, lanes = _vectors(KEYS), _vectors(KEYS), _vectors(1)
    bounds, spans = _vectors(2 * ranges.shape[2]), np.empty((ranges.shape[2], 2), np.int64)
    for first in range(share * WIDTH, q.shape[1] * group, shares * WIDTH):
        place = head // key_heads, head % key_heads, first, min(WIDTH, q.shape[1] * group - first), group
        _plan(ranges, place, bounds, spans)
        _gather(q, place, scale, queries, 1, WIDTH)
        _gather(q, place, scale, query_rows, padded, 1)
        _gather(d_out, place, np.float32(1), incoming, 1, WIDTH)
        _gather(d_out, place, np.float32(1), incoming_rows, padded, 1)
        _gather(log_totals, place, np.float32(1), lanes, 1, WIDTH)
        log_total, mean = read(lanes, 0), splat(0)
        _gather(out, place, np.float32(1), d_queries, 1, WIDTH)
        for i in range(size):
            mean = mean + read(d_queries, i * WIDTH) * read(incoming, i * WIDTH)
        d_queries[:] = 0
        start, end = _next_keys(spans, 0)
        while start < end:
            at, count = (head * capacity + start) * size, end - start
            product((keys, at, size), 1, (queries, 0, WIDTH), (weights, 0, WIDTH), count, size, False, 0)
            product((values, at, size), 1, (incoming, 0, WIDTH), (d_scores, 0, WIDTH), count, size, False, 0)
            for i in range(count):
                weight = exp(_masked(read(weights, i * WIDTH), start + i, bounds) - log_total)
                write(weights, i * WIDTH, weight)
                write(d_scores, i * WIDTH, weight * (read(d_scores, i * WIDTH) - mean))
            product((keys, at, 1), size, (d_scores, 0, WIDTH), (d_queries, 0, WIDTH), size, count, True, 0)
            for column in range(0, padded, WIDTH):
                to = (head * capacity + start) * padded + column
                product(
                    (d_scores, 0, WIDTH), 1, (query_rows, column, padded), (dk, to, padded), count, place[3], True, 0
                )
                product(
                    (weights, 0, WIDTH), 1, (incoming_rows, column, padded), (dv, to, padded), count, place[3], True, 0
                )
            start, end = _next_keys(spans, end)
        for lane in range(place[3]):
            _scatter(d_queries, lane, scale, _of(dq, place, lane))


@routine
def _vectors(count: int) -> Array:
    """Zeros that start on a cache line."""
    spare = np.zeros(count * WIDTH + 16, np.float32)
    start = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[start : start + count * WIDTH]


@helper
def _of(x: Array, place: Place, lane: int) -> Array:
    row, key_head, first, _, group = place
    return x[row, (first + lane) // group, key_head * group + (first + lane) % group]


@routine
def _gather(x: Array, place: Place, scale: np.float32, tile: Array, lane_step: int, step: int) -> None:
    if place[3] < WIDTH:
        tile[:] = 0
    for lane in range(place[3]):
        source = _of(x, place, lane)
        for i in range(len(source)):
            store(tile, lane * lane_step + i * step, load(source, i) * scale)


@helper
def _scatter(tile: Array, lane: int, scale: np.float32, target: Array) -> None:
    for i in range(len(target)):
        store(target, i, load(tile, i * WIDTH + lane) * scale)


@routine
def _plan(ranges: Array, place: Place, bounds: Array, spans: Array) -> None:
    """Each range's starts and ends as vectors, and the span of keys that it touches for any query."""
    row, _, first, count, group = place
    bounds[:] = 0
    for i in range(len(spans)):
        spans[i, 0], spans[i, 1] = 2**62, 0
        for lane in range(count):
            start, end = ranges[row % len(ranges), (first + lane) // group, i]
            bounds[2 * i * WIDTH + lane], bounds[(2 * i + 1) * WIDTH + lane] = start, end
            if start < end:
                spans[i, 0], spans[i, 1] = min(spans[i, 0], start), max(spans[i, 1], end)


@helper
def _next_keys(spans: Array, after: int) -> tuple[int, int]:
    """The next run of keys that lies in some span. It is empty when none is left."""
    start, end = 2**62, 0
    for i in range(len(spans)):
        if spans[i, 1] > after and max(spans[i, 0], after) < start:
            start, end = max(spans[i, 0], after), spans[i, 1]
    return start, min(end, start + KEYS)


@helper
def _masked(scores: Any, key: int, bounds: Array) -> Any:
    index, result = splat(key), splat(-np.inf)
    for i in range(0, len(bounds), 2 * WIDTH):
        result = if_less(index, read(bounds, i), result, if_less(index, read(bounds, i + WIDTH), scores, result))
    return result

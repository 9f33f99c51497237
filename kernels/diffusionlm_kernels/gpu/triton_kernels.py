"""Triton kernels for attention over key ranges.

A tile of queries holds the heads that share a key head, so one forward kernel serves training and decoding.
Each program walks two lists from `tile_lists`: tiles that are seen whole, with no mask, and then tiles that
are seen in part. Scores are in base 2. Tensors are contiguous.
"""

import triton
import triton.language as tl


@triton.jit
def _query_rows(tile, row, key_head, queries, HEADS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr):
    """Each folded query's token, its index among all (row, token, head), and whether it exists."""
    folded = tile * TILE + tl.arange(0, TILE)
    token = tl.minimum(folded // GROUP, queries - 1)
    return token, (row * queries + token) * HEADS + key_head * GROUP + folded % GROUP, folded < queries * GROUP


@triton.jit
def _load(pointer, index, exists, SIZE: tl.constexpr, PADDED: tl.constexpr, CHECK: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    addresses = pointer + index[:, None] * SIZE + columns
    if CHECK or SIZE != PADDED:
        values = tl.load(addresses, mask=exists[:, None] & (columns < SIZE), other=0.0)
    else:
        values = tl.load(addresses)
    return values


@triton.jit
def _store(pointer, index, exists, values, SIZE: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    mask = exists[:, None] & (columns < SIZE)
    tl.store(pointer + index[:, None] * SIZE + columns, values.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def _dot(a, b):
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _scores(q, k, scale, ranges, token, key, RANGES: tl.constexpr, PARTIAL: tl.constexpr):
    scores = _dot(q, tl.trans(k)) * (scale * 1.4426950408889634)
    if PARTIAL:
        seen = tl.zeros(scores.shape, tl.int1)
        for i in tl.static_range(RANGES):
            bounds = ranges + (token * RANGES + i) * 2
            seen |= (key[None, :] >= tl.load(bounds)[:, None]) & (key[None, :] < tl.load(bounds + 1)[:, None])
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["queries", "keys", "range_rows"])
def forward(
    Q, K, V, Ranges, Counts, Others, Out, LogTotals, scale, queries, keys, range_rows,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, RANGES: tl.constexpr,
    QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr,
):  # fmt: skip
    """The grid is (rows x key heads, query tiles, splits). Each split takes a share of the key tiles."""
    head, tile, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    row = head // (HEADS // GROUP)
    token, index, exists = _query_rows(tile, row, head % (HEADS // GROUP), queries, HEADS, GROUP, QUERY_TILE)
    q = _load(Q, index, exists, SIZE, PADDED, True)
    ranges = Ranges + row % range_rows * queries * RANGES * 2
    peak, total = tl.full([QUERY_TILE], -1e30, tl.float32), tl.zeros([QUERY_TILE], tl.float32)
    mixed = tl.zeros([QUERY_TILE, PADDED], tl.float32)
    for partial in tl.static_range(2):
        entry = (row % range_rows * tl.num_programs(1) + tile) * 2 + partial
        for j in range(split, tl.load(Counts + entry), splits):
            key = tl.load(Others + entry * tl.cdiv(keys, KEY_TILE) + j) * KEY_TILE + tl.arange(0, KEY_TILE)
            k = _load(K + head * keys * SIZE, key, key < keys, SIZE, PADDED, partial)
            v = _load(V + head * keys * SIZE, key, key < keys, SIZE, PADDED, partial)
            scores = _scores(q, k, scale, ranges, token, key, RANGES, partial)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            mixed = mixed * decay[:, None] + _dot(weights, v)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
    total = tl.maximum(total, 1e-30)  # a split may hold none of a query's keys
    _store(Out, index * splits + split, exists, mixed / total[:, None], SIZE, PADDED)
    tl.store(LogTotals + index * splits + split, peak + tl.log2(total), mask=exists)


@triton.jit
def join_splits(Parts, LogTotals, Out, SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr):
    query, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    index = query * SPLITS + tl.arange(0, SPLITS)
    log_totals = tl.load(LogTotals + index)
    weights = tl.exp2(log_totals - tl.max(log_totals, 0))
    mixed = tl.sum(_load(Parts, index, index >= 0, SIZE, PADDED, False) * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(Out + query * SIZE + columns, mixed.to(Out.dtype.element_ty), mask=columns < SIZE)


@triton.jit(do_not_specialize=["queries", "keys", "range_rows"])
def query_gradients(
    Q, K, V, Ranges, Counts, Others, Out, LogTotals, DOut, Means, DQ, scale, queries, keys, range_rows,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, RANGES: tl.constexpr,
    QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr,
):  # fmt: skip
    """The grid is (rows x key heads, query tiles). It also leaves each query's out . d_out in `Means`."""
    head, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = head // (HEADS // GROUP)
    token, index, exists = _query_rows(tile, row, head % (HEADS // GROUP), queries, HEADS, GROUP, QUERY_TILE)
    q, d_out = _load(Q, index, exists, SIZE, PADDED, True), _load(DOut, index, exists, SIZE, PADDED, True)
    mean = tl.sum(_load(Out, index, exists, SIZE, PADDED, True).to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(Means + index, mean, mask=exists)
    log_total = tl.load(LogTotals + index, mask=exists, other=0.0)
    ranges = Ranges + row % range_rows * queries * RANGES * 2
    dq = tl.zeros([QUERY_TILE, PADDED], tl.float32)
    for partial in tl.static_range(2):
        entry = (row % range_rows * tl.num_programs(1) + tile) * 2 + partial
        for j in range(tl.load(Counts + entry)):
            key = tl.load(Others + entry * tl.cdiv(keys, KEY_TILE) + j) * KEY_TILE + tl.arange(0, KEY_TILE)
            k = _load(K + head * keys * SIZE, key, key < keys, SIZE, PADDED, partial)
            v = _load(V + head * keys * SIZE, key, key < keys, SIZE, PADDED, partial)
            weights = tl.exp2(_scores(q, k, scale, ranges, token, key, RANGES, partial) - log_total[:, None])
            dq += _dot(weights * (_dot(d_out, tl.trans(v)) - mean[:, None]), k)
    _store(DQ, index, exists, dq * scale, SIZE, PADDED)


@triton.jit(do_not_specialize=["queries", "keys", "range_rows"])
def key_gradients(
    Q, K, V, Ranges, Counts, Others, LogTotals, DOut, Means, DK, DV, scale, queries, keys, range_rows,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, RANGES: tl.constexpr,
    QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr,
):  # fmt: skip
    """The grid is (rows x key heads, key tiles). Each key has one writer, so the result is deterministic."""
    head, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, key = head // (HEADS // GROUP), tile * KEY_TILE + tl.arange(0, KEY_TILE)
    k = _load(K + head * keys * SIZE, key, key < keys, SIZE, PADDED, True)
    v = _load(V + head * keys * SIZE, key, key < keys, SIZE, PADDED, True)
    ranges = Ranges + row % range_rows * queries * RANGES * 2
    dk, dv = tl.zeros([KEY_TILE, PADDED], tl.float32), tl.zeros([KEY_TILE, PADDED], tl.float32)
    for partial in tl.static_range(2):
        entry = (row % range_rows * tl.num_programs(1) + tile) * 2 + partial
        for j in range(tl.load(Counts + entry)):
            other = tl.load(Others + entry * tl.cdiv(queries * GROUP, QUERY_TILE) + j)
            token, index, exists = _query_rows(other, row, head % (HEADS // GROUP), queries, HEADS, GROUP, QUERY_TILE)
            q, d_out = _load(Q, index, exists, SIZE, PADDED, True), _load(DOut, index, exists, SIZE, PADDED, True)
            log_total = tl.load(LogTotals + index, mask=exists, other=0.0)
            mean = tl.load(Means + index, mask=exists, other=0.0)
            weights = tl.exp2(_scores(q, k, scale, ranges, token, key, RANGES, partial) - log_total[:, None])
            dv += _dot(tl.trans(weights.to(q.dtype)), d_out)
            dk += _dot(tl.trans((weights * (_dot(d_out, tl.trans(v)) - mean[:, None])).to(q.dtype)), q)
    _store(DK + head * keys * SIZE, key, key < keys, dk * scale, SIZE, PADDED)
    _store(DV + head * keys * SIZE, key, key < keys, dv, SIZE, PADDED)

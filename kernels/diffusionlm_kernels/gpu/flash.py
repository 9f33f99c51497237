"""flash-attn 2, for the patterns that it can express.

Without gradients that is any pattern with one range for each query, through the cache call. With gradients it
is sequences that see only themselves, all causally or all in full: not the two streams of block training.
"""

import flash_attn
import numpy as np
import torch
from torch import Tensor

from diffusionlm_kernels.errors import BackendError
from diffusionlm_kernels.visibility import Visibility


def attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    rows, queries, heads, size = q.shape
    k, v = k.transpose(1, 2), v.transpose(1, 2)  # it needs only the last axis to be contiguous
    if torch.is_grad_enabled():
        edges, longest, causal = visibility.shared(("flash", rows), lambda: _sequences(visibility, rows, k.shape[1]))
        flat = [x.flatten(0, 1) for x in (q, k, v)]
        return flash_attn.flash_attn_varlen_func(*flat, edges, edges, longest, longest, causal=causal).view(q.shape)
    run, causal, (owners, starts, ends) = visibility.shared(("flash cache", rows), lambda: _runs(visibility, rows))
    return flash_attn.flash_attn_with_kvcache(
        q.reshape(rows * queries // run, run, heads, size),
        k,
        v,
        cache_seqlens=ends,
        cache_batch_idx=owners,
        cache_leftpad=starts,
        causal=causal,
    ).reshape(q.shape)


def _only_range(visibility: Visibility, rows: int) -> tuple[np.ndarray, np.ndarray]:
    ranges = np.broadcast_to(visibility.ranges, (rows, *visibility.ranges.shape[1:]))
    used = ranges[..., 1] > ranges[..., 0]
    if (used.sum(-1) > 1).any():
        raise BackendError("flash attention cannot give a query two ranges of keys, as block training does")
    return (ranges[..., 0] * used).sum(-1), (ranges[..., 1] * used).sum(-1)


def _runs(visibility: Visibility, rows: int) -> tuple[int, bool, Tensor]:
    """Cut the queries into equal runs, each of which the cache call takes as a row that reads its owner's keys."""
    starts, ends = _only_range(visibility, rows)
    queries, moved = starts.shape[1], np.diff(starts) != 0
    causal = queries > 1 and not moved.any() and bool((np.diff(ends) == 1).all())
    changes = np.flatnonzero((moved | (np.diff(ends) != 0)).any(0)) + 1
    run = queries if causal else int(np.gcd.reduce([queries, *changes]))
    owners = np.arange(rows).repeat(queries // run)
    table = np.stack([owners, starts[:, ::run].ravel(), ends[:, run - 1 :: run].ravel()])
    return run, causal, torch.tensor(table, dtype=torch.int32, device=visibility.device)


def _sequences(visibility: Visibility, rows: int, keys: int) -> tuple[Tensor, int, bool]:
    starts, ends = (x + np.arange(rows)[:, None] * keys for x in _only_range(visibility, rows))
    starts, ends, index = starts.ravel(), ends.ravel(), np.arange(starts.size)
    edges = np.append(index[starts == index], len(index))
    lengths, causal = np.diff(edges), np.array_equal(ends, index + 1)
    if (
        len(index) != rows * keys
        or not np.array_equal(starts, edges[:-1].repeat(lengths))
        or not (causal or np.array_equal(ends, edges[1:].repeat(lengths)))
    ):
        raise BackendError("flash attention has gradients only for sequences that are wholly causal or bidirectional")
    return torch.tensor(edges, dtype=torch.int32, device=visibility.device), int(lengths.max()), causal

"""Attention from plain matrix products over the tiles that some range touches, for any device and precision.

Heads that share a key head are folded into the query axis, which turns many thin products into a few wide ones.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffusionlm_kernels.visibility import Visibility

QUERY_TILE = 128


@dataclass(frozen=True)
class Tile:
    """Neighbouring queries and the only keys that any of them sees."""

    queries: slice
    spans: list[slice]
    partial: slice
    """The columns, among the joined spans, that some query does not see."""
    bias: Tensor | None
    """[rows, queries, partial columns]: 0 or -inf. None when every query sees every column."""

    def gather(self, keys: Tensor) -> Tensor:
        """The tile's part of `keys` [..., keys, head size]."""
        parts = [keys[..., span, :] for span in self.spans]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-2)


def attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    rows, queries, heads, size = q.shape
    key_heads = k.shape[1]
    folded = q.view(rows, queries, key_heads, -1, size).transpose(1, 2)
    tracked = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    tiles = visibility.shared("tiles", lambda: _tiles(visibility))
    out = (_TiledAttention.apply if tracked else _attend)(folded, k, v, tiles)
    return out.transpose(1, 2).reshape(rows, queries, heads, size)


def _tiles(visibility: Visibility) -> list[Tile]:
    # Cut from the end, so that no tile straddles the start of the noisy copy in block training.
    ends = range(visibility.ranges.shape[1], 0, -QUERY_TILE)
    return [_tile(visibility, slice(max(0, end - QUERY_TILE), end)) for end in reversed(ends)]


def _tile(visibility: Visibility, queries: slice) -> Tile:
    starts, ends = visibility.ranges[:, queries, :, 0], visibility.ranges[:, queries, :, 1]
    used = ends > starts
    lows = np.where(used, starts, ends.max()).min(axis=(0, 1)).tolist()
    highs = np.where(used, ends, 0).max(axis=(0, 1)).tolist()
    spans: list[slice] = []
    for low, high in sorted(zip(lows, highs, strict=True)):
        if spans and low <= spans[-1].stop:
            spans[-1] = slice(spans[-1].start, max(high, spans[-1].stop))
        elif low < high:
            spans.append(slice(low, high))
    keys = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    seen = np.logical_or.reduce((keys >= starts[..., None]) & (keys < ends[..., None]), axis=2)
    hidden = np.flatnonzero(~seen.all(axis=(0, 1)))
    if not len(hidden):
        return Tile(queries, spans, slice(0), None)
    partial = slice(int(hidden[0]), int(hidden[-1]) + 1)
    bias = np.where(seen[..., partial], np.float32(0), np.float32(-np.inf))
    return Tile(queries, spans, partial, torch.from_numpy(bias).to(visibility.device))


def _probabilities(q: Tensor, keys: Tensor, tile: Tile) -> Tensor:
    """From scaled queries [rows, key heads, queries, group, size] to [rows, key heads, queries * group, keys]."""
    scores = q.flatten(2, 3) @ keys.mT
    if tile.bias is not None:
        scores.view(*q.shape[:4], -1)[..., tile.partial].add_(tile.bias[:, None, :, None])
    return torch.softmax(scores, -1, out=scores)


def _attend(q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile]) -> Tensor:
    scale, parts = q.shape[-1] ** -0.5, []
    for tile in tiles:
        queries = q[:, :, tile.queries]
        parts.append((_probabilities(queries * scale, tile.gather(k), tile) @ tile.gather(v)).view(queries.shape))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile]) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.tiles = tiles
        return _attend(q, k, v, tiles)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v = ctx.saved_tensors
        scale = q.shape[-1] ** -0.5
        wide = torch.promote_types(k.dtype, torch.float32)
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k, dtype=wide), torch.zeros_like(v, dtype=wide)
        for tile in ctx.tiles:
            queries, keys = (q[:, :, tile.queries] * scale).contiguous(), tile.gather(k)
            d_tile = d_out[:, :, tile.queries].contiguous().flatten(2, 3)
            p = _probabilities(queries, keys, tile)
            d_scores = torch._softmax_backward_data(d_tile @ tile.gather(v).mT, p, -1, p.dtype)
            torch.mul((d_scores @ keys).view(queries.shape), scale, out=dq[:, :, tile.queries])
            sizes = [span.stop - span.start for span in tile.spans]
            for total, update in ((dk, d_scores.mT @ queries.flatten(2, 3)), (dv, p.mT @ d_tile)):
                for span, part in zip(tile.spans, update.split(sizes, dim=2), strict=True):
                    total[:, :, span].add_(part)
        return dq, dk.to(k.dtype), dv.to(v.dtype), None

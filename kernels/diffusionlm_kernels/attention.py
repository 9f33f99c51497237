"""The one attention call.

Queries and outputs are [rows, queries, heads, head size]; keys and values are
[rows, key heads, keys, head size], so a cache is read in place. Heads that share a key head are folded
into the query axis, which turns many thin matrix products into a few wide ones.
"""

from typing import Any

import torch
from torch import Tensor

from diffusionlm_kernels.visibility import Tile, Visibility


def attention_reference(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    """softmax(q k^T / sqrt(head size)) v under a dense mask."""
    ranges = torch.as_tensor(visibility.ranges, device=q.device)
    keys = torch.arange(k.shape[2], device=q.device)
    seen = ((keys >= ranges[..., :1]) & (keys < ranges[..., 1:])).any(dim=2)
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("rqhd,rhkd->rhqk", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("rhqk,rhkd->rqhd", scores.masked_fill(~seen[:, None], -torch.inf).softmax(-1), v)


def attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    """Equal to `attention_reference`, but skips the tiles that no range touches and stores no scores."""
    rows, queries, heads, size = q.shape
    key_heads = k.shape[1]
    folded = q.view(rows, queries, key_heads, -1, size).transpose(1, 2)
    tracked = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    out = (_TiledAttention.apply if tracked else _attend)(folded, k, v, visibility.tiles)
    return out.transpose(1, 2).reshape(rows, queries, heads, size)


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

"""Which tiles of queries and keys touch, worked out on the device with no synchronisation."""

from typing import NamedTuple

import torch
from torch import Tensor


class TileLists(NamedTuple):
    """For each tile along one axis, the tiles along the other that it meets. All are int32."""

    counts: Tensor
    """[rows, tiles, 2]: how many it sees whole, and how many in part."""
    others: Tensor
    """[rows, tiles, 2, other tiles]: which they are, in order, followed by the rest."""


def tile_lists(ranges: Tensor, keys: int, group: int, query_tile: int, key_tile: int, by_key: bool) -> TileLists:
    """Each query is counted `group` times, once for each head that is folded into the query axis."""
    queries = ranges.shape[1]
    folded = torch.arange(-(-queries * group // query_tile) * query_tile, device=ranges.device)
    tiled = ranges[:, (folded // group).clamp(max=queries - 1)].unflatten(1, (-1, query_tile))
    starts, ends = tiled[..., :1], tiled[..., 1:]  # [rows, tiles, queries, ranges, 1]
    first = torch.arange(0, keys, key_tile, device=ranges.device)
    low, high = starts.masked_fill(ends <= starts, keys).amin(2), ends.masked_fill(ends <= starts, 0).amax(2)
    touched = ((low < first + key_tile) & (high > first)).any(2)
    whole = ((starts.amax(2) <= first) & (ends.amin(2) >= first + key_tile)).any(2)
    kinds = torch.stack([whole, touched & ~whole], dim=2).int()
    kinds = kinds.transpose(1, 3) if by_key else kinds
    order = kinds.argsort(dim=-1, descending=True, stable=True)
    return TileLists(kinds.sum(-1).int().contiguous(), order.int().contiguous())

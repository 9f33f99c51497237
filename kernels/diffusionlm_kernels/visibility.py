"""Who sees whom: a few key ranges for each query, and the tiles that those ranges touch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

QUERY_TILE = 64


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


class Visibility:
    """Query q of row r sees key k if `ranges[r, q, i, 0] <= k < ranges[r, q, i, 1]` for some i.

    One row of ranges serves a whole batch. A range may be empty, but every query must see a key.
    The ranges stay on the host; all layers of a pass share the tiles planned from them.
    """

    def __init__(self, ranges: NDArray[np.int64], device: torch.device) -> None:
        self.ranges = ranges
        self.device = device

    def last(self, queries: int) -> "Visibility":
        return Visibility(self.ranges[:, -queries:], self.device)

    @cached_property
    def tiles(self) -> list[Tile]:
        # Cut from the end, so that no tile straddles the start of the noisy copy in block training.
        ends = range(self.ranges.shape[1], 0, -QUERY_TILE)
        return [self._tile(slice(max(0, end - QUERY_TILE), end)) for end in reversed(ends)]

    def _tile(self, queries: slice) -> Tile:
        starts, ends = self.ranges[:, queries, :, 0], self.ranges[:, queries, :, 1]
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
        return Tile(queries, spans, partial, torch.from_numpy(bias).to(self.device))

"""Who sees whom: a few key ranges for each query."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Plan = TypeVar("Plan")


class Visibility:
    """Query q of row r sees key k if `ranges[r, q, i, 0] <= k < ranges[r, q, i, 1]` for some i.

    One row of ranges serves a whole batch. Ranges may overlap or be empty, but each lies within the keys, and
    every query must see a key.
    """

    def __init__(self, ranges: NDArray[np.int64], device: torch.device, on_device: Tensor | None = None) -> None:
        self.ranges = np.ascontiguousarray(ranges)
        self.device = device
        self._plans: dict[Hashable, Any] = {} if on_device is None else {"ranges": on_device.contiguous()}

    @property
    def on_device(self) -> Tensor:
        return self.shared("ranges", lambda: torch.from_numpy(self.ranges).to(self.device, torch.int32))

    def shared(self, key: Hashable, build: Callable[[], Plan]) -> Plan:
        """What a backend derives from the ranges, built once for all layers of a pass."""
        if key not in self._plans:
            self._plans[key] = build()
        return self._plans[key]

    def last(self, queries: int) -> "Visibility":
        return Visibility(self.ranges[:, -queries:], self.device)

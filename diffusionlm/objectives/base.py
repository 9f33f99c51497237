"""What the trainer needs of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

Spread = Callable[[Callable[[Sequence[Any]], Sequence[Any]], Sequence[Any]], list[Any]]
"""`spread(f, items)` runs f on this process's share of the items, and gives every process all results in order."""


@dataclass(frozen=True)
class Batch:
    """A global batch, identical on every process. The trainer shards its items."""

    items: Sequence[Any]
    count: int
    """What the summed loss is divided by."""
    tokens: int
    """Tokens of the data, without fill or a second copy."""
    metrics: dict[str, float] = field(default_factory=dict)


class Objective(nn.Module, ABC):
    """It holds every trainable module, so that one wrapped `forward` covers the whole loss."""

    saved_state: dict[str, Any]
    """JSON values that are stored with each checkpoint and put back on resuming."""

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """The batch for update `step`, counted from 1."""

    @abstractmethod
    def forward(self, items: Sequence[Any]) -> Tensor:
        """The loss summed over some of a batch's items."""

    @abstractmethod
    def validation_loss(self) -> float | None:
        """The same number for the same weights, or None if nothing is held out."""

    def validation_scores(self) -> dict[str, float]:
        """Measures of samples on what is held out. The first, where higher is better, then picks the best weights."""
        return {}

    def after_update(self) -> dict[str, float]:
        """Called on every process once a batch has been through `forward`. Returns more metrics."""
        return {}

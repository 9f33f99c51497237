"""What the trainer needs of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from diffusionlm.data.examples import TrainingData

Metrics = Mapping[str, float | str]
Spread = Callable[[Callable[[Sequence[Any]], Sequence[Any]], Sequence[Any]], list[Any]]
"""`spread(f, items)` runs f on this process's share of the items, and gives every process all results in order."""


@dataclass(frozen=True)
class Batch:
    """A global batch, identical on every process. The trainer shards its items."""

    items: Sequence[Any]
    count: float
    """What the summed loss is divided by."""
    tokens: int
    """Tokens of the data, without fill or a second copy."""
    metrics: Metrics = field(default_factory=dict)
    restart: bool = False
    """Whether the optimiser forgets its moments first."""


class Product(Protocol):
    """What a run makes: a model's checkpoint, or a drafter."""

    def write(self, folder: Path, earlier: Path | None = None) -> None: ...

    def write_trained(self, folder: Path, metadata: dict[str, str] | None = None) -> None: ...


class Objective(nn.Module, ABC):
    """It holds every trainable module, so that one wrapped `forward` covers the whole loss."""

    data: TrainingData[Any]
    saved_state: dict[str, Any]
    """JSON values, or dataclasses of them, that are stored with each checkpoint."""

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

    def restore(self, saved_state: dict[str, Any]) -> None:
        self.saved_state = saved_state

    def product(self) -> Product | None:
        """None when that is the model itself."""
        return None

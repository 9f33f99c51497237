"""Options of the likelihood objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.options import check_choice, check_range


@dataclass(frozen=True, kw_only=True)
class LikelihoodOptions:
    objective: str | Callable[[Any], Any] = "nll"
    """nll. From Python, also a function from token scores to a summed loss."""
    noise_schedule: str | Callable[[Any], Any] = "linear"
    """linear or cosine. From Python, also a function a(t): the chance that a token is visible at time t."""
    noise_range: tuple[float, float] | None = None
    """Train on these times only, as in 0.3 0.8. By default block chooses its range, and masked uses them all."""
    noise_search_every: int = 200
    """Updates between two choices of the range with the least loss variance."""

    def __post_init__(self) -> None:
        for name, choices in (("objective", ["nll"]), ("noise_schedule", ["linear", "cosine"])):
            if not callable(value := getattr(self, name)):
                check_choice(name, value, choices)
        check_range(self, "noise_search_every", 1)
        if self.noise_range is not None:
            low, high = self.noise_range
            if not (0 <= low <= high <= 1 and high > 0):
                raise InputError(
                    f"noise_range must be a low and a high time between 0 and 1, not {list(self.noise_range)}"
                )

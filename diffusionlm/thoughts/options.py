"""Options of thinking."""

from dataclasses import dataclass

from diffusionlm.options import check_choice, check_range

SOFT = ("hidden", "expected", "gumbel")
PATHWISE = (*SOFT, "straight_through", "hard_gumbel", "reinmax")


def annealed(start: float, end: float | None, progress: float) -> float:
    """Geometric, over the first half of a run, so that the second half trains at the temperature that is kept."""
    return start * ((end or start) / start) ** min(1, 2 * progress)


@dataclass(frozen=True, kw_only=True)
class ThinkingOptions:
    thoughts: str = "hidden"
    """hidden, expected, gumbel, straight_through, hard_gumbel or reinmax; or sampled, which passes no gradient."""
    temperature: float = 1.0
    """The softmax's tau. One-hot thoughts are always drawn at 1, and this shapes only their gradient."""
    hard: bool = False
    """Replace each thought by its nearest token."""
    tokens_per_step: int = 1
    """For masked and block: thoughts revealed in a pass."""
    steps: int = 4
    """For embedding: the steps of the sampling chain."""

    def __post_init__(self) -> None:
        check_choice("thoughts", self.thoughts, [*PATHWISE, "sampled"])
        check_range(self, "temperature", 0, above=True)
        check_range(self, "tokens_per_step steps", 1)
        if self.thoughts == "reinmax":
            check_range(self, "temperature", 1)

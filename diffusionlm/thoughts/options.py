"""Options of thinking."""

from dataclasses import dataclass

from diffusionlm.errors import InputError
from diffusionlm.options import changed, check_choice, check_range

SOFT = ("hidden", "expected", "gumbel")
PATHWISE = (*SOFT, "straight_through", "hard_gumbel", "reinmax")


def annealed(start: float, end: float, progress: float) -> float:
    """Geometric, over the first half of a run, so that the second half trains at the temperature that is kept."""
    return start * (end / start) ** min(1, 2 * progress)


@dataclass(frozen=True)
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

    def check_family(self, family: str) -> None:
        """Refuse the options that would do nothing."""
        unused = {"ar": ["tokens_per_step", "steps"], "embedding": ["thoughts", "tokens_per_step"]}.get(
            family, ["steps"]
        )
        if refused := changed(self, unused):
            raise InputError(f"{refused[0]} cannot be used with a model of the {family} family")
        if self.thoughts in ("hidden", "sampled") and changed(self, ["temperature"]):
            raise InputError(f"temperature has no effect on {self.thoughts} thoughts")

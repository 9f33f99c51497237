"""Options of a study."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from diffusionlm.errors import InputError
from diffusionlm.options import changed, check_choice, check_range
from diffusionlm.reasoning.arms import ARMS
from diffusionlm.tasks.registry import GENERATORS

ESTIMATORS = ("hybrid", "expected", "gumbel", "straight_through", "hard_gumbel", "reinmax")
SEARCH_ARMS = (
    *("majority", "best_of_n", "weighted", "beam", "block_beam", "lookahead", "critique"),
    *("revise", "revise_split", "remask", "remask_split", "optimal"),
)
_SEARCH_ONLY = ("data", "problems", "budgets", "updates")
_HALTING_ARMS = ("expected", "gumbel", "straight_through", "reinmax", "hidden")
_BUDGETS = {"chain": 600_000, "driving": 2_000_000, "gradients": 16_384}


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """Compare ways of learning to think, or of searching, on the CPU. Run it again to resume, or to add to it."""

    name: str
    """chain, driving, gradients or search."""
    out: str | Path
    """The folder for results.jsonl and report.md."""
    arms: str | Sequence[str] = ()
    """Which of none, pause, cot, dpo, grpo, hybrid, expected, gumbel, straight_through, reinmax, hidden, diffuseq,
    masked and block, as in cot,hidden. For search: its methods, block_beam, revise_split and remask_split. By
    default all that apply."""
    attention: str = "sealed"
    """sealed: a thought sees only the last thought and one link. open: it sees everything before it."""
    seeds: int = 3
    """Runs of each arm."""
    scene: str = "state"
    """For driving: a state vector, or six cameras."""
    halting: bool = False
    """For chain: learn when to stop thinking."""
    trajectories: int | None = None
    """A run's budget, counting every sample of a group, and rounded up to a whole batch. By default 600,000 for chain
    and 2,000,000 for driving. For gradients, the samples at each temperature, by default 16,384."""
    trials: int = 0
    """First try this many settings for each arm, on validation chains."""
    data: str = "sudoku:blanks=11"
    """For search: a generated task, with its settings."""
    problems: int = 500
    """For search: test problems."""
    budgets: Sequence[int] = (1, 2, 4, 8, 16, 32)
    """For search: the budgets that each method is given."""
    updates: int = 3000
    """For search: a verifier's updates, and the most of a model's. A reviser has a third as many."""
    processes: int | None = None
    """Runs at a time, with a thread each. By default one for each core."""

    def __post_init__(self) -> None:
        check_choice("the study", self.name, [*_BUDGETS, "search"])
        check_choice("attention", self.attention, ["sealed", "open"])
        check_choice("scene", self.scene, ["state", "cameras"])
        check_range(self, "seeds", 1, 1000)
        check_range(self, "trajectories processes problems budgets updates", 1)
        check_choice("data", self.data.partition(":")[0], GENERATORS)
        check_range(self, "trials", 0, 100)
        unused = {"chain": ["scene"], "driving": ["halting"], "gradients": ["scene", "halting", "attention", "trials"]}
        unused = {name: [*names, *_SEARCH_ONLY] for name, names in unused.items()}
        unused["search"] = ["scene", "halting", "attention", "trials", "seeds", "trajectories"]
        if refused := changed(self, unused[self.name]):
            raise InputError(f"{', '.join(refused)} cannot be used with the {self.name} study")
        for arm in self.arm_names:
            check_choice("with halting, an arm" if self.halting else "an arm", arm, self._possible_arms)

    @property
    def arm_names(self) -> list[str]:
        listed = self.arms if isinstance(self.arms, str) else ",".join(self.arms)
        return list(dict.fromkeys(listed.replace(",", " ").split() or self._possible_arms))

    @property
    def budget(self) -> int:
        return self.trajectories or _BUDGETS[self.name]

    @property
    def _possible_arms(self) -> Sequence[str]:
        if self.name == "search":
            return SEARCH_ARMS
        return ESTIMATORS if self.name == "gradients" else _HALTING_ARMS if self.halting else list(ARMS[self.name])

"""Options of search."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.errors import InputError
from diffusionlm.options import changed, check_choice, check_range
from diffusionlm.tasks.registry import TASKS

_BEAM = {"verifier", "choose", "branching", "step"}
_CHAINS = {"verifier", "choose", "chains"}
METHODS = {
    "majority": set(),
    "best_of_n": {"verifier"},
    "weighted": {"verifier"},
    "beam": _BEAM,
    "lookahead": {*_BEAM, "lookahead_steps"},
    "critique": {*_CHAINS, "critique_prompt", "retry_prompt"},
    "revise": {*_CHAINS, "reviser", "attempts"},
    "remask": {*_CHAINS, "remask_share"},
    "optimal": {"verifier", "reviser", "plan"},
}
"""Each method, and the options that it takes beside `budget`."""
SEARCH_ONLY = {"budget"}.union(*METHODS.values())
_CHOICES = {"majority": "majority", "best_of_n": "best"}


@dataclass(frozen=True, kw_only=True)
class SearchOptions(SamplingOptions):
    search: str | None = None
    """Draw several candidates and choose one: majority, best_of_n, weighted, beam, lookahead, critique, revise,
    remask or optimal. Its temperature is 1 by default."""
    budget: int = 16
    """For search: the candidates for a prompt or, in a beam, at each step."""
    task: str | None = None
    """For search: the task that reads each candidate's answer for a vote. By default the marked answer is read, or
    else the whole text."""
    verifier: str | Path | Callable[[str, str], float] | None = None
    """For search: a reward model. From Python, also a function of a prompt and a completion, which a beam calls on
    unfinished ones too."""
    choose: str | None = None
    """Among a beam's or a chain's candidates: majority, best, weighted or last. By default weighted with a verifier,
    and otherwise majority."""
    branching: int = 4
    """For beam and lookahead: keep the best budget / branching prefixes, and extend each this many times."""
    step: str = "line"
    """For beam and lookahead: a line or, for the block family, a block."""
    lookahead_steps: int = 1
    """For lookahead: the greedy steps after a prefix that it is scored by."""
    chains: int = 1
    """For critique, revise and remask: split the budget into this many parallel chains of revisions."""
    critique_prompt: str = "Find any mistake in the answer above."
    """For critique: what asks for the critique."""
    retry_prompt: str = "Now answer again, without mistakes."
    """For critique: what asks for the next attempt."""
    reviser: str | Path | None = None
    """For revise and optimal: a model that was trained with the revise objective. By default the model itself."""
    attempts: int = 3
    """For revise: the most earlier attempts that the model is shown."""
    remask_share: float = 0.5
    """For remask: the share of the most doubtful block that is denoised again."""
    plan: str | Path | None = None
    """For optimal: a JSON file with the method for each band of difficulty. eval writes it if it does not exist."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.search is not None:
            check_choice("search", self.search, METHODS)
        if unused := changed(self, SEARCH_ONLY - ({"budget", *METHODS[self.search]} if self.search else set())):
            where = f"with {self.search}" if self.search else "without search"
            raise InputError(f"{', '.join(unused)} cannot be used {where}")
        if self.search is None:
            return
        check_range(self, "budget branching lookahead_steps attempts", 1)
        check_range(self, "budget", 2 if self.search == "optimal" else 1, 4096)
        check_range(self, "chains", 1, self.budget)
        check_range(self, "remask_share", 0, 1, above=True)
        check_choice("step", self.step, ["line", "block"])
        check_choice("choose", self.choice, ["majority", "best", "weighted", "last"])
        if refused := changed(self, ["num_samples", "mbr", *([] if self.is_parallel else ["draft", "revision"])]):
            raise InputError(f"{refused[0]} cannot be used with {self.search}")
        unscored = (self.search == "majority" or self.is_chained) and self.choice in ("majority", "last")
        if self.verifier is None and not unscored:
            raise InputError(f"{self.search} needs a verifier to score candidates; train one with --objective prm")
        if self.verifier is not None and unscored:
            raise InputError(f"verifier has no effect on {self.search} when choose is {self.choice}")
        if self.temperature == 0 and self.budget > 1 and not self.is_chained:
            raise InputError(f"{self.search} needs varied candidates, so temperature must be above 0")

    @property
    def is_parallel(self) -> bool:
        return self.search in ("majority", "best_of_n", "weighted")

    @property
    def is_chained(self) -> bool:
        return self.search in ("critique", "revise", "remask")

    @property
    def choice(self) -> str:
        weighted = self.verifier is not None or self.search == "weighted"
        return self.choose or _CHOICES.get(self.search or "", "weighted" if weighted else "majority")

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields of `SamplingOptions`."""
        values = {field.name: getattr(self, field.name) for field in fields(SamplingOptions)}
        return values | ({"temperature": 1.0} if self.search and self.temperature is None else {})

    def searching(self, changes: dict[str, Any]) -> "SearchOptions":
        """These options without those of a subclass, and with `changes`."""
        own = {field.name: getattr(self, field.name) for field in fields(SearchOptions) if field.name != "task"}
        return SearchOptions(**own | changes)

    def check_task(self) -> None:
        """For commands in which `task` serves only the vote."""
        if self.task is not None:
            check_choice("task", self.task, TASKS)
            if self.search is None:
                raise InputError("task cannot be used without search")

"""What a task is: problems, and one way to read and check an answer."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Problem:
    prompt: str | Sequence[int] | Sequence[Mapping[str, str]]
    answer: str | None = None
    """The reference, which may be a whole worked solution."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """Every field of the row that it came from."""
    place: str = field(default="", compare=False)
    """Where that row is."""


@dataclass(frozen=True)
class Task:
    """Rewards, evaluation and search all read a completion through one of these."""

    extract: Callable[[str], str | None]
    """A completion's final answer, or None if it gives none."""
    matches: Callable[[Problem, str], bool]
    """Whether an extracted answer solves the problem."""
    check_problem: Callable[[Problem], None]
    """Raises `InputError` for a problem that no answer could solve."""
    pose: Callable[[dict[str, Any]], list[dict[str, Any]]] = lambda row: [row]
    """From a row in a publisher's own format to a row with a prompt for each problem in it."""
    columns: tuple[str, ...] = ()
    """For such a format, column names by which its header is known."""
    stop: tuple[str, ...] = ()
    """Strings that end a completion, unless it is a chat's."""
    new_tokens: int | None = None
    """What evaluation allows a completion by default."""
    runs_code: bool = False

    def is_right(self, problem: Problem, completion: str) -> bool:
        return (answer := self.extract(completion)) is not None and self.matches(problem, answer)


Drawn = tuple[Hashable, dict[str, Any]]
"""What makes a generated problem the same as another, and its row, with a worked solution as the completion."""

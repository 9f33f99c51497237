"""Rewards: a task's check, a format, and a user's own functions."""

import importlib
import math
import numbers
import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from diffusionlm.errors import InputError
from diffusionlm.tasks.base import Problem, Task

Reward = Callable[[Problem, str], float]


def think_format(problem: Problem, completion: str) -> float:
    """1 for thinking in one pair of `<think>` tags, and then an answer."""
    parts = re.split("(</?think>)", completion)
    return float(
        parts[1::2] == ["<think>", "</think>"] and [bool(p.strip()) for p in parts[::2]] == [False, True, True]
    )


def find_reward(name: str | Reward) -> Reward:
    """`think`, or a function as `FILE.py:NAME` or `MODULE:NAME`."""
    if callable(name) or name == "think":
        return name if callable(name) else think_format
    place, _, function = name.rpartition(":")
    try:
        found = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except (OSError, ImportError, ValueError) as error:
        raise InputError(f"reward must be think, FILE.py:FUNCTION or MODULE:FUNCTION; {name}: {error}") from error
    if not callable(found.get(function)):
        raise InputError(f"reward: {place} has no function {function}")
    return found[function]


@dataclass(frozen=True)
class Rewards:
    """1 for a right answer, if there is a task, plus each other reward times its weight."""

    task: Task | None
    others: Sequence[tuple[Reward, float]]

    def __call__(self, problem: Problem, completion: str) -> tuple[float, bool | None]:
        """The reward, and whether the answer is right."""
        right = self.task.is_right(problem, completion) if self.task else None
        total = float(bool(right))
        for function, weight in self.others:
            value = function(problem, completion)
            if not (isinstance(value, numbers.Real) or hasattr(value, "item")) or not math.isfinite(value):
                raise InputError(f"the reward {getattr(function, '__name__', function)} gave {value!r}, not a number")
            total += weight * float(value)
        return total, right

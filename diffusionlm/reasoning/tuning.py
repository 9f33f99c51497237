"""Equal tuning: the same number of trials for every arm, each a small change to its best settings so far."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from diffusionlm.reasoning.arms import Arm
from diffusionlm.reasoning.trial import Record, Trial

_SEEDS = (1000, 1001)
_SLACK = 1.3  # a trial is given up this far beyond the best one's trajectories


def choices(arm: Arm, study: str) -> dict[str, Sequence[Any]]:
    """The values that each of an arm's settings can take, in order."""
    space: dict[str, Sequence[Any]] = {
        "lr": (0.001, 0.002, 0.004, 0.008, 0.016),
        "weight_decay": (0.0, 0.1, 0.3, 1.0),
        "batch": (64, 128, 256, 512, 1024, 2048),
    }
    if arm.rule != "supervised" and (arm.noise or not arm.samples_actions):
        space["bounded"] = (False, True)
    if arm.has_symbols:
        space |= {"symbols": (8, 16, 32), "entropy": (0.0, 0.03, 0.1), "usage": (0.0, 0.3, 1.0)}
        space["barrier"] = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1)
    if arm.has_symbols and arm.rule == "backpropagation":
        space["temperature"] = (1.0, 2.0, 4.0) if arm.thoughts == "reinmax" else (0.5, 1.0, 2.0, 4.0)
    if arm.has_symbols and arm.is_soft:
        space["annealing"] = (0.25, 0.5, 1.0)
    if arm.thoughts in ("straight_through", "hard_gumbel"):
        space["thoughts"] = ("straight_through", "hard_gumbel")
    if arm.group > 1:
        space["group"] = (2, 4, 8, 16)
        space |= {"beta": (0.03, 0.1, 0.3, 1.0)} if arm.rule == "dpo" else {"scaled": (False, True)}
    if arm.samples_actions:
        space["noise"] = (0.0, 1.0, 2.0) if study == "chain" else (0.1, 0.2, 0.3, 0.5, 0.8)
    return space


def tune(first: Trial, trials: int, result: Callable[[Trial], Record | None]) -> Arm | Trial:
    """The best settings; or else the next trial that has no `result` yet.

    Settings are ranked by the mean trajectories that two seeds take to reach the goal. A run that falls short counts
    as its budget, and more the lower its validation score. The second seed is spared if the first is clearly worse.
    """
    rng, best, least, tried = random.Random(first.name), first.arm, math.inf, set[Arm]()
    for number in range(trials):
        arm = best
        while arm in tried:
            arm = _changed(arm, choices(arm, first.condition.study), rng)
        tried.add(arm)
        costs, cutoff = list[float](), int(min(first.budget, _SLACK * least))
        for seed in _SEEDS:
            trial = replace(first, arm=arm, seed=seed + number * len(_SEEDS), cutoff=cutoff)
            if (record := result(trial)) is None:
                return trial
            costs.append(record["trajectories_to_goal"] or first.budget * (2 - record["score"]))
            if costs[0] > least * (_SLACK if least < first.budget else 1):
                break
        if (cost := sum(costs) / len(costs)) < least:
            best, least = arm, cost
    return best


def _changed(arm: Arm, space: dict[str, Sequence[Any]], rng: random.Random) -> Arm:
    """Two settings each move to a neighbouring value."""
    changes = {}
    for name in rng.sample(sorted(space), 2):
        values = space[name]
        index = values.index(getattr(arm, name))
        changes[name] = rng.choice([*values[max(0, index - 1) : index], *values[index + 1 : index + 2]])
    return replace(arm, **changes)

"""The compute-optimal plan: a method for each band of difficulty, chosen on validation problems."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diffusionlm.errors import InputError, at
from diffusionlm.files import read_json
from diffusionlm.searching.options import METHODS

Strategy = dict[str, Any]
"""`search`, and that method's options."""
_BANDS, _LEAST_IN_BAND = 5, 40
_SETTINGS = {"search"}.union(*METHODS.values()) - METHODS["optimal"]


def probes(budget: int) -> int:
    """The part of the budget that measures a problem's ease, as those samples' mean score. They stay candidates."""
    return max(1, min(budget // 4, 8))


def strategies(family: str, budget: int, revising: bool, stepwise: bool) -> list[Strategy]:
    """What a plan chooses among, for the budget that the probes leave."""
    found: list[Strategy] = [{"search": "weighted"}, {"search": "best_of_n"}]
    if stepwise and budget > 1:
        found += [{"search": "beam", "branching": m} for m in (2, 4)] + [{"search": "lookahead"}]
    for method in ["revise"] * revising + ["remask"] * (family != "ar"):
        found += [{"search": method, "chains": chains} for chains in sorted({1, max(1, round(budget**0.5))})]
    return found


@dataclass(frozen=True)
class Plan:
    budget: int
    edges: list[float]
    """The ease at which each band but the hardest begins."""
    bands: list[Strategy]

    def band(self, ease: float) -> int:
        return bisect.bisect_right(self.edges, ease)

    @staticmethod
    def fit(budget: int, ease: Sequence[float], tried: list[Strategy], right: np.ndarray, flops: np.ndarray) -> "Plan":
        """`right` and `flops` are [strategies, problems]. Bands are equally full, and a tie goes to the cheaper."""
        count = max(1, min(_BANDS, len(ease) // _LEAST_IN_BAND))
        edges = sorted({edge for edge in np.quantile(ease, np.arange(1, count) / count).tolist() if edge > min(ease)})
        band = np.searchsorted(edges, ease, "right")
        best = [np.lexsort((flops[:, band == b].sum(1), -right[:, band == b].sum(1)))[0] for b in range(len(edges) + 1)]
        return Plan(budget, edges, [tried[n] for n in best])

    @staticmethod
    def read(path: Path, budget: int) -> "Plan":
        settings = read_json(path)
        with at(path):
            try:
                plan = Plan(**settings)
                valid = len(plan.bands) == len(plan.edges) + 1 and plan.edges == sorted(map(float, plan.edges))
                valid &= all(
                    band.keys() <= _SETTINGS and band["search"] in METHODS.keys() - {"optimal"} for band in plan.bands
                )
            except (TypeError, ValueError, KeyError, AttributeError):
                valid = False
            if not valid:
                raise InputError("a plan has a budget, rising edges, and a band with its search for each gap in those")
            if plan.budget != budget:
                raise InputError(f"it was made for a budget of {plan.budget}, not {budget}")
        return plan

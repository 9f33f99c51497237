"""A measured value and its standard error."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Metric:
    task: str
    metric: str
    value: float
    stderr: float | None
    """None when there is a single observation."""
    count: int


def ratio(totals: ArrayLike, counts: ArrayLike) -> tuple[float, float | None]:
    """sum(totals) / sum(counts), and its standard error over independent (total, count) pairs."""
    totals, counts = np.broadcast_arrays(np.asarray(totals, float), np.asarray(counts, float))
    value = totals.sum() / counts.sum()
    if len(totals) < 2:
        return float(value), None
    return float(value), float((totals - value * counts).std(ddof=1) * math.sqrt(len(totals)) / counts.sum())


def perplexity_of(log_likelihoods: ArrayLike, tokens: ArrayLike) -> tuple[float, float | None]:
    mean, stderr = ratio(log_likelihoods, tokens)
    return math.exp(-mean), None if stderr is None else math.exp(-mean) * stderr

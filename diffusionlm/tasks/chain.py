"""The chain task: follow one of five points through k even permutations.

The even permutations of five points are the smallest group that is not solvable, so no known circuit of fixed depth
composes them. Each is drawn uniformly, so the end is independent of any part of the chain that leaves a link out.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

POINTS, LONGEST = 5, 8
PERMUTATIONS = np.array(
    [p for p in itertools.permutations(range(POINTS)) if sum(a > b for a, b in itertools.combinations(p, 2)) % 2 == 0]
)
BLANK = len(PERMUTATIONS)
"""Stands for a link where a chain has none."""


@dataclass(frozen=True)
class Chains:
    """The longest first."""

    links: NDArray[np.int64]
    """[rows, most links]: indices of permutations, and then blanks."""
    points: NDArray[np.int64]
    """[rows, most links + 1]: the start, and where the point is after each link."""

    def __len__(self) -> int:
        return len(self.links)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return (self.links != BLANK).sum(1)

    @property
    def ends(self) -> NDArray[np.int64]:
        return self.points[:, -1]

    def repeat(self, count: int) -> "Chains":
        return Chains(self.links.repeat(count, 0), self.points.repeat(count, 0))


def draw_chains(rng: np.random.Generator, rows: int, shortest: int = 1, longest: int = LONGEST) -> Chains:
    lengths = np.sort(rng.integers(shortest, longest + 1, rows))[::-1]
    links = np.where(np.arange(lengths[0]) < lengths[:, None], rng.integers(BLANK, size=(rows, lengths[0])), BLANK)
    moves = np.vstack([PERMUTATIONS, np.arange(POINTS)])
    points = itertools.accumulate(
        links.T, lambda point, link: moves[link, point], initial=rng.integers(POINTS, size=rows)
    )
    return Chains(links, np.stack(list(points), 1))

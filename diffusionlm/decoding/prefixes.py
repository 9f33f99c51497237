"""Reading the beginning that prompts share only once."""

from collections.abc import Iterable
from typing import NamedTuple

from diffusionlm.decoding.canvas import Canvas
from diffusionlm.decoding.row import Row

_CHUNK = 16  # prompts are compared this many tokens at a time
_LEAST = 8  # fewer shared tokens are cheaper to read again


class Wave(NamedTuple):
    """Rows that can run together, once the earlier waves have."""

    start: int
    end: int
    loans: list[tuple[int, int, int]]
    """Keys to copy first: from this row, to that one, for so many positions."""


def lenders_first(rows: Iterable[Row]) -> list[Row]:
    """One row of each prompt, and then the others, so that they take two waves and not one for each prompt."""
    firsts, others = dict[tuple[int, ...], Row](), []
    for row in rows:
        if firsts.setdefault(tuple(row.tokens[: row.start]), row) is not row:
            others.append(row)
    return [*firsts.values(), *others]


def share_prefixes(canvas: Canvas, rows: list[Row]) -> list[Wave]:
    """Split the rows so that one that has not begun runs after the row whose keys it borrows.

    Only keys that do not depend on the answer are lent: for ar the prompt's, and for block its whole blocks'.
    """
    if not canvas.options.cache or all(row.passes for row in rows):
        return [Wave(0, len(rows), [])]
    family, waves = canvas.family, [Wave(0, len(rows), [])]
    owners: dict[tuple[int, tuple[int, ...]], tuple[int, int]] = {}  # a trie: each node's number and first row
    for i, row in enumerate(rows):
        node, lender, common = -1, i, 0
        for start in range(0, row.start, _CHUNK):
            end = min(start + _CHUNK, row.start)
            node, owner = owners.setdefault((node, tuple(row.tokens[start:end])), (len(owners), i))
            if owner != i:
                lender, common = owner, end
        if not row.passes and (length := family.reusable(common, row.start)) >= row.cached + _LEAST:
            if lender >= waves[-1].start and not rows[lender].passes:
                waves[-1:] = waves[-1]._replace(end=i), Wave(i, len(rows), [])
            waves[-1].loans.append((lender, i, length))
    return waves

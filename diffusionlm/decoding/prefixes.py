"""Reading the beginning that prompts share only once."""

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


def share_prefixes(canvas: Canvas, rows: list[Row]) -> list[Wave]:
    """Reorder the last rows, which have not begun, so that each comes after the row whose keys it borrows.

    Only keys that do not depend on the answer are lent: for ar the prompt's, and for block its whole blocks'.
    """
    family, new = canvas.family, len(rows)
    while new and not rows[new - 1].passes:
        new -= 1
    if new == len(rows) or not canvas.options.cache:
        return [Wave(0, len(rows), [])]
    owners: dict[tuple[int, tuple[int, ...]], tuple[int, int]] = {}  # a trie: each node's number and first row
    depths, loans = [0] * len(rows), {}
    for i, row in enumerate(rows):
        node, lender, common = -1, i, 0
        for start in range(0, row.start, _CHUNK):
            end = min(start + _CHUNK, row.start)
            node, owner = owners.setdefault((node, tuple(row.tokens[start:end])), (len(owners), i))
            if owner != i:
                lender, common = owner, end
        if i >= new and (length := min(family.final_end(common), row.start - family.shift)) >= _LEAST:
            depths[i], loans[i] = depths[lender] + (lender >= new), (lender, length)
    order = sorted(range(len(rows)), key=depths.__getitem__)
    place = {i: n for n, i in enumerate(order)}
    rows[:] = [rows[i] for i in order]
    waves = [[i for i in order if depths[i] == depth] for depth in range(max(depths) + 1)]
    return [
        Wave(place[w[0]], place[w[-1]] + 1, [(place[loans[i][0]], place[i], loans[i][1]) for i in w if i in loans])
        for w in waves
    ]

"""Sudoku on a 4 x 4 grid, written row by row with 0 for a blank. Any valid filling is right."""

import functools
import itertools
import random
import re
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.tasks.answers import marked_answer, response
from diffusionlm.tasks.base import Drawn, Problem, Task


@functools.cache
def _grids() -> list[str]:
    """All 288."""
    lines = ["".join(line) for line in itertools.permutations("1234")]
    halves = [a + b for a in lines for b in lines if len({*a[:2], *b[:2]}) == 4]
    return [grid for a in halves for b in halves if all(len(set((grid := a + b)[c::4])) == 4 for c in range(4))]


@functools.cache
def _with_digit(cell: int, digit: str) -> frozenset[str]:
    return frozenset(grid for grid in _grids() if digit in ("0", grid[cell]))


def _fillings(puzzle: str) -> frozenset[str]:
    return frozenset.intersection(*sorted(map(_with_digit, range(16), puzzle), key=len))


def draw_sudoku(rng: random.Random, blanks: int = 8) -> Drawn:
    """A puzzle with one solution, which is worked a row to a line."""
    if not 1 <= blanks <= 12:
        raise InputError("sudoku takes 1 to 12 blanks")
    while True:
        grid, hidden = rng.choice(_grids()), rng.sample(range(16), blanks)
        puzzle = "".join("0" if cell in hidden else digit for cell, digit in enumerate(grid))
        if len(_fillings(puzzle)) == 1:
            return puzzle, _pose({"puzzle": puzzle, "completion": _rows(grid), "answer": grid})


def _rows(grid: str) -> str:
    return "\n".join(grid[start : start + 4] for start in range(0, 16, 4))


def _pose(row: dict[str, Any]) -> dict[str, Any]:
    puzzle = "".join(str(row.get("puzzle")).split())
    if not re.fullmatch("[0-4]{1,16}", puzzle):
        raise InputError("it needs a puzzle of 16 digits from 0 to 4")
    puzzle = puzzle.zfill(16)  # a number has lost its leading blanks
    return {"prompt": f"Sudoku:\n{_rows(puzzle)}\nSolution:\n"} | row | {"puzzle": puzzle}


def _check(problem: Problem) -> None:
    if not _fillings(problem.row["puzzle"]):
        raise InputError("its puzzle has no solution")


def _grid(text: str) -> str | None:
    """The 16 digits of the marked answer, or else the last 16."""
    text = response(text)
    marked, digits = (re.sub("[^0-9]", "", part) for part in (marked_answer(text) or "", text))
    return marked if len(marked) == 16 else digits[-16:] if len(digits) >= 16 else None


SUDOKU = Task(
    _grid, lambda problem, grid: grid in _fillings(problem.row["puzzle"]), _check, lambda row: [_pose(row)], ("puzzle",)
)

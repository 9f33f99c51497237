"""ARC-AGI: from a few pairs of grids, find the rule and apply it. Every cell of the answer must be right."""

import json
import re
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.tasks.base import Problem, Task

_LIST = r"\[\s*+(?:\[[\d\s,]*+\][\s,]*+)++\]"
_LINE = r"[ \t]*+\d[\d \t,|]*+[.`]*+[ \t]*+$"
_GRID = re.compile(rf"{_LIST}|^{_LINE}(?:\n{_LINE})*+", re.MULTILINE | re.ASCII)
_NEXT_INPUT = "\nInput:"


def _grid(text: str) -> str | None:
    """The last grid, given as lines of digits or as nested lists, in the one way that prompts write it."""
    text = re.sub(r"</?answer>|(?i:output|answer):", "\n", text.split("</think>", 1)[-1].replace("\r", ""))
    first = _GRID.search(text)
    if not first:
        return None
    grids = _GRID.findall(text[: first.end()] + text[first.end() :].partition(_NEXT_INPUT)[0])
    last = max(reversed(grids), key=lambda grid: len(re.findall(r"\d", grid)) > 1)  # a lone digit, if nothing else
    rows = (re.findall("[0-9]", row) for row in last.split("]" if "[" in last else "\n"))
    return "\n".join(" ".join(row) for row in rows if row) or None


def _written(grid: Any) -> str:
    text = grid if isinstance(grid, str) else json.dumps(grid)
    found = _grid(text) if isinstance(grid, str) or not re.search(r"\d\d", text) else None
    if found is None or len({*map(len, found.splitlines())}) > 1:
        raise InputError("a grid must be rows of one length, of digits from 0 to 9")
    return found


def _pose(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A problem for each test input. A row that was posed before, or is a prediction's, has only its answer."""
    if "test" not in row:
        return [row | {"answer": _written(row.get("answer", row.get("output")))}]
    try:
        shown = "".join(
            f"Input:\n{_written(pair['input'])}\nOutput:\n{_written(pair['output'])}\n\n"
            for pair in row.get("train", [])
        )
        return [
            {"prompt": f"{shown}Input:\n{_written(pair['input'])}\nOutput:\n", "answer": _written(pair["output"])}
            for pair in row["test"]
        ]
    except (KeyError, TypeError) as error:
        raise InputError("train and test must be lists of pairs, each with an input and an output") from error


def _matches(problem: Problem, grid: str) -> bool:
    return grid == problem.row["answer"]


ARC_AGI = Task(_grid, _matches, lambda problem: None, _pose, ("test", "output"), (_NEXT_INPUT,), new_tokens=2048)

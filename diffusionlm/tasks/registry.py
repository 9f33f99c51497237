"""Tasks by name, and the generated data sets."""

import inspect
import random
import zlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.options import check_choice
from diffusionlm.tasks.arc import ARC_AGI
from diffusionlm.tasks.base import Drawn, Task
from diffusionlm.tasks.countdown import COUNTDOWN, draw_countdown
from diffusionlm.tasks.maths import MATH, NUMBER, draw_arithmetic
from diffusionlm.tasks.sudoku import SUDOKU, draw_sudoku

TASKS: dict[str, Task] = {
    "arithmetic": NUMBER,
    "countdown": COUNTDOWN,
    "sudoku": SUDOKU,
    "gsm8k": replace(NUMBER, new_tokens=256),
    "math": MATH,
    "arc_agi": ARC_AGI,
}
GENERATORS: dict[str, Callable[..., Drawn]] = {
    "arithmetic": draw_arithmetic,
    "countdown": draw_countdown,
    "sudoku": draw_sudoku,
}
_SPLITS = ["test", "validation", *["train"] * 8]
_PATIENCE = 2000  # draws in a row with nothing new, after which a small space counts as used up


def generated_rows(name: str, description: str, split: str) -> list[dict[str, Any]]:
    """Distinct rows, for a description such as `test,digits=3,rows=500`. `split` is the default.

    A problem's split follows from its hash, so the splits are disjoint whatever the settings. Fewer rows are the
    first of more.
    """
    draw, settings = GENERATORS[name], {}
    for part in filter(None, description.split(",")):
        setting, equals, value = part.partition("=")
        if not equals:
            check_choice(f"the split of {name}", split := part, _SPLITS[2::-1])
            continue
        check_choice(f"a setting of {name}", setting, ["rows", *list(inspect.signature(draw).parameters)[1:]])
        if not value.isdecimal() or not int(value):
            raise InputError(f"{name}: {setting} must be a whole number above 0, not {value!r}")
        settings[setting] = int(value)
    count = settings.pop("rows", 50_000 if split == "train" else 1000)
    rng, rows, idle = random.Random(0), dict[Hashable, dict[str, Any]](), 0
    while len(rows) < count and idle < _PATIENCE:
        key, row = draw(rng, **settings)
        idle += 1
        if key not in rows and _SPLITS[zlib.crc32(repr(key).encode()) % len(_SPLITS)] == split:
            rows[key], idle = row, 0
    return list(rows.values())

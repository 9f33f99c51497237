"""Countdown: reach a target with + - * /, using each given number once."""

import ast
import operator
import random
import re
from fractions import Fraction
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.tasks.answers import marked_answer, response
from diffusionlm.tasks.base import Drawn, Problem, Task

_SIGNS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_NODES: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_SPELLINGS = {
    r"\\times|\\cdot|\u00d7|(?<=[\d )])x(?=[\d (])": "*",
    r"\\div|\u00f7": "/",
    r"\u2212": "-",
    r"\\left|\\right": "",
}
_LARGEST_TARGET = 100


def draw_countdown(rng: random.Random, numbers: int = 3, largest: int = 100) -> Drawn:
    if not (2 <= numbers <= 6 and 2 <= largest <= 1000):
        raise InputError("countdown takes 2 to 6 numbers, and a largest of 2 to 1000")
    while True:
        given = rng.choices(range(1, largest + 1), k=numbers)
        first, *rest = given
        value, expression, lines = first, str(first), []
        for number in rest:
            sign = rng.choice("+-*/")
            if (result := _SIGNS[sign](value, number)) % 1 or result <= 0:
                break
            lines.append(f"{value}{sign}{number}={int(result)}\n")
            value, expression = int(result), f"({expression}{sign}{number})"
        if len(lines) == len(rest) and value <= _LARGEST_TARGET:
            rng.shuffle(given)
            row = {"nums": given, "target": value, "completion": f"{''.join(lines)}#### {expression[1:-1]}"}
            return (*sorted(given), value), _pose(row)


def _pose(row: dict[str, Any]) -> dict[str, Any]:
    """From `nums` and `target`, or d1's `input` and `output`."""
    given, target = row.get("nums", row.get("input")), str(row.get("target", row.get("output")))
    whole = re.compile(r"(-?\d+)(?:\.0+)?")
    found = [whole.fullmatch(part) for part in [*re.findall(r"[^\s,;()\[\]'\"]+", str(given)), target.strip()]]
    if len(found) < 2 or not all(found):
        raise InputError("it needs whole numbers in nums and target, or in input and output")
    *numbers, goal = (int(number[1]) for number in found if number)
    prompt = f"Make {goal} from {', '.join(map(str, numbers))} with + - * /, using each once.\n"
    return {"prompt": prompt} | row | {"nums": numbers, "target": goal}


def _expression(text: str) -> str | None:
    """The longest in the marked answer, or else in the last line."""
    text = response(text)
    line = marked_answer(text) or text.strip().rpartition("\n")[2]
    for spelling, sign in _SPELLINGS.items():
        line = re.sub(spelling, sign, line)
    found = max(map(str.strip, re.findall(r"[\d(][\d ()+*/-]*", line, re.ASCII)), key=len, default="")
    return found if 0 < len(found) <= 200 else None


def _solves(problem: Problem, expression: str) -> bool:
    used: list[int] = []

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.BinOp) and type(node.op) in _NODES:
            return _SIGNS[_NODES[type(node.op)]](value(node.left), value(node.right))
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            used.append(node.value)
            return Fraction(node.value)
        raise SyntaxError

    try:
        result = value(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        return False
    return result == problem.row["target"] and sorted(used) == sorted(problem.row["nums"])


COUNTDOWN = Task(_expression, _solves, lambda problem: None, lambda row: [_pose(row)], ("nums", "input"))

"""Questions whose answer is a number (GSM8K, generated arithmetic) or any mathematical expression."""

import functools
import random
import re
import threading
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.tasks.answers import final_number, is_ambiguous, marked_answer, response
from diffusionlm.tasks.base import Drawn, Problem, Task

_LONGEST_EXPRESSION = 500
_SECONDS = 5
_PIECE = re.compile(r"(?<!\\)\$((?:\\.|[^$\\\n])+)\$(?!\d)")  # a price, as in $5 and $6, is none


def draw_arithmetic(rng: random.Random, digits: int = 2, terms: int = 3) -> Drawn:
    """Additions and subtractions, worked one to a line. No running total is negative."""
    if not (1 <= digits <= 100 and 2 <= terms <= 100):
        raise InputError("arithmetic takes 1 to 100 digits and 2 to 100 terms")
    total = rng.randrange(10**digits)
    question, lines = str(total), []
    for _ in range(terms - 1):
        term = rng.randrange(10**digits)
        term = -term if term <= total and rng.random() < 0.5 else term
        lines.append(f"{total}{term:+}={total + term}\n")
        question, total = f"{question}{term:+}", total + term
    return question, {"prompt": f"{question}=?\n", "completion": f"{''.join(lines)}#### {total}", "answer": str(total)}


def _check_number(problem: Problem) -> None:
    if final_number(problem.answer or "") is None:
        raise InputError("it has no answer that is a number")
    if is_ambiguous(problem.answer or ""):
        raise InputError(f"its answer, {problem.answer}, is not one number; write it as in 1250.5")


def _expression(text: str) -> str | None:
    """The marked answer's first piece of mathematics; or else the last piece, or number, in the text."""
    text = response(text)
    if (marked := marked_answer(text)) is not None:
        return next(iter(_PIECE.findall(marked)), marked.strip("$"))
    *earlier, after = _PIECE.split(text)
    return final_number(after) or (earlier[-1] if earlier else None)


def _equivalent(problem: Problem, answer: str) -> bool:
    reference = response(problem.answer or "")
    reference = (marked_answer(reference) or reference).strip().strip("$")
    return answer == reference or _verify(reference, answer)


@functools.lru_cache(maxsize=2**16)
def _verify(reference: str, answer: str) -> bool:
    """Only as LaTeX: math-verify would hand plain expressions to SymPy's parser, which evaluates them."""
    library = _math_verify()
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None  # its clock is a signal
    gold, found = (
        library.parse(rf"\boxed{{{text}}}", [library.LatexExtractionConfig()], parsing_timeout=seconds)
        for text in (reference, answer if len(answer) <= _LONGEST_EXPRESSION else "")
    )
    return bool(library.verify(gold, found, timeout_seconds=seconds))


def _check_expression(problem: Problem) -> None:
    _math_verify()
    if not (problem.answer or "").strip():
        raise InputError("it has no answer")


def _math_verify() -> Any:
    try:
        import math_verify
    except ImportError as error:
        raise InputError("the math task needs math-verify, which the math extra installs") from error
    return math_verify


NUMBER = Task(final_number, lambda problem, answer: answer == final_number(problem.answer or ""), _check_number)
MATH = Task(_expression, _equivalent, _check_expression, new_tokens=1024)

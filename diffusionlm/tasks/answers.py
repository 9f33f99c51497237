"""Finding the final answer in a model's text. It is parsed, and never run."""

import functools
import re
from decimal import Decimal

_NEXT_QUESTION = re.compile(r"\n[^\w\n]{0,8}(?:question|problem|exercise|q) ?\d*\W{0,2}:", re.IGNORECASE)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# A label that a sentence or a heading follows opens the working, and does not mark the answer.
_MARK = re.compile(
    r"(?:(?:####|^A:|answer:)\s*+(?![a-z]{2}|I |\d+\. +[a-z])|answer is\b:?+\s*+)(.+?)(?=\.?[ \t]*$|\. )",
    re.IGNORECASE | re.MULTILINE,
)
_DELIMITER = re.compile(r"\$\$\s{0,8}(.{1,1000}?)\s{0,8}\$\$|\\[\[(]\s{0,8}(.{1,1000}?)\s{0,8}\\[\])]", re.DOTALL)
_DECORATION = re.compile(r"(?<![\d)])\*\*|\*\*(?![\d(])|\\[,!]")
# A minus after a word, digit or bracket subtracts; a comma separates thousands only before three digits.
_NUMBER = re.compile(
    r"((?<![\w)%])[-\u2212])?\\?[$\u00a3\u20ac]?"
    r"((?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][+-]?\d\d?(?!\d))?)(/[1-9]\d*)?",
    re.ASCII,
)


def response(text: str) -> str:
    """Without the thinking, or any question that the model went on to ask itself; with `$` around all mathematics."""
    text = text.split("</think>", 1)[-1]
    answered = re.search(r"\d|\\boxed|</answer>", text)
    asked = answered and _NEXT_QUESTION.search(text, answered.end())
    text = _DECORATION.sub("", text[: asked.start()] if asked else text)
    return _DELIMITER.sub(lambda found: f"${' '.join((found[1] or found[2]).split())}$", text)


def marked_answer(text: str) -> str | None:
    """The last answer in tags or a box; or else after `####`, `Answer:` or `the answer is`, to its sentence's end."""
    if tagged := _TAGGED.findall(text):
        return _boxed(tagged[-1]) or tagged[-1].strip()
    return _boxed(text) or next(reversed(_MARK.findall(text)), None)


@functools.lru_cache(maxsize=2**14)  # a reference is read for each of its samples
def final_number(text: str) -> str | None:
    """The first number of the marked answer, after any `=`; or else the last number. Equal numbers are equal text."""
    text = response(text).replace("{,}", ",")
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    found = _NUMBER.findall((marked_answer(text) or "").rpartition("=")[2])[:1] or _NUMBER.findall(text)[-1:]
    if not found:
        return None
    [(minus, digits, divisor)] = found
    value = Decimal(digits.replace(",", ""))
    number = format(value / Decimal(divisor[1:]) if divisor else value, "f")
    number = number.rstrip("0").rstrip(".") if "." in number else number
    return f"-{number}" if minus and number != "0" else number


def is_ambiguous(reference: str) -> bool:
    """Whether a bare answer reads as several numbers, as 1 250,5 does."""
    return not re.search(r"[A-Za-z]{2}|[#=\n]", reference.strip()) and len(_NUMBER.findall(reference)) > 1


def _boxed(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip()
    return None

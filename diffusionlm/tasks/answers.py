"""Finding the final answer in a model's text. It is parsed, and never run."""

import re
from decimal import Decimal

_NEXT_QUESTION = re.compile(r"\n\W*(?:question|problem|exercise|q) ?\d*\W{0,2}:", re.IGNORECASE)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_MARKS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        r"####[ \t]*([^\sa-z#].*|[a-z]\W.*)",
        r"^(?:A|(?:final )?answer):[ \t]*(\S.*)",
        r"answer is:?[ \t]*(\S.*)",
    )
]
# A minus after a word, digit or bracket subtracts; a comma separates thousands only before three digits.
_NUMBER = re.compile(
    r"((?<![\w)%])[-\u2212])?\\?[$\u00a3\u20ac]?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(/[1-9]\d*)?",
    re.ASCII,
)


def response(text: str) -> str:
    """Without the thinking, and without any question that the model went on to ask itself."""
    text = _NEXT_QUESTION.split(text.lstrip(), 1)[0]
    return text.rpartition("</think>")[2]


def marked_answer(text: str) -> str | None:
    """The last answer in tags or a box, or after `####`, `Answer:` or `the answer is`."""
    if tagged := _TAGGED.findall(text):
        return _boxed(tagged[-1]) or tagged[-1].strip()
    return _boxed(text) or next((found[-1].strip() for mark in _MARKS if (found := mark.findall(text))), None)


def final_line(text: str) -> str | None:
    """The marked answer, or else the last line."""
    text = response(text)
    return marked_answer(text) or text.strip().rpartition("\n")[2] or None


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


def _boxed(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip()
    return None

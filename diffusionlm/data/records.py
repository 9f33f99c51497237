"""What a row means: text to pretrain on, or prompts with their completions."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from diffusionlm.data.options import SourceOptions
from diffusionlm.data.rows import COLUMN_HINT, Row, column_name
from diffusionlm.errors import InputError
from diffusionlm.model.tokenizer import Messages

PAIRS = [
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "response"),
    ("instruction", "output"),
    ("src", "trg"),
]
_CONTEXTS = ("context", "input")  # Dolly's and Alpaca's second halves of an instruction


@dataclass(frozen=True)
class Text:
    """A document, or a piece of one that is too long to hold."""

    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True)
class Pair:
    prompt: str | Messages
    completion: str


Record = Text | Pair | None
"""None stands for a row with nothing to learn from, so that it can be counted."""


def find_columns(names: Collection[str], options: SourceOptions) -> tuple[str, ...] | None:
    """The column of text or messages, or those of prompt and completion."""
    candidates: list[tuple[str, ...]] = [("messages",), *PAIRS, ("text",)]
    if set(names) == {"trg"}:  # beside another column, a misnamed source would be dropped
        candidates.append(("trg",))
    if options.text_column:
        candidates = [(options.text_column,)]
    elif options.prompt_column or options.completion_column:
        candidates = [(options.prompt_column or p, options.completion_column or c) for p, c in PAIRS]
    wanted = (tuple(map(column_name, columns)) for columns in candidates)
    return next((columns for columns in wanted if all(name in names for name in columns)), None)


def records_of(row: Row, options: SourceOptions) -> Iterator[Record]:
    """A conversation gives a pair for each of the assistant's turns, with all that came before as its prompt."""
    place, values = row
    columns = find_columns(values, options)
    if columns is None:
        raise InputError(f"{place}: no usable column among {', '.join(values) or 'none'}; {COLUMN_HINT}")
    first, last = values[columns[0]], values[columns[-1]]
    if columns in (("trg",), ("src", "trg")) and values.get("src") is None and not options.text_column:
        columns, first = ("src", "trg"), ""  # a target with no source, for unconditional generation
        row = place, values | {"src": ""}
    if last is None or first is None:
        yield None
    elif columns == ("messages",):
        yield from _turns(as_messages(first, place), 1)
    elif len(columns) == 1:
        text = as_text(first, place)
        yield Text(text) if text.strip() else None
    elif isinstance(first, list) or (isinstance(last, list) and not is_text_list(last)):
        prompt = as_messages(first, place, "user")
        yield from _turns([*prompt, *as_messages(last, place, "assistant")], len(prompt))
    else:
        for completion in as_texts(last, place):
            yield Pair(prompt_text(row, columns[0]), completion) if completion.strip() else None


def is_text_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def as_texts(value: Any, place: str) -> list[str]:
    """One answer, or several that are all right."""
    return [as_text(item, place) for item in (value if is_text_list(value) else [value])]


def prompt_text(row: Row, column: str) -> str:
    place, values = row
    parts = [values[column], *(values.get(name) for name in _CONTEXTS if column == "instruction")]
    return "\n\n".join(as_text(part, place) for part in parts if part not in (None, ""))


def as_text(value: Any, place: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{place}: expected text, not {type(value).__name__}")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: the text holds half of a surrogate pair") from error
    return text


def as_messages(value: Any, place: str, role: str | None = None) -> Messages:
    """With `role`, plain text is one message from that role; without, it is JSON, as a CSV cell holds it."""
    if role and not isinstance(value, list):
        value = [{"role": role, "content": value}]
    elif isinstance(value, str):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise InputError(f"{place}: messages are not valid JSON: {error.msg}") from error
    if not isinstance(value, list) or not all(
        isinstance(m, dict) and m.get("role") and m.get("content") is not None for m in value
    ):
        raise InputError(f"{place}: messages must be a list of objects with a role and a content")
    return [{"role": as_text(m["role"], place), "content": as_text(m["content"], place)} for m in value]


def _turns(messages: Messages, start: int) -> list[Record]:
    turns = [i for i in range(max(start, 1), len(messages)) if messages[i]["role"].lower() == "assistant"]
    return [Pair(messages[:i], messages[i]["content"]) for i in turns] or [None]

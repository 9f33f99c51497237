"""Prompts to complete: the lines of a text file, or rows with a prompt or messages."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffusionlm.data.records import PAIRS, as_messages, as_texts, find_columns, is_text_list, prompt_text
from diffusionlm.data.rows import Row, column_name
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError, at
from diffusionlm.files import open_text
from diffusionlm.model.tokenizer import Messages
from diffusionlm.tasks.base import Task


@dataclass(frozen=True)
class Question:
    prompt: str | list[int] | Messages
    references: tuple[str, ...] = ()
    """The row's own completions, if it has any."""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False)
    place: str = field(default="", compare=False)


def read_questions(source: Source, task: Task | None = None) -> Iterator[Question]:
    """Blank lines are not prompts. A conversation's last turn, if it is the assistant's, is its answer.

    A task reads rows in its publisher's format too.
    """
    named = source.options.prompt_column
    candidates = [column_name(named)] if named else ["messages", *dict(PAIRS), "text", "problem"]

    def column(names: Collection[str]) -> str | None:
        return next((name for name in candidates if name in names), "trg" if set(names) == {"trg"} else None)

    found, posed = False, set(task.columns if task else ())
    for entry in source.entries(lambda names: column(names) is not None or bool(posed & set(names))):
        if isinstance(entry, Path):
            with open_text(entry) as file:
                questions = [Question(line.removesuffix("\n"), place=str(entry)) for line in file if line.strip()]
        else:
            with at(place := entry[0]):
                rows, questions = task.pose(entry[1]) if task else [entry[1]], []
            for values in rows:
                if not (name := column([name for name, value in values.items() if value is not None])):
                    raise InputError(f"{place}: no {' or '.join(candidates[:2])} among {', '.join(values)}")
                questions.append(replace(_question((place, values), name, source), row=values, place=place))
        found = found or bool(questions)
        yield from questions
    if not found:
        raise InputError(f"{source.name} holds no prompts")


def _question(row: Row, column: str, source: Source) -> Question:
    if column == "trg" and not source.options.prompt_column:  # a target with no source
        row, column = (row[0], row[1] | {"src": ""}), "src"
    place, values = row
    value, pair = values[column], find_columns(values, source.options) or ()
    reference = values[pair[1]] if len(pair) == 2 else None
    if isinstance(reference, dict) or (
        isinstance(reference, list) and not all(isinstance(x, str | dict) for x in reference)
    ):
        reference = None  # structured, for a user's own reward to read from the row
    elif isinstance(reference, list) and reference and not is_text_list(reference):
        reference = as_messages(reference, place)[-1]["content"]
    answer = () if reference in (None, []) else tuple(as_texts(reference, place))
    if column != "messages" and not isinstance(value, list):
        return Question(prompt_text(row, column), answer)
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        return Question(value, answer)
    messages = as_messages(value, place)
    if len(messages) > 1 and messages[-1]["role"].lower() == "assistant":
        return Question(messages[:-1], (messages[-1]["content"],))
    return Question(messages, answer)

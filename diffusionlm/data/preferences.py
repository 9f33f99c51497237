"""Preference rows in TRL's formats: `chosen` and `rejected`, as text or messages, with the prompt given or implied."""

import itertools
import logging
import re
from pathlib import Path
from typing import NamedTuple

from diffusionlm.data.records import as_messages, as_text, prompt_text
from diffusionlm.data.rows import Row, column_name
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.model.tokenizer import Messages

log = logging.getLogger(__name__)

_UNFINISHED_WORD = re.compile(r"\b\w{1,40}\Z")
_ANSWERS = ("chosen", "rejected")
_PROMPTS = ("prompt", "question", "instruction", "input")


class Preference(NamedTuple):
    prompt: str | Messages
    chosen: str
    rejected: str


def read_preferences(source: Source) -> list[Preference]:
    found, named = [], source.options.prompt_column
    prompts = [column_name(named)] if named else _PROMPTS
    for entry in source.entries(lambda names: set(_ANSWERS) <= set(names)):
        if isinstance(entry, Path):
            raise InputError(f"{entry} is plain text; dpo needs rows with chosen and rejected")
        if missing := [name for name in (*_ANSWERS, *(prompts if named else ())) if name not in entry[1]]:
            raise InputError(f"{entry[0]}: no {' or '.join(missing)} among {', '.join(entry[1])}")
        found.append(_preference(entry, next((name for name in prompts if entry[1].get(name) is not None), None)))
    kept = [row for row in found if row and row.chosen != row.rejected]
    if not kept:
        raise InputError(f"{source.name} holds no row whose chosen and rejected differ")
    if len(kept) < len(found):
        log.warning("%s: skipped %d rows whose answers are missing or the same", source.name, len(found) - len(kept))
    return kept


def _preference(row: Row, column: str | None) -> Preference | None:
    place, values = row
    prompt, answers = values[column] if column else None, [values[name] for name in _ANSWERS]
    if any(answer in (None, "", []) for answer in answers):
        return None
    if not any(isinstance(value, list) for value in (prompt, *answers)):
        chosen, rejected = (as_text(answer, place) for answer in answers)
        if prompt is not None:
            return Preference(prompt_text(row, column or ""), chosen, rejected)
        # The shared beginning, up to a word's edge, so that both halves are tokenised as the whole would be.
        same = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, chosen, rejected)))
        shared = len(_UNFINISHED_WORD.sub("", chosen[:same]).removesuffix(" "))
        return Preference(chosen[:shared], chosen[shared:], rejected[shared:])
    first, second = (as_messages(answer, place, "assistant") for answer in answers)
    if first[:-1] != second[:-1] or any(turns[-1]["role"].lower() != "assistant" for turns in (first, second)):
        raise InputError(f"{place}: chosen and rejected must differ only in their last message, the assistant's")
    if len(first) == 1 and prompt is None:
        raise InputError(f"{place}: there is no prompt, and no message before the answers")
    # Whole conversations hold their own prompt, which some data sets repeat as text.
    given = as_messages(prompt, place, "user") if len(first) == 1 or isinstance(prompt, list) else []
    earlier = first[:-1] if first[: len(given)] == given else [*given, *first[:-1]]
    return Preference(earlier, first[-1]["content"], second[-1]["content"])

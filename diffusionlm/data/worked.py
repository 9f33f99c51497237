"""Prompts with answers, and the steps that lead to them."""

import contextlib
import json
import logging
from collections.abc import Sequence
from typing import NamedTuple

from diffusionlm.data.prompts import Question, read_questions
from diffusionlm.data.records import as_text
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.model.tokenizer import Messages

log = logging.getLogger(__name__)


class Worked(NamedTuple):
    prompt: str | list[int] | Messages
    steps: Sequence[str]
    answer: str

    def after(self, dropped: int) -> str:
        """The solution without its first steps."""
        return "\n".join([*self.steps[dropped:], self.answer])


def read_worked(source: Source, with_steps: bool) -> list[Worked]:
    """Steps are a `steps` column, as a list or as lines; or else every line of the answer but the last."""
    rows, unanswered = [], 0
    for question in read_questions(source):
        answers = [answer for answer in question.references if answer.strip()]
        rows += [_split(question, text) if with_steps else Worked(question.prompt, (), text) for text in answers]
        unanswered += not answers
    if not rows:
        raise InputError(f"{source.name} holds no prompts with answers; name them with completion_column")
    if unanswered:
        log.warning("%s: skipped %d rows that have no answer", source.name, unanswered)
    return rows


def _split(question: Question, answer: str) -> Worked:
    if (steps := question.row.get("steps")) not in (None, "", []):
        if isinstance(steps, str) and steps.startswith("["):  # a list in a cell
            with contextlib.suppress(ValueError):
                steps = json.loads(steps)
        texts = [as_text(step, question.place) for step in (steps if isinstance(steps, list) else [steps])]
        return Worked(question.prompt, texts if isinstance(steps, list) else _lines(texts[0]), answer)
    *lines, last = _lines(answer)
    return Worked(question.prompt, lines, last)


def _lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]

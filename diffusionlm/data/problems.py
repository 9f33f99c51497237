"""Problems with checkable answers, from any source of prompts."""

from collections.abc import Iterator

from diffusionlm.data.prompts import read_questions
from diffusionlm.data.records import as_text
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError, at
from diffusionlm.tasks.base import Problem, Task

_ANSWERS = ("answer", "ground_truth", "solution")


def read_problems(source: Source, task: Task | None) -> Iterator[Problem]:
    """A short answer is preferred to a worked solution. With a task, each problem must be one that it can check."""
    for question in read_questions(source, task.pose if task else dict):
        named = () if source.options.completion_column else _ANSWERS
        given = (question.row.get(name) for name in named)
        answers = [as_text(x, question.place) for x in given if x not in (None, "") and not isinstance(x, list | dict)]
        problem = Problem(question.prompt, next(iter([*answers, *question.references]), None), question.row)
        with at(question.place):
            if task and task.pose is not dict and not question.row:
                raise InputError("this task needs rows with named fields, not plain text")
            if task:
                task.check_problem(problem)
        yield problem

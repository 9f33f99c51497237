"""Problems with checkable answers, from any source of prompts."""

import itertools
from collections.abc import Iterable, Iterator

from diffusionlm.data.prompts import Question, read_questions
from diffusionlm.data.records import as_text
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError, at
from diffusionlm.tasks.base import Problem, Task

_ANSWERS = ("answer", "ground_truth", "solution")


def read_problems(source: Source, task: Task | None) -> Iterator[Problem]:
    """With a task, each problem must be one that it can check."""
    for question in read_questions(source, task):
        yield problem_of(question, task, by_name=not source.options.completion_column)


def unseen_problems(source: Source, task: Task, tested: Iterable[Problem], count: int) -> list[Problem]:
    """The first `count` whose prompts are not among those tested, or as many as there are."""
    seen = {repr(problem.prompt) for problem in tested}
    return list(itertools.islice((p for p in read_problems(source, task) if repr(p.prompt) not in seen), count))


def first_rows(problems: Iterable[Problem], limit: int | None) -> list[Problem]:
    """The problems of so many rows, of which one may hold several."""
    rows = itertools.groupby(problems, lambda problem: problem.place)
    return [problem for _, parts in itertools.islice(rows, limit) for problem in parts]


def problem_of(question: Question, task: Task | None, by_name: bool = True) -> Problem:
    """A short answer is preferred to a worked solution."""
    given = (question.row.get(name) for name in (_ANSWERS if by_name else ()))
    answers = [as_text(x, question.place) for x in given if x not in (None, "") and not isinstance(x, list | dict)]
    problem = Problem(question.prompt, next(iter([*answers, *question.references]), None), question.row, question.place)
    with at(question.place):
        if task and task.columns and not question.row:
            raise InputError("this task needs rows with named fields, not plain text")
        if task:
            task.check_problem(problem)
    return problem

"""Completions that were written elsewhere, with the problems that they answer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from diffusionlm.data.options import SourceOptions
from diffusionlm.data.problems import problem_of
from diffusionlm.data.prompts import Question
from diffusionlm.data.records import as_texts
from diffusionlm.data.rows import column_name
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError, at
from diffusionlm.evaluation.accuracy import problems_of
from diffusionlm.evaluation.completing import Output
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.tasks.base import Problem, Task

Prediction = tuple[str, dict[str, Any], list[Output]]
"""Its place, its other fields, and its samples."""
_IDENTITIES = ("task_id", "id", "prompt", "question", "problem")


def read_predictions(task: Task, options: EvalOptions) -> tuple[list[Problem], list[list[Output]]]:
    """Each row holds its own answer or, with `data`, is matched to a problem by `task_id` or by its order."""
    predictions = list(_rows(options))
    if not predictions:
        raise InputError(f"{options.predictions} holds no completions")
    if options.data:
        problems = problems_of(options, task)[1]
        return problems, _matched(problems, predictions, options)
    if len(predictions) % options.num_samples:
        raise InputError(f"{options.predictions} has {len(predictions)} rows, which is no multiple of num_samples")
    found: dict[object, tuple[Problem, list[Output]]] = {}
    for number, (place, row, samples) in enumerate(predictions):
        with at(place):
            posed, *others = task.pose(row)
            if others:
                raise InputError("it holds several problems; give each a row, or name them with data")
        problem = problem_of(Question("", row=posed, place=place), task)
        # Under pass_at, rows that name the same problem are its samples.
        name = next((repr(posed[column]) for column in _IDENTITIES if posed.get(column) is not None), None)
        key = name if options.pass_at and name and options.num_samples == 1 else number // options.num_samples
        found.setdefault(key, (problem, []))[1].extend(samples)
    chosen = list(found.values())[: options.limit]
    return [problem for problem, _ in chosen], [samples for _, samples in chosen]


def _rows(options: EvalOptions) -> Iterator[Prediction]:
    columns = (
        [column_name(options.completion_column)]
        if options.completion_column and not options.data
        else ["completion", "text"]
    )
    for entry in Source(str(options.predictions), SourceOptions()).entries(lambda names: bool({*columns} & {*names})):
        if isinstance(entry, Path):
            raise InputError(f"{entry} is plain text; predictions are rows, such as JSON Lines, with a completion")
        place, row = entry
        if (column := next((name for name in columns if name in row), None)) is None:
            raise InputError(f"{place}: no {columns[0]} among {', '.join(row)}")
        texts = [""] if (value := row.pop(column)) is None else as_texts(value, place)
        yield place, row, [{"text": text} for text in texts]


def _matched(problems: Sequence[Problem], predictions: list[Prediction], options: EvalOptions) -> list[list[Output]]:
    if all("task_id" in row for _, row, _ in predictions) and all("task_id" in p.row for p in problems):
        by_id, known = defaultdict[str, list[Output]](list), {str(problem.row["task_id"]) for problem in problems}
        for place, row, samples in predictions:
            if str(row["task_id"]) not in known and not options.limit:
                raise InputError(f"{place}: {options.data} has no task_id {row['task_id']}")
            by_id[str(row["task_id"])] += samples
        if missing := known - by_id.keys():
            raise InputError(
                f"{options.predictions} has no completion for {len(missing)} problems, such as {min(missing)}"
            )
        return [by_id[str(problem.row["task_id"])] for problem in problems]
    each, wanted = options.num_samples, len(problems) * options.num_samples
    if len(predictions) < wanted or (len(predictions) > wanted and not options.limit):
        raise InputError(
            f"{options.predictions} has {len(predictions)} rows for {len(problems)} problems, with num_samples {each}"
        )
    return [[s for _, _, samples in predictions[i : i + each] for s in samples] for i in range(0, wanted, each)]

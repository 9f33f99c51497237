"""Completions that were written elsewhere, with the problems that they answer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffusionlm.data.options import SourceOptions
from diffusionlm.data.problems import first_rows, problem_of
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
    """Each row holds its own answer or, with `data`, is matched to a problem by name or else by its order."""
    predictions = list(_rows(options))
    if not predictions:
        raise InputError(f"{options.predictions} holds no completions")
    if options.data:
        every = problems_of(replace(options, limit=None, completion_column=None), task)[1]  # that column is not data's
        problems = first_rows(every, options.limit)
        return problems, _matched(problems, every, predictions, options)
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
        key: object = name if options.pass_at and name and options.num_samples == 1 else number // options.num_samples
        if "data_row" in row:  # as `grade` writes them
            key = str(row["data_row"]), str(row.get("data_problem")), name
            problem = replace(problem, place=f"{options.predictions}, data_row {row['data_row']}")
        found.setdefault(key, (problem, []))[1].extend(samples)
    chosen = list(found.values())[: options.limit]
    return [problem for problem, _ in chosen], [samples for _, samples in chosen]


def _rows(options: EvalOptions) -> Iterator[Prediction]:
    columns = [column_name(options.completion_column)] if options.completion_column else ["completion", "text"]
    for entry in Source(str(options.predictions), SourceOptions()).entries(lambda names: bool({*columns} & {*names})):
        if isinstance(entry, Path):
            raise InputError(f"{entry} is plain text; predictions are rows, such as JSON Lines, with a completion")
        place, row = entry
        if (column := next((name for name in columns if name in row), None)) is None:
            raise InputError(f"{place}: no {columns[0]} among {', '.join(row)}")
        texts = [""] if (value := row.pop(column)) is None else as_texts(value, place)
        yield place, row, [{"text": text} for text in texts]


def _matched(
    problems: Sequence[Problem], every: Sequence[Problem], predictions: list[Prediction], options: EvalOptions
) -> list[list[Output]]:
    """`problems` are those of `every` that are within the limit."""
    rows = [*(row for _, row, _ in predictions), *(problem.row for problem in every)]
    if column := next((name for name in _IDENTITIES if all(name in row for row in rows)), None):
        by_name: dict[str, list[Output]] = {str(problem.row[column]): [] for problem in every}
        for place, row, samples in predictions:
            if str(row[column]) not in by_name:
                raise InputError(f"{place}: no problem of {options.data} has its {column}")
            by_name[str(row[column])] += samples
        if missing := [problem.place for problem in problems if not by_name[str(problem.row[column])]]:
            raise InputError(
                f"{options.predictions} has no completion for {len(missing)} problems, such as {missing[0]}"
            )
        return [by_name[str(problem.row[column])] for problem in problems]
    each = options.num_samples
    if len(predictions) not in (len(problems) * each, len(every) * each):
        raise InputError(
            f"{options.predictions} has {len(predictions)} rows for {len(problems)} problems, with num_samples {each}"
        )
    return [
        [s for _, _, samples in predictions[i * each : (i + 1) * each] for s in samples] for i in range(len(problems))
    ]

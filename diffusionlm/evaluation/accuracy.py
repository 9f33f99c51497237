"""Accuracy and pass@k on tasks with checkable answers."""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from diffusionlm.data.problems import first_rows, read_problems, unseen_problems
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.evaluation.completing import Output, complete, fitted, spending
from diffusionlm.evaluation.fewshot import Examples
from diffusionlm.evaluation.metric import Metric, ratio
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.evaluation.results import Results
from diffusionlm.files import write_json
from diffusionlm.language_model import LanguageModel
from diffusionlm.searching.searcher import Searcher, Trial
from diffusionlm.tasks.base import Problem, Task
from diffusionlm.tasks.programs import Sandbox, human_eval, side_by_side
from diffusionlm.tasks.registry import TASKS

log = logging.getLogger(__name__)

_HUB_DATA = {"humaneval": "openai/openai_humaneval"}
_PLANNED_ON = 400  # validation problems
_CHECKS_IN_A_CHUNK = 256


def task_of(options: EvalOptions) -> Task:
    return TASKS.get(options.task) or human_eval(Sandbox(options.code_seconds, options.code_megabytes))


def problems_of(options: EvalOptions, task: Task) -> tuple[Source, list[Problem]]:
    source = Source(options.data or _HUB_DATA.get(options.task, options.task), options, "test")
    return source, first_rows(read_problems(source, task), options.limit)


def accuracy(
    model: LanguageModel, task: Task, source: Source, problems: list[Problem], options: EvalOptions, results: Results
) -> list[Metric]:
    examples = Examples.read(task, source, problems, options)
    posed = [examples.before(problem) for problem in problems]
    prompts, length = fitted(model, posed, options, task.new_tokens, options.truncate, results)
    stop = [*options.stop_strings, *examples.stop, *(() if options.chat else task.stop)]
    sampling = options.searching({"max_new_tokens": length, "stop": stop, "num_samples": options.samples})
    searcher = Searcher(model, sampling, task) if options.search else None
    if searcher and options.search == "optimal" and searcher.plan is None:
        _make_plan(searcher, task, source, problems, examples, options, results)
    outputs = complete(model, prompts, sampling, results, searcher)
    return grade(task, problems, outputs, options, results) + spending(options.task, [o[0] for o in outputs])


def grade(
    task: Task, problems: Sequence[Problem], outputs: Sequence[Sequence[Output]], options: EvalOptions, results: Results
) -> list[Metric]:
    """The problems of one row share its point. The error is over rows, however many samples each has."""

    def check(items: list[tuple[int, str]]) -> list[bool]:
        return list((side_by_side if task.runs_code else map)(lambda x: task.is_right(problems[x[0]], x[1]), items))

    items = [(i, output["text"]) for i, samples in enumerate(outputs) for output in samples]
    verdicts, by_row = iter(results.map("check", items, check, _CHECKS_IN_A_CHUNK, keep=False)), defaultdict(list)
    for number, (problem, samples) in enumerate(zip(problems, outputs, strict=True), 1):
        right = [next(verdicts) for _ in samples]
        if len(right) < max(options.pass_at, default=1):
            raise InputError(f"{problem.place}: pass@{max(options.pass_at)} needs more samples than its {len(right)}")
        by_row[problem.place].append((len(right), sum(right)))
        for output, verdict in zip(samples, right, strict=True) if options.out else ():
            costs = {name: value for name, value in output.items() if name != "text"}
            found = {"completion": output["text"], "extracted": task.extract(output["text"]), "right": verdict}
            origin = {"answer": problem.answer, "data_row": len(by_row), "data_problem": number}
            results.rows.append({**problem.row, **origin, **found, **costs})
    names = {"pass@1" if task.runs_code else "accuracy": 1} | {f"pass@{k}": k for k in options.pass_at}
    scores = {
        name: [statistics.fmean(pass_at(k, *counts) for counts in parts) for parts in by_row.values()]
        for name, k in names.items()
    }
    return [Metric(options.task, name, *ratio(values, 1), len(values)) for name, values in scores.items()]


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples hold a right one, which is unbiased (Chen et al., 2107.03374)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _make_plan(
    searcher: Searcher,
    task: Task,
    source: Source,
    tested: list[Problem],
    examples: Examples,
    options: EvalOptions,
    results: Results,
) -> None:
    if not options.validation_data and not source.task:
        raise InputError("optimal needs a plan that exists, or validation_data to make one on")
    held_out = (
        Source(options.validation_data, options, "validation") if options.validation_data else source.at("validation")
    )
    problems = [replace(p, prompt=examples.before(p)) for p in unseen_problems(held_out, task, tested, _PLANNED_ON)]
    if not problems:
        raise InputError(f"{held_out.name} has no problem that is not also tested, so no plan can be chosen on it")
    log.info("Choosing a plan on %d validation problems", len(problems))
    prompts = [searcher.model.encode([p.prompt], chat=options.chat)[0] for p in problems]

    def work(items: list[tuple[int, list[int]]]) -> list[Trial]:
        return searcher.try_strategies([problems[i] for i, _ in items])

    plan = searcher.fit(
        results.map("plan", [*enumerate(prompts)], work, options.batch_size, not callable(options.verifier))
    )
    results.notes["plan"] = asdict(plan)
    if options.plan and results.is_main:
        write_json(Path(options.plan).expanduser(), asdict(plan))

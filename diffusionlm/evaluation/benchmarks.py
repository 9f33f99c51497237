"""Finding and running the tasks of lm-evaluation-harness."""

import contextlib
import difflib
import logging
import numbers
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import lm_eval.tasks
import numpy as np
from lm_eval.api.group import Group
from lm_eval.config.group import GroupConfig
from lm_eval.evaluator import evaluate

from diffusionlm.data.published import published_rows
from diffusionlm.errors import InputError
from diffusionlm.evaluation.accuracy import pass_at
from diffusionlm.evaluation.completing import spending
from diffusionlm.evaluation.harness import HarnessModel
from diffusionlm.evaluation.metric import Metric
from diffusionlm.evaluation.options import OWN_TASKS, EvalOptions
from diffusionlm.evaluation.results import Results
from diffusionlm.language_model import LanguageModel
from diffusionlm.tasks.programs import Sandbox, side_by_side

log = logging.getLogger(__name__)

_SEED = 1234  # the harness's default for NumPy and for drawing examples
_SANDBOXED = ("humaneval", "mbpp")  # those that run code through the code_eval metric
_sandbox: ContextVar[Sandbox] = ContextVar("sandbox")


def benchmark(load: Callable[[], LanguageModel], options: EvalOptions, results: Results) -> list[Metric]:
    """The task that was asked for comes first, and then its parts."""
    name = options.task.removeprefix("harness:")
    with contextlib.redirect_stdout(sys.stderr):
        random.seed(options.seed)  # some tasks shuffle their choices
        np.random.seed(_SEED + options.seed)
        loaded = _load(name, options)
        kinds = {task.get_config("output_type") for task in loaded["tasks"].values()}
        if "generate_until" not in kinds and (idle := options.sampling_changes):
            raise InputError(f"{', '.join(idle)} cannot be used with {name}, which generates nothing")
        if "loglikelihood_rolling" not in kinds and options.seq_len:
            raise InputError(f"seq_len cannot be used with {name}, which scores no windows of text")
        for task_name, task in loaded["tasks"].items():
            _set_examples(task_name, task, options)
        model = HarnessModel(
            load(), options, draws=options.draws, seq_len=options.seq_len, truncate=options.truncate, results=results
        )
        report = evaluate(
            model,
            loaded,
            limit=options.limit,
            apply_chat_template=options.chat,
            fewshot_as_multiturn=options.chat,
            confirm_run_unsafe_code=options.allow_code_execution,
        )
    results.notes |= {"task_versions": report["versions"], "examples": report["n-shot"]}
    for task_name, samples in report["samples"].items():
        results.rows += [{"task": task_name, **{k: v for k, v in s.items() if k != "arguments"}} for s in samples]
    counts = {task: sizes["effective"] for task, sizes in report["n-samples"].items()}
    for group_name, group in loaded["groups"].items():
        counts[group_name] = sum(counts[task.task_name] for task in group.get_all_tasks())
    ordered = sorted(report["results"], key=lambda task: (task != name, task not in loaded["groups"]))
    metrics = [metric for task in ordered for metric in _metrics(task, report["results"][task], counts[task])]
    return metrics + spending(name, model.outputs)


def _metrics(task: str, values: dict[str, Any], count: int) -> Iterator[Metric]:
    for key, value in values.items():
        metric, comma, kept = key.partition(",")
        if comma and not metric.endswith("_stderr") and isinstance(value, numbers.Real):
            error = values.get(f"{metric}_stderr,{kept}")
            stderr = float(error) if isinstance(error, numbers.Real) else None
            yield Metric(task, key.removesuffix(",none"), float(value), stderr, count)


def _set_examples(name: str, task: Any, options: EvalOptions) -> None:
    own, asked = task.get_config("num_fewshot"), options.num_fewshot
    if asked and (own == 0 or name.startswith("agieval")):
        raise InputError(f"{name} takes no examples, so num_fewshot cannot be used with it")
    if options.data and asked:
        held = len(task.dataset.get("dev", ()))
        if name.startswith("mmlu") and held < asked:
            raise InputError(f"{options.data} has {held} examples for {name} in a _dev file, fewer than num_fewshot")
    task.set_config("num_fewshot", own or 0 if asked is None else asked)
    task.set_fewshot_seed(_SEED + options.seed)


def _load(name: str, options: EvalOptions) -> dict[str, Any]:
    manager = _manager(name)
    leaves = _leaves(manager.task_index, name)
    unsafe = [leaf for leaf in leaves if manager.task_index[leaf].cfg.get("unsafe_code")]
    if unsafe:
        options.check_code_is_allowed()
        if not all(leaf.startswith(_SANDBOXED) for leaf in unsafe):
            raise InputError(
                f"{name} runs code by its own means, beyond our limits; run it with lm_eval and HarnessModel"
            )
        _sandbox.set(Sandbox(options.code_seconds, options.code_megabytes))
    if options.data:
        return _local(manager, name, leaves, Path(options.data).expanduser())
    try:
        # Those tasks fetch their metric as code from the hub, and it has no limit on memory.
        with mock.patch("evaluate.load", lambda name: _CodeEval()) if unsafe else contextlib.nullcontext():
            return manager.load([name])
    except Exception as error:  # the hub's failures share no base class
        raise InputError(
            f"the harness cannot load {name}: {next(iter(str(error).splitlines()), type(error))}"
        ) from error


def _manager(name: str) -> Any:
    """Reading every task's file takes seconds, so the folder that is named like the task is tried first."""
    home = Path(lm_eval.tasks.__file__).parent
    folders = [home / "mmlu" / "default", *(f for f in home.iterdir() if f.is_dir() and f.name != "mmlu")]
    alike = [f for f in folders if name.startswith(f.relative_to(home).parts[0])]
    for paths in (alike, [home]):
        manager = lm_eval.tasks.TaskManager(include_path=paths, include_defaults=False)
        with contextlib.suppress(KeyError):
            _leaves(manager.task_index, name)
            return manager
    close = difflib.get_close_matches(name, [*manager.all_tasks, *OWN_TASKS])
    hint = f"; perhaps {' or '.join(dict.fromkeys(close))}" if close else ""
    raise InputError(f"task must be one of {', '.join(OWN_TASKS)}, or the harness's, not {name!r}{hint}")


def _leaves(index: dict[str, Any], spec: str | dict[str, Any]) -> list[str]:
    """The named tasks in a task, a tag or a group."""
    if isinstance(spec, dict):
        inner = spec.get("task", spec.get("group"))
        parts = inner if isinstance(inner, list) else [inner] if inner in index else []
    elif (entry := index[spec]).kind.name in ("TAG", "GROUP"):
        parts = sorted(entry.tags) if entry.kind.name == "TAG" else entry.cfg["task"]
    else:
        return [spec]
    return [leaf for part in ([parts] if isinstance(parts, str) else parts) for leaf in _leaves(index, part)]


def _local(manager: Any, name: str, leaves: list[str], path: Path) -> dict[str, Any]:
    """The harness's own tasks on the rows in `path`, as one group of those that are there."""
    found = published_rows(path, leaves)
    if len(found) < len(leaves):
        log.warning(
            "%s has %d of the %d parts of %s, so the score is not the whole one", path, len(found), len(leaves), name
        )
    members = [{"task": leaf, "custom_dataset": partial(_splits, splits)} for leaf, splits in found.items()]
    tasks = manager.load([{"group": "local", "task": members}])["tasks"].values()
    if not (aggregates := (manager.task_index[name].cfg or {}).get("aggregate_metric_list")):
        return manager.load([*tasks])
    group = Group.from_config(GroupConfig(group=name, aggregate_metric_list=aggregates))
    for task in tasks:
        group.add(task)
    return manager.load([group])


def _splits(splits: dict[str, list[dict[str, Any]]], **metadata: Any) -> dict[str, Any]:
    return {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}


class _CodeEval:
    """The interface of the `code_eval` metric, on our sandbox."""

    def compute(
        self, references: Sequence[str], predictions: Sequence[Sequence[str]], k: Sequence[int]
    ) -> tuple[dict[str, float], None]:
        programs = ([f"{code}\n{test}" for code in codes] for test, codes in zip(references, predictions, strict=True))
        passed = [side_by_side(_sandbox.get().passes, samples) for samples in programs]
        enough = [n for n in k if n <= min(map(len, passed))]
        return {f"pass@{n}": statistics.fmean(pass_at(n, len(p), sum(p)) for p in passed) for n in enough}, None

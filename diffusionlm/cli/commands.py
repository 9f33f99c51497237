"""What each command calls, and how its results are printed. Each imports only what it needs."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from diffusionlm.cli import display
from diffusionlm.cli.chat import converse
from diffusionlm.cli.options import ChatOptions, ConvertOptions, DemoOptions, ExportOptions, SampleOptions
from diffusionlm.data.options import SourceOptions
from diffusionlm.data.prompts import read_questions
from diffusionlm.data.source import Source
from diffusionlm.evaluation.options import BenchOptions, EvalOptions
from diffusionlm.language_model import Prompt
from diffusionlm.loading import convert, export, load_with
from diffusionlm.reasoning.options import StudyOptions
from diffusionlm.training.options import TrainOptions

_MOST_PLOTTED = 16


def _demo(options: DemoOptions, as_json: bool) -> None:
    from diffusionlm.demo import run_demo

    results = run_demo(options.out, display.show_demo_problem)
    _print(results, as_json, display.show_benchmark)


def _train(options: TrainOptions, as_json: bool) -> None:
    from diffusionlm.training.trainer import train

    train(**vars(options))


def _sample(options: SampleOptions, as_json: bool) -> None:
    prompts: list[Prompt] = [options.prompt or ""]
    if options.prompts:
        prompts = [question.prompt for question in read_questions(Source(options.prompts, SourceOptions()))]
    if options.plot:
        from diffusionlm.evaluation.plots import check_image_path, plot_reveal_steps

        check_image_path(options.plot)
    model = load_with(options.model, options)
    if options.search:
        from diffusionlm.searching.searcher import Searcher

        for index, found in enumerate(Searcher(model, options).results(prompts)):
            _print_text(index, found.summary(options.details), as_json)
            if not as_json:
                display.show_spending(vars(found.spent))
        return
    sampling = replace(options, details=options.details or bool(options.plot))
    completions = display.animate(model, prompts, sampling) if options.show else model.completions(prompts, sampling)
    plotted = []
    for index, completion in enumerate(completions):
        if not as_json:
            display.show_thoughts(completion)
        _print_text(index, completion.summary(options.details), as_json)
        if options.plot and index < _MOST_PLOTTED:
            prompt = model.prompt_text(prompts[index // options.num_samples])
            plotted.append((prompt, model.tokenizer.pieces(completion.token_ids), completion.reveal_steps or []))
    if options.plot:
        plot_reveal_steps(plotted, options.plot)


def _print_text(index: int, summary: dict[str, Any], as_json: bool) -> None:
    print(json.dumps(summary) if as_json else "---\n" * bool(index) + display.for_stdout(summary["text"]), flush=True)


def _eval(options: EvalOptions, as_json: bool) -> None:
    from diffusionlm.evaluation.evaluate import evaluate

    _print([asdict(metric) for metric in evaluate(**vars(options))], as_json, display.show_metrics)


def _bench(options: BenchOptions, as_json: bool) -> None:
    from diffusionlm.evaluation.throughput import bench

    _print(bench(**vars(options)), as_json, display.show_benchmark)


def _study(options: StudyOptions, as_json: bool) -> None:
    from diffusionlm.reasoning.study import study

    _print(study(**vars(options)), as_json, display.show_study)


def _convert(options: ConvertOptions, as_json: bool) -> None:
    convert(**vars(options))


def _export(options: ExportOptions, as_json: bool) -> None:
    export(**vars(options))


def _chat(options: ChatOptions, as_json: bool) -> None:
    converse(load_with(options.model, options), options)


def _print(results: list[dict[str, Any]], as_json: bool, show: Callable[[list[dict[str, Any]]], None]) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print("\n".join(map(json.dumps, results)))
    else:
        show(results)


COMMANDS: dict[str, Callable[[Any, bool], None]] = {
    "demo": _demo,
    "train": _train,
    "sample": _sample,
    "eval": _eval,
    "bench": _bench,
    "study": _study,
    "convert": _convert,
    "export": _export,
    "chat": _chat,
}

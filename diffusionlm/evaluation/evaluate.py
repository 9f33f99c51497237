"""One entry point for every evaluation task."""

import importlib.util
from collections.abc import Callable

from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.evaluation.accuracy import accuracy, grade, problems_of, task_of
from diffusionlm.evaluation.generation import generation
from diffusionlm.evaluation.metric import Metric
from diffusionlm.evaluation.options import OWN_TASKS, EvalOptions
from diffusionlm.evaluation.perplexity import perplexity
from diffusionlm.evaluation.predictions import read_predictions
from diffusionlm.evaluation.results import Results
from diffusionlm.language_model import LanguageModel
from diffusionlm.loading import load_with
from diffusionlm.options import called_with


@called_with(EvalOptions)
def evaluate(options: EvalOptions) -> list[Metric]:
    """Evaluate with the fields of `EvalOptions` as keywords."""
    results = Results()

    def load() -> LanguageModel:
        model = load_with(str(options.model), options)
        if options.kind != "perplexity":
            options.check_family(model.family.name)
        results.depends_on({"weights": model.transformer})
        return model

    with results.kept(options):
        metrics = _measure(load, options, results)
        results.write(metrics)
    return metrics


def _measure(load: Callable[[], LanguageModel], options: EvalOptions, results: Results) -> list[Metric]:
    """Data is opened first, so that a mistyped name fails before a model is loaded."""
    if options.kind == "predictions":
        task = task_of(options)
        return grade(task, *read_predictions(task, options), options, results)
    if options.kind == "checked":
        task = task_of(options)
        data, problems = problems_of(options, task)
        return accuracy(load(), task, data, problems, options, results)
    if options.kind == "harness":
        if not importlib.util.find_spec("lm_eval"):
            ours = ", ".join(OWN_TASKS)
            raise InputError(f"task must be one of {ours}; for {options.task!r}, install the eval extra")
        from diffusionlm.evaluation.benchmarks import benchmark

        return benchmark(load, options, results)
    source = Source(options.data, options, "validation") if options.data else None
    if source is None or options.kind == "generation":
        return generation(load(), source, options, results)
    if options.kind == "perplexity":
        return [perplexity(load(), source, options, results)]
    from diffusionlm.evaluation.seq2seq import seq2seq

    return seq2seq(load(), source, options, results)

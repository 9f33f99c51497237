"""One entry point for every evaluation task."""

import itertools
from dataclasses import replace

import numpy as np

from diffusionlm.data.problems import read_problems
from diffusionlm.data.prompts import read_questions
from diffusionlm.data.source import Source
from diffusionlm.evaluation.generation import Judge
from diffusionlm.evaluation.metric import Metric, ratio
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.evaluation.perplexity import perplexity
from diffusionlm.evaluation.seq2seq import seq2seq
from diffusionlm.language_model import LanguageModel, Prompt, load_with
from diffusionlm.options import called_with
from diffusionlm.tasks.registry import TASKS


@called_with(EvalOptions)
def evaluate(options: EvalOptions) -> list[Metric]:
    """Evaluate with the fields of `EvalOptions` as keywords."""
    checked = options.task in TASKS
    name = options.data or (options.task if checked else None)
    source = Source(name, options, "test" if checked else "validation") if name else None
    model = load_with(options.model, options)
    if source and options.task == "perplexity":
        return [perplexity(model, source, options)]
    options.check_family(model.family.name)
    if source and options.task == "seq2seq":
        return seq2seq(model, source, options)
    if source and checked:
        return [_accuracy(model, source, options)]
    prompts: list[Prompt] = [""] * (options.limit or 64)
    if source:
        prompts = [question.prompt for question in itertools.islice(read_questions(source), options.limit)]
    judge = Judge(options.judge, model.transformer.device)
    if options.temperature is None:
        options = replace(options, temperature=1.0)
    texts = [completion.text for completion in model.completions(prompts, options)]
    return judge.metrics([model.prompt_text(p) for p in prompts for _ in range(options.num_samples)], texts)


def _accuracy(model: LanguageModel, source: Source, options: EvalOptions) -> Metric:
    """The error is over problems, however many samples each has."""
    task, samples = TASKS[options.task], options.num_samples
    problems = list(itertools.islice(read_problems(source, task), options.limit))
    completions = model.completions([problem.prompt for problem in problems], options)
    right = [task.is_right(problems[i // samples], completion.text) for i, completion in enumerate(completions)]
    return Metric(options.task, "accuracy", *ratio(np.reshape(right, (-1, samples)).mean(1), 1), len(problems))

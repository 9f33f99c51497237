"""One entry point for every evaluation task."""

import itertools
from dataclasses import replace

from diffusionlm.data.prompts import read_questions
from diffusionlm.data.source import Source
from diffusionlm.evaluation.generation import Judge
from diffusionlm.evaluation.metric import Metric
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.evaluation.perplexity import perplexity
from diffusionlm.evaluation.seq2seq import seq2seq
from diffusionlm.language_model import Prompt, load
from diffusionlm.options import called_with


@called_with(EvalOptions)
def evaluate(options: EvalOptions) -> list[Metric]:
    """Evaluate with the fields of `EvalOptions` as keywords."""
    source = Source(options.data, options, "validation") if options.data else None
    model = load(options.model, dtype=options.dtype, device=options.device, attention=options.attention)
    if source and options.task == "perplexity":
        return [perplexity(model, source, options)]
    options.check_family(model.family.name)
    if source and options.task == "seq2seq":
        return seq2seq(model, source, options)
    prompts: list[Prompt] = [""] * (options.limit or 64)
    if source:
        prompts = [question.prompt for question in itertools.islice(read_questions(source), options.limit)]
    judge = Judge(options.judge, model.transformer.device)
    if options.temperature is None:
        options = replace(options, temperature=1.0)
    texts = [completion.text for completion in model.completions(prompts, options)]
    return judge.metrics([model.prompt_text(p) for p in prompts for _ in range(options.num_samples)], texts)

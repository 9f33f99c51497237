"""The decoding benchmark."""

import itertools
import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from diffusionlm.data.options import SourceOptions
from diffusionlm.data.prompts import Question, read_questions
from diffusionlm.data.source import Source
from diffusionlm.decoding.options import SamplingOptions, parse_schedule
from diffusionlm.errors import InputError
from diffusionlm.evaluation.contenders import Contender, TransformersContender
from diffusionlm.evaluation.generation import Judge
from diffusionlm.evaluation.machine import hardware, weight_bytes, working_bytes
from diffusionlm.evaluation.options import BenchOptions
from diffusionlm.evaluation.plots import check_image_path, plot_benchmark
from diffusionlm.families.autoregressive import Autoregressive
from diffusionlm.families.embedding import Embedding
from diffusionlm.language_model import LanguageModel, as_chat
from diffusionlm.loading import load, load_with
from diffusionlm.options import called_with

log = logging.getLogger(__name__)

_REMASKING_SCHEDULES = ["tokens_per_step=1", "tokens_per_step=4", "tokens_per_step=8"]
_SCHEDULES = {"ar": [""], "embedding": ["steps=10", "steps=20"]}

Result = dict[str, Any]
Quality = Callable[[Sequence[Question], list[str]], Result]


@called_with(BenchOptions)
def bench(options: BenchOptions) -> list[Result]:
    """Benchmark with the fields of `BenchOptions` as keywords: a result for each contender and workload."""
    if options.plot:
        check_image_path(options.plot)
    questions = _questions(options)
    contenders = _contenders(options)
    workloads = list(_workloads(options, questions, contenders))
    for (asked, sampling), contender in itertools.product(workloads, contenders):
        engine = contender.model.engine(replace(sampling, **contender.overrides))
        engine.canvas.check(contender.model.encode([question.prompt for question in asked]))
    quality = _quality(options, contenders[0].model)
    results = [r for workload in workloads for r in _measure(contenders, *workload, options.repeats, quality)]
    if options.plot:
        plot_benchmark(results, options.plot)
    return results


def _measure(
    contenders: list[Contender],
    questions: list[Question],
    options: SamplingOptions,
    repeats: int,
    quality: Quality | None,
) -> Iterator[Result]:
    log.info("Timing batches of %d, with up to %d new tokens", options.batch_size, options.max_new_tokens)
    prompts = [question.prompt for question in questions]
    memory = []
    for contender in contenders:
        transformer, batch = contender.model.transformer, prompts[: options.batch_size]
        contender.run(batch[:1], replace(options, max_new_tokens=min(2, options.max_new_tokens or 2), min_new_tokens=0))
        working = working_bytes(partial(contender.run, batch, options), transformer.device)  # also the warm-up
        memory.append(working + weight_bytes(transformer, packed=contender.engine == "diffusionlm"))
    rounds = [[contender.run(prompts, options) for contender in contenders] for _ in range(repeats)]
    for contender, timings, peak in zip(contenders, zip(*rounds, strict=True), memory, strict=True):
        model = contender.model
        yield {
            "family": model.family.name,
            "engine": contender.engine,
            "setting": contender.setting,
            "batch_size": options.batch_size,
            "prompt_tokens": round(statistics.mean(map(len, contenders[0].model.encode(prompts)))),
            "new_tokens": options.max_new_tokens,
            "tokens_per_second": statistics.median(t.tokens / t.seconds for t in timings),
            "first_token_seconds": statistics.median(t.first_token_seconds for t in timings),
            "tokens_per_pass": timings[0].tokens / timings[0].passes,
            "peak_memory_bytes": peak,
            **(quality(questions, timings[0].texts) if quality and contender.meaningful else {}),
            "prompts": len(prompts),
            "repeats": repeats,
            "temperature": replace(options, **contender.overrides).draw_temperature,
            "seed": options.seed,
            "dtype": str(model.transformer.norm.dtype).removeprefix("torch."),
            "attention": model.transformer.attention_backend(model.transformer.norm.dtype, gradients=False)
            if contender.engine == "diffusionlm"
            else "sdpa",
            "hardware": hardware(model.transformer.device),
            "torch": torch.__version__,
        }


def _contenders(options: BenchOptions) -> list[Contender]:
    model = load_with(options.model, options)
    if model.family.exact and options.schedules:
        raise InputError("schedules cannot be used with a model of the ar family")
    schedules = options.schedules or _SCHEDULES.get(model.family.name, _REMASKING_SCHEDULES)
    contenders = [Contender(model, s, parse_schedule(s) if s else {}) for s in schedules]
    contenders[:0] = [Contender(model, f"draft={Path(draft).name}", {"draft": draft}) for draft in options.draft]
    if options.baseline:
        baseline = load(options.baseline, dtype=options.dtype, device=options.device, attention=options.attention)
        if not baseline.family.exact:
            raise InputError(f"baseline: {options.baseline} is a {baseline.family.name} model, not ar")
        if baseline.tokenizer.hf.get_vocab() != model.tokenizer.hf.get_vocab():
            log.warning("The baseline has another tokenizer, so its tokens are not the same amount of text")
        contenders.append(Contender(baseline, "baseline" if model.family.exact else ""))
    elif isinstance(model.family, Embedding):
        raise InputError("an embedding model's weights cannot be decoded causally; give an ar model as baseline")
    elif not model.family.exact:
        causal = replace(model, family=Autoregressive(model.family.mask_id))
        contenders.append(Contender(causal, "same weights", meaningful=False))
    if options.transformers and not contenders[-1].model.thinking_room:  # it would answer with no thoughts
        last = contenders[-1]
        contenders.append(TransformersContender(last.model, last.setting, meaningful=last.meaningful))
    return contenders


def _questions(options: BenchOptions) -> list[Question]:
    if options.prompts is None:
        return [Question("")] * options.limit if options.quality else []
    questions = list(itertools.islice(read_questions(Source(options.prompts, SourceOptions())), options.limit))
    if options.chat:
        questions = [replace(question, prompt=as_chat(question.prompt)) for question in questions]
    if options.quality == "accuracy" and not all(question.references for question in questions):
        raise InputError(f"accuracy needs a completion beside every prompt in {options.prompts}")
    return questions


def _workloads(
    options: BenchOptions, questions: list[Question], contenders: list[Contender]
) -> Iterator[tuple[list[Question], SamplingOptions]]:
    context = min(contender.model.transformer.config.context for contender in contenders)
    canvas = family.answer_length if isinstance(family := contenders[0].model.family, Embedding) else None
    masks = [contender.model.family.mask_id for contender in contenders]
    vocabulary = [t for t in range(min(len(contender.model.tokenizer) for contender in contenders)) if t not in masks]
    rng = np.random.default_rng(options.seed)
    temperature = float(options.quality == "generation") if options.temperature is None else options.temperature
    for length, new, size in itertools.product(
        options.prompt_tokens or [max(1, min(64, context // 4))],
        options.new_tokens or [min(64, context // 2, canvas or 64)],
        options.batch_sizes,
    ):
        sampling = SamplingOptions(
            max_new_tokens=new,
            min_new_tokens=0 if options.prompts else new,
            temperature=temperature,
            batch_size=size,
            seed=options.seed,
        )
        asked = questions or [Question(ids) for ids in rng.choice(vocabulary, (size, length)).tolist()]
        yield list(itertools.islice(itertools.cycle(asked), max(size, len(asked)))), sampling


def _quality(options: BenchOptions, model: LanguageModel) -> Quality | None:
    if callable(measure := options.quality):
        return lambda questions, texts: {"quality": measure([question.prompt for question in questions], texts)}
    if measure == "accuracy":
        return _accuracy
    if measure is None:
        return None
    judge = Judge(options.judge, model.transformer.device)
    judged: dict[tuple[str, ...], Result] = {}  # the batch size does not change a sample

    def generation(questions: Sequence[Question], texts: list[str]) -> Result:
        if tuple(texts) not in judged:
            metrics = judge.metrics([model.prompt_text(question.prompt) for question in questions], texts)
            judged[tuple(texts)] = {m.metric: m.value for m in metrics} | {"stderr": metrics[0].stderr}
        return judged[tuple(texts)]

    return generation


def _accuracy(questions: Sequence[Question], texts: list[str]) -> Result:
    right = [
        text.strip() in map(str.strip, question.references) for question, text in zip(questions, texts, strict=True)
    ]
    return {"accuracy": statistics.fmean(right)}

"""Completions against references: overlap, exact match and diversity."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from diffusionlm import overlap
from diffusionlm.data.prompts import read_questions
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.evaluation.completing import complete
from diffusionlm.evaluation.metric import Metric, ratio
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.evaluation.results import Results
from diffusionlm.language_model import LanguageModel

log = logging.getLogger(__name__)

_SECTIONS = 10
_NEIGHBOURS = 10


def seq2seq(model: LanguageModel, source: Source, options: EvalOptions, results: Results) -> list[Metric]:
    """Rows with the same prompt are one item with several references."""
    questions = list(islice(read_questions(source), options.limit))
    for number, question in enumerate(questions, 1):
        if not any(reference.strip() for reference in question.references):
            raise InputError(f"{source.name}: row {number} has no reference beside its prompt, in a column such as trg")
    prompts = model.encode([question.prompt for question in questions], chat=options.chat)
    plain = replace(options, mbr=None)
    model.engine(plain).canvas.check(prompts)  # while they are still numbered as the rows are
    items: dict[tuple[int, ...], list[str]] = {}
    for prompt, question in zip(prompts, questions, strict=True):
        items.setdefault(tuple(prompt), []).extend(filter(str.strip, question.references))
    if len(items) < len(prompts):
        log.info("%d rows have %d distinct prompts, which get num_samples outputs each", len(prompts), len(items))
    # An uncased tokenizer, say, cannot write a reference as it was typed.
    decode, encode = model.tokenizer.decode, partial(model.tokenizer.encode, literal=True)
    references = [[decode(ids) for ids in encode(item)] for item in items.values()]
    if any(a.strip() != b.strip() for a, b in zip(chain(*references), chain(*items.values()), strict=True)):
        log.warning("The tokenizer changes some references, so they are scored as it writes them")

    next(model.completions(prompts[:1], plain))  # kernels load outside the clock
    outputs = complete(model, [*map(list, items)], options, results)
    for (tokens, item), samples in zip(items.items(), outputs, strict=True):
        results.rows += [{"prompt": decode(tokens), "references": item, "completion": o["text"]} for o in samples]
    texts, seconds = ([output[name] for samples in outputs for output in samples] for name in ("text", "seconds"))
    speed = Metric("seq2seq", "sentences_per_second", len(texts) / sum(seconds), None, len(texts))
    return [*text_metrics(texts, references, options.num_samples), speed]


def text_metrics(texts: Sequence[str], references: overlap.References, samples: int) -> list[Metric]:
    """`texts` has `samples` outputs for each item, side by side. Errors are over items."""
    references = [item for item in references for _ in range(samples)]

    def mean(measure: Callable[[str, str], float]) -> tuple[float, float | None]:
        best = [max(measure(text, r) for r in item) for text, item in zip(texts, references, strict=True)]
        return ratio(np.reshape(best, (-1, samples)).mean(1), 1)

    def corpus(measure: Callable[[Sequence[str], overlap.References], float]) -> tuple[float, float | None]:
        """A corpus score is no mean, so its error comes from the spread over interleaved sections."""
        section = np.arange(len(texts)) // samples % _SECTIONS
        parts = [np.flatnonzero(section == n).tolist() for n in range(section.max() + 1)]
        scores = [measure([texts[i] for i in part], [references[i] for i in part]) for part in parts]
        return measure(texts, references), ratio(scores, 1)[1]

    values = {
        "bleu": corpus(overlap.bleu),
        "chrf": corpus(overlap.chrf),
        "rouge_l": mean(overlap.rouge_l),
        "exact_match": mean(lambda text, reference: text.strip() == reference.strip()),
        **{f"distinct_{n}": (overlap.distinct_share(texts, n), None) for n in (1, 2, 4)},
    }
    size = samples if samples > 1 else _NEIGHBOURS
    grids = [overlap.pairwise_bleu(texts[i : i + size]) for i in range(0, len(texts) - 1, size)]
    if grids:
        values["self_bleu"] = ratio([g.sum() - g.trace() for g in grids], [math.perm(len(g), 2) for g in grids])
    return [Metric("seq2seq", name, *value, len(texts)) for name, value in values.items()]

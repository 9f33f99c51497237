"""Completing an evaluation's prompts, by sampling or by search."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from diffusionlm.evaluation.metric import Metric, ratio
from diffusionlm.evaluation.results import Results
from diffusionlm.families.base import FixedCanvas
from diffusionlm.language_model import LanguageModel, Prompt
from diffusionlm.searching.candidates import Spent
from diffusionlm.searching.options import SearchOptions
from diffusionlm.searching.searcher import Searcher
from diffusionlm.verifier import Verifier

log = logging.getLogger(__name__)

Output = dict[str, Any]
"""A completion's `text`, its `finish_reason`, and what it cost."""
_BATCHES_IN_A_CHUNK = 16
_TOKENS_IN_A_CHUNK = 2**15  # a batch empties at the end of each, and a crash loses one


def complete(
    model: LanguageModel,
    prompts: Sequence[Prompt],
    options: SearchOptions,
    results: Results,
    searcher: Searcher | None = None,
) -> list[list[Output]]:
    """Each prompt's samples, which are those that `generate` gives for them all."""
    encoded = model.encode(prompts, chat=options.chat)
    model.engine(options.searching({"mbr": None})).canvas.check(encoded)
    given = dict(zip(map(tuple, encoded), prompts, strict=True))
    keep = True
    if options.search:
        searcher = searcher or Searcher(model, options)
        verifier = searcher.judge and searcher.judge.verifier
        keep = verifier is None or isinstance(verifier, Verifier)  # nothing says whether a function is the same one
        results.depends_on(
            {
                "verifier_weights": verifier.model.transformer if isinstance(verifier, Verifier) else None,
                "reviser_weights": searcher.reviser.transformer if options.reviser else None,
                "plan_bands": searcher.plan and asdict(searcher.plan),
            }
        )

    def work(items: list[tuple[tuple[int, ...], int]]) -> list[list[Output]]:
        start, listed = time.perf_counter(), [given[tokens] for tokens, times in items for _ in range(times)]
        if searcher:
            outputs = [found.summary(options.details) for found in searcher.results(listed)]
        else:
            outputs = [completion.summary(options.details) for completion in model.completions(listed, options)]
        seconds = (time.perf_counter() - start) / len(outputs)
        flat = ({k: v for k, v in output.items() if k != "token_ids"} | {"seconds": seconds} for output in outputs)
        return [[next(flat) for _ in range(times * options.num_samples)] for _, times in items]

    # Repeats of a prompt stay together, since they get different samples.
    items = list(Counter(map(tuple, encoded)).items())
    each = options.budget if searcher else options.num_samples * (options.mbr or 1)
    kind = [options.max_new_tokens, options.stop_strings, options.temperature, options.top_k, options.top_p]
    rows = min(_BATCHES_IN_A_CHUNK * options.batch_size, _TOKENS_IN_A_CHUNK // (options.max_new_tokens or 128))
    done = results.map(kind, items, work, max(1, max(rows, 2 * options.batch_size) // each), keep)
    samples = {tokens: iter(outputs) for (tokens, _), outputs in zip(items, done, strict=True)}
    return [[next(samples[tuple(tokens)]) for _ in range(options.num_samples)] for tokens in encoded]


def spending(task: str, outputs: Sequence[Output]) -> list[Metric]:
    """What a search spent on a prompt, on average. Nothing, for plain samples."""
    names = [cost.name for cost in fields(Spent)] if outputs and "flops" in outputs[0] else []
    return [Metric(task, name, *ratio([output[name] for output in outputs], 1), len(outputs)) for name in names]


def fitted(
    model: LanguageModel,
    prompts: Sequence[Prompt],
    options: SearchOptions,
    wanted: int | None,
    truncate: bool,
    results: Results,
) -> tuple[list[Prompt], int | None]:
    """The prompts, cut if that is allowed and needed; and `max_new_tokens`, for a task that would like `wanted`."""
    encoded, family = model.encode(prompts, chat=options.chat), model.family
    room, length = model.transformer.config.context - model.thinking_room, options.max_new_tokens
    if not isinstance(family, FixedCanvas):  # these slide their context along as they write
        length = length or wanted
    elif truncate:
        length = length or min(family.answer_length or wanted or room, room // 2)
        room -= length
    elif not family.answer_length and wanted:
        length = length or max(1, min(wanted, room - max(map(len, encoded))))
    if not truncate or room < 1:
        return list(prompts), length
    note_truncated(sum(len(tokens) > room for tokens in encoded), results)
    return [tokens[-room:] if len(tokens) > room else p for p, tokens in zip(prompts, encoded, strict=True)], length


def note_truncated(count: int, results: Results) -> None:
    if count:
        log.warning("Dropped the start of %d prompts that did not fit the context", count)
        results.notes["truncated"] = results.notes.get("truncated", 0) + count

"""From options to a run's objective, with its data."""

import hashlib
import itertools
import logging
import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from diffusionlm.data.corpus import Corpus, tokenise
from diffusionlm.data.examples import STREAM_CHUNK, Listed, Mixture, TrainingData, examples_of, shares_of
from diffusionlm.data.prompts import read_questions
from diffusionlm.data.source import Source
from diffusionlm.data.worked import Worked, read_worked
from diffusionlm.errors import InputError
from diffusionlm.families.base import FixedCanvas, with_likelihood
from diffusionlm.families.block import Block
from diffusionlm.families.embedding import Embedding
from diffusionlm.language_model import LanguageModel
from diffusionlm.model.drafter import read_drafter
from diffusionlm.model.weights import fingerprint
from diffusionlm.objectives.base import Objective, Spread
from diffusionlm.objectives.denoising import Denoising
from diffusionlm.objectives.drafting import Drafting, new_drafter, taps_of
from diffusionlm.objectives.likelihood import Likelihood
from diffusionlm.objectives.thinking import Rollout, Staged
from diffusionlm.objectives.traces import Trace, trace
from diffusionlm.training.options import TrainOptions
from diffusionlm.training.run_folder import Digest
from diffusionlm.training.starting import check_seq_len, configure

log = logging.getLogger(__name__)

Row = TypeVar("Row")
_DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Setup:
    options: TrainOptions
    model: LanguageModel
    mixed: Sequence[Source]
    """The training data: one source, except for nll."""
    resumed: Path | None
    dtype: torch.dtype
    device: torch.device
    spread: Spread

    @property
    def sources(self) -> tuple[Source, Source | None]:
        options, held_out = self.options, self.options.validation_data
        return self.mixed[0], Source(held_out, options, "validation") if held_out else None

    @property
    def seq_len(self) -> int:
        options, model = self.options, self.model
        seq_len = model.transformer.config.context if options.preset else options.seq_len or model.default_seq_len
        check_seq_len(seq_len, model.family.block_size if isinstance(model.family, Block) else 1)
        return seq_len

    def widen_context(self) -> None:
        config = self.model.transformer.config
        self.model.transformer.config = replace(config, context=max(config.context, self.seq_len))

    def settle_canvas(self, chosen: int | None, longest: int) -> None:
        """A masked model's canvas holds the longest answer, so that it says nothing of any one answer's length."""
        model, seq_len = self.model, self.seq_len
        self.widen_context()
        if isinstance(model.family, FixedCanvas):
            length = chosen or max(longest, model.family.answer_length or 0)
            model.family = replace(model.family, answer_length=length, seq_len=seq_len)

    def encode(self, prompts: Sequence[Any]) -> list[list[int]]:
        """A tokenizer with no chat template gets the plain one for conversations, as in fine-tuning."""
        if self.options.objective != "draft" and any(p and isinstance(p[0], Mapping) for p in prompts):
            self.model.tokenizer.ensure_chat_template()
        return self.model.encode(prompts, chat=self.options.chat)

    def new_tokens(self, prompts: Sequence[Sized]) -> int:
        """`max_new_tokens`, or a default that leaves room for the prompts."""
        room = max(self.seq_len - max(map(len, prompts)), self.seq_len // 4, 1)
        canvas = getattr(self.model.family, "answer_length", None)
        return self.options.max_new_tokens or min(canvas or _DEFAULT_NEW_TOKENS, room)

    def held_out(self, rows: int, among: int) -> int:
        return min(self.options.validation_size, math.ceil(self.options.validation_share * among), rows - 1)

    def fitting(self, rows: list[Row], lengths: list[int], source: Source) -> list[Row]:
        """`lengths` count the answer."""
        seq_len = self.seq_len
        kept = [row for row, length in zip(rows, lengths, strict=True) if length <= seq_len]
        if not kept:
            raise InputError(f"{source.name}: no row fits the {seq_len} tokens of seq_len with its answer")
        if skipped := len(rows) - len(kept):
            log.warning("%s: skipped %d rows that do not fit seq_len with an answer", source.name, skipped)
        return kept

    def listed(self, rows: list[Row], held: list[Row] | None) -> TrainingData[Row]:
        held, train = (held, Listed(rows)) if held else Listed(rows).split(self.held_out(len(rows), len(rows)))
        return TrainingData(train, held[: self.options.validation_size], self.options.batch_size, self.options.seed)


def likelihood(setup: Setup) -> tuple[Objective, Digest]:
    options, model, seq_len, held_out = setup.options, setup.model, setup.seq_len, setup.sources[1]
    setup.widen_context()

    def needed(share: float) -> int:
        chunks = math.ceil(share * options.steps * options.batch_size / STREAM_CHUNK + 1)
        return STREAM_CHUNK * chunks + options.validation_size

    shares = shares_of(options.data_weights or [1] * len(setup.mixed))
    corpora = [
        tokenise(source, model.tokenizer, seq_len, needed(share) if options.streaming else None)
        for source, share in zip(setup.mixed, shares, strict=True)
    ]
    held_corpus = tokenise(held_out, model.tokenizer, seq_len, options.validation_size) if held_out else None
    if len({corpus.pairs is None for corpus in (*corpora, held_corpus) if corpus}) > 1:
        raise InputError("data and validation_data must all be text, or all be prompts with completions")
    answer_length = None
    if isinstance(model.family, FixedCanvas):
        answer_length = max(_answer_length(options, corpus, seq_len) or 0 for corpus in corpora) or None
        if isinstance(model.family, Embedding):  # it has seen no shorter window, so it always samples a whole one
            answer_length = answer_length or seq_len - 1
        model.family = replace(model.family, answer_length=answer_length, seq_len=seq_len if answer_length else None)

    parts = [examples_of(corpus, seq_len, answer_length, options.streaming) for corpus in corpora]
    shares = shares_of(options.data_weights or [*map(len, parts)])
    held = [examples_of(held_corpus, seq_len, answer_length)] if held_corpus else []
    for n, part in enumerate([] if held else parts):
        among = min(len(part), STREAM_CHUNK) if options.streaming else len(part)
        own, parts[n] = part.split(
            min(setup.held_out(len(part), among), math.ceil(shares[n] * options.validation_size))
        )
        held.append(own)
    validation = [part.example(i) for part in held for i in range(min(len(part), options.validation_size))]
    for source, part, share in zip(setup.mixed, parts, shares, strict=True) if len(parts) > 1 else ():
        epochs = share * options.steps * options.batch_size / len(part)
        log.info(
            "%s gives %.1f%% of the examples, which is %.2g times its %d", source.name, 100 * share, epochs, len(part)
        )

    def digest(tokens: int | list[int] | None) -> tuple[int | list[int], str]:
        # A stream is read further when a run is extended, so only what was read before can be compared.
        earlier, found, lengths = tokens if isinstance(tokens, list) else [tokens], hashlib.sha256(), []
        for corpus, count in zip(corpora, itertools.cycle(earlier)):
            lengths.append(len(read := corpus.tokens[: count if options.streaming else None]))
            found.update(read.data if options.streaming else corpus.summary.digest.encode())
        for example in validation:
            found.update(example.tokens.tobytes())
        return lengths if len(lengths) > 1 else lengths[0], found.hexdigest()

    train = Mixture(parts, shares) if len(parts) > 1 else parts[0]
    data = TrainingData(train, validation, options.batch_size, options.seed, options.streaming)
    if isinstance(model.family, Embedding):
        return Denoising(model, model.family, data, options.importance_sampling, setup.spread), digest
    return Likelihood(model.transformer, with_likelihood(model.family), data, options, setup.spread), digest


def _answer_length(options: TrainOptions, corpus: Corpus, seq_len: int) -> int | None:
    if corpus.pairs is None:
        if options.answer_length:
            raise InputError(f"answer_length applies to prompts with completions, and {corpus.name} is plain text")
        return None
    longest = int(corpus.pairs[: STREAM_CHUNK if options.streaming else None, 2].max())
    return options.answer_length or min(longest, seq_len - 1)


def drafting(setup: Setup) -> tuple[Objective, Digest]:
    options, model, target = setup.options, setup.model, setup.model.transformer.requires_grad_(False)
    sources = [source for source in setup.sources if source]
    read = [setup.encode([question.prompt for question in read_questions(s)]) for s in sources]
    length = setup.new_tokens(read[0])
    sampling = replace(options.sampling(0), max_new_tokens=length, seed=options.seed)
    prompts, *others = (
        setup.fitting(rows, [len(row) + length for row in rows], s) for rows, s in zip(read, sources, strict=True)
    )
    held = others[0][: options.validation_size] if others else []

    size = sum(len(prompt) + length for prompt in prompts) * 2 * len(taps_of(target)) * target.config.width
    log.info("The model's answers to %d prompts take up to %.1f GB in cache_dir", len(prompts), size / 1e9)
    if len(prompts) > options.steps * options.batch_size:
        log.warning("The run is too short to use all of those prompts; fewer would be quicker")

    def traced(prompts: list[list[int]]) -> list[Trace]:
        return trace(model, prompts, sampling, taps_of(target), options, setup.spread)

    data = setup.listed(traced(prompts), traced(held))
    drafter = read_drafter(setup.resumed, target) if setup.resumed else new_drafter(target, data, options)
    configure(drafter.transformer, options)
    return Drafting(drafter, data, setup.spread), digest_of(prompts, held, fingerprint(target))


def thinking(setup: Setup) -> tuple[Objective, Digest]:
    options, model, (source, held_out) = setup.options, setup.model, setup.sources
    stages = model.muser.config.count // options.thoughts_per_step + 1 if options.curriculum else 0
    if options.steps <= (before := stages * (options.curriculum or 0)):
        raise InputError(f"the curriculum's last stage begins after {before} updates, so steps must be more than that")

    def encoded(rows: list[Worked], source: Source) -> list[Staged]:
        staged = [
            Staged(prompt, model.tokenizer.encode_answers([*map(row.after, range(stages)), row.answer]))
            for prompt, row in zip(setup.encode([row.prompt for row in rows]), rows, strict=True)
        ]
        longest = [max(map(len, row.answers)) for row in staged]
        if options.answer_length and max(longest) > options.answer_length:
            raise InputError(f"{source.name} has an answer of {max(longest)} tokens, more than answer_length")
        sizes = [len(row.prompt) + model.thinking_room + n for row, n in zip(staged, longest, strict=True)]
        return setup.fitting(staged, sizes, source)

    worked = read_worked(source, with_steps=bool(stages))
    if stages and not any(row.steps for row in worked):
        raise InputError(f"{source.name} has no steps for a curriculum: no steps column, and no answer of two lines")
    rows, held = encoded(worked, source), encoded(read_worked(held_out, bool(stages)), held_out) if held_out else []
    setup.settle_canvas(options.answer_length, max(len(answer) for row in rows for answer in row.answers))
    objective = Rollout(model.muser, setup.listed(rows, held), options, options.steps, setup.spread)
    return objective, digest_of(rows, held)


def digest_of(*parts: object) -> Digest:
    found = hashlib.sha256(repr(parts).encode()).hexdigest()
    return lambda tokens: (0, found)

"""From options to the model and data of a run."""

import hashlib
import math
from dataclasses import fields, replace
from pathlib import Path

from diffusionlm.data.corpus import Corpus, tokenise, train_tokenizer
from diffusionlm.data.examples import STREAM_CHUNK, TrainingData, examples_of
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.families.autoregressive import Autoregressive
from diffusionlm.families.base import FixedCanvas
from diffusionlm.families.block import DEFAULT_BLOCK_SIZE, Block
from diffusionlm.families.embedding import Embedding, signal_table
from diffusionlm.families.schedule import SURVIVALS
from diffusionlm.language_model import LanguageModel, check_family, load
from diffusionlm.model.config import PRESETS, LatentConfig, ModelSize, TransformerConfig
from diffusionlm.model.tokenizer import Tokenizer
from diffusionlm.model.transformer import Transformer
from diffusionlm.objectives.options import EmbeddingOptions
from diffusionlm.options import changed, check_choice
from diffusionlm.training.options import TrainOptions
from diffusionlm.training.run_folder import Digest

_EMBEDDING_ONLY = [f.name for f in fields(EmbeddingOptions)]


def preset_size(options: TrainOptions) -> ModelSize | None:
    """None when the run starts from a checkpoint."""
    return options.model if isinstance(options.model, ModelSize) else PRESETS.get(str(options.model))


def peak_lr(options: TrainOptions, model: LanguageModel) -> float:
    return options.lr or (0.25 if preset_size(options) else 0.025) / model.transformer.config.width


def prepare(options: TrainOptions, resumed: Path | None) -> tuple[LanguageModel, TrainingData, Digest]:
    """The model in float32 on the CPU, its data, and a way to tell whether that data has changed."""
    source = Source(options.data, options)
    held_out = Source(options.validation_data, options, "validation") if options.validation_data else None
    model = load(resumed, dtype="float32", device="cpu") if resumed else _starting_model(options, source)
    config = model.transformer.config
    seq_len = config.context if preset_size(options) else options.seq_len or model.default_seq_len
    _check_seq_len(seq_len, model.family.block_size if isinstance(model.family, Block) else 1)
    model.transformer.config = replace(config, context=max(config.context, seq_len))

    needed = STREAM_CHUNK * math.ceil(options.steps * options.batch_size / STREAM_CHUNK + 1) + options.validation_size
    corpus = tokenise(source, model.tokenizer, seq_len, needed if options.streaming else None)
    answer_length = None
    if isinstance(model.family, FixedCanvas):
        answer_length = _answer_length(options, corpus, seq_len)
        if isinstance(model.family, Embedding):  # it has seen no shorter window, so it always samples a whole one
            answer_length = answer_length or seq_len - 1
        model.family = replace(model.family, answer_length=answer_length, seq_len=seq_len if answer_length else None)
    train = examples_of(corpus, seq_len, answer_length, options.streaming)
    if held_out:
        held_corpus = tokenise(held_out, model.tokenizer, seq_len, options.validation_size)
        if (held_corpus.pairs is None) != (corpus.pairs is None):
            raise InputError("data and validation_data must both be text, or both be prompts with completions")
        held = examples_of(held_corpus, seq_len, answer_length)
    else:
        among = min(len(train), STREAM_CHUNK) if options.streaming else len(train)
        count = min(options.validation_size, math.ceil(options.validation_share * among), len(train) - 1)
        held, train = train.split(count)
    validation = [held.example(i) for i in range(min(len(held), options.validation_size))]

    def digest(tokens: int | None) -> tuple[int, str]:
        # A stream is read further when a run is extended, so only what was read before can be compared.
        read = corpus.tokens[: tokens if options.streaming else None]
        found = hashlib.sha256(read.data if options.streaming else corpus.summary.digest.encode())
        for example in validation:
            found.update(example.tokens.tobytes())
        return len(read), found.hexdigest()

    return model, TrainingData(train, validation, options.batch_size, options.seed, options.streaming), digest


def _starting_model(options: TrainOptions, source: Source) -> LanguageModel:
    if size := preset_size(options):
        family = options.family or "block"
        _check_family_options(options, family)
        block_size = (options.block_size or DEFAULT_BLOCK_SIZE) if family == "block" else 1
        seq_len = options.seq_len or math.ceil(256 / block_size) * block_size
        _check_seq_len(seq_len, block_size)
        if options.tokenizer:
            tokenizer = Tokenizer.load(options.tokenizer)
        else:
            tokenizer = train_tokenizer(source, options.vocab_size or 4096)
        config = TransformerConfig.of(size, len(tokenizer), seq_len)
        if family == "embedding":
            return _embedding_model(options, config, tokenizer)
        transformer = Transformer(config).initialise(options.seed)
        model = LanguageModel(transformer, tokenizer, Autoregressive(), [tokenizer.end_id])
    else:
        name = str(options.model)
        if "/" not in name and not Path(name).exists():
            raise InputError(f"model {name!r} is not a preset ({', '.join(PRESETS)}), a folder or a hub id")
        if options.tokenizer or options.vocab_size:
            raise InputError("tokenizer and vocab_size apply to a preset; a checkpoint keeps its own tokenizer")
        model = load(name, dtype="float32", device="cpu")
        family = options.family or model.family.name
        _check_family_options(options, family)
        fixed = changed(options, {"noise_schedule", *_EMBEDDING_ONLY} - {"importance_sampling"})
        if isinstance(model.family, Embedding) and family == "embedding" and fixed:
            raise InputError(f"{', '.join(fixed)} can be set only for a preset; a checkpoint keeps its own")
    model.convert(family, options.block_size)
    return model


def _embedding_model(options: TrainOptions, config: TransformerConfig, tokenizer: Tokenizer) -> LanguageModel:
    latent = LatentConfig(options.embedding_width, options.self_conditioning, options.absorbing)
    transformer = Transformer(replace(config, latent=latent)).initialise(options.seed)
    if not options.normalise_embeddings:  # start at the size of the noise
        transformer.head.weight.data /= transformer.head.weight.data.std()
    schedule, steps = options.noise_schedule or "focused", options.diffusion_steps
    family = Embedding(
        noise_schedule=signal_table(schedule, steps) if callable(schedule) else schedule,
        diffusion_steps=steps,
        loss=options.embedding_loss,
        normalised=options.normalise_embeddings,
    )
    return LanguageModel(transformer, tokenizer, family, [tokenizer.end_id])


def _check_family_options(options: TrainOptions, family: str) -> None:
    check_family(family, options.block_size)
    unused = {
        "ar": ["answer_length", "noise_schedule", "noise_range", "noise_search_every", *_EMBEDDING_ONLY],
        "masked": ["noise_search_every", *_EMBEDDING_ONLY],
        "block": ["answer_length", *_EMBEDDING_ONLY],
        "embedding": ["objective", "noise_range", "noise_search_every"],
    }
    if refused := changed(options, unused[family]):
        raise InputError(f"{', '.join(refused)} cannot be used with the {family} family")
    if family != "embedding" and isinstance(options.noise_schedule, str):
        check_choice(f"for {family}, noise_schedule", options.noise_schedule, SURVIVALS)
    if family in ("block", "embedding") and options.attention == "flash":
        raise InputError(f"flash attention cannot express the two ranges of {family} training; use auto")


def _check_seq_len(seq_len: int, block_size: int) -> None:
    if seq_len % block_size:
        raise InputError(f"seq_len ({seq_len}) must be a multiple of block_size ({block_size})")


def _answer_length(options: TrainOptions, corpus: Corpus, seq_len: int) -> int | None:
    if corpus.pairs is None:
        if options.answer_length:
            raise InputError(f"answer_length applies to prompts with completions, and {corpus.name} is plain text")
        return None
    longest = int(corpus.pairs[: STREAM_CHUNK if options.streaming else None, 2].max())
    return options.answer_length or min(longest, seq_len - 1)

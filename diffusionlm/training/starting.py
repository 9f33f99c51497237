"""The model that a run starts from."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from diffusionlm.data.corpus import train_tokenizer
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.families.autoregressive import Autoregressive
from diffusionlm.families.block import DEFAULT_BLOCK_SIZE
from diffusionlm.families.embedding import Embedding, signal_table
from diffusionlm.language_model import LanguageModel
from diffusionlm.model.adapters import ADAPTER, Lora, add_adapters
from diffusionlm.model.checkpoint import read_checkpoint
from diffusionlm.model.config import PRESETS, LatentConfig, ModelSize, TransformerConfig
from diffusionlm.model.tokenizer import Tokenizer
from diffusionlm.model.transformer import Transformer
from diffusionlm.model.weights import read_tensors
from diffusionlm.options import changed
from diffusionlm.training.options import TrainOptions
from diffusionlm.training.pairings import EMBEDDING_ONLY, check_pairing

_CPU = torch.device("cpu")


def starting_model(
    options: TrainOptions, sources: Sequence[Source], resumed: Path | None, dtype: torch.dtype
) -> LanguageModel:
    """On the CPU. What is trained is float32; frozen matrices that are stored in `dtype` stay in it."""
    if options.objective == "draft":
        return pretrained(options, dtype)
    stored_as = None if options.lora_rank else torch.float32
    if resumed:
        model = LanguageModel.of(read_checkpoint(resumed, stored_as, _CPU, merged=False))
    else:
        model = _fresh(options, options.preset, sources) if options.preset else pretrained(options, stored_as)
        if options.objective == "prm":
            model.family = Autoregressive(model.family.mask_id)
            model.transformer.add_score_head(options.labels)
        if options.objective == "rollout":
            model.transformer.set_thinking(options.thinking(model.transformer.config.thinking))
    if rank := options.lora_rank:
        for name, weight in model.transformer.named_parameters():
            if weight.ndim < 2 or weight.dtype is not dtype or name.startswith("latent."):
                weight.data = weight.data.float()
        stored = read_tensors(resumed / ADAPTER) if resumed else None
        add_adapters(model.transformer, Lora(rank, options.lora_alpha or 2 * rank), options.seed, stored)
    return model


def configure(transformer: Transformer, options: TrainOptions) -> None:
    transformer.gradient_checkpointing, transformer.backend = options.gradient_checkpointing, options.attention
    if options.compile:
        transformer.compile_layers()


def check_seq_len(seq_len: int, block_size: int) -> None:
    if seq_len % block_size:
        raise InputError(f"seq_len ({seq_len}) must be a multiple of block_size ({block_size})")


def pretrained(options: TrainOptions, dtype: torch.dtype | None) -> LanguageModel:
    name = str(options.model)
    if "/" not in name and not Path(name).exists():
        raise InputError(f"model {name!r} is not a preset ({', '.join(PRESETS)}), a folder or a hub id")
    if options.tokenizer or options.vocab_size:
        raise InputError("tokenizer and vocab_size apply to a preset; a checkpoint keeps its own tokenizer")
    model = LanguageModel.of(read_checkpoint(name, dtype, _CPU, options.family, options.block_size))
    if model.transformer.config.score_head:
        raise InputError(f"{name} is a reward model, and a run starts from a language model")
    if model.transformer.config.thinking and options.objective != "rollout":
        raise InputError(f"{name} thinks before it answers, and only the rollout objective trains through thoughts")
    family = options.family or model.family.name
    check_pairing(options, family)
    fixed = changed(options, {"noise_schedule", *EMBEDDING_ONLY} - {"importance_sampling"})
    if isinstance(model.family, Embedding) and family == "embedding" and fixed:
        raise InputError(f"{', '.join(fixed)} can be set only for a preset; a checkpoint keeps its own")
    model.convert(family, options.block_size, options.logit_shift)
    return model


def _fresh(options: TrainOptions, size: ModelSize, sources: Sequence[Source]) -> LanguageModel:
    family = options.family or ("ar" if options.objective == "rollout" else "block")
    check_pairing(options, family)
    block_size = (options.block_size or DEFAULT_BLOCK_SIZE) if family == "block" else 1
    seq_len = options.seq_len or math.ceil(256 / block_size) * block_size
    check_seq_len(seq_len, block_size)
    if options.tokenizer:
        tokenizer = Tokenizer.load(options.tokenizer)
    else:
        tokenizer = train_tokenizer(sources, options.vocab_size or 4096)
    config = TransformerConfig.of(size, len(tokenizer), seq_len)
    if family == "embedding":
        return _embedding_model(options, config, tokenizer)
    transformer = Transformer(config).initialise(options.seed)
    model = LanguageModel(transformer, tokenizer, Autoregressive(), [tokenizer.end_id])
    model.convert(family, options.block_size, options.logit_shift)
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

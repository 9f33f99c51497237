"""Options of decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from diffusionlm.errors import InputError
from diffusionlm.options import changed, check_choice, check_range

QUOTAS = ("tokens_per_step", "steps", "threshold", "factor", "entropy_bound", "quota")
_WORKLOAD = {"num_samples", "mbr", "batch_size", "max_new_tokens", "min_new_tokens", "chat"}
_MASKED_ONLY = ("suffix", "approximate_cache")
_DIFFUSION_ONLY = (
    *QUOTAS,
    "remasking",
    "tempered_ranking",
    "schedule",
    "revision",
    "revision_rate",
    "block_size",
    "guidance",
    *_MASKED_ONLY,
)
_EMBEDDING_ONLY = ("sampler", "clamp")
_UNUSED = {
    "ar": {*_DIFFUSION_ONLY, *_EMBEDDING_ONLY},
    "masked": {"draft", *_EMBEDDING_ONLY},
    "block": {"draft", *_MASKED_ONLY, *_EMBEDDING_ONLY},
    "embedding": {*_DIFFUSION_ONLY, "draft", "top_k", "top_p", "cache", "cuda_graphs"} - {"steps"},
}


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    max_new_tokens: int | None = None
    """The most tokens in a completion. By default 128; for masked and embedding, the canvas that was trained on."""
    min_new_tokens: int = 0
    """Do not stop before this many tokens."""
    temperature: float | None = None
    """0 is greedy. By default 0; 0.4 with mbr; or 1 with top_k, top_p or several samples. For embedding it scales
    the noise, and is also 1 for an empty prompt."""
    top_k: int | None = None
    """Draw among the k likeliest tokens."""
    top_p: float | None = None
    """Draw among the fewest likeliest tokens whose probability reaches p."""
    remasking: str | Callable[..., Any] | None = None
    """How masks are ranked: low_confidence (the default), margin, entropy, left_to_right or random."""
    tempered_ranking: bool = False
    """Take confidence, margin and entropy after temperature and truncation, as Dream's and SDAR's own code does."""
    tokens_per_step: int | None = None
    """Reveal this many tokens in a pass. With no rule for how many, one is revealed."""
    steps: int | None = None
    """Spread the whole completion over this many passes, with at least one for each block. For embedding,
    20 by default."""
    schedule: str = "linear"
    """How steps shares out a block's tokens: linear or cosine."""
    threshold: float | None = None
    """Reveal every token with at least this confidence."""
    factor: float | None = None
    """Reveal the most tokens n for which (n + 1)(1 - the least confidence) is at most this."""
    entropy_bound: float | None = None
    """Reveal tokens while their entropies, less the largest, sum to at most this."""
    quota: Callable[..., Any] | None = None
    """Your own rule for how many to reveal, from Python."""
    revision: str | Callable[..., Any] | None = None
    """Mask revealed tokens again, as ReMDM does: cap, rescale or confidence."""
    revision_rate: float = 0.05
    """The cap on, or the scale of, the chance of that."""
    block_size: int | None = None
    """For masked: fill the canvas in blocks of this many tokens, from left to right."""
    guidance: float = 0.0
    """The weight w of classifier-free guidance away from a masked prompt."""
    suffix: str | None = None
    """For masked: text that follows the completion, which then fills a gap of exactly max_new_tokens."""
    draft: str | Path | None = None
    """For ar: a drafter's folder, or the word context to draft by copying alone. It changes speed, not output."""
    sampler: str | None = None
    """For embedding: ddpm (the default), ddim or dpm_solver."""
    clamp: bool = False
    """For embedding: move each prediction to the nearest token's embedding."""
    hard_thoughts: bool = False
    """For a model that thinks: replace each thought by its nearest token."""
    stop: str | Sequence[str] = ()
    """Strings that end a completion."""
    stop_token_ids: Sequence[int] = ()
    """Tokens that end a completion, beside the model's own end tokens."""
    chat: bool = False
    """Treat a text prompt as a user's message."""
    num_samples: int = 1
    """Completions for each prompt."""
    mbr: int | None = None
    """Draw this many candidates for each completion, and keep the one with the highest BLEU against the others."""
    batch_size: int = 16
    """The most completions that are decoded together."""
    seed: int = 0
    """A completion depends on this, its prompt and which sample of that prompt it is, and on nothing else."""
    cache: bool = True
    """Keep the keys of finished tokens. It is exact; turn it off only to check that."""
    approximate_cache: str | None = None
    """For masked with block_size: within a block, reuse the keys before it (prefix) or on both sides (dual)."""
    cuda_graphs: bool = True
    """On a GPU with Triton attention, replay each recurring pass as a CUDA graph."""
    details: bool = False
    """Also return each token's reveal step and log-probability."""

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens top_k tokens_per_step steps block_size num_samples mbr batch_size", 1)
        check_range(self, "min_new_tokens temperature entropy_bound guidance seed stop_token_ids", 0)
        check_range(self, "factor", 0, above=True)
        check_range(self, "top_p revision_rate", 0, 1, above=True)
        check_range(self, "threshold", 0, 1)
        check_choice("schedule", self.schedule, ["linear", "cosine"])
        if isinstance(self.remasking, str):
            check_choice(
                "remasking",
                self.remasking,
                ["low_confidence", "margin", "entropy", "left_to_right", "random"],
            )
        if self.sampler is not None:
            check_choice("sampler", self.sampler, ["ddim", "ddpm", "dpm_solver"])
        if isinstance(self.revision, str):
            check_choice("revision", self.revision, ["cap", "rescale", "confidence"])
        if self.approximate_cache is not None:
            check_choice("approximate_cache", self.approximate_cache, ["prefix", "dual"])
        if not self.cache and (needy := changed(self, ["approximate_cache", "draft"])):
            raise InputError(f"{needy[0]} needs the cache")
        if len(quotas := changed(self, QUOTAS)) > 1:
            raise InputError(f"{' and '.join(quotas)} each set how many tokens a pass reveals; choose one")
        for option, needs in (
            ("schedule", "steps"),
            ("revision_rate", "revision"),
            ("approximate_cache", "block_size"),
        ):
            if changed(self, [option]) and not changed(self, [needs]):
                raise InputError(f"{option} has no effect without {needs}")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise InputError(f"min_new_tokens ({self.min_new_tokens}) is above max_new_tokens ({self.max_new_tokens})")
        if self.suffix and (self.stop or self.stop_token_ids):
            raise InputError("a completion before a suffix fills its whole gap, so it cannot stop")
        if "" in self.stop_strings:
            raise InputError("stop cannot be an empty string")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    @property
    def draw_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        if self.mbr and self.mbr > 1:
            return 0.4
        return 1.0 if changed(self, ["top_k", "top_p", "num_samples"]) else 0.0

    def check_family(self, family: str) -> None:
        """Refuse the options that would do nothing."""
        if refused := changed(self, _UNUSED[family]):
            raise InputError(f"{', '.join(refused)} cannot be used with a model of the {family} family")


def parse_schedule(schedule: str, option: str = "schedules") -> dict[str, Any]:
    """From `steps=16,remasking=margin` to sampling options."""
    try:
        settings = {name.strip(): yaml.safe_load(value) for name, value in (p.split("=") for p in schedule.split(","))}
        SamplingOptions(**settings)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{option}: {schedule!r} is not a list of sampling options as NAME=VALUE: {error}") from error
    if fixed := settings.keys() & _WORKLOAD:
        raise InputError(f"{option} cannot set {min(fixed)}: it says how to decode, not how much")
    return settings

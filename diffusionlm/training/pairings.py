"""Which objectives suit which families, and which options each uses. Any other is refused."""

from dataclasses import fields
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.families.schedule import SURVIVALS
from diffusionlm.language_model import check_family
from diffusionlm.objectives.options import DraftOptions, EmbeddingOptions, RolloutOptions, RoundOptions, ThoughtOptions
from diffusionlm.options import changed, check_choice
from diffusionlm.training.options import TrainOptions


def _names(options: Any) -> set[str]:
    return {field.name for field in fields(options)}


EMBEDDING_ONLY = _names(EmbeddingOptions)
_NOISE = {"noise_schedule", "noise_range", "noise_search_every", "complementary_masks"}
_ADAPTERS = {"lora_rank", "lora_alpha"}
_ROUNDS = {"completion_column", *_ADAPTERS, *_names(RolloutOptions), *_names(RoundOptions)}
_PREFERENCE = {"beta", "nll_weight", "preference_weight", "draws"}
_CLIPPED = {"ratio", "normalise", "clip", "clip_high", "kl_weight", "entropy_weight"}
_GROUPS = {"estimator", "draws", "length_weight"}
_USED = {
    "nll": {*_NOISE, *EMBEDDING_ONLY, *_ADAPTERS, "answer_length", "streaming", "text_column", "completion_column"},
    "draft": _names(DraftOptions) | _names(RolloutOptions),
    "dpo": {*_PREFERENCE, *_ADAPTERS, "answer_length", "chat"},
    "rpo": {*_PREFERENCE, *_ROUNDS, "pairs_per_prompt"},
    "grpo": {*_CLIPPED, *_GROUPS, *_ROUNDS, "scale_rewards"},
    "kimi": {*_GROUPS, *_ROUNDS, "tau"},
    "prm": {*_ROUNDS, "labels", "continuations", "nll_weight"} - {"reward", "reward_weights"},
    "revise": {*_ROUNDS, "attempts", "draws"} - {"reward", "reward_weights"},
    "ppo": {*_CLIPPED, *_ROUNDS, "verifier", "step_reward", "gae_lambda", "value_weight"},
    "rollout": {*_names(ThoughtOptions), *_ADAPTERS, "answer_length", "chat", "completion_column"},
}
_UNUSED_BY_FAMILY = {
    "ar": {"answer_length", "estimator", "draws", *_NOISE, *EMBEDDING_ONLY},
    "masked": {"noise_search_every", "halting", *EMBEDDING_ONLY},
    "block": {"answer_length", "halting", *EMBEDDING_ONLY},
    "embedding": {"objective", *_NOISE} - {"noise_schedule"},
}
_ONLY_AR = {
    "draft": "only a causal model checks a draft exactly in one pass",
    "ppo": "its values and step rewards follow the text from left to right",
}


def check_objective(options: TrainOptions) -> None:
    name = options.objective_name
    if refused := changed(options, set().union(*_USED.values()) - _USED[name]):
        raise InputError(f"{', '.join(refused)} cannot be used with the {name} objective")
    if options.preset and (name not in ("nll", "rollout") or options.lora_rank):
        raise InputError(f"{'lora_rank' if options.lora_rank else name} starts from a trained model, not a preset")
    if name in ("grpo", "kimi", "rpo", "revise") and options.group_size < 2:
        raise InputError(f"{name} compares the samples of a group, so group_size must be at least 2")
    if name in ("grpo", "kimi", "ppo", "prm") and options.batch_size % options.group_size:
        raise InputError(f"batch_size ({options.batch_size}) must be a multiple of group_size ({options.group_size})")
    if name not in ("nll", "draft", "dpo", "rollout") and options.temperature == 0:
        raise InputError(f"{name} learns from varied samples, so temperature must be above 0")
    if options.preference_weight == 0 and not (options.nll_weight or (name == "rpo" and options.nll_weight is None)):
        raise InputError("with preference_weight and nll_weight both 0 there is no loss")
    on_policy = (options.round_steps or (1 if name == "grpo" else 2)) == 1
    if on_policy and (idle := changed(options, ["ratio", "clip", "clip_high", "tau"])):
        raise InputError(f"{idle[0]} has no effect in a round's first update; set round_steps above 1")
    if options.labels == "outcome" and changed(options, ["continuations"]):
        raise InputError("continuations has no effect with labels outcome")


def check_pairing(options: TrainOptions, family: str) -> None:
    check_family(family, options.block_size, options.logit_shift)
    name = options.objective_name
    if name in _ONLY_AR and family != "ar":
        raise InputError(f"{name} cannot train a model of the {family} family: {_ONLY_AR[name]}")
    if name != "nll" and family == "embedding":
        raise InputError(f"{name} cannot train a model of the embedding family: it gives an answer no likelihood")
    if name == "prm" and family == "masked" and options.labels != "outcome":
        raise InputError("a masked model cannot continue from a step on the canvas that it knows; use labels outcome")
    if refused := changed(options, _UNUSED_BY_FAMILY[family]):
        raise InputError(f"{', '.join(refused)} cannot be used with the {family} family")
    if family != "embedding" and isinstance(options.noise_schedule, str):
        check_choice(f"for {family}, noise_schedule", options.noise_schedule, SURVIVALS)
    if options.attention == "flash" and (family in ("block", "embedding") or options.objective == "draft"):
        kind = "draft" if options.objective == "draft" else family
        raise InputError(f"flash attention cannot express the two ranges of {kind} training; use auto")

"""Llama checkpoints in transformers' layout: their settings and tensor names, and ours."""

from typing import Any

from torch import Tensor

from diffusionlm.errors import InputError
from diffusionlm.model.config import TransformerConfig
from diffusionlm.model.transformer import Transformer

_LAYER = {
    "attention_norm": ["input_layernorm"],
    "qkv.weight": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out.weight": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up.weight": ["mlp.gate_proj", "mlp.up_proj"],
    "down.weight": ["mlp.down_proj"],
}
_REQUIRED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "sliding_window": None,
    "quantization_config": None,
    "auto_map": None,
}
_ROPE_SETTINGS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}


def config_from_llama(settings: dict[str, Any]) -> TransformerConfig:
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    for name, value in _REQUIRED.items():
        if (found := rope.get(name, settings.get(name, value))) != value:
            raise InputError(f"{name}={found!r} is not supported; only plain Llama models can be read")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _ROPE_SETTINGS:
        raise InputError(f"rope_type={kind!r} is not supported; {', '.join(_ROPE_SETTINGS)} are")
    heads = settings["num_attention_heads"]
    return TransformerConfig(
        layers=settings["num_hidden_layers"],
        width=settings["hidden_size"],
        heads=heads,
        key_heads=settings.get("num_key_value_heads") or heads,
        head_size=settings.get("head_dim") or settings["hidden_size"] // heads,
        mlp_width=settings["intermediate_size"],
        vocab_size=settings["vocab_size"],
        context=settings.get("max_position_embeddings", 2048),
        rope_theta=float(rope.get("rope_theta", settings.get("rope_theta", 10_000))),
        rope_scaling={name: rope[name] for name in _ROPE_SETTINGS[kind]} or None,
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        tied_head=settings.get("tie_word_embeddings", False),
    )


def llama_names(config: TransformerConfig) -> dict[str, list[str]]:
    """Each of our tensors, and the Llama tensors that are stacked in it."""
    names = {"norm": ["model.norm"], "head.weight": ["model.embed_tokens"]}
    if not config.tied_head:
        names |= {"embedding": ["model.embed_tokens"], "head.weight": ["lm_head"]}
    for depth in range(config.layers):
        for ours, parts in _LAYER.items():
            names[f"layers.{depth}.{ours}"] = [f"model.layers.{depth}.{part}" for part in parts]
    return {ours: [f"{part}.weight" for part in parts] for ours, parts in names.items()}


def is_redundant(name: str, config: TransformerConfig) -> bool:
    """Whether a Llama file's tensor only repeats what the config implies."""
    return name.endswith("rotary_emb.inv_freq") or (config.tied_head and name == "lm_head.weight")


def to_transformers(transformer: Transformer) -> Any:
    """The same weights, sharing memory, as transformers' causal Llama."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config, ours = transformer.config, transformer.state_dict()
    scaling = config.rope_scaling or {}
    kind = next(name for name, settings in _ROPE_SETTINGS.items() if set(settings) == set(scaling))
    settings = LlamaConfig(
        num_hidden_layers=config.layers,
        hidden_size=config.width,
        num_attention_heads=config.heads,
        num_key_value_heads=config.key_heads,
        head_dim=config.head_size,
        intermediate_size=config.mlp_width,
        vocab_size=config.vocab_size,
        max_position_embeddings=config.context,
        rope_parameters={"rope_type": kind, "rope_theta": config.rope_theta, **scaling},
        rms_norm_eps=config.norm_eps,
        tie_word_embeddings=config.tied_head,
        bos_token_id=None,
        eos_token_id=None,
    )
    heads = [count * config.head_size for count in (config.heads, config.key_heads, config.key_heads)]
    weights: dict[str, Tensor] = {}
    for name, parts in llama_names(config).items():
        pieces = ours[name].split(heads) if name.endswith("qkv.weight") else ours[name].chunk(len(parts))
        weights.update(zip(parts, pieces, strict=True))
    model = LlamaForCausalLM.from_pretrained(None, config=settings, state_dict=weights, dtype=transformer.norm.dtype)
    return model.to(transformer.device)

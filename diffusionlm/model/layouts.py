"""The layouts of public checkpoints: their settings and tensor names, and ours."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.model.config import TransformerConfig

log = logging.getLogger(__name__)

Settings = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    decoder: str
    """llama, qwen2 or qwen3."""
    family: str | None
    """None where the config does not say which kind of diffusion it is."""
    shifted: bool = False
    mask_id: int | None = None
    turn_end: int | None = None
    """The token that ends a chat turn, which the generation config omits."""


LAYOUTS = {
    **{decoder: Layout(decoder, "ar") for decoder in ("llama", "qwen2", "qwen3")},
    **{f"a2d-{decoder}": Layout(decoder, None) for decoder in ("llama", "qwen2", "qwen3")},
    "llada": Layout("llama", "masked", mask_id=126336, turn_end=126348),
    "Dream": Layout("qwen2", "masked", shifted=True, mask_id=151666, turn_end=151645),
    "sdar": Layout("qwen3", "block", mask_id=151669, turn_end=151645),
}
SHAPE = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "key_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tied_head": "tie_word_embeddings",
}
ROPE_SETTINGS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    "yarn": ["factor", "beta_fast", "beta_slow", "attention_factor", "original_max_position_embeddings"],
}
LLADA_SETTINGS = {
    "n_layers": "num_hidden_layers",
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "mlp_hidden_size": "intermediate_size",
    "embedding_size": "vocab_size",
    "max_sequence_length": "max_position_embeddings",
    "weight_tying": "tie_word_embeddings",
    "activation_type": "hidden_act",
}
# The one value of each of these that is implemented. None stands for anything off: false, zero or null.
_FIXED: Settings = {
    **dict.fromkeys(["hidden_act", "activation_type"], "silu"),
    **dict.fromkeys(["partial_rotary_factor", "block_group_size"], 1),
    **dict.fromkeys(["rope", "layer_norm_with_affine", "truncate"], True),
    **dict.fromkeys(["attention_bias", "mlp_bias", "rope_interleaved", "use_sliding_window", "use_mrope"]),
    **dict.fromkeys(["alibi", "attention_layer_norm", "bias_for_layer_norm", "include_bias", "include_qkv_bias"]),
    **dict.fromkeys(["input_emb_norm", "multi_query_attention", "scale_logits", "clip_qkv", "quantization_config"]),
    "block_type": "llama",
    "layer_norm_type": "rms",
}
_DROPOUTS = ("attention_dropout", "embedding_dropout", "residual_dropout")
# These describe, initialise or train a model, or belong to a part that the settings above turn off.
_INERT = """_name_or_path _attn_implementation_autoset architectures auto_map model_type transformers_version dtype
torch_dtype precision use_cache bos_token_id eos_token_id pad_token_id mask_token_id initializer_range init_std init_fn
init_device init_cutoff_factor mlp_ratio flash_attention attn_implementation rope_full_precision alibi_bias_max
attention_layer_norm_with_affine sliding_window max_window_layers layer_types fuse_cross_entropy micro_forward
skip_checkpoint debug ep_size block_size rope_theta rope_scaling rope_parameters diffusionlm"""
_LAYER = {  # ours: Llama's, LLaDA's
    "attention_norm": ("input_layernorm", "attn_norm"),
    "qkv.weight": ("self_attn.q_proj self_attn.k_proj self_attn.v_proj", "q_proj k_proj v_proj"),
    "out.weight": ("self_attn.o_proj", "attn_out"),
    "mlp_norm": ("post_attention_layernorm", "ff_norm"),
    "gate_up.weight": ("mlp.gate_proj mlp.up_proj", "ff_proj up_proj"),
    "down.weight": ("mlp.down_proj", "ff_out"),
}


def layout_of(settings: Settings) -> Layout:
    if (kind := settings.get("model_type")) not in LAYOUTS:
        raise InputError(f"model_type={kind!r} is not supported; {', '.join(LAYOUTS)} are")
    return LAYOUTS[kind]


def read_config(settings: Settings) -> TransformerConfig:
    """From a public `config.json`."""
    layout = layout_of(settings)
    _check(settings, layout)
    if settings["model_type"] == "llada":
        implied = {"intermediate_size": settings.get("mlp_ratio", 4) * settings["d_model"], "rms_norm_eps": 1e-5}
        settings = implied | settings | {v: settings[k] for k, v in LLADA_SETTINGS.items() if settings.get(k)}
    heads = settings["num_attention_heads"]
    values = {
        "num_key_value_heads": heads,
        "head_dim": 128 if layout.decoder == "qwen3" else settings["hidden_size"] // heads,
        "max_position_embeddings": 2048 if layout.decoder == "llama" else 32768,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    } | {name: value for name, value in settings.items() if value is not None}
    theta, scaling = _rope(values)
    if scaling and "beta_fast" in scaling:  # Qwen's instructions for YaRN leave the context as it was
        stretched = int(scaling["factor"] * scaling["original_max_position_embeddings"])
        values["max_position_embeddings"] = max(values["max_position_embeddings"], stretched)
    return TransformerConfig(
        **{ours: values[theirs] for ours, theirs in SHAPE.items()},
        rope_theta=theta,
        rope_scaling=scaling,
        qkv_bias=layout.decoder == "qwen2",
        head_norm=layout.decoder == "qwen3",
    )


def tensor_names(config: TransformerConfig, model_type: str) -> dict[str, list[str]]:
    """Each of our tensors, and the public tensors that are stacked in it."""
    llada = model_type == "llada"
    embedding, norm, head, layers = (
        [f"model.transformer.{name}" for name in ("wte", "ln_f", "ff_out", "blocks")]
        if llada
        else ["model.embed_tokens", "model.norm", "lm_head", "model.layers"]
    )
    names = {"norm": [f"{norm}.weight"], "head.weight": [f"{embedding}.weight"]}
    if not config.tied_head:
        names |= {"embedding": names["head.weight"], "head.weight": [f"{head}.weight"]}
    layer = {ours: [f"{part}.weight" for part in theirs[llada].split()] for ours, theirs in _LAYER.items()}
    if config.qkv_bias:
        layer["qkv.bias"] = [name.replace("weight", "bias") for name in layer["qkv.weight"]]
    if config.head_norm:
        layer |= {"query_norm": ["self_attn.q_norm.weight"], "key_norm": ["self_attn.k_norm.weight"]}
    return names | {
        f"layers.{depth}.{ours}": [f"{layers}.{depth}.{part}" for part in parts]
        for depth in range(config.layers)
        for ours, parts in layer.items()
    }


def is_redundant(config: TransformerConfig, name: str) -> bool:
    """Whether a public file's tensor only repeats what the config implies."""
    return name.endswith("rotary_emb.inv_freq") or (config.tied_head and name == "lm_head.weight")


def _check(settings: Settings, layout: Layout) -> None:
    fixed = dict(_FIXED)
    if layout.family == "ar":
        fixed["auto_map"] = None  # its own code could compute anything
    if layout.decoder == "llama":
        fixed["sliding_window"] = None
    for name, value in (settings | _rope_settings(settings)).items():
        if name in fixed and (value or None) != fixed[name]:
            raise InputError(f"{name}={value!r} is not supported")
    if set(settings.get("layer_types") or ()) - {"full_attention"}:
        raise InputError("layer_types other than full_attention are not supported")
    # transformers defines the other layouts, and reads no further setting. These come with code of their own.
    known = {*fixed, *SHAPE.values(), *LLADA_SETTINGS, *_DROPOUTS, *_INERT.split()}
    if layout.mask_id and (unknown := [name for name, value in settings.items() if value and name not in known]):
        raise InputError(f"{', '.join(unknown)} is not supported; delete it from config.json if it changes nothing")
    if dropouts := [name for name in _DROPOUTS if settings.get(name)]:
        log.warning("%s matters only in training, and training here has no dropout", ", ".join(dropouts))


def _rope_settings(settings: Settings) -> Settings:
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    return {name: value for name, value in rope.items() if value is not None}


def _rope(settings: Settings) -> tuple[float, dict[str, float] | None]:
    rope = _rope_settings(settings)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ROPE_SETTINGS:
        raise InputError(f"rope_type={kind!r} is not supported; {', '.join(ROPE_SETTINGS)} are")
    if unknown := rope.keys() - {*ROPE_SETTINGS[kind], *_FIXED, "rope_type", "type", "rope_theta"}:
        raise InputError(f"{', '.join(sorted(unknown))} is not supported with rope_type={kind!r}")
    theta = rope.get("rope_theta") or (settings.get("rope_parameters") or {}).get("rope_theta")
    defaults = {
        "beta_fast": 32,
        "beta_slow": 1,
        "attention_factor": 1 + 0.1 * math.log(max(1, rope.get("factor", 1))),
        "original_max_position_embeddings": settings["max_position_embeddings"],
    }
    scaling = {name: (defaults | rope)[name] for name in ROPE_SETTINGS[kind]}
    return float(theta or settings.get("rope_theta", 10_000)), scaling or None

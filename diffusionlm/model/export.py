"""Our weights in a public layout: as files, or as a transformers model."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from diffusionlm.errors import InputError
from diffusionlm.model import layouts
from diffusionlm.model.checkpoint import Checkpoint
from diffusionlm.model.config import TransformerConfig
from diffusionlm.model.layouts import Settings
from diffusionlm.model.public import DLLM_MASK
from diffusionlm.model.transformer import Transformer
from diffusionlm.model.weights import write_shards

log = logging.getLogger(__name__)


def write_public(folder: Path, checkpoint: Checkpoint) -> None:
    """In the layout that the model came in, if that still describes it; otherwise in transformers' or dllm's.

    A diffusion model gets a `model_type` that transformers does not know, so it never opens as a causal model.
    """
    transformer, family, tokenizer = checkpoint.transformer, checkpoint.family, checkpoint.tokenizer
    config = transformer.config
    if config.latent or config.thinking:
        raise InputError(f"no public layout holds {'an embedding model' if config.latent else 'a model that thinks'}")
    files = copy.deepcopy(checkpoint.origin or {})
    if not files or not _describes(layouts.layout_of(files["config.json"]), family):
        if family.get("shifted"):
            raise InputError(f"no public layout holds this {family['name']} model with shifted logits")
        files = {"config.json": _settings(config, causal=family["name"] == "ar")}
        files["config.json"] |= {"bos_token_id": tokenizer.hf.bos_token_id, "eos_token_id": tokenizer.end_id}
    settings = files["config.json"]
    for name in ("vocab_size", "context"):  # training can raise these
        theirs = layouts.SHAPE[name]
        names = {theirs, *(k for k, v in layouts.LLADA_SETTINGS.items() if v == theirs)}
        if getattr(layouts.read_config(settings), name) != getattr(config, name):
            settings |= dict.fromkeys(names & settings.keys() or [theirs], getattr(config, name))
    dtype = str(transformer.norm.dtype).removeprefix("torch.")
    settings |= dict.fromkeys({"dtype", "torch_dtype"} & settings.keys() or ["dtype"], dtype)
    generation = files.setdefault("generation_config.json", {})
    generation["eos_token_id"] = checkpoint.stop_ids
    if family["name"] != "ar":
        settings |= {"mask_token_id": family["mask_id"], "diffusionlm": family}
        settings |= {"block_size": family["block_size"]} if family["name"] == "block" else {}
        if family["mask_id"] == len(tokenizer):
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.hf.add_special_tokens({"mask_token": DLLM_MASK})
    elif family.get("mask_id") is not None:  # it was a diffusion model, and has never been trained to avoid this
        generation["suppress_tokens"] = [family["mask_id"]]
    if any("--" not in code for code in (settings.get("auto_map") or {}).values()):
        log.warning("To open this in transformers, copy the original model's .py files beside it")
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=2) + "\n")
    tokenizer.save(folder)
    write_shards(folder, _tensors(transformer, settings["model_type"]))


def to_transformers(transformer: Transformer) -> Any:
    """The same weights, sharing memory, as transformers' causal model."""
    import transformers

    settings: Settings = {**_settings(transformer.config, causal=True), "bos_token_id": None, "eos_token_id": None}
    model = getattr(transformers, settings["architectures"][0]).from_pretrained(
        None,
        config=transformers.AutoConfig.for_model(**settings),
        state_dict=_tensors(transformer, settings["model_type"]),
        dtype=transformer.norm.dtype,
    )
    return model.to(transformer.device)


def _describes(layout: layouts.Layout, family: dict[str, Any]) -> bool:
    names = [layout.family] if layout.family else ["masked", "block"]
    return family["name"] in names and family.get("shifted", False) == layout.shifted


def _settings(config: TransformerConfig, causal: bool) -> Settings:
    decoder = "qwen3" if config.head_norm else "qwen2" if config.qkv_bias else "llama"
    scaling = config.rope_scaling or {}
    kind = next(name for name, settings in layouts.ROPE_SETTINGS.items() if set(settings) == set(scaling))
    return {
        "model_type": decoder if causal else f"a2d-{decoder}",
        "architectures": [f"{decoder.title()}ForCausalLM" if causal else f"A2D{decoder.title()}LMHeadModel"],
        **{theirs: getattr(config, ours) for ours, theirs in layouts.SHAPE.items()},
        "hidden_act": "silu",
        "rope_theta": config.rope_theta,  # transformers 4 and 5 both read these two
        **({"rope_scaling": {"rope_type": kind, **scaling}} if scaling else {}),
    }


def _tensors(transformer: Transformer, model_type: str) -> dict[str, Tensor]:
    config, ours = transformer.config, transformer.state_dict()
    heads = [count * config.head_size for count in (config.heads, config.key_heads, config.key_heads)]
    tensors: dict[str, Tensor] = {}
    for name, parts in layouts.tensor_names(config, model_type).items():
        pieces = ours[name].split(heads) if ".qkv." in name else ours[name].chunk(len(parts))
        tensors.update(zip(parts, pieces, strict=True))
    return tensors

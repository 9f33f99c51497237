"""LoRA adapters, through peft: adding them, storing them apart, and merging them into the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from diffusionlm.errors import InputError
from diffusionlm.model.transformer import Transformer

ADAPTER = "adapter.safetensors"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float


def add_adapters(transformer: Transformer, lora: Lora, seed: int, stored: dict[str, Tensor] | None) -> None:
    """Adapt every matrix of every layer, and freeze all else but a score or halting head."""
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError as error:
        raise InputError("lora_rank needs peft, which the lora extra installs") from error
    targets = r"layers\.\d+\.(qkv|out|gate_up|down)"
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        inject_adapter_in_model(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets), transformer)
    for name, weight in transformer.named_parameters():
        if weight.requires_grad_(_is_trained(name)).requires_grad:
            weight.data = weight.data.float()
    if stored is not None:
        _check_names(stored, split_weights(transformer)[1])
        transformer.load_state_dict(stored, strict=False)


def lora_settings(transformer: Transformer) -> dict[str, Any] | None:
    config = getattr(transformer, "peft_config", {}).get("default")
    return config and asdict(Lora(config.r, config.lora_alpha))


def split_weights(transformer: Transformer) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights under their plain names, and those that a LoRA run trains."""
    weights = transformer.state_dict()
    plain = {name.replace(".base_layer", ""): x for name, x in weights.items() if ".lora_" not in name}
    return plain, {name: x for name, x in weights.items() if _is_trained(name)}


@torch.no_grad()
def merge(weights: dict[str, Tensor], adapters: dict[str, Tensor], lora: Lora) -> None:
    """W + (alpha / rank) B A, in place and rounded once."""
    expected = [name for name in weights if _is_trained(name)]
    for name, weight in weights.items():
        if name.startswith("layers.") and weight.ndim == 2:
            expected += [name.replace("weight", f"lora_{part}.default.weight") for part in "AB"]
    _check_names(adapters, dict.fromkeys(expected))
    for name, x in adapters.items():
        if ".lora_A." in name:
            weight = weights[name.replace("lora_A.default.", "")]
            change = adapters[name.replace("lora_A", "lora_B")].to(weight.device) @ x.to(weight.device)
            weight.copy_(weight + change * (lora.alpha / lora.rank))
        elif name in weights:
            weights[name].copy_(x)


@torch.no_grad()
def frozen_copy(transformer: Transformer, dtype: torch.dtype, *, only_layers: bool = False) -> Transformer:
    """A plain transformer in `dtype`, with any adapters merged.

    With `only_layers`, just the layers' matrices are cast, so under autocast it computes what the original does.
    """
    plain, adapters = split_weights(transformer)
    weights = {
        name: x.to(dtype if not only_layers or (name.startswith("layers.") and x.ndim == 2) else x.dtype, copy=True)
        for name, x in plain.items()
    }
    if lora := lora_settings(transformer):
        with torch.autocast(transformer.device.type, enabled=False):
            merge(weights, adapters, Lora(**lora))
    copy = Transformer(transformer.config)
    copy.load_state_dict(weights, assign=True)
    copy.backend = transformer.backend
    return copy.requires_grad_(False)


@contextmanager
def without_adapters(transformer: Transformer) -> Iterator[Transformer]:
    """The model as it was before a LoRA run, with no copy."""
    adapted: list[Any] = [module for module in transformer.modules() if hasattr(module, "lora_A")]
    try:
        for module in adapted:
            module.enable_adapters(False)
        yield transformer
    finally:
        for module in adapted:
            module.enable_adapters(True)


def _is_trained(name: str) -> bool:
    return ".lora_" in name or name.startswith(("score.", "halt."))


def _check_names(stored: dict[str, Tensor], expected: dict[str, Any]) -> None:
    if odd := stored.keys() ^ expected.keys():
        raise InputError(f"{ADAPTER} has {len(odd)} missing or unexpected tensors: {', '.join(sorted(odd)[:5])}")

"""Checkpoint folders: safetensors, with plain JSON and the tokenizer beside them. No file is ever run."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from diffusionlm.errors import InputError
from diffusionlm.files import atomic, open_text
from diffusionlm.model import llama
from diffusionlm.model.config import TransformerConfig
from diffusionlm.model.tokenizer import Tokenizer
from diffusionlm.model.transformer import Transformer

FORMAT_VERSION = 1
SETTINGS = "diffusionlm.json"  # not config.json, so that transformers never opens it as a causal model
WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    transformer: Transformer
    tokenizer: Tokenizer
    family: dict[str, Any]
    stop_ids: list[int]


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "format_version": FORMAT_VERSION,
        "family": checkpoint.family,
        "stop_ids": checkpoint.stop_ids,
        "transformer": asdict(checkpoint.transformer.config),
    }
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
    checkpoint.tokenizer.save(folder)
    write_weights(folder, checkpoint.transformer)


def write_weights(folder: Path, transformer: Transformer, metadata: dict[str, str] | None = None) -> None:
    with atomic(folder / WEIGHTS) as scratch:
        save_file(transformer.state_dict(), scratch, metadata)


def saved_steps(run: Path) -> list[Path]:
    """A run folder's checkpoints, oldest first."""
    return sorted((run / "checkpoints").glob("step-*[0-9]"), key=lambda path: int(path.name.split("-")[-1]))


def is_ours(folder: Path) -> bool:
    return (folder / SETTINGS).exists() or bool(saved_steps(folder))


def read_checkpoint(source: str | Path, dtype: torch.dtype, device: torch.device) -> Checkpoint:
    """Read one of our checkpoints, a run's latest, or a Llama model, from a folder or the hub."""
    folder = _locate(source)
    try:
        if (folder / SETTINGS).exists():
            settings = read_json(folder / SETTINGS)
            if settings["format_version"] > FORMAT_VERSION:
                raise InputError(f"format {settings['format_version']} needs a newer diffusionlm")
            transformer = Transformer(TransformerConfig.from_json(settings["transformer"]))
            names = {name: [name] for name in transformer.state_dict()}
            family, stop_ids = settings["family"], settings["stop_ids"]
        else:
            settings = read_json(folder / "config.json")
            transformer = Transformer(llama.config_from_llama(settings))
            names = llama.llama_names(transformer.config)
            if (folder / "generation_config.json").exists():
                settings |= read_json(folder / "generation_config.json")
            ends = settings.get("eos_token_id")
            family, stop_ids = (
                {"name": "ar"},
                ends if isinstance(ends, list) else [] if ends is None else [ends],
            )
        _load_weights(transformer, folder, names, dtype, device)
    except (KeyError, TypeError) as error:
        raise InputError(f"{source}: a setting is missing or unknown: {error}") from error
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    tokenizer = Tokenizer.load(folder)
    if len(tokenizer) > transformer.config.vocab_size:
        raise InputError(f"{source}: the tokenizer has {len(tokenizer)} tokens, more than the model")
    return Checkpoint(transformer, tokenizer, family, sorted({tokenizer.end_id, *stop_ids}))


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        try:
            return json.load(file)
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is damaged: {error}") from error


def _locate(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        path = _download(str(source))
    if steps := saved_steps(path):
        return steps[-1]
    if not (path / SETTINGS).exists() and not (path / "config.json").exists():
        raise InputError(f"{source} holds no model: it has no {SETTINGS}, config.json or saved checkpoint")
    return path


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # the hub's failures share no base class
            reason = str(error).splitlines()[0]
            raise InputError(f"{name} is not a folder, and the hub did not supply it: {reason}") from error

    settings = ["*.json", "*.txt", "*.model", "*.jinja"]
    if (config := fetch(settings) / "config.json").exists():
        llama.config_from_llama(read_json(config))  # refuse another architecture before fetching its weights
    return fetch([*settings, "model*.safetensors"])


def _load_weights(
    transformer: Transformer,
    folder: Path,
    names: dict[str, list[str]],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    index = folder / _SHARD_INDEX
    stored: dict[str, Any] = {}
    for shard in sorted(set(read_json(index)["weight_map"].values())) if index.exists() else [WEIGHTS]:
        try:
            file = safe_open(folder / shard, "pt")
        except (OSError, SafetensorError) as error:
            raise InputError(f"{shard} is missing or damaged: {error}") from error
        stored |= dict.fromkeys(file.keys(), file)
    wanted = {part for parts in names.values() for part in parts}
    extra = {name for name in stored.keys() - wanted if not llama.is_redundant(name, transformer.config)}
    for fault, tensors in (("missing", wanted - stored.keys()), ("unexpected", extra)):
        if tensors:
            raise InputError(f"{len(tensors)} {fault} tensors: {', '.join(sorted(tensors)[:5])}")
    weights = {}
    for name, empty in transformer.state_dict().items():
        parts = [stored[part].get_tensor(part) for part in names[name]]
        if any(p.shape[1:] != empty.shape[1:] for p in parts) or sum(map(len, parts)) != len(empty):
            raise InputError(f"{', '.join(names[name])}: the shape does not match the config's {tuple(empty.shape)}")
        weights[name] = torch.cat(parts).to(device, dtype)
    transformer.load_state_dict(weights, assign=True)

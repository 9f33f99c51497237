"""Checkpoint folders: safetensors, with plain JSON and the tokenizer beside them. No file is ever run."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from diffusionlm.errors import InputError, at
from diffusionlm.files import read_json
from diffusionlm.model import layouts, public
from diffusionlm.model.adapters import ADAPTER, Lora, lora_settings, merge, split_weights
from diffusionlm.model.config import TransformerConfig
from diffusionlm.model.tokenizer import Tokenizer
from diffusionlm.model.transformer import Transformer
from diffusionlm.model.weights import WEIGHTS, read_tensors, read_weights, write_weights

FORMAT_VERSION = 3
SETTINGS = "diffusionlm.json"  # not config.json, so that transformers never opens it as a causal model


@dataclass(frozen=True)
class Checkpoint:
    transformer: Transformer
    tokenizer: Tokenizer
    family: dict[str, Any]
    stop_ids: list[int]
    origin: dict[str, layouts.Settings] | None = None
    """The settings files of the public model that it began as."""

    def write(self, folder: Path, earlier: Path | None = None) -> None:
        """With adapters, the frozen weights are a link to those of the `earlier` checkpoint of the same run."""
        lora, config = lora_settings(self.transformer), asdict(self.transformer.config)
        extras = {name: value for name, value in (("lora", lora), ("origin", self.origin)) if value}
        write_settings(folder, {"family": self.family, "stop_ids": self.stop_ids, "transformer": config, **extras})
        self.tokenizer.save(folder)
        self.write_trained(folder)
        if lora and earlier:
            with contextlib.suppress(OSError):  # not every file system has links
                (folder / WEIGHTS).hardlink_to(earlier / WEIGHTS)
        if not (folder / WEIGHTS).exists():
            write_weights(folder, split_weights(self.transformer)[0])

    def write_trained(self, folder: Path, metadata: dict[str, str] | None = None) -> None:
        """Replace the one file that training changes."""
        plain, adapters = split_weights(self.transformer)
        if lora_settings(self.transformer):
            write_weights(folder, adapters, metadata, ADAPTER)
        else:
            write_weights(folder, plain, metadata)


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SETTINGS).write_text(json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2) + "\n")


def read_settings(source: str | Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint's folder, and our settings, which a public model has none of."""
    folder = _locate(source)
    with naming(source):
        settings = read_json(folder / SETTINGS) if (folder / SETTINGS).exists() else {}
        if (folder / SETTINGS).exists() and settings["format_version"] > FORMAT_VERSION:
            raise InputError(f"format {settings['format_version']} needs a newer diffusionlm")
    return folder, settings


def saved_steps(run: Path) -> list[Path]:
    """A run folder's checkpoints, oldest first."""
    return sorted((run / "checkpoints").glob("step-*[0-9]"), key=lambda path: int(path.name.split("-")[-1]))


def is_ours(folder: Path) -> bool:
    return (folder / SETTINGS).exists() or bool(saved_steps(folder))


def read_checkpoint(
    source: str | Path,
    dtype: torch.dtype | None,
    device: torch.device,
    family: str | None = None,
    block_size: int | None = None,
    merged: bool = True,
) -> Checkpoint:
    """Read one of our checkpoints, a run's latest, or a public model, from a folder or the hub.

    With no `dtype`, weights keep the type that they were stored in. Unless `merged`, adapters are left out.
    """
    folder, settings = read_settings(source)
    with naming(source):
        if "drafter" in settings:
            raise InputError("it is a drafter; sample from the model that it was trained for, with this as draft")
        if not settings:
            return _read_public(folder, public.read_origin(folder, source), dtype, device, family, block_size)
        transformer = Transformer(TransformerConfig.from_json(settings["transformer"]))
        merging = merged and "lora" in settings
        read_weights(transformer, folder, dtype or (torch.float32 if merging else None), device)
        if merging:
            merge(transformer.state_dict(), read_tensors(folder / ADAPTER), Lora(**settings["lora"]))
        tokenizer = _read_tokenizer(folder, transformer)
        stop_ids = sorted({tokenizer.end_id, *settings["stop_ids"]})
        return Checkpoint(transformer, tokenizer, settings["family"], stop_ids, settings.get("origin"))


@contextlib.contextmanager
def naming(source: str | Path) -> Iterator[None]:
    """As `at`, for reading settings, where a bad key is the file's fault."""
    with at(source):
        try:
            yield
        except (KeyError, TypeError) as error:
            raise InputError(f"a setting is missing or unknown: {error}") from error


def _read_public(
    folder: Path,
    origin: dict[str, layouts.Settings],
    dtype: torch.dtype | None,
    device: torch.device,
    family: str | None,
    block_size: int | None,
) -> Checkpoint:
    settings = origin["config.json"]
    config, found = layouts.read_config(settings), public.stated_family(settings, family, block_size)
    transformer, names = Transformer(config), layouts.tensor_names(config, settings["model_type"])
    read_weights(transformer, folder, dtype, device, names, partial(layouts.is_redundant, config))
    tokenizer = _read_tokenizer(folder, transformer)
    if found["name"] != "ar":
        found["mask_id"] = public.mask_id(settings, tokenizer)
        if found["mask_id"] >= config.vocab_size:
            raise InputError(f"its mask token, {found['mask_id']}, is beyond its {config.vocab_size} embeddings")
        tokenizer.name_mask(found["mask_id"])
    stop_ids = sorted({tokenizer.end_id, *public.stop_ids(origin, tokenizer)})
    return Checkpoint(transformer, tokenizer, found, stop_ids, origin)


def _read_tokenizer(folder: Path, transformer: Transformer) -> Tokenizer:
    tokenizer = Tokenizer.load(folder)
    if len(tokenizer) > transformer.config.vocab_size:
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, more than the model")
    return tokenizer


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
        with naming(name):
            layouts.read_config(read_json(config))  # refuse another architecture before fetching its weights
    return fetch([*settings, "model*.safetensors", ADAPTER])

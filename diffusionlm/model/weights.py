"""Tensors in safetensors files, sharded or not."""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from diffusionlm.errors import InputError
from diffusionlm.files import atomic, read_json

WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 5 * 10**9
Names = Mapping[str, list[str]]
"""Each of our tensors, and the stored tensors that are stacked in it."""


def write_weights(
    folder: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None, name: str = WEIGHTS
) -> None:
    """The file's own header holds a checksum of each tensor."""
    checksums = json.dumps({key: _checksum(tensor) for key, tensor in sorted(tensors.items())})
    with atomic(folder / name) as scratch:
        save_file(tensors, scratch, {"crc32": checksums, **(metadata or {})})


def write_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    """As transformers names and indexes them. The tensors may be views of one another."""
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=_SHARD_BYTES)
    for file, names in split.filename_to_tensors.items():
        write_weights(folder, {name: tensors[name].clone() for name in names}, {"format": "pt"}, file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / _SHARD_INDEX).write_text(json.dumps(index, indent=2) + "\n")


def fingerprint(module: nn.Module) -> str:
    """Of the weights in bfloat16, so it is the same whether or not they have been cast."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.bfloat16().flatten().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def read_tensors(path: Path) -> dict[str, Tensor]:
    return {name: read_tensor(path, name).clone() for name in tensor_names(path)}


def tensor_names(path: Path) -> list[str]:
    with _open(path) as file:
        return file.keys()


def read_weights(
    module: nn.Module,
    folder: Path,
    dtype: torch.dtype | None,
    device: torch.device,
    names: Names | None = None,
    redundant: Callable[[str], bool] = lambda name: False,
) -> None:
    """Fill `module`, holding one stored tensor at a time. With no `dtype`, each keeps its own."""
    names = names or {name: [name] for name in module.state_dict()}
    index, stored = folder / _SHARD_INDEX, dict[str, Path]()
    for shard in sorted(set(read_json(index)["weight_map"].values())) if index.exists() else [WEIGHTS]:
        stored |= dict.fromkeys(tensor_names(folder / shard), folder / shard)
    wanted = {part for parts in names.values() for part in parts}
    extra = {name for name in stored.keys() - wanted if not redundant(name)}
    for fault, tensors in (("missing", wanted - stored.keys()), ("unexpected", extra)):
        if tensors:
            raise InputError(f"{len(tensors)} {fault} tensors: {', '.join(sorted(tensors)[:5])}")
    weights = {}
    # The largest come first, while there is little else in memory beside their mapped pages.
    for name, empty in sorted(module.state_dict().items(), key=lambda item: -item[1].numel()):
        parts = [read_tensor(stored[part], part) for part in names[name]]
        if any(p.shape[1:] != empty.shape[1:] for p in parts) or sum(map(len, parts)) != len(empty):
            raise InputError(f"{', '.join(names[name])}: the shape does not match the config's {tuple(empty.shape)}")
        kind = dtype if dtype and empty.is_floating_point() else parts[0].dtype
        weights[name] = torch.empty_like(empty, dtype=kind, device=device)
        for place, part in zip(weights[name].split([len(part) for part in parts]), parts, strict=True):
            place.copy_(part)
    module.load_state_dict(weights, assign=True)


def read_tensor(path: Path, name: str) -> Tensor:
    """The file is mapped anew for each tensor, since the pages that a mapping has read stay in memory with it."""
    with _open(path) as file:
        tensor, checksums = file.get_tensor(name), (file.metadata() or {}).get("crc32")
    if checksums and json.loads(checksums).get(name) != _checksum(tensor):
        raise InputError(f"{path.name} is damaged: {name} does not match its checksum")
    return tensor


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().flatten().view(torch.uint8).cpu().numpy().data)


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path.name} is missing or damaged: {error}") from error

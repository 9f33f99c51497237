"""Opening a model on a device, and saving it in another form."""

from pathlib import Path

import torch

from diffusionlm.errors import InputError
from diffusionlm.language_model import LanguageModel, check_family, check_free
from diffusionlm.model.checkpoint import read_checkpoint
from diffusionlm.model.options import LoadOptions
from diffusionlm.options import check_choice
from diffusionlm_kernels.hardware import has_bfloat16


def load(
    source: str | Path,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    attention: str = "auto",
    family: str | None = None,
    block_size: int | None = None,
) -> LanguageModel:
    """Open a run folder (at its latest checkpoint), a checkpoint folder, or a public model's folder or hub id.

    `family` and `block_size` are for dllm's conversions, whose files do not say.
    """
    place = choose_device(device)
    model = LanguageModel.of(read_checkpoint(source, choose_dtype(dtype, place), place, family, block_size))
    if model.transformer.config.score_head:
        raise InputError(f"{source} is a reward model, which scores solutions and writes none; see load_verifier")
    for name, given, found in (
        ("family", family, model.family.name),
        ("block_size", block_size, getattr(model.family, "block_size", None)),
    ):
        if given not in (None, found):
            raise InputError(f"{source} has {name} {found}, not {given}; convert changes that")
    model.transformer.backend = attention
    if attention != "auto":
        model.transformer.attention_backend(model.transformer.norm.dtype, gradients=False)
    return model


def load_with(source: str | Path, options: LoadOptions) -> LanguageModel:
    block_size = options.block_size if options.family == "block" else None  # otherwise it is a sampling option
    return load(
        source,
        dtype=options.dtype,
        device=options.device,
        attention=options.attention,
        family=options.family,
        block_size=block_size,
    )


def convert(
    source: str | Path, *, family: str, out: str | Path, block_size: int | None = None, logit_shift: bool | None = None
) -> None:
    """Save a model as a starting point for `family`, in float32, with any adapters merged."""
    check_family(family, block_size, logit_shift)
    check_free(Path(out).expanduser())
    model = LanguageModel.of(read_checkpoint(source, torch.float32, torch.device("cpu"), family, block_size))
    model.convert(family, block_size, logit_shift)
    model.save(out)


def export(
    source: str | Path,
    *,
    out: str | Path,
    dtype: str | torch.dtype = "float32",
    family: str | None = None,
    block_size: int | None = None,
) -> None:
    """Save a model in a public layout, with any adapters merged. `family` and `block_size` are as in `load`."""
    check_free(Path(out).expanduser())
    load(source, dtype=dtype, device="cpu", family=family, block_size=block_size).export(out)


def choose_device(name: str | torch.device | None) -> torch.device:
    devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    if name is None:
        return torch.device(devices[-1])
    check_choice("device", str(name), devices + [f"cuda:{i}" for i in range(torch.cuda.device_count())])
    return torch.device(name)


def choose_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if name is None:
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    name = str(name).removeprefix("torch.")
    check_choice("dtype", name, ["float32", "bfloat16", "float16", "float64"])
    return getattr(torch, name)

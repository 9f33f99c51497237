"""What a public checkpoint's files say of its family, mask token and stop tokens."""

from pathlib import Path
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.files import read_json
from diffusionlm.model.layouts import Settings, layout_of
from diffusionlm.model.tokenizer import Tokenizer

DLLM_MASK = "<|mask|>"
_DLLM_TURN_ENDS = ("<|eot_id|>", "<|im_end|>")


def read_origin(folder: Path, source: str | Path) -> dict[str, Settings]:
    """The settings files by name, which a checkpoint keeps so that it can be exported as it came."""
    origin = {"config.json": read_json(folder / "config.json")}
    if (folder / "generation_config.json").exists():
        origin["generation_config.json"] = read_json(folder / "generation_config.json")
    config = origin["config.json"]
    if config.get("auto_map") and not Path(source).expanduser().exists():  # that code stays on the hub
        config["auto_map"] = {k: v if "--" in v else f"{source}--{v}" for k, v in config["auto_map"].items()}
    return origin


def stated_family(config: Settings, family: str | None, block_size: int | None) -> dict[str, Any]:
    """The family without its mask token. `family` and `block_size` are the user's word, where the config has none."""
    layout = layout_of(config)
    if "diffusionlm" in config:
        return dict(config["diffusionlm"])
    if layout.family == "ar":
        return {"name": "ar"}
    if layout.family is None and (family not in ("masked", "block") or (family == "block" and not block_size)):
        raise InputError("its config does not say how it attends; give family masked, or family block and block_size")
    found: dict[str, Any] = {"name": layout.family or family, "shifted": layout.shifted}
    if found["name"] == "block":
        found["block_size"] = config.get("block_size", 4) if layout.family else block_size
    return found


def mask_id(config: Settings, tokenizer: Tokenizer) -> int:
    """dllm adds its mask token on loading, so a tokenizer that lacks one gives it the next id."""
    spelt = tokenizer.hf.get_vocab().get(DLLM_MASK, len(tokenizer))
    candidates = config.get("mask_token_id"), tokenizer.hf.mask_token_id, layout_of(config).mask_id, spelt
    return next(token for token in candidates if token is not None)


def stop_ids(origin: dict[str, Settings], tokenizer: Tokenizer) -> list[int]:
    config, layout = origin["config.json"], layout_of(origin["config.json"])
    ends = (config | origin.get("generation_config.json", {})).get("eos_token_id")
    found = [*(ends if isinstance(ends, list) else [ends]), layout.turn_end]
    if layout.family is None:
        found += map(tokenizer.hf.get_vocab().get, _DLLM_TURN_ENDS)
    return [token for token in found if token is not None and token < len(tokenizer)]

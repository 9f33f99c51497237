"""Options that only commands have."""

from dataclasses import dataclass
from pathlib import Path

from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.errors import InputError
from diffusionlm.model.options import LoadOptions
from diffusionlm.options import changed
from diffusionlm.searching.options import SearchOptions


@dataclass(frozen=True, kw_only=True)
class SampleOptions(SearchOptions, LoadOptions):
    """Complete prompts."""

    model: str | Path
    """A run folder, a checkpoint folder or a hub id."""
    prompt: str | None = None
    """The text to continue."""
    prompts: str | Path | None = None
    """A text file with a prompt on each line, or rows with a prompt or messages."""
    show: bool = False
    """Animate the denoising in the terminal."""
    plot: str | Path | None = None
    """An image file for the first 16 completions, coloured by the pass that revealed each token."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_task()
        if self.search and (refused := changed(self, ["show", "plot"])):
            raise InputError(f"{refused[0]} cannot be used with search")
        if any("\ud800" <= character <= "\udfff" for character in f"{self.prompt}{self.suffix}"):
            raise InputError("the prompt or suffix is not valid text in this terminal's encoding")
        if (self.prompt is None) == (self.prompts is None):
            raise InputError("give either --prompt TEXT or --prompts FILE")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """Turn a model into a starting point for another family. It needs training before its samples make sense."""

    source: str | Path
    """A public model's hub id or folder, or a checkpoint."""
    family: str
    """ar, masked or block."""
    out: str | Path
    """The new checkpoint folder."""
    block_size: int | None = None
    """Tokens in a block of the block family. By default 16."""
    logit_shift: bool | None = None
    """For masked and block: read a token's logits one position early, as ar does."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Save a model in a public layout. That is the one it came in, or else transformers' for ar and dllm's."""

    source: str | Path
    """A run folder, a checkpoint folder or a hub id. LoRA adapters are merged."""
    out: str | Path
    """The new folder."""
    dtype: str = "float32"
    """float32, bfloat16 or float16."""
    family: str | None = None
    """masked or block, for dllm's conversions, whose files do not say."""
    block_size: int | None = None
    """With family block: that model's block size."""


@dataclass(frozen=True, kw_only=True)
class ChatOptions(SamplingOptions, LoadOptions):
    """Talk to a model, and watch each answer being denoised. /new starts again, and /quit or Ctrl-D leaves."""

    model: str | Path
    """A run folder, a checkpoint folder or a hub id."""
    system: str | None = None
    """A system message to begin with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if refused := changed(self, ["num_samples", "mbr", "batch_size", "suffix", "details"]):
            raise InputError(f"{', '.join(refused)} cannot be used with chat")


@dataclass(frozen=True, kw_only=True)
class DemoOptions:
    """Train a block-diffusion model and its autoregressive twin, and race them. It needs no network."""

    out: str | Path | None = None
    """Keep the problems and both runs in this folder."""

"""Options of evaluation and of the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from diffusionlm.data.options import SourceOptions
from diffusionlm.decoding.options import SamplingOptions, parse_schedule
from diffusionlm.errors import InputError
from diffusionlm.model.options import LoadOptions
from diffusionlm.options import changed, check_choice, check_range
from diffusionlm.tasks.registry import GENERATORS, TASKS

DEFAULT_JUDGE = "openai-community/gpt2"


@dataclass(frozen=True, kw_only=True)
class EvalOptions(SamplingOptions, SourceOptions, LoadOptions):
    """Measure perplexity, the quality of samples, their overlap with references, or accuracy."""

    model: str | Path
    """A run folder, a checkpoint folder or a hub id."""
    task: str
    """perplexity, generation, seq2seq; or for accuracy, arithmetic, countdown, sudoku, gsm8k or math."""
    data: str | Path | None = None
    """For perplexity, the text or rows to score. For generation, prompts; by default they are empty. For
    seq2seq, prompts with their references. For accuracy, problems; by default a generated task's test split."""
    limit: int | None = None
    """The most windows, rows or prompts. By default all, or 64 empty prompts."""
    seq_len: int | None = None
    """Tokens in a window of perplexity. By default the model's context, up to 1,024."""
    draws: int = 8
    """Draws of noise for each window, for a diffusion model's bound."""
    judge: str | Path = DEFAULT_JUDGE
    """The causal model that scores samples: any that transformers opens, or an ar checkpoint."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("task", self.task, ["perplexity", "generation", "seq2seq", *TASKS])
        check_range(self, "limit draws", 1)
        check_range(self, "seq_len", 2)
        sampling = {f.name for f in fields(SamplingOptions)} - {"seed", "batch_size"}
        sampling -= {"block_size"} if self.family == "block" else set()
        others = {"perplexity": {*sampling, "judge"}, "generation": {"seq_len", "draws"}}
        if unused := changed(self, others.get(self.task, {"seq_len", "draws", "judge"})):
            raise InputError(f"{', '.join(unused)} cannot be used with the {self.task} task")
        if self.task not in ("generation", *GENERATORS) and self.data is None:
            raise InputError(f"the {self.task} task needs data: the held-out text or rows to score")


@dataclass(frozen=True, kw_only=True)
class BenchOptions(LoadOptions):
    """Time decoding beside an autoregressive model, on the same engine and in transformers."""

    model: str | Path
    """A run folder, a checkpoint folder or a hub id."""
    baseline: str | Path | None = None
    """An ar model. By default the model's own weights, decoded causally, which compares speed alone."""
    batch_sizes: Sequence[int] = (1, 4, 16)
    """The batch sizes to time."""
    prompt_tokens: Sequence[int] = ()
    """Lengths of prompts made of random tokens. By default 64, or a quarter of a shorter context."""
    new_tokens: Sequence[int] = ()
    """Lengths of completions. By default 64, or half of a shorter context, or an embedding model's canvas."""
    schedules: Sequence[str] = ()
    """Sampling options for the diffusion model, each as in threshold=0.9 or steps=16,remasking=margin. By default 1, 4
    and 8 tokens a pass; for embedding, 10 and 20 steps."""
    draft: Sequence[str] = ()
    """For ar: drafters to time beside plain decoding, each a folder or the word context."""
    prompts: str | Path | None = None
    """A file of real prompts. Their completions may stop early; the others always have the full length."""
    chat: bool = False
    """Treat each of those prompts as a user's message."""
    limit: int = 32
    """How many prompts to use from that file, or how many samples to judge."""
    quality: str | Callable[..., float] | None = None
    """generation (perplexity under the judge), or accuracy (exact match with the completions in prompts)."""
    judge: str | Path = DEFAULT_JUDGE
    """The causal model that scores samples."""
    temperature: float | None = None
    """By default 0, or 1 when quality is generation."""
    repeats: int = 3
    """Each contender is timed this many times, in turn with the others, and the median is reported."""
    transformers: bool = True
    """Also time transformers' generate on the baseline's weights."""
    seed: int = 0
    """Seeds the prompts and the samples."""
    plot: str | Path | None = None
    """An image file for speed against batch size, and against quality if that is measured."""

    def __post_init__(self) -> None:
        check_range(self, "batch_sizes prompt_tokens new_tokens limit repeats", 1)
        check_range(self, "temperature seed", 0)
        if isinstance(self.quality, str):
            check_choice("quality", self.quality, ["generation", "accuracy"])
        if self.quality == "accuracy" and self.prompts is None:
            raise InputError("accuracy needs prompts: rows with a prompt and a completion")
        if self.prompt_tokens and (self.prompts or self.quality):
            raise InputError("prompt_tokens makes random prompts, so it cannot be used with prompts or quality")
        if not self.batch_sizes:
            raise InputError("batch_sizes needs at least one value")
        for name in ("schedules", "draft"):
            if isinstance(value := getattr(self, name), str | Path):
                raise InputError(f"{name} is a list, as in [{str(value)!r}]")
        if self.chat and self.prompts is None:
            raise InputError("chat has no effect without prompts")
        if self.block_size and self.family != "block":
            raise InputError("block_size goes with family block; for a masked model, set it in schedules")
        for schedule in self.schedules:
            parse_schedule(schedule)

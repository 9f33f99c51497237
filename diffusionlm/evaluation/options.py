"""Options of evaluation and of the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from diffusionlm.data.options import SourceOptions
from diffusionlm.decoding.options import SamplingOptions, parse_schedule
from diffusionlm.errors import InputError
from diffusionlm.model.options import LoadOptions
from diffusionlm.options import changed, check_choice, check_range
from diffusionlm.searching.options import SEARCH_ONLY, SearchOptions
from diffusionlm.tasks.registry import GENERATORS, TASKS

DEFAULT_JUDGE = "openai-community/gpt2"
CHECKED = (*TASKS, "humaneval")
OWN_TASKS = ("perplexity", "generation", "seq2seq", *CHECKED)
_SAMPLING = {f.name for f in fields(SamplingOptions)} - {"seed", "batch_size"}
_SEARCH = {"search", *SEARCH_ONLY}
_CODE = {"allow_code_execution", "code_seconds", "code_megabytes"}
_COLUMNS = {f.name for f in fields(SourceOptions)}
_PROMPTING = {"num_fewshot", "truncate", *_SEARCH, *_CODE}
_USED = {
    "perplexity": {"seq_len", "draws", *_COLUMNS},
    "generation": {"judge", *_SAMPLING, *_COLUMNS},
    "seq2seq": {*_SAMPLING, *_COLUMNS},
    "checked": {"fewshot_data", "validation_data", "pass_at", *_PROMPTING, *_SAMPLING, *_COLUMNS},
    "predictions": {"predictions", "pass_at", "num_samples", *_CODE, *_COLUMNS},
    "harness": {"seq_len", "draws", *_PROMPTING, *_SAMPLING} - {"num_samples"},
}


@dataclass(frozen=True, kw_only=True)
class EvalOptions(SearchOptions, SourceOptions, LoadOptions):
    """Score a model on a benchmark, or measure its perplexity or its samples."""

    model: str | Path | None = None
    """A run folder, a checkpoint folder or a hub id."""
    task: str = field()  # with no default, though sampling has one
    """perplexity, generation or seq2seq; arithmetic, countdown, sudoku, gsm8k, math, arc_agi or humaneval; or a task of
    lm-evaluation-harness, such as mmlu, agieval or gpqa. harness:NAME is the harness's task where we have one too."""
    data: str | Path | None = None
    """The text, prompts or problems. For mmlu and agieval, the publisher's files. By default a generated task's test
    split, the hub's data for humaneval and the harness, or for generation empty prompts."""
    predictions: str | Path | None = None
    """Score these completions, with no model: rows with a completion and the task's own answer field."""
    out: str | Path | None = None
    """A folder for the settings, the results and each row's output. Run it again to resume."""
    limit: int | None = None
    """The most windows, rows or prompts; in the harness, of each subtask. By default all, or 64 empty prompts."""
    num_fewshot: int | None = None
    """Worked examples before each problem. By default none, or what a task of the harness has."""
    fewshot_data: str | Path | None = None
    """Where those come from. By default the train split of a generated or hub data set."""
    pass_at: Sequence[int] = ()
    """Also report pass@k for these k, from num_samples samples: by default as many as the largest."""
    validation_data: str | Path | None = None
    """For optimal search: the problems that a plan is chosen on. By default a generated task's validation split."""
    truncate: bool = False
    """Drop the start of a prompt that does not fit the context, as the harness's own models do, and count it."""
    allow_code_execution: bool = False
    """Run generated code, with limits on time and memory. It can do whatever you can, so use a container."""
    code_seconds: float = 10.0
    """The time for a program with its tests."""
    code_megabytes: int = 2048
    """Its memory."""
    seq_len: int | None = None
    """Tokens in a window of perplexity. By default the model's context, up to 1,024 except in the harness."""
    draws: int = 8
    """Draws of noise for a diffusion model's bound on a likelihood."""
    judge: str | Path = DEFAULT_JUDGE
    """The causal model that scores samples: any that transformers opens, or an ar checkpoint."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "limit draws pass_at code_megabytes", 1)
        check_range(self, "code_seconds", 0, above=True)
        check_range(self, "num_fewshot", 0)
        check_range(self, "seq_len", 2)
        if (self.model is None) == (self.predictions is None):
            raise InputError("give either a model or predictions")
        if self.predictions and self.task not in CHECKED:
            raise InputError(f"predictions can be scored for {', '.join(CHECKED)}, not {self.task}")
        idle = set().union(*_USED.values()) - _USED[self.kind] - ({"block_size"} if self.family == "block" else set())
        idle |= _CODE if self.task in TASKS else set()
        if unused := changed(self, idle | ({f.name for f in fields(LoadOptions)} if self.predictions else set())):
            where = "predictions" if self.predictions else f"the {self.task} task"
            raise InputError(f"{', '.join(unused)} cannot be used with {where}")
        if self.fewshot_data and not self.num_fewshot:
            raise InputError("fewshot_data has no effect without num_fewshot")
        if self.validation_data and self.search != "optimal":
            raise InputError("validation_data has no effect without optimal search")
        if self.search and self.pass_at:
            raise InputError("search chooses one answer, so pass_at cannot be used with it")
        if self.model and max(self.pass_at, default=0) > self.samples:
            raise InputError(f"pass@{max(self.pass_at)} needs at least as many num_samples")
        if self.task == "humaneval":
            self.check_code_is_allowed()
        has_own = self.kind in ("generation", "predictions", "harness") or self.task in (*GENERATORS, "humaneval")
        if self.data is None and not has_own:
            raise InputError(f"the {self.task} task needs data: the held-out text or rows to score")

    @property
    def kind(self) -> str:
        if self.task in CHECKED:
            return "predictions" if self.predictions else "checked"
        return self.task if self.task in OWN_TASKS else "harness"

    @property
    def samples(self) -> int:
        return self.num_samples if self.num_samples > 1 else max(self.pass_at, default=1)

    @property
    def sampling_changes(self) -> list[str]:
        return changed(self, (_SAMPLING | _SEARCH) - {"chat", *["block_size"] * (self.family == "block")})

    def check_code_is_allowed(self) -> None:
        if not self.allow_code_execution:
            raise InputError(
                f"{self.task} runs generated code on this machine; pass --allow_code_execution to allow it"
            )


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

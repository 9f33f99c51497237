"""Options of a training run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from diffusionlm.data.options import SourceOptions
from diffusionlm.errors import InputError
from diffusionlm.model.config import PRESETS, ModelSize
from diffusionlm.objectives.options import (
    DraftOptions,
    EmbeddingOptions,
    LikelihoodOptions,
    PostTrainingOptions,
    ThoughtOptions,
)
from diffusionlm.options import changed, check_choice, check_range


@dataclass(frozen=True, kw_only=True)
class TrainOptions(
    LikelihoodOptions, EmbeddingOptions, PostTrainingOptions, DraftOptions, ThoughtOptions, SourceOptions
):
    """Pretrain, fine-tune, post-train on preferences or rewards, teach thinking, or train a drafter."""

    model: str | Path | ModelSize
    """A preset (micro, tiny, mini, small, base, medium, 1b, 8b), or a checkpoint or hub id to start from."""
    data: str | Path | Sequence[str | Path]
    """A text, JSON Lines, JSON, CSV or Parquet file, a folder of them, a Hugging Face data set as ID[:SPLIT], or a
    generated task: arithmetic, countdown or sudoku. For nll, several are mixed."""
    out: str | Path
    """The run folder."""
    data_weights: Sequence[float] = ()
    """For several sources: the proportions of their examples in every batch. By default those of their sizes."""
    family: str | None = None
    """ar, masked, block or embedding. By default the checkpoint's, or for a preset block, or ar with rollout."""
    block_size: int | None = None
    """Tokens in a block of the block family. By default the checkpoint's, or 16."""
    logit_shift: bool | None = None
    """For masked and block: read a token's logits one position early, as ar does. By default the checkpoint's, or
    not. An ar model that is adapted then starts far closer."""
    lora_rank: int | None = None
    """Train LoRA adapters of this rank on the layers' matrices, and nothing else."""
    lora_alpha: float | None = None
    """The adapters are scaled by this over their rank. By default twice the rank."""
    answer_length: int | None = None
    """The canvas that masked and embedding fill every answer to. By default the longest answer fits."""
    tokenizer: str | Path | None = None
    """A Hugging Face tokenizer for a preset. By default a BPE is trained on the data."""
    vocab_size: int | None = None
    """The most tokens in that BPE. By default 4,096."""
    seq_len: int | None = None
    """Tokens in a window, and the most in a prompt with its answer. By default 256 for a preset, or up to 1,024."""
    batch_size: int = 16
    """Examples in an update, over all processes."""
    accumulation: int = 1
    """Passes that each process splits its share of a batch into. It saves memory and changes no result."""
    steps: int = 1000
    """Updates in the whole run."""
    optimiser: str = "adamw"
    """adamw, or muon: Muon for the layers' matrices and AdamW for the rest. It suits thousands of tokens an update."""
    lr: float | None = None
    """The peak learning rate. By default 0.25 / width for a preset or a drafter, and a tenth of that for a checkpoint.
    Preferences and rewards take a tenth again, and LoRA ten times more."""
    warmup_steps: int = 30
    """Updates over which the rate rises to its peak."""
    decay_share: float = 0.3
    """The share of the later updates over which the rate falls linearly towards zero, at the end."""
    weight_decay: float = 0.1
    """The decay, on matrices only."""
    betas: tuple[float, float] = (0.9, 0.95)
    """AdamW's betas."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm; 0 does not clip."""
    ema: float | None = None
    """Validate and save a moving average of the weights with this decay."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    dtype: str | None = None
    """float32 or bfloat16, for the matrix products; weights stay float32. By default bfloat16 if it is native."""
    attention: str = "auto"
    """The attention backend: auto, cpu, triton, flex, flash, portable or reference."""
    compile: bool = False
    """Use torch.compile on the layers. It takes a minute to start, so it suits long runs on a GPU."""
    seed: int = 0
    """Seeds the initial weights, the data order and the noise."""
    validation_data: str | Path | None = None
    """Held-out data. By default a share of the training data."""
    validation_share: float = 0.05
    """That share; 0 holds nothing out."""
    validation_size: int = 256
    """The most examples to validate on."""
    eval_every: int = 250
    """Updates between two validations. The last update is always validated."""
    save_every: int = 250
    """Updates between two checkpoints. The last update is always saved."""
    keep_checkpoints: int = 2
    """How many of the latest checkpoints stay, beside the best weights."""
    log_with: str | Sequence[str] = ()
    """accelerate's trackers to report to, such as tensorboard or wandb."""
    resume: bool = False
    """Start the run, continue it if it stopped, or extend it to more steps."""

    def __post_init__(self) -> None:
        for part in (LikelihoodOptions, EmbeddingOptions, PostTrainingOptions, DraftOptions, ThoughtOptions):
            part.__post_init__(self)
        counts = "batch_size accumulation steps validation_size eval_every save_every keep_checkpoints"
        check_range(self, f"block_size answer_length lora_rank {counts}", 1)
        check_range(self, "seq_len", 2)
        check_range(self, "vocab_size", 257)
        check_range(self, "lr lora_alpha", 0, above=True)
        check_range(self, "warmup_steps weight_decay max_grad_norm seed", 0)
        check_range(self, "decay_share", 0, 1)
        check_range(self, "betas ema", 0, 0.999999)
        check_range(self, "validation_share", 0, 0.5)
        check_choice("optimiser", self.optimiser, ["adamw", "muon"])
        check_range(self, "data_weights", 0, above=True)
        if not self.data_names:
            raise InputError("data needs at least one source")
        if len(self.data_names) > 1 and self.objective_name != "nll":
            raise InputError(f"only nll mixes sources; for {self.objective}, put the files in one folder")
        if self.data_weights and (len(self.data_weights) != len(self.data_names) or len(self.data_names) == 1):
            raise InputError("data_weights needs several sources in data, and one number for each")
        if self.streaming and len(self.data_names) > 1 and not self.data_weights:
            raise InputError("the sizes of streams are unknown, so mixing them needs data_weights")
        if self.family is not None:
            check_choice("family", self.family, ["ar", "masked", "block", "embedding"])
        if self.dtype is not None:
            check_choice("dtype", self.dtype, ["float32", "bfloat16"])
        if self.lora_alpha and not self.lora_rank:
            raise InputError("lora_alpha has no effect without lora_rank")
        if self.validation_data is not None and changed(self, ["validation_share"]):
            raise InputError("validation_share has no effect with validation_data")
        if self.tokenizer is not None and self.vocab_size is not None:
            raise InputError("vocab_size sizes the BPE that is trained when no tokenizer is given; drop one of them")

    @property
    def data_names(self) -> Sequence[str | Path]:
        return [self.data] if isinstance(self.data, str | Path) else self.data

    @property
    def objective_name(self) -> str:
        """A user's loss takes the place of nll's."""
        return "nll" if callable(self.objective) else self.objective

    @property
    def preset(self) -> ModelSize | None:
        """None when the run starts from a checkpoint."""
        return self.model if isinstance(self.model, ModelSize) else PRESETS.get(str(self.model))

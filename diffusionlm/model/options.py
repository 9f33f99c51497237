"""Options for opening a model."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    dtype: str | None = None
    """float32, bfloat16, float16 or float64. By default bfloat16 if the hardware has it, and otherwise float32."""
    device: str | None = None
    """cpu, cuda or cuda:N. By default a GPU if there is one."""
    attention: str = "auto"
    """The attention backend: auto, cpu, triton, flex, flash, portable or reference."""
    family: str | None = None
    """masked or block, for dllm's conversions, whose files do not say."""
    block_size: int | None = None
    """With family block: that model's block size."""

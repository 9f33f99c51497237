"""Options for reading data."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    subset: str | None = None
    """The configuration of a Hugging Face data set."""
    streaming: bool = False
    """Read only as much of the data as the job needs, without downloading a whole data set."""
    text_column: str | None = None
    """The column of text to pretrain on, if it is not called text."""
    prompt_column: str | None = None
    """The column of prompts, if it has no common name."""
    completion_column: str | None = None
    """The column of completions, if it has no common name."""
    cache_dir: str | Path | None = None
    """Where tokenised data is kept. By default $XDG_CACHE_HOME/diffusionlm, or ~/.cache/diffusionlm."""

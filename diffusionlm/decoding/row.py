"""One completion in progress: its canvas, the block being denoised, and when it stops."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from diffusionlm.decoding.draws import stream_key


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """Without the prompt, and without the token or string that stopped it."""
    finish_reason: str
    """stop or length."""
    forward_passes: int
    """Every pass that this completion took part in. The first also reads the prompt."""
    reveal_steps: list[int] | None = None
    """With `details`: the pass, from 0, that last revealed each token."""
    log_probs: list[float] | None = None
    """With `details`: each token's log-probability in that pass, before temperature and truncation."""
    thoughts: list[str] | None = None
    """For a model that thinks: the token nearest to each thought."""

    def summary(self, details: bool) -> dict[str, Any]:
        hidden = () if details else ("reveal_steps", "log_probs")
        return {name: value for name, value in vars(self).items() if name not in hidden and value is not None}


@dataclass(frozen=True)
class Musing:
    """A prompt's thoughts."""

    prompt: list[int]
    """The prompt, -1 - i for each thought i, and the mark that ends them."""
    embeddings: Tensor
    nearest: list[int]


@dataclass
class Drafting:
    """How speculation has gone for a row."""

    read: int = 0
    """The drafter's cache holds the positions before this one."""
    expected: float = 0.0
    """How many tokens of the current draft its author expects to be accepted."""
    promised: float = 1.0
    kept: float = 1.0
    """Decaying sums of the tokens that were expected to be accepted, and that were."""
    misses: int = 0
    """Drafts in a row of which nothing was accepted."""
    rest: int = 0
    """Passes for which the drafter is not asked."""


@dataclass
class Row:
    """Positions count from the start of the prompt."""

    index: int
    key: int
    tokens: list[int]
    """The prompt, the answer with a mask at each unknown position, and whatever the model sees after it."""
    start: int
    limit: int
    """The answer may fill [start, limit)."""
    stop_from: int
    """It may not stop before this position."""
    block: range = range(0)
    """The positions being denoised."""
    block_step: int = 0
    block_steps: int = 0
    """Under the `steps` option, the passes that this block gets."""
    blocks_left: int = 0
    passes: int = 0
    cached: int = 0
    """The next pass starts here, and reads earlier keys from the cache."""
    parked: Tensor | None = None
    """Those keys, while the row is in no `State`."""
    fed: int = 0
    """The tokens that have been run through the model for this row."""
    settled: int = 0
    """The tokens are final before this position."""
    revealed: dict[int, tuple[int, float]] = field(default_factory=dict)
    """The pass at each revealed position and, under `details` or `revision`, the log-probability."""
    decoded: tuple[int, str] | None = None
    """When streaming: a position after whole characters, and the text up to it."""
    drafting: Drafting = field(default_factory=Drafting)
    musing: Musing | None = None
    completion: Completion | None = None

    def stream(self, *purpose: object) -> int:
        return stream_key(self.key, self.passes, purpose)

    def token_stream(self, position: int) -> int:
        """For ar: the stream of the pass that would draw this position, with no draft."""
        return stream_key(self.key, position - self.start, ())

    def log_probs(self, positions: range) -> list[float]:
        return [self.revealed[p][1] if p in self.revealed else -math.inf for p in positions]

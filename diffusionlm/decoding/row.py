"""One completion in progress: its canvas, the block being denoised, and when it stops."""

import math
from dataclasses import dataclass, field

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
    settled: int = 0
    """The tokens are final before this position."""
    revealed: dict[int, tuple[int, float]] = field(default_factory=dict)
    """The pass at each revealed position and, under `details` or `revision`, the log-probability."""
    decoded: tuple[int, str] | None = None
    """When streaming: a position after whole characters, and the text up to it."""
    completion: Completion | None = None

    def stream(self, *purpose: object) -> int:
        return stream_key(self.key, self.passes, purpose)

    def log_probs(self, positions: range) -> list[float]:
        return [self.revealed[p][1] if p in self.revealed else -math.inf for p in positions]

"""Masked diffusion (LLaDA): one noise level for the whole answer, and every position sees every other."""

from dataclasses import dataclass
from typing import Any

from diffusionlm.families.base import Position
from diffusionlm.families.diffusion import MaskingFamily


@dataclass(frozen=True)
class Masked(MaskingFamily):
    name = "masked"

    answer_length: int | None = None
    """Fine-tuning fills every answer to this length, so the canvas says nothing of where an answer ends."""
    seq_len: int | None = None
    """After a long prompt, that fill stops here."""

    def visible_end(self, position: Position, canvas_end: Any) -> Position:
        return position * 0 + canvas_end

    def canvas_end(self, prompt_length: int, end: int) -> int:
        if self.answer_length is None or self.seq_len is None:
            return end
        return max(end, min(prompt_length + self.answer_length, self.seq_len))

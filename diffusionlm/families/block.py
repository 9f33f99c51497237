"""Block diffusion (BD3-LM): each block is a masked diffusion, given the clean blocks before it.

Blocks are aligned to absolute positions, so the end of a prompt sits unmasked in the answer's first block.
"""

from dataclasses import dataclass
from typing import Any

from diffusionlm.families.base import Position
from diffusionlm.families.diffusion import MaskingFamily

DEFAULT_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Block(MaskingFamily):
    name = "block"

    block_size: int = DEFAULT_BLOCK_SIZE

    def visible_end(self, position: Position, canvas_end: Any) -> Position:
        return self.clean_end(position) + self.block_size

    def clean_end(self, position: Position) -> Position:
        return position // self.block_size * self.block_size

    def canvas_end(self, prompt_length: int, end: int) -> int:
        return self.visible_end(end - 1, None)

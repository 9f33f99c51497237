"""The key-value cache."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from diffusionlm.model.config import TransformerConfig


class KVCache:
    """Preallocated keys and values, one slot for each position of each row.

    A pass writes the slots of its own positions. The owner knows how many slots of a row are final, and
    denoising overwrites the rest.
    """

    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer  # [layers, 2, rows, key heads, capacity, head size]
        self.layers = [(keys, values) for keys, values in buffer]
        self.weights: Any = None
        """The transformer's own: its weights as the CPU kernels read them. Like the keys, they last as long as this."""

    @staticmethod
    def allocate(config: TransformerConfig, rows: int, capacity: int, like: Tensor) -> "KVCache":
        # Zeros: unseen slots get a weight of zero, which would not cancel a stray NaN.
        return KVCache(like.new_zeros(config.layers, 2, rows, config.key_heads, capacity, config.head_size))

    @property
    def capacity(self) -> int:
        return self.buffer.shape[4]

    @property
    def rows(self) -> int:
        return self.buffer.shape[2]

    def view(self, start: int, end: int) -> "KVCache":
        """These rows, sharing memory."""
        return self if (start, end) == (0, self.rows) else KVCache(self.buffer[:, :, start:end])

    def select(self, rows: Sequence[int]) -> "KVCache":
        """A copy with these rows: repeat one to fork it, omit one to drop it."""
        return KVCache(self.buffer[:, :, list(rows)].contiguous())

    def move(self, source: int, target: int) -> None:
        self.buffer[:, :, target] = self.buffer[:, :, source]

    def grown(self, rows: int, capacity: int) -> "KVCache":
        return KVCache(F.pad(self.buffer, (0, 0, 0, capacity - self.capacity, 0, 0, 0, rows - self.rows)))

"""The key-value cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.model.config import TransformerConfig


class KVCache:
    """Preallocated keys and values, one slot for each position of each row.

    A pass writes the slots of its own positions. The owner knows how many slots of a row are final, and
    denoising overwrites the rest.
    """

    def __init__(
        self, buffer: Tensor, taps: Sequence[int] = (), states: Tensor | None = None, draft: "KVCache | None" = None
    ) -> None:
        self.buffer = buffer  # [layers, 2, rows, key heads, capacity, head size]
        self.taps, self._states = taps, states
        """The layers whose outputs are kept too, in a buffer with the same axes."""
        self.draft = draft
        """A drafter's cache, whose rows follow these."""
        self.layers = [(keys, values) for keys, values in buffer]
        self.weights: Any = None
        """The transformer's own: its weights as the CPU kernels read them. Like the keys, they last as long as this."""

    @staticmethod
    def allocate(
        config: TransformerConfig, rows: int, capacity: int, like: Tensor, taps: Sequence[int] = ()
    ) -> "KVCache":
        # Zeros: unseen slots get a weight of zero, which would not cancel a stray NaN.
        buffer = like.new_zeros(config.layers, 2, rows, config.key_heads, capacity, config.head_size)
        return KVCache(
            buffer, taps, like.new_zeros(1, 1, rows, 1, capacity, len(taps) * config.width) if taps else None
        )

    @property
    def capacity(self) -> int:
        return self.buffer.shape[4]

    @property
    def rows(self) -> int:
        return self.buffer.shape[2]

    @property
    def states(self) -> Tensor:
        """[rows, capacity, taps * width]"""
        assert self._states is not None
        return self._states[0, 0, :, 0]

    def write_states(self, positions: Tensor, outputs: list[Tensor]) -> None:
        rows = torch.arange(self.rows, device=positions.device)[:, None]
        self.states[rows, positions] = torch.cat(outputs, 1).view(self.rows, positions.shape[1], -1).to(self.buffer)

    def view(self, start: int, end: int) -> "KVCache":
        """These rows, sharing memory."""
        return self if (start, end) == (0, self.rows) else self._map(lambda x: x[:, :, start:end])

    def select(self, rows: Sequence[int]) -> "KVCache":
        """A copy with these rows: repeat one to fork it, omit one to drop it."""
        return self._map(lambda x: x[:, :, list(rows)].contiguous())

    def move(self, source: int, target: int, length: int) -> None:
        """Copy a row's first `length` slots."""
        for x in (self.buffer, self._states):
            if x is not None:
                x[:, :, target, :, :length] = x[:, :, source, :, :length]
        if self.draft:
            self.draft.move(source, target, length)

    def grown(self, rows: int, capacity: int) -> "KVCache":
        return self._map(lambda x: F.pad(x, (0, 0, 0, capacity - self.capacity, 0, 0, 0, rows - self.rows)))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "KVCache":
        states = None if self._states is None else change(self._states)
        return KVCache(change(self.buffer), self.taps, states, self.draft and self.draft._map(change))

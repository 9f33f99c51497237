"""What a batch has read so far, with its cache inside the autograd graph."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from diffusionlm.decoding.draws import substreams
from diffusionlm.families.base import Family, Ints
from diffusionlm.families.prediction import Packing
from diffusionlm.model.transformer import Keys, Outputs, Transformer
from diffusionlm_kernels.recurrence import Recurrence
from diffusionlm_kernels.visibility import Visibility


@dataclass(frozen=True)
class Context:
    """A value: each method returns a new one, so several futures can share one past.

    Rows are padded on the left, so that their ends line up in columns.
    """

    transformer: Transformer
    family: Family
    recurrence: Recurrence
    pending: Tensor
    """[rows, columns, width]: the embeddings after the cached columns."""
    padding: Ints
    """[rows or 1]. It may reach beyond the columns, for a row that begins later."""
    streams: Tensor | None = None
    """Each row's random stream. With none, thoughts have no noise."""
    past: tuple[list[Keys], ...] = ()
    cached: int = 0

    @property
    def rows(self) -> int:
        return len(self.pending)

    @property
    def columns(self) -> int:
        return self.cached + self.pending.shape[1]

    def append(self, embeddings: Tensor) -> "Context":
        """Add [rows, tokens, width]. They are read by the next pass."""
        return replace(self, pending=torch.cat([self.pending, embeddings.to(self.pending.dtype)], 1))

    def drop(self, count: int) -> "Context":
        """Take back the last tokens, which must not be cached yet."""
        if not 0 <= count <= self.pending.shape[1]:
            raise ValueError(f"only the last {self.pending.shape[1]} tokens can be dropped")
        return replace(self, pending=self.pending[:, : self.pending.shape[1] - count]) if count else self

    def sealed(self, embeddings: Tensor) -> "Context":
        """A fresh start from these alone: nothing that was read before can be seen."""
        return replace(
            self, pending=embeddings.to(self.pending.dtype), padding=np.zeros(1, np.int64), past=(), cached=0
        )

    def split_streams(self, count: int) -> tuple[Tensor | None, "Context"]:
        """[rows, count] new random streams, and the context with its own moved on."""
        if self.streams is None:
            return None, self
        streams = substreams(self.streams, count + 1)
        return streams[:, 1:], replace(self, streams=streams[:, 0])

    def states(self, count: int = 1) -> tuple[Tensor, "Context"]:
        """The last tokens' hidden states, [rows, count, width], and the context with what is final cached."""
        if self.transformer.latent is not None:
            return self._latent_states(count), self
        rows, columns = np.divmod(np.arange(self.rows * count), count)
        ends = self.columns - self.padding
        states, context = self.read(rows, columns + self.columns - count, ends - 1, ends)  # ar reads the last again
        return states.view(self.rows, count, -1), context

    def read(self, rows: Ints, columns: Ints, known: Ints, ends: Ints) -> tuple[Tensor, "Context"]:
        """One pass, for the states of these cells. Each row is final before position `known`, and stops at `ends`."""
        family, padding, device = self.family, self.padding[:, None], self.pending.device
        if columns.min() < self.cached:
            raise ValueError("those tokens have been read already; append something first")
        fed = np.arange(self.cached, self.columns)
        positions = np.maximum(0, fed - padding)
        visible = padding + np.minimum(family.visible_end(positions, ends[:, None]), ends[:, None])
        end = max(int(visible[:, columns.max() - self.cached].max()), int(columns.max()) + 1)
        width, tail = end - self.cached, end - int(columns.min())
        ranges = np.stack([np.minimum(fed, padding), np.where(fed < padding, fed + 1, np.minimum(visible, end))], -1)
        with self.recurrence.active():
            states, keys = self.transformer.extend(
                self.pending[:, :width],
                torch.from_numpy(positions[:, :width]).to(device),
                Visibility(ranges[:, :width, None], device),
                self.past,
                Outputs(tail, torch.from_numpy((rows + 1) * tail + columns - end).to(device)),
            )
        pairs = set(zip(*(x.tolist() for x in np.broadcast_arrays(self.padding, known)), strict=True))
        final = min(end, *(pad + family.final_end(position) for pad, position in pairs)) - self.cached
        if final <= 0:
            return states, self
        keys = keys if final == width else [(k[:, :, :final], v[:, :, :final]) for k, v in keys]
        return states, replace(
            self, pending=self.pending[:, final:], past=(*self.past, keys), cached=self.cached + final
        )

    def packed(self, targets: int) -> tuple[Packing, Tensor]:
        """For the embedding family, which caches nothing: every row as the source of so many targets."""
        padding = np.broadcast_to(np.minimum(self.padding, self.columns - 1), self.rows)
        source = self.pending.flatten(0, 1)
        if padding.any():
            source = source[torch.from_numpy(np.flatnonzero(np.arange(self.columns) >= padding[:, None]))]
        return Packing((self.columns - padding).tolist(), [targets] * self.rows, source.device), source

    def _latent_states(self, count: int) -> Tensor:
        assert self.transformer.latent is not None
        packing, source = self.packed(0)
        x = self.transformer.latent(source, source[:0], None, source.new_zeros(1), packing.owner)
        ends = np.bincount(packing.example.cpu()).cumsum()
        wanted = Outputs(len(source), torch.from_numpy(ends[:, None] + np.arange(-count, 0)).flatten().to(x.device))
        return self.transformer(x[None], packing.positions, packing.visibility, None, wanted).view(self.rows, count, -1)

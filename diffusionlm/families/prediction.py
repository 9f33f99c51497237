"""The embedding family's network: from noisy targets and their sources to clean targets, and from those to tokens."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.families.embedding import Embedding
from diffusionlm.model.transformer import Outputs, Transformer
from diffusionlm_kernels.head import chunk_rows
from diffusionlm_kernels.visibility import Visibility

_BIAS_COLUMNS = 8  # one would do, but products are faster at a round width


class Packing:
    """Examples in one row with no padding: every source, then every target. Each sees the whole of itself alone.

    A target's positions count from zero again, so it starts out aligned with its source.
    """

    def __init__(self, sources: Sequence[int], targets: Sequence[int], device: torch.device) -> None:
        self.targets, lengths = list(targets), np.array([*sources, *targets])
        ends, example = np.cumsum(lengths), np.tile(np.arange(len(sources)), 2).repeat(lengths)
        spans = np.stack([ends - lengths, ends], 1).reshape(2, -1, 2)
        self.visibility = Visibility(spans[:, example].transpose(1, 0, 2)[None], device)
        self.positions = torch.from_numpy(np.arange(ends[-1]) - (ends - lengths).repeat(lengths)).to(device)[None]
        self.example = torch.from_numpy(example).to(device)
        """The example at each position."""
        self.owner = self.example[sum(sources) :]
        """The same for target positions alone."""


class Predictor:
    """It holds the embeddings as they were when it was made, with their gradient. States are at least float32."""

    def __init__(self, transformer: Transformer, family: Embedding, *, exact_gradients: bool = True) -> None:
        """Training turns `exact_gradients` off, since the gradient of the input would hold every logit."""
        assert transformer.latent is not None
        self.exact_gradients = exact_gradients
        self.transformer, self.family, self.latent = transformer, family, transformer.latent
        self.dtype = torch.promote_types(transformer.norm.dtype, torch.float32)
        table = transformer.head.weight.to(self.dtype)
        vocab_size, self.width = table.shape
        # Centred too, or rare tokens all drift one way and cannot be told apart.
        self.table = F.normalize(table - table.mean(0)) * math.sqrt(self.width) if family.normalised else table
        self.head = self._beside(self.table, self.latent.head_bias[:, None])
        """The rounding head, [E, bias], for rows from `with_bias`."""
        self.centre = table.new_zeros(self.width) if self.latent.absorbing is None else self.latent.absorbing
        self.signal_shares = family.signal_shares(self.width, vocab_size)

    def scales(self, times: np.ndarray, packing: Packing) -> tuple[Tensor, Tensor]:
        """sqrt(abar) and sqrt(1 - abar), as a column over target positions, for each example's time."""
        shares = torch.from_numpy(self.signal_shares[times]).to(packing.owner.device)[packing.owner, None]
        return shares.sqrt().to(self.dtype), (1 - shares).sqrt().to(self.dtype)

    def __call__(
        self, packing: Packing, source: Tensor, z: Tensor, times: np.ndarray, earlier: Tensor | None, whole: bool
    ) -> Tensor:
        """The network's output at each target position; with `whole`, at each source position before those."""
        if self.family.regresses:
            return self._network(packing, source, z, times, earlier, whole)
        # By Bayes' rule a token's logit is its prior plus log N(z | its embedding), which for embeddings of one
        # length is linear in z. So the network reads what z alone says of each token, and learns only the prior.
        # A term in the absorbing vector that z does not affect is left to it too, so an absorbed z says nothing.
        signal, noise = self.scales(times, packing)
        evidence = (z - self.centre) * (signal / noise**2)
        with torch.set_grad_enabled(self.exact_gradients and torch.is_grad_enabled()):
            reading = self.estimate(evidence)
        return self._network(packing, source, reading, times, earlier, whole) / math.sqrt(self.width) + evidence

    def _network(
        self, packing: Packing, source: Tensor, z: Tensor, times: np.ndarray, earlier: Tensor | None, whole: bool
    ) -> Tensor:
        x = self.latent(source, z, earlier, torch.from_numpy(times / self.family.diffusion_steps).to(z), packing.owner)
        wanted = None if whole else Outputs(len(z), torch.arange(len(z), device=z.device))
        hidden = self.transformer(x[None], packing.positions, packing.visibility, outputs=wanted)
        return self.latent.outward(hidden).to(self.dtype)

    def estimate(self, output: Tensor) -> Tensor:
        """The predicted z_0."""
        if self.family.regresses:
            return output
        table = self.table.to(self.transformer.norm.dtype)
        return self.over_logits(output, lambda logits: logits.softmax(-1) @ table).to(self.dtype)

    def nearest(self, z: Tensor) -> Tensor:
        """The token whose embedding is closest to each vector."""
        closeness = self._beside(self.table, -self.table.square().sum(1, keepdim=True) / 2)
        return torch.cat([(part @ closeness.T).argmax(1) for part in self._chunks(self.with_bias(z))])

    def over_logits(self, output: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """`reduce` applied to the rounding head's logits, a few rows at a time."""
        dtype = self.transformer.norm.dtype
        head = self.head.to(dtype)
        return torch.cat([reduce(part @ head.T) for part in self._chunks(self.with_bias(output).to(dtype))])

    def with_bias(self, output: Tensor) -> Tensor:
        return self._beside(output, output.new_ones(len(output), 1))

    def _beside(self, rows: Tensor, column: Tensor) -> Tensor:
        return torch.cat([rows, F.pad(column.to(rows.dtype), (0, _BIAS_COLUMNS - 1))], 1)

    def _chunks(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split(max(256, chunk_rows(rows, len(self.table))))

"""Scoring noised examples in one pass, for every family."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffusionlm.families.base import Family, Noised
from diffusionlm.families.streams import lay_out_streams
from diffusionlm.model.transformer import Outputs, Transformer
from diffusionlm_kernels.head import log_probs, log_probs_and_entropy, weighted_log_prob
from diffusionlm_kernels.visibility import Visibility


@dataclass(frozen=True)
class Scores:
    """One entry for each scored token, in order. The head runs when a method is called."""

    hidden: Tensor
    head: Tensor
    mask_id: int | None
    targets: Tensor
    weights: Tensor
    example: Tensor
    """Which example each token belongs to."""

    def log_probs(self, temperature: float = 1.0) -> Tensor:
        return log_probs(self.hidden, self.head, self.targets, self.mask_id, temperature)

    def log_probs_and_entropy(self, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        return log_probs_and_entropy(self.hidden, self.head, self.targets, self.mask_id, temperature)

    def weighted_sum(self) -> Tensor:
        """`(weights * log_probs()).sum()`, with a cheaper backward pass."""
        return weighted_log_prob(self.hidden, self.head, self.targets, self.mask_id, self.weights)


def score(transformer: Transformer, family: Family, batch: Sequence[Noised]) -> Scores:
    def placed(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(transformer.device)

    streams = lay_out_streams(family, batch, share=transformer.backend != "flash")  # it takes only one range
    width = streams.tokens.shape[1]
    row, column = divmod(streams.reads, width)
    tail = width - int(column.min(initial=width - 1))
    hidden = transformer(
        transformer.embed(placed(streams.tokens)),
        placed(streams.positions),
        Visibility(streams.ranges, transformer.device),
        outputs=Outputs(tail, placed((row + 1) * tail + column - width)),
    )
    weights = np.concatenate([noised.weights for noised in batch])
    targets = np.concatenate([noised.example.tokens[noised.example.prompt_length :] for noised in batch])
    owners = np.arange(len(batch)).repeat([len(noised.weights) for noised in batch])
    wanted, factors, example = (placed(x[weights != 0]) for x in (targets, weights, owners))
    factors = factors.to(torch.promote_types(hidden.dtype, torch.float32))
    return Scores(hidden, transformer.head.weight, family.mask_id, wanted, factors, example)

"""Scoring noised examples in one pass, for every family."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from diffusionlm.families.base import Family, Noised
from diffusionlm.families.streams import lay_out_streams
from diffusionlm.model.transformer import Keys, Outputs, Transformer
from diffusionlm_kernels.head import likeliest, log_probs, log_probs_and_entropy, weighted_log_prob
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

    def are_likeliest(self) -> Tensor:
        return likeliest(self.hidden, self.head, self.mask_id) == self.targets

    def weighted_sum(self) -> Tensor:
        """`(weights * log_probs()).sum()`, with a cheaper backward pass."""
        return weighted_log_prob(self.hidden, self.head, self.targets, self.mask_id, self.weights)


def score(transformer: Transformer, family: Family, batch: Sequence[Noised], stem: Sequence[Keys] = ()) -> Scores:
    """`stem` holds each layer's keys for the first tokens, if every example has the same and they were read earlier."""

    def placed(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(transformer.device)

    batch, thoughts = _pooled(batch)
    streams = lay_out_streams(family, batch, can_share(transformer), stem[0][0].shape[2] if stem else 0)
    rows, width = streams.tokens.shape
    row, column = divmod(streams.reads, width)
    tail = width - int(column.min(initial=width - 1))
    x, positions = transformer.embed(placed(streams.tokens), thoughts), placed(streams.positions)
    visibility = Visibility(streams.ranges, transformer.device)
    outputs = Outputs(tail, placed((row + 1) * tail + column - width))
    if stem:
        past = [(keys.expand(rows, -1, -1, -1), values.expand(rows, -1, -1, -1)) for keys, values in stem]
        hidden = transformer.extend(x, positions, visibility, [past], outputs)[0]
    else:
        hidden = transformer(x, positions, visibility, outputs=outputs)
    weights = np.concatenate([noised.weights for noised in batch])
    targets = np.concatenate([noised.example.tokens[noised.example.prompt_length :] for noised in batch])
    owners = np.arange(len(batch)).repeat([len(noised.weights) for noised in batch])
    wanted, factors, example = (placed(x[weights != 0]) for x in (targets, weights, owners))
    factors = factors.to(torch.promote_types(hidden.dtype, torch.float32))
    return Scores(hidden, transformer.head.weight, family.mask_id, wanted, factors, example)


def can_share(transformer: Transformer) -> bool:
    return transformer.backend != "flash"  # it takes only one range


def _pooled(batch: Sequence[Noised]) -> tuple[Sequence[Noised], Tensor | None]:
    """Every example's thoughts as one table, with the tokens that stand for them renumbered."""
    tables = {id(table): table for noised in batch if (table := noised.example.thoughts) is not None}
    if not tables:
        return batch, None
    offsets = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]), strict=False))
    renumbered = []
    for noised in batch:
        tokens, offset = noised.example.tokens, offsets.get(id(noised.example.thoughts), 0)
        renumbered.append(replace(noised, example=replace(noised.example, tokens=tokens - offset * (tokens < 0))))
    return renumbered, torch.cat([*tables.values()])[None]

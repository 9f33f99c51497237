"""Scoring noised examples in one pass, for every family.

Each example has a scored stream and, for block diffusion, a clean copy at the same positions. A scored query
sees the clean copy before `clean_end` and its own stream from there to `visible_end`. The clean copy stops
before the last block, which nothing reads, and the scored stream starts in the answer's first block.

Examples of one shape are stacked as rows. Otherwise they are packed into one row, with no padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffusionlm.families.base import Family, Ints, Noised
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


@dataclass(frozen=True)
class _Stream:
    tokens: Ints
    positions: Ints
    ranges: Ints
    """[tokens, 2, 2]: keys of the example's clean copy, then of its scored stream, counted from their starts."""


def score(transformer: Transformer, family: Family, batch: Sequence[Noised]) -> Scores:
    device = transformer.device
    clean, scored = zip(*(_streams(family, noised) for noised in batch), strict=True)
    clean_starts, scored_starts = (np.cumsum([0] + [len(s.tokens) for s in x]) for x in (clean, scored))
    if len({(len(c.tokens), len(s.tokens), s.positions[0]) for c, s in zip(clean, scored, strict=True)}) == 1:
        tokens = np.stack([np.concatenate([c.tokens, s.tokens]) for c, s in zip(clean, scored, strict=True)])
        in_row = 1
    else:
        tokens = np.concatenate([stream.tokens for stream in clean + scored])[None]
        in_row = len(batch)
    row = clean[:in_row] + scored[:in_row]
    offsets = np.stack([clean_starts, scored_starts + clean_starts[in_row]], axis=1)[:in_row, :, None]
    ranges = np.concatenate([stream.ranges + offsets[i % in_row] for i, stream in enumerate(row)])

    index, targets, weights, owners = [], [], [], []
    for i, noised in enumerate(batch):
        (chosen,) = noised.weights.nonzero()
        where = chosen + noised.example.prompt_length
        index.append(scored_starts[i] + where - family.shift - scored[i].positions[0])
        targets.append(noised.example.tokens[where])
        weights.append(noised.weights[chosen])
        owners.append(np.full(len(chosen), i))

    def joined(parts: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device)

    hidden = transformer(
        transformer.embed(torch.from_numpy(tokens).to(device)),
        joined([stream.positions for stream in row])[None],
        Visibility(ranges[None], device),
        outputs=Outputs(int(scored_starts[in_row]), joined(index)),
    )
    factors = joined(weights).to(torch.promote_types(hidden.dtype, torch.float32))
    return Scores(hidden, transformer.head.weight, family.mask_id, joined(targets), factors, joined(owners))


def _streams(family: Family, noised: Noised) -> tuple[_Stream, _Stream]:
    tokens, prompt = noised.example.tokens, noised.example.prompt_length
    end = family.canvas_end(prompt, len(tokens))
    shown = tokens
    if family.mask_id is not None:
        # Canvas beyond the example stays masked and unscored, as it is when decoding stops short of it.
        shown = np.concatenate([tokens, np.full(end - len(tokens), family.mask_id)])
        shown[prompt : len(tokens)][noised.weights != 0] = family.mask_id
    first, clean_length = family.clean_end(prompt), family.clean_end(len(tokens) - 1)
    positions = np.arange(end - family.shift)
    visible, split, zero = family.visible_end(positions, end), family.clean_end(positions), 0 * positions
    clean_ranges = np.stack([zero, visible, zero, zero], axis=1).reshape(-1, 2, 2)
    scored_ranges = np.stack([zero, split, split - first, visible - first], axis=1).reshape(-1, 2, 2)
    return (
        _Stream(tokens[:clean_length], positions[:clean_length], clean_ranges[:clean_length]),
        _Stream(shown[first : len(positions)], positions[first:], scored_ranges[first:]),
    )

"""Log-likelihoods without gradients: exact for autoregression, a lower bound for diffusion."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from diffusionlm.families.base import Example, Noised, TokenFamily
from diffusionlm.families.schedule import Floats
from diffusionlm.families.scoring import score
from diffusionlm.model.transformer import Transformer

Item = TypeVar("Item")
_TOKENS_PER_PASS = 4096


def log_likelihoods(
    transformer: Transformer, family: TokenFamily, examples: Sequence[Example], draws: int, seed: int
) -> Floats:
    """[examples, draws] estimates of log p(answer | prompt), with one column where that is exact.

    Noise is keyed on the seed and the example, so neither its batch mates nor its place changes a result.
    """

    def noise(example: Example) -> list[Noised]:
        rng = np.random.default_rng([seed, example.prompt_length, zlib.crc32(example.tokens.tobytes())])
        return family.likelihood_noise(example, rng, draws)

    totals = [terms.sum() for terms in token_terms(transformer, family, (n for e in examples for n in noise(e)))]
    return np.reshape(totals, (len(examples), 1 if family.exact else draws))


def token_terms(transformer: Transformer, family: TokenFamily, items: Iterable[Noised]) -> Iterator[Floats]:
    """For each item, every answer token's weighted log-probability, which is zero where it is not scored."""
    for batch in in_passes(items, lambda noised: len(noised.example.tokens)):
        with torch.no_grad():
            scores = score(transformer, family, batch)
            picked = scores.log_probs().cpu().numpy()
        terms = np.concatenate([noised.weights for noised in batch])
        terms[terms != 0] *= picked
        yield from np.split(terms, np.cumsum([len(noised.weights) for noised in batch])[:-1])


def in_passes(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Batches of a few thousand tokens."""
    batch: list[Item] = []
    tokens = 0
    for item in items:
        batch.append(item)
        tokens += size(item)
        if tokens >= _TOKENS_PER_PASS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch

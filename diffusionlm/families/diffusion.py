"""Masking noise, shared by the families that diffuse a whole answer or one block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diffusionlm.families.base import Example, Ints, Noised, TokenFamily
from diffusionlm.families.schedule import Floats, NoiseSchedule


@dataclass(frozen=True)
class MaskingFamily(TokenFamily):
    """Answer tokens with the same clean context form a block, and share a noise level."""

    def blocks(self, example: Example) -> Ints:
        """The number of answer tokens in each block."""
        context = self.clean_end(np.arange(example.prompt_length, len(example.tokens)))
        return np.unique(context, return_counts=True)[1]

    def training_noise(
        self, examples: Sequence[Example], rng: np.random.Generator, schedule: NoiseSchedule
    ) -> list[Noised]:
        return self.timed_noise(examples, rng, schedule)[0]

    def timed_noise(
        self, examples: Sequence[Example], rng: np.random.Generator, schedule: NoiseSchedule
    ) -> tuple[list[Noised], Floats]:
        """Mask each token by a coin flip at its block's time. Also returns the times, block by block."""
        sizes = np.concatenate([self.blocks(example) for example in examples])
        times = schedule.times(rng, len(sizes))
        rates, weights = (np.repeat(x, sizes) for x in schedule.rates_and_weights(times))
        weights *= rng.random(len(rates)) < rates
        parts = np.split(weights, np.cumsum([example.answer_length for example in examples])[:-1])
        return [Noised(*pair) for pair in zip(examples, parts, strict=True)], times

    def likelihood_noise(self, example: Example, rng: np.random.Generator, draws: int) -> list[Noised]:
        """Mask exactly k of a block's n tokens, with weight n / k. Across draws, k is stratified over 1..n."""
        sizes = self.blocks(example)
        block = np.repeat(np.arange(len(sizes)), sizes)
        strata = rng.permuted(np.tile(np.arange(draws), (len(sizes), 1)), axis=1).T
        counts = (1 + np.floor(sizes * (strata + rng.random(strata.shape)) / draws))[:, block]
        shuffled = np.argsort(block + rng.random(counts.shape), axis=1)  # a permutation within each block
        masked = shuffled - (np.cumsum(sizes) - sizes)[block] < counts
        return [Noised(example, weights) for weights in masked * sizes[block] / counts]

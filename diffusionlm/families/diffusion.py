"""Masking noise, shared by the families that diffuse a whole answer or one block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from diffusionlm.families.base import Example, Ints, Noised, TokenFamily
from diffusionlm.families.schedule import LEAST_TIME, Floats, NoiseSchedule


@dataclass(frozen=True)
class MaskingFamily(TokenFamily):
    """Answer tokens with the same clean context form a block, and share a noise level."""

    shifted: bool = field(default=False, kw_only=True)
    """Read each token's logits one position early, as an autoregressive model does. A block's first token then
    comes from the clean block before it."""

    @property
    def shift(self) -> int:
        return int(self.shifted)

    def final_end(self, position: int) -> int:
        return min(self.clean_end(position), max(0, position - self.shift))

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
        """Mask each token by a coin flip at its block's time. Also returns the times, block by block.

        Under a complementary schedule each example is followed by its opposite, whose rate is 1 - r for a rate r.
        """
        sizes = np.concatenate([self.blocks(example) for example in examples])
        times = schedule.times(rng, len(sizes))
        rates, weights = (np.repeat(x, sizes) for x in schedule.rates_and_weights(times))
        masked = rng.random(len(rates)) < rates
        draws = [weights * masked]
        if schedule.complementary:
            draws.append(weights * rates / np.maximum(1 - rates, LEAST_TIME) * ~masked)
        cuts = np.cumsum([example.answer_length for example in examples])[:-1]
        parts = np.split(np.stack(draws), cuts, axis=1)
        return [Noised(example, draw) for example, part in zip(examples, parts, strict=True) for draw in part], times

    def likelihood_noise(self, example: Example, rng: np.random.Generator, draws: int) -> list[Noised]:
        """Mask exactly k of a block's n tokens, with weight n / k. Across draws, k is stratified over 1..n."""
        sizes = self.blocks(example)
        block = np.repeat(np.arange(len(sizes)), sizes)
        strata = rng.permuted(np.tile(np.arange(draws), (len(sizes), 1)), axis=1).T
        counts = (1 + np.floor(sizes * (strata + rng.random(strata.shape)) / draws))[:, block]
        shuffled = np.argsort(block + rng.random(counts.shape), axis=1)  # a permutation within each block
        masked = shuffled - (np.cumsum(sizes) - sizes)[block] < counts
        return [Noised(example, weights) for weights in masked * sizes[block] / counts]

"""Maximum likelihood, or its diffusion bound: pretraining and supervised fine-tuning for every family."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from diffusionlm.data.examples import TrainingData
from diffusionlm.families.base import Example, Noised, TokenFamily
from diffusionlm.families.block import Block
from diffusionlm.families.likelihood import loss_per_token, token_terms, validation_terms
from diffusionlm.families.masked import Masked
from diffusionlm.families.schedule import SURVIVALS, Floats, NoiseSchedule
from diffusionlm.families.scoring import Scores, score
from diffusionlm.model.transformer import Transformer
from diffusionlm.objectives.base import Batch, Objective, Spread
from diffusionlm.objectives.options import LikelihoodOptions

_SHORTENED_BATCHES = 0.01  # LLaDA's share of batches cut to a random length, so that short canvases work
_SEARCH_BLOCKS = 2048


def negative_log_likelihood(scores: Scores) -> Tensor:
    return -scores.weighted_sum()


def least_variance_range(times: Floats, losses: Floats) -> tuple[float, float]:
    """The range of times, at least 0.5 wide and on a grid of 0.05, over which block losses vary least.

    Given their clean context, blocks are scored independently. So one draw over the whole range serves
    every candidate, where BD3-LM makes a validation pass for each.
    """
    candidates = [(low / 20, high / 20) for low in range(11) for high in range(low + 10, 21)]
    return min(candidates, key=lambda c: losses[(c[0] <= times) & (times <= c[1])].var())


class Likelihood(Objective):
    def __init__(
        self,
        transformer: Transformer,
        family: TokenFamily,
        data: TrainingData[Example],
        options: LikelihoodOptions,
        spread: Spread,
    ) -> None:
        super().__init__()
        self.transformer, self.family, self.data, self.options, self.spread = (
            transformer,
            family,
            data,
            options,
            spread,
        )
        self.loss: Callable[[Scores], Tensor] = (
            options.objective if callable(options.objective) else negative_log_likelihood
        )
        survival = options.noise_schedule or "linear"
        self.schedule = NoiseSchedule(survival if callable(survival) else SURVIVALS[survival])
        self.saved_state = {"noise_range": options.noise_range or (0.0, 1.0)}

    def batch(self, step: int) -> Batch:
        family, metrics = self.family, {}
        rng = np.random.default_rng([self.data.seed, step])
        examples = self.data.batch(step)
        if isinstance(family, Masked) and self.data.is_text and rng.random() < _SHORTENED_BATCHES:
            length = rng.integers(2, len(examples[0].tokens) + 1)
            examples = [Example(example.tokens[:length], 1) for example in examples]
        tokens = sum(len(example.tokens) for example in examples)
        examples = [self._filled(example) for example in examples]
        if isinstance(family, Block):
            if self.options.noise_range is None and step % self.options.noise_search_every == 0:
                self.saved_state["noise_range"] = self._search(family, step)
            metrics = dict(zip(("noise_low", "noise_high"), self.saved_state["noise_range"], strict=True))
        low, high = self.saved_state["noise_range"]
        schedule = replace(self.schedule, low=low, high=high, complementary=self.options.complementary_masks)
        items = family.training_noise(examples, rng, schedule)
        return Batch(items, sum(item.example.answer_length for item in items), tokens, metrics)

    def forward(self, items: Sequence[Noised]) -> Tensor:
        return self.loss(score(self.transformer, self.family, items))

    def validation_loss(self) -> float | None:
        """Nats for each token, over the whole range of noise whatever range is trained on."""
        examples = [self._filled(example) for example in self.data.validation]
        return loss_per_token(self.spread(partial(validation_terms, self.transformer, self.family), examples))

    def _filled(self, example: Example) -> Example:
        """Fill the canvas with end tokens, which are masked and scored like the answer. A full one is unchanged."""
        return example if self.data.is_text else self.family.filled(example)

    def _search(self, family: Block, step: int) -> tuple[float, float]:
        """It reads the coming batches, not the held-out ones, so validating or not leaves training the same."""
        examples: list[Example] = []
        sizes: list[int] = []
        ahead = step
        while len(sizes) < _SEARCH_BLOCKS:
            for example in map(self._filled, self.data.batch(ahead)):
                if len(sizes) < _SEARCH_BLOCKS:
                    examples.append(example)
                    sizes += family.blocks(example).tolist()
            ahead += 1
        items, times = family.timed_noise(examples, np.random.default_rng([self.data.seed, step, 1]), self.schedule)
        terms = np.concatenate(self.spread(lambda share: token_terms(self.transformer, family, share), items))
        return least_variance_range(times, np.add.reduceat(terms, np.cumsum(sizes) - sizes) / sizes)

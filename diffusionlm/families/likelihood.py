"""Log-likelihoods without gradients: exact for autoregression, a lower bound for diffusion."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from diffusionlm.families.base import Example, Noised, TokenFamily
from diffusionlm.families.passes import measure_all
from diffusionlm.families.schedule import Floats
from diffusionlm.families.scoring import Scores
from diffusionlm.model.transformer import Transformer


def log_likelihoods(
    transformer: Transformer, family: TokenFamily, examples: Sequence[Example], draws: int, seed: int
) -> Floats:
    """[examples, draws] estimates of log p(answer | prompt), with one column where that is exact.

    Noise is keyed on the seed and the example, so neither its batch mates nor its place changes a result.
    """
    totals, columns = np.zeros((len(examples), 1 if family.exact else draws)), dict[int, list[int]]()

    def distinct_draws(i: int) -> Iterator[Noised]:
        """A short answer has few ways to be masked."""
        example, alike = examples[i], defaultdict[bytes, list[int]](list)
        rng = np.random.default_rng([seed, example.prompt_length, zlib.crc32(example.tokens.tobytes())])
        for column, noised in enumerate(drawn := family.likelihood_noise(example, rng, draws)):
            alike[noised.weights.tobytes()].append(column)
        for same in alike.values():
            columns[id(drawn[same[0]])] = same
            yield drawn[same[0]]

    for i, noised, picked in measure_all(transformer, family, examples, distinct_draws, Scores.log_probs):
        totals[i, columns.pop(id(noised))] = noised.weights[noised.weights != 0] @ picked
    return totals


def validation_terms(
    transformer: Transformer, family: TokenFamily, examples: Sequence[Example]
) -> list[tuple[float, int]]:
    """Each answer's log-likelihood and length, on noise that is always the same."""
    totals = log_likelihoods(transformer, family, examples, draws=2, seed=0).mean(1).tolist()
    return [(total, example.answer_length) for total, example in zip(totals, examples, strict=True)]


def loss_per_token(terms: Sequence[tuple[float, int]]) -> float | None:
    return -sum(total for total, _ in terms) / sum(length for _, length in terms) if terms else None


def token_terms(transformer: Transformer, family: TokenFamily, items: Sequence[Noised]) -> list[Floats]:
    """For each item, every answer token's weighted log-probability, which is zero where it is not scored."""
    terms, examples = [noised.weights.copy() for noised in items], [noised.example for noised in items]
    for i, _, picked in measure_all(transformer, family, examples, lambda i: [items[i]], Scores.log_probs):
        terms[i][terms[i] != 0] *= picked
    return terms


def likelihoods_and_greediness(
    transformer: Transformer, family: TokenFamily, examples: Sequence[Example], draws: int, seed: int
) -> list[tuple[float, bool]]:
    """Each answer's log-likelihood, and whether greedy decoding writes it.

    One pass gives both if it is exact: for ar, and for an answer of one token.
    """
    found, once = {}, [i for i, example in enumerate(examples) if family.exact or example.answer_length == 1]

    def both(scores: Scores) -> Tensor:
        return torch.stack([scores.log_probs(), scores.are_likeliest()], 1)

    def whole(j: int) -> list[Noised]:
        return [Noised(examples[once[j]], np.ones(examples[once[j]].answer_length))]

    for j, _, values in measure_all(transformer, family, [examples[i] for i in once], whole, both):
        found[once[j]] = float(values[:, 0].sum()), bool(values[:, 1].all())
    rest = {i: example for i, example in enumerate(examples) if i not in found}
    bounds = log_likelihoods(transformer, family, [*rest.values()], draws, seed).mean(1).tolist()
    found |= zip(rest, zip(bounds, _are_greedy(transformer, family, [*rest.values()]), strict=True), strict=True)
    return [found[i] for i in range(len(examples))]


def _are_greedy(transformer: Transformer, family: TokenFamily, examples: Sequence[Example]) -> list[bool]:
    """Whether a diffusion model, revealing its likeliest token from left to right, would write each answer.

    Round n scores the nth token of every block, for the answers that are still right.
    """
    contexts = [family.clean_end(np.arange(example.prompt_length, len(example.tokens))) for example in examples]
    offsets = [np.arange(len(context)) - np.searchsorted(context, context) for context in contexts]
    greedy, n = [True] * len(examples), 0

    def step(live: list[int], n: int, j: int) -> list[Noised]:
        return [Noised(examples[live[j]], (offsets[live[j]] == n) * 1.0, offsets[live[j]] >= n)]

    while live := [i for i, offset in enumerate(offsets) if greedy[i] and n <= offset.max()]:
        noise = partial(step, live, n)
        for j, _, best in measure_all(transformer, family, [examples[i] for i in live], noise, Scores.are_likeliest):
            greedy[live[j]] = bool(best.all())
        n += 1
    return greedy

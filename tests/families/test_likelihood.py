"""The bound and the sampler against enumeration, on a vocabulary of three tokens."""

import functools
import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch

from diffusionlm import InputError
from diffusionlm.families.base import Example
from diffusionlm.families.likelihood import log_likelihoods, token_terms
from diffusionlm.families.schedule import NoiseSchedule
from diffusionlm.model.config import TransformerConfig
from diffusionlm.model.transformer import Transformer

PROMPT, MASK = [1], 3
ANSWERS = list(itertools.product(range(3), repeat=3))


@pytest.fixture(scope="module", params=["masked", "block"])
def world(request, make_model, size, canvas_logits):
    """A model, and for each answer the log-probability of generating it in each order."""
    model = make_model(request.param, block_size=2)
    model.transformer = Transformer(TransformerConfig.of(size, 4, 64)).initialise(1)
    for weight in model.transformer.layers.parameters():
        weight.data *= 3 if weight.ndim == 2 else 1
    model.family, model.stop_ids = type(model.family)(**vars(model.family) | {"mask_id": MASK}), []
    orders = [(1, 2, 3), (1, 3, 2)] if request.param == "block" else list(itertools.permutations([1, 2, 3]))
    log_probs = functools.cache(lambda canvas: canvas_logits(model, list(canvas)).log_softmax(-1))

    def in_order(answer, order):
        canvas, total = [*PROMPT, MASK, MASK, MASK], 0
        for position in order:
            total += log_probs(tuple(canvas))[position, answer[position - 1]].item()
            canvas[position] = answer[position - 1]
        return total

    return model, {answer: np.array([in_order(answer, order) for order in orders]) for answer in ANSWERS}


def test_the_estimate_is_the_bound_and_the_bound_is_a_bound(world):
    model, paths = world
    assert sum(np.exp(p).mean() for p in paths.values()) == pytest.approx(1, abs=1e-5)
    for answer in ANSWERS[::5]:
        estimates = log_likelihoods(
            model.transformer, model.family, [Example(np.array([*PROMPT, *answer]), 1)], 3000, 0
        )
        error = 4 * estimates.std() / math.sqrt(3000)
        assert estimates.mean() == pytest.approx(paths[answer].mean(), abs=error)
        assert estimates.mean() <= math.log(np.exp(paths[answer]).mean()) + error


def test_the_training_loss_estimates_the_same_bound(world):
    model, paths = world
    examples = [Example(np.array([*PROMPT, *ANSWERS[5]]), 1)] * 20_000
    batch = model.family.training_noise(examples, np.random.default_rng(0), NoiseSchedule())
    totals = np.sum(list(token_terms(model.transformer, model.family, batch)), axis=1)
    assert totals.mean() == pytest.approx(paths[ANSWERS[5]].mean(), abs=4 * totals.std() / math.sqrt(len(totals)))


def test_the_sampler_draws_from_the_enumerated_distribution(world):
    model, paths = world
    samples = model.generate([PROMPT], max_new_tokens=3, remasking="random", num_samples=6000, batch_size=500)
    counts = Counter(tuple(sample.token_ids) for sample in samples)
    expected = {answer: 6000 * np.exp(p).mean() for answer, p in paths.items()}
    assert sum((counts[answer] - n) ** 2 / n for answer, n in expected.items()) < 54  # chi-squared, 26 degrees, 0.1%


def test_ar_is_exact_and_adds_no_end_token(make_model, canvas_logits):
    model = make_model("ar")
    [prompt], [answer] = model.encode("The cat"), model.tokenizer.encode([" sat in"])
    log_probs = canvas_logits(model, prompt + answer).log_softmax(-1)
    wanted = sum(log_probs[len(prompt) + i - 1, token].item() for i, token in enumerate(answer))
    assert model.log_likelihood(["The cat", "x"], [" sat in", ""]) == pytest.approx([wanted, 0], abs=1e-4)


def test_blocks_of_one_give_an_exact_likelihood(make_model):
    model = make_model("block", block_size=1, dtype=torch.float64)
    first, second = (model.log_likelihood("The", " cat sat", draws=1, seed=seed) for seed in (0, 1))
    assert first == pytest.approx(second)


@pytest.mark.parametrize("family", ["ar", "masked", "block"])
def test_batch_mates_change_nothing(make_model, family):
    model, prompts, answers = (
        make_model(family),
        ["", "The cat sat", "The"],
        ["The dog", " in the barn.", " owl"],
    )
    alone = [model.log_likelihood(p, a)[0] for p, a in zip(prompts, answers, strict=True)]
    assert model.log_likelihood(prompts, answers) == pytest.approx(alone, abs=1e-4)
    with pytest.raises(InputError, match="context"):
        model.log_likelihood([[1] * 60], [[2] * 5])

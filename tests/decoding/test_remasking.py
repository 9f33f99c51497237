import itertools
import math

import numpy as np
import pytest

from diffusionlm import InputError

RANKINGS = ["low_confidence", "margin", "entropy", "left_to_right", "random"]
QUOTAS = [{}, {"tokens_per_step": 3}, {"steps": 7}, {"steps": 3, "schedule": "cosine"}, {"steps": 99}]
QUOTAS += [{"threshold": 0.99}, {"factor": 0.01}, {"entropy_bound": 0.0}]

# Confidence, margin and entropy each put these in another order.
TABLE = [[0.50, 0.49, 0.01], [0.60, 0.20, 0.20], [0.62, 0.37, 0.01], [0.97, 0.02, 0.01], [0.90, 0.05, 0.05]]


@pytest.fixture(scope="module")
def table(scripted):
    return scripted("masked", lambda p: {10 + i: math.log(x) for i, x in enumerate(TABLE[p - 1])})


@pytest.fixture(scope="module")
def flat(scripted):
    return scripted("masked", lambda p: {10: 0, 11: 0})


def reveal_steps(model, length=5, **options):
    return model.generate([[1]], max_new_tokens=length, details=True, **options)[0].reveal_steps


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [4, 3, 2, 0, 1]),
        ({"remasking": "margin"}, [4, 2, 3, 0, 1]),
        ({"remasking": "entropy"}, [3, 4, 2, 0, 1]),
        ({"remasking": "left_to_right"}, [0, 1, 2, 3, 4]),
        ({"tokens_per_step": 2}, [2, 1, 1, 0, 0]),
        ({"steps": 2}, [1, 1, 0, 0, 0]),
        ({"threshold": 0.61}, [2, 1, 0, 0, 0]),
        ({"threshold": 0.8, "remasking": "left_to_right"}, [1, 2, 3, 0, 0]),
        ({"factor": 1.3}, [2, 1, 1, 0, 0]),  # 3 x 0.1 fits and 4 x 0.38 does not; then 3 x 0.4 fits
        ({"entropy_bound": 0.6}, [1, 2, 0, 0, 0]),  # entropies 0.15 + 0.39 fit, and adding 0.71 does not
        ({"block_size": 2}, [1, 0, 3, 2, 4]),
        ({"remasking": lambda proposal: -proposal.confidence}, [0, 1, 2, 4, 3]),
        ({"quota": lambda proposal, place: proposal.margin > 0.3}, [2, 0, 1, 0, 0]),
    ],
)
def test_each_rule_reveals_in_its_own_order(table, options, wanted):
    assert reveal_steps(table, **options) == wanted


def test_confidence_is_the_untempered_probability_of_the_drawn_token(table):
    for result in table.generate([[1]], max_new_tokens=5, temperature=5, num_samples=20, details=True):
        wanted = [math.log(TABLE[i][token - 10]) for i, token in enumerate(result.token_ids)]
        assert result.log_probs == pytest.approx(wanted, abs=1e-5)


def test_random_order_is_uniform(table):
    results = table.generate(
        [[1]], max_new_tokens=5, remasking="random", num_samples=1000, batch_size=250, details=True
    )
    assert np.bincount([r.reveal_steps.index(0) for r in results]) == pytest.approx([200] * 5, abs=45)


def test_quotas_from_schedules(flat):
    assert np.bincount(reveal_steps(flat, 10, steps=4)).tolist() == [3, 3, 2, 2]
    assert np.bincount(reveal_steps(flat, 40, steps=4, schedule="cosine")).tolist() == [3, 8, 13, 16]


@pytest.mark.parametrize("family", ["masked", "block"])
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_lengths_need_not_divide(scripted, family, schedule):
    model = scripted(family, lambda p: {10: 0})
    for steps, prompt in itertools.product([1, 4, 5, 7, 10, 50], [[1], [1] * 3, [1] * 4]):
        [result] = model.generate([prompt], max_new_tokens=10, block_size=4, steps=steps, schedule=schedule)
        blocks = len({p // 4 for p in range(len(prompt), len(prompt) + 10)}) if family == "block" else 3
        assert (len(result.token_ids), result.forward_passes) == (10, min(10, max(steps, blocks)))


@pytest.mark.parametrize("family", ["masked", "block"])
@pytest.mark.parametrize("mask_logit", [0.0, 50.0])
def test_decoding_ends_with_no_mask(scripted, tokenizer, family, mask_logit):
    model = scripted(family, lambda p: {len(tokenizer): mask_logit}, rest=0.0)
    for ranking, quota, revision in itertools.product(RANKINGS, QUOTAS, [None, "rescale"]):
        revising = {"revision": revision, "revision_rate": 1.0} if revision else {}
        [result] = model.generate(
            [[1]], max_new_tokens=10, min_new_tokens=10, temperature=1, remasking=ranking, **quota, **revising
        )
        assert len(result.token_ids) == 10
        assert len(tokenizer) not in result.token_ids
        assert result.forward_passes <= (99 if revision and "steps" in quota else 10)


@pytest.mark.parametrize(
    ("revision", "rate", "sigma"),
    [
        ("cap", 0.2, 0.2),
        ("cap", 0.9, 0.5),
        ("rescale", 0.3, 0.15),
        ("confidence", 0.3, 0.15),
        (lambda p, limit, r: limit / 5, 1.0, 0.1),
    ],
)
def test_revision_has_remdms_rates(flat, revision, rate, sigma):
    """In the third of four passes a_t = 1/2 and a_s = 3/4, so sigma may reach 1/2."""
    canvases = [[] for _ in range(300)]
    options = {"revision": revision, "revision_rate": rate, "steps": 4, "num_samples": 300, "batch_size": 300}
    for update in flat.stream([[1]], max_new_tokens=40, remasking="random", **options):
        canvases[update.index].append([token is not None for token in update.canvas])
    before, after = np.array(canvases)[:, 1], np.array(canvases)[:, 2]
    slack = 0.06 if sigma == 0.5 else 0.02  # at the limit, no more can be remasked than there are masks left
    assert 1 - after[before].mean() == pytest.approx(sigma, abs=slack)
    assert after[~before].mean() == pytest.approx((0.75 - (1 - sigma) * 0.5) / 0.5, abs=slack)


def test_confidence_revision_prefers_doubtful_tokens(scripted):
    model = scripted("masked", lambda p: {10: 20.0} if p % 2 else {}, rest=0.0)
    options = {
        "revision": "confidence",
        "revision_rate": 0.3,
        "steps": 4,
        "num_samples": 100,
        "batch_size": 100,
    }
    canvases = [
        u.canvas
        for u in model.stream([[1]], max_new_tokens=40, min_new_tokens=40, remasking="left_to_right", **options)
    ]
    remasked = np.array([[token is None for token in canvas[:10]] for canvas in canvases[100:200]])
    assert remasked[:, 1::2].mean() > 2 * remasked[:, 0::2].mean() > 0


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        *(("ar", {name: value}, name) for name, value in [("steps", 2), ("remasking", "random"), ("guidance", 1.0)]),
        *(("ar", {name: value}, name) for name, value in [("threshold", 0.5), ("block_size", 4), ("revision", "cap")]),
        ("block", {"suffix": "x"}, "suffix"),
        ("block", {"block_size": 8}, "block_size"),
        ("masked", {"steps": 2, "threshold": 0.5}, "steps and threshold"),
        ("masked", {"schedule": "cosine"}, "without steps"),
        ("masked", {"revision_rate": 0.5}, "without revision"),
        ("masked", {"remasking": "best"}, "remasking must be one of"),
        ("masked", {"top_p": 0}, "top_p"),
        ("masked", {"temperature": math.nan}, "temperature"),
        ("masked", {"min_new_tokens": 9, "max_new_tokens": 3}, "min_new_tokens"),
        ("masked", {"stop_token_ids": [9999]}, "stop_token_ids"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(make_model, family, options, named):
    with pytest.raises(InputError, match=named):
        make_model(family).generate("The", **options)

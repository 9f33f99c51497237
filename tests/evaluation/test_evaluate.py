import math

import numpy as np
import pytest
import torch

import diffusionlm
from diffusionlm import InputError
from diffusionlm.evaluation.generation import Judge, repetition, token_entropy
from diffusionlm.evaluation.metric import perplexity_of


def evaluate(model, **options):
    return diffusionlm.evaluate(model=model, dtype="float32", **options)


def test_ar_perplexity_is_exact(saved, make_model, canvas_logits, tmp_path):
    (tmp_path / "a.txt").write_text("The cat sat in the barn.<|endoftext|>The owl hid.")
    model = make_model("ar")
    [tokens] = model.tokenizer.encode(["<|endoftext|>The cat sat in the barn.<|endoftext|>The owl hid.<|endoftext|>"])
    loss = torch.nn.functional.cross_entropy(canvas_logits(model, tokens[:-1]), torch.tensor(tokens[1:]))
    [metric] = evaluate(saved / "ar", task="perplexity", data=tmp_path / "a.txt")
    assert (metric.metric, metric.count) == ("perplexity", len(tokens) - 1)
    assert metric.value == pytest.approx(loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize("data", ["text_file", "pairs_file"])
def test_families_score_the_same_tokens_and_bounds_are_labelled(saved, request, data):
    options = {"task": "perplexity", "data": request.getfixturevalue(data), "seq_len": 32}
    ar, masked, block = (evaluate(saved / family, **options)[0] for family in ("ar", "masked", "block"))
    assert ar.count == masked.count == block.count
    assert masked.metric == block.metric == "perplexity_upper_bound"
    assert evaluate(saved / "block", **options) == [block]
    other = evaluate(saved / "block", seed=1, **options)[0]
    assert 0 < abs(other.value - block.value) < 4 * block.stderr
    assert evaluate(saved / "block", limit=2, **options)[0].count < block.count


def test_the_standard_error_matches_the_spread_of_repeats():
    rng, counts = np.random.default_rng(0), np.arange(1, 101)
    repeats = np.array([perplexity_of(-counts * rng.normal(2, 0.5, 100), counts) for _ in range(500)])
    assert repeats[:, 1].mean() == pytest.approx(repeats[:, 0].std(), rel=0.1)


def test_repetition_shows_beside_the_judges_perplexity(saved, make_model):
    judge, texts = Judge(saved / "ar", torch.device("cpu")), [" cat sat" * 8, " dog hid in the wood.", ""]
    found = {metric.metric: metric.value for metric in judge.metrics(["The"] * 3, texts)}
    model = make_model("ar")
    tokens = sum(map(len, model.tokenizer.encode(texts)))
    wanted = math.exp(-sum(model.log_likelihood(["The"] * 3, texts)) / tokens)
    assert found["generative_perplexity"] == pytest.approx(wanted, rel=1e-4)
    assert (found["repetition"], found["empty"]) == (
        pytest.approx(11 / 13 / 2, abs=0.05),
        pytest.approx(1 / 3),
    )
    assert (token_entropy([1, 2] * 8), repetition([1, 2] * 8)) == pytest.approx((math.log(2), 11 / 13))
    assert math.isfinite(judge.metrics([""], [" cat" * 200])[0].value)  # beyond the judge's context


def test_generation_task(saved):
    metrics = evaluate(saved / "block", task="generation", judge=saved / "ar", limit=5, max_new_tokens=8, steps=4)
    assert [m.metric for m in metrics] == ["generative_perplexity", "entropy", "repetition", "empty"]
    assert metrics[-1].count == 5
    with pytest.raises(InputError, match="must be autoregressive"):
        evaluate(saved / "block", task="generation", judge=saved / "block")
    with pytest.raises(InputError, match="steps cannot be used"):
        evaluate(saved / "block", task="perplexity", data="a.txt", steps=4)


def test_gpt2_prefers_english(hub):
    judge = Judge(hub("openai-community/gpt2"), torch.device("cpu"))
    english, jumbled = (
        judge.metrics([""], [t])[0].value for t in ("The cat sat on the mat.", "mat. the on The sat cat")
    )
    assert english < jumbled / 5

import numpy as np
import pytest
import torch

from diffusionlm.families import passes
from diffusionlm.families.base import Example
from diffusionlm.families.likelihood import likelihoods_and_greediness, log_likelihoods

LAYOUTS = [("ar", None), ("block", None), ("block", True), ("masked", None), ("masked", True)]


def few_shot(rng, shared):
    """Two subjects of three questions, each with answers of several lengths."""
    examples = []
    for stem in rng.integers(1, 200, (2, shared)):
        for size in (0, 4, 7):
            prompt = np.concatenate([stem, rng.integers(1, 200, size)])
            examples += [Example(np.concatenate([prompt, rng.integers(1, 200, n)]), len(prompt)) for n in (1, 1, 2, 9)]
    return [examples[i] for i in rng.permutation(len(examples))]


@pytest.mark.parametrize(("family", "shift"), LAYOUTS)
@pytest.mark.parametrize(("shared", "most"), [(140, 2048), (143, 40)])
def test_sharing_changes_no_likelihood(make_model, monkeypatch, family, shift, shared, most):
    model, examples = make_model(family, shift=shift, dtype=torch.float64), few_shot(np.random.default_rng(0), shared)
    alone = [log_likelihoods(model.transformer, model.family, [example], 3, 0)[0] for example in examples]
    monkeypatch.setattr(passes, "_CPU_TOKENS_PER_PASS", most)
    read = []
    model.transformer.layers[0].register_forward_pre_hook(lambda module, inputs: read.append(len(inputs[0])))
    np.testing.assert_allclose(log_likelihoods(model.transformer, model.family, examples, 3, 0), alone, rtol=1e-9)
    assert family == "masked" or sum(read) < sum(len(example.tokens) for example in examples) / 3


def test_a_masked_model_reads_a_question_once_for_all_its_letters(make_model):
    model, read = make_model("masked"), []
    model.transformer.layers[0].register_forward_pre_hook(lambda module, inputs: read.append(len(inputs[0])))
    assert len(set(model.log_likelihood([[7] * 20] * 4, [[40], [41], [42], [43]]))) == 4
    assert read == [21]


@pytest.mark.parametrize(("family", "shift"), LAYOUTS)
@pytest.mark.parametrize("length", [1, 7])
def test_greedy_answers_are_those_of_greedy_decoding(make_model, family, shift, length):
    model, prompt = make_model(family, shift=shift, dtype=torch.float64), [9, 8, 7, 6, 5]
    order = {} if family == "ar" else {"remasking": "left_to_right"}
    answer = model.generate([prompt], max_new_tokens=length, **order)[0].token_ids
    answers = [answer, *([*answer[:i], answer[i] ^ 1, *answer[i + 1 :]] for i in range(length))]
    examples = [Example(np.array(prompt + a), 5) for a in answers]
    values, greedy = zip(*likelihoods_and_greediness(model.transformer, model.family, examples, 4, 0), strict=True)
    assert greedy == (True, *[False] * length)
    assert values == pytest.approx(model.log_likelihood([prompt] * len(answers), answers, draws=4))

import numpy as np
import pytest
import torch

from diffusionlm.families.base import Example, Noised
from diffusionlm.families.schedule import SURVIVALS, NoiseSchedule
from diffusionlm.families.scoring import score
from diffusionlm.families.streams import lay_out_streams
from diffusionlm.model.export import to_transformers

FAMILIES = ["ar", "masked", "block"]


def noised(model, shapes, seed=0):
    rng = np.random.default_rng(seed)
    examples = [Example(rng.integers(0, 280, length), prompt) for prompt, length in shapes]
    return model.family.training_noise(examples, rng, NoiseSchedule(low=0.5))


def log_probs(model, batch):
    return score(model.transformer, model.family, batch).log_probs()


@pytest.mark.parametrize(("family", "shift"), [*((name, None) for name in FAMILIES), ("masked", True), ("block", True)])
@pytest.mark.parametrize("shapes", [[(1, 12)] * 3, [(1, 2), (3, 14), (4, 8), (9, 63), (5, 6)], [(2, 8), (3, 8)]])
def test_one_pass_equals_a_pass_for_each_block(make_model, canvas_logits, family, shift, shapes):
    """The oracle runs each example alone, so this also shows that packed rows do not see each other."""
    model = make_model(family, shift=shift)
    batch, wanted = noised(model, shapes), []
    for item in batch:
        tokens, prompt = item.example.tokens.tolist(), item.example.prompt_length
        scored = [prompt + i for i in item.weights.nonzero()[0]]
        for p in scored:
            start, end = (p // 4 * 4, p // 4 * 4 + 4) if family == "block" else (0, len(tokens))
            block = [model.family.mask_id if i in scored or i >= len(tokens) else tokens[i] for i in range(start, end)]
            logits = (
                canvas_logits(model, tokens[:p])[-1]
                if family == "ar"
                else canvas_logits(model, tokens[:start] + block)[p - bool(shift)]
            )
            wanted.append(logits.log_softmax(-1)[tokens[p]])
    torch.testing.assert_close(log_probs(model, batch), torch.stack(wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "shift"), [*((name, None) for name in FAMILIES), ("block", True)])
def test_shared_prompts_and_copies_are_run_once_and_change_nothing(make_model, family, shift):
    model, rng = make_model(family, shift=shift, dtype=torch.float64), np.random.default_rng(0)
    prompts = [rng.integers(0, 280, length) for length in (8, 10, 1)]
    examples = [Example(np.append(p, rng.integers(0, 280, n)), len(p)) for p in prompts for n in (1, 7, 7, 12)]
    batch = [n for example in examples for n in model.family.likelihood_noise(example, rng, 2)]
    results = []
    for parts in ([batch], [[item] for item in batch]):
        found = torch.cat([log_probs(model, part) for part in parts])
        results.append((found, torch.autograd.grad(found.sum(), model.transformer.layers[0].qkv.weight)))
    torch.testing.assert_close(*results)
    together, apart = (sum(lay_out_streams(model.family, p, True).tokens.size for p in x) for x in ([batch], parts))
    assert together < 0.8 * apart or family == "masked"


def test_complementary_masks_score_every_token_once_with_no_bias(make_model):
    examples, schedule = [Example(np.zeros(64, int), 1)] * 2000, NoiseSchedule(SURVIVALS["cosine"], complementary=True)
    batch = make_model("block").family.training_noise(examples, np.random.default_rng(0), schedule)
    masks, opposites = (np.array([item.weights for item in batch[i::2]]) for i in (0, 1))
    assert ((masks > 0) != (opposites > 0)).all()
    assert [masks.mean(), opposites.mean()] == pytest.approx([1, 1], abs=0.03)


def test_block_gradients_equal_those_of_the_papers_mask(make_model):
    model = make_model("block")
    [item] = noised(model, [(1, 16)])
    score(model.transformer, model.family, [item]).weighted_sum().backward()

    clean, weights = torch.from_numpy(item.example.tokens), torch.tensor([0, *item.weights])
    block, is_clean = torch.arange(32) % 16 // 4, torch.arange(32) >= 16
    q, k = block[:, None], block[None]
    sees = torch.where(is_clean[:, None], is_clean & (k <= q), torch.where(is_clean, k < q, k == q))
    llama = to_transformers(model.transformer)
    logits = llama(
        torch.cat([clean.masked_fill(weights > 0, model.family.mask_id), clean])[None],
        attention_mask=sees.float().log()[None, None],
        position_ids=torch.arange(32)[None] % 16,
    ).logits[0, :16, :-1]
    (logits.log_softmax(-1)[range(16), clean] * weights).sum().backward()
    first = llama.model.layers[0].self_attn
    wanted = torch.cat([p.weight.grad for p in (first.q_proj, first.k_proj, first.v_proj)])
    torch.testing.assert_close(model.transformer.layers[0].qkv.weight.grad, wanted, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(model.transformer.head.weight.grad, llama.lm_head.weight.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("backend", ["cpu", "portable", "reference"])
@pytest.mark.parametrize("changed", range(4))
def test_a_block_never_sees_its_own_answer(make_model, changed, backend):
    model, tokens = make_model("block"), np.arange(10, 30)
    model.transformer.backend = backend
    other = tokens.copy()
    other[max(1, 4 * changed) : 4 * changed + 4] += 100
    before, after = (
        score(model.transformer, model.family, [Noised(Example(t, 1), np.ones(19))]).hidden for t in (tokens, other)
    )
    assert torch.equal(before[: 4 * changed + 3], after[: 4 * changed + 3])
    assert not torch.equal(before[4 * changed + 3 :], after[4 * changed + 3 :])


@pytest.mark.parametrize("family", ["masked", "block"])
def test_a_batch_with_no_mask_has_zero_loss_and_gradient(make_model, family):
    model = make_model(family)
    loss = score(model.transformer, model.family, [Noised(Example(np.arange(8), 1), np.zeros(7))]).weighted_sum()
    loss.backward()
    assert loss == 0
    assert all(not p.grad.any() for p in model.transformer.parameters())


@pytest.mark.parametrize("name", SURVIVALS)
def test_weights_average_one_under_any_schedule(make_model, name):
    """The mean weight is the integral of -a'(t), which is 1."""
    examples = [Example(np.zeros(64, int), 1)] * 2000
    batch = make_model("block").family.training_noise(
        examples, np.random.default_rng(0), NoiseSchedule(SURVIVALS[name])
    )
    assert np.mean([item.weights for item in batch]) == pytest.approx(1, abs=0.03)


def test_times_are_stratified_clipped_and_drawn_for_each_block(make_model):
    examples, schedule = [Example(np.zeros(20, int), 1)] * 4, NoiseSchedule(low=0.3, high=0.8)
    batch, times = make_model("block").family.timed_noise(examples, np.random.default_rng(0), schedule)
    assert sorted(((times - 0.3) / 0.5 * 20).astype(int)) == list(range(20))
    for position, weight in enumerate(batch[1].weights, 1):
        assert weight in (0, pytest.approx(1 / times[5 + position // 4]))
    assert len(make_model("masked").family.timed_noise(examples, np.random.default_rng(0), schedule)[1]) == 4

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from diffusionlm import InputError
from diffusionlm.decoding.chain import Chain, seeded_noise
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.families.embedding import Embedding
from diffusionlm.families.prediction import Packing
from diffusionlm.overlap import consensus

SAMPLERS = ["ddim", "ddpm", "dpm_solver"]
MEAN, SPREAD, CENTRE = 1.5, 0.7, -0.4


class Gaussian(SimpleNamespace):
    """The exact denoiser for data from one normal distribution."""

    def __call__(self, packing, source, z, times, earlier, whole):
        share = self.signal_shares[times[0]]
        gain = math.sqrt(share) * SPREAD**2 / (share * SPREAD**2 + 1 - share)
        return MEAN + gain * (z - CENTRE - math.sqrt(share) * (MEAN - CENTRE))


def gaussian_chain(**options):
    family = Embedding(noise_schedule="cosine", loss="diffuseq")
    oracle = Gaussian(family=family, width=50, centre=CENTRE, signal_shares=family.signal_shares(50, 9))
    oracle.estimate = lambda output: output
    packing, source = Packing([1], [400], torch.device("cpu")), torch.zeros(1, 50, dtype=torch.float64)
    return Chain(oracle, packing, source, seeded_noise([400], 50, [0], [1]), SamplingOptions(**options))


def test_solvers_follow_the_exact_flow_to_first_and_second_order():
    def error(sampler, steps):
        chain = gaussian_chain(sampler=sampler, steps=steps)
        wanted = MEAN + SPREAD * (chain.z - CENTRE)
        return (chain.run()[0] - wanted).abs().mean().item()

    assert error("ddim", 40) / error("ddim", 80) == pytest.approx(2, rel=0.2)
    assert error("ddim", 2000) < 2e-3
    assert error("dpm_solver", 20) < error("ddim", 20) / 3


def test_a_ddpm_step_is_the_forward_process_posterior():
    chain = gaussian_chain(sampler="ddpm", steps=5)
    chain.step()
    before, (t, s) = chain.z - CENTRE, chain.predictor.signal_shares[chain.times[1:3]]
    clean, beta = chain.step() - CENTRE, 1 - t / s
    mean = (math.sqrt(s) * beta * clean + math.sqrt(1 - beta) * (1 - s) * before) / (1 - t)
    rest = (chain.z - CENTRE - mean) / math.sqrt(beta * (1 - s) / (1 - t))
    assert (rest.mean().item(), rest.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_published_schedules_have_their_closed_forms():
    u, shares = np.arange(1, 1999) / 2000, lambda name: Embedding(noise_schedule=name).signal_shares(128, 30_000)
    assert shares("sqrt")[:1998] == pytest.approx((1 - np.sqrt(u + 1e-4)) / 0.99)
    assert math.sqrt(1 - shares("sqrt")[0]) == pytest.approx(0.121, abs=5e-4)
    assert shares("linear")[:1998] == pytest.approx(np.exp(-0.1 * u - 9.95 * u**2), abs=1e-3)
    assert shares("cosine")[:1998] == pytest.approx(np.cos((u + 0.008) / 1.008 * math.pi / 2) ** 2, abs=1e-3)
    for name in ("sqrt", "linear", "cosine", "focused"):
        assert (np.diff(shares(name)) < 0).all() and 0 < shares(name)[-1] < 1e-4


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("loss", ["cross_entropy", "diffuseq"])
def test_batch_mates_change_nothing(make_model, sampler, loss):
    model = make_model("embedding", dtype=torch.float64)
    model.family = replace(model.family, loss=loss)
    prompts, options = (
        [[5], [9] * 5, [0, *range(20, 36)], [7] * 60],
        {"sampler": sampler, "steps": 4, "details": True, "temperature": 1},
    )
    together, alone = model.generate(prompts, **options), model.generate(prompts, batch_size=1, **options)
    assert [(o.token_ids, o.reveal_steps) for o in together] == [(o.token_ids, o.reveal_steps) for o in alone]
    assert [o.forward_passes for o in together] == [4] * 4
    assert len(together[3].token_ids) <= 4


def test_each_option_changes_the_output(make_model):
    model = make_model("embedding")
    settings = [{}, {"steps": 3}, {"clamp": True}, {"temperature": 0.3}, {"seed": 1}, {"max_new_tokens": 3}]
    settings += [{"sampler": name} for name in SAMPLERS]
    outputs = [
        model.generate("The cat", **{"steps": 5, "details": True, "temperature": 1} | s)[0].log_probs for s in settings
    ]
    assert len(set(map(tuple, outputs))) == len(settings) - 1  # one sampler is the default
    assert outputs[5] == outputs[0][:3]  # the canvas keeps its length
    assert model.generate("The cat", steps=5, details=True, temperature=1, max_new_tokens=40)[0].log_probs == outputs[0]


def test_by_default_there_is_noise_only_with_no_source(make_model):
    first, second = (make_model("embedding").generate(["The cat", ""], seed=seed, steps=3) for seed in (0, 1))
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False]


def test_stopping_and_streaming(make_model):
    model = make_model("embedding")
    model.generate, model.stream = (partial(call, temperature=1) for call in (model.generate, model.stream))
    [whole] = model.generate("The cat", steps=4)
    stop = whole.token_ids[5]
    [cut] = model.generate("The cat", steps=4, stop_token_ids=[stop])
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[: whole.token_ids.index(stop)], "stop")
    [held] = model.generate("The cat", steps=4, stop_token_ids=[stop], min_new_tokens=8)
    assert len(held.token_ids) >= 8 and stop not in held.token_ids
    updates = list(model.stream("The cat", steps=4))
    assert [u.text for u in updates] == ["", "", "", whole.text]
    assert updates[0].canvas != updates[-1].canvas and None not in updates[0].canvas


@pytest.mark.parametrize("family", ["ar", "embedding"])
def test_mbr_keeps_the_consensus_of_the_same_samples(make_model, family):
    model = make_model(family)
    drawn = model.generate(["The cat", "An owl"], num_samples=6, temperature=0.4, max_new_tokens=9)
    groups = [drawn[i : i + 3] for i in range(0, 12, 3)]
    kept = model.generate(["The cat", "An owl"], num_samples=2, mbr=3, max_new_tokens=9)
    assert [k.text for k in kept] == [group[consensus([c.text for c in group])].text for group in groups]
    assert [k.forward_passes for k in kept] == [sum(c.forward_passes for c in group) for group in groups]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("loss", ["cross_entropy", "diffuseq"])
def test_gradients_through_the_whole_chain_match_finite_differences(make_model, sampler, loss):
    model = make_model("embedding", dtype=torch.float64)
    model.family = replace(model.family, loss=loss)
    weights = list(model.transformer.parameters())

    def value():
        return sum(
            z.sin().sum() for z in model.generate_embeddings(["The cat", "A"], steps=4, sampler=sampler, temperature=1)
        )

    torch.manual_seed(0)
    gradients = torch.autograd.grad(value(), weights, materialize_grads=True)
    directions, ends = [torch.randn_like(w) for w in weights], []
    with torch.no_grad():
        for step in (1e-7, -2e-7):
            torch._foreach_add_(weights, directions, alpha=step)
            ends.append(value().item())
    slope = sum((g * d).sum().item() for g, d in zip(gradients, directions, strict=True))
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-7, rel=1e-4)


def test_what_cannot_work_is_refused(make_model):
    model = make_model("embedding")
    for call, message in [
        (lambda: model.generate([[5], [5] * 64]), "prompt 2 has 64 tokens"),
        (lambda: model.generate([[5], [5] * 60], min_new_tokens=9), "prompt 2 has a canvas of 4"),
        (lambda: model.generate("a", top_k=2, remasking="random"), "top_k, remasking cannot"),
        (lambda: make_model("block").generate("a", sampler="ddpm"), "sampler cannot"),
        (lambda: list(model.stream("a", mbr=2)), "cannot be streamed"),
        (lambda: model.generate_embeddings("a", clamp=True), "gradient"),
        (lambda: make_model("ar").generate_embeddings("a"), "only the embedding family"),
        (lambda: model.log_likelihood("a", "b"), "no likelihood"),
        (lambda: model.convert("ar"), "cannot become"),
        (lambda: make_model("ar").convert("embedding"), "cannot become"),
    ]:
        with pytest.raises(InputError, match=message):
            call()

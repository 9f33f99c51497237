import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from diffusionlm.data.examples import TrainingData
from diffusionlm.families.base import Example
from diffusionlm.families.prediction import Packing, Predictor
from diffusionlm.objectives.denoising import Denoising, Diffused, example_losses, noised, time_probabilities

EXAMPLES = [Example(np.arange(3, 12), 4), Example(np.arange(40, 47), 1), Example(np.arange(20, 33), 6)]


def predictor_of(model, **settings):
    return Predictor(model.transformer, replace(model.family, **settings))


@pytest.mark.parametrize("loss", ["diffuseq", "anchored", "cross_entropy"])
def test_losses_and_gradients_are_the_papers_one_example_at_a_time(make_model, loss):
    model = make_model("embedding", dtype=torch.float64)
    predictor = predictor_of(model, loss=loss, noise_schedule="sqrt", normalised=loss == "cross_entropy")
    items = [Diffused(e, time, 1, time, time > 999) for e, time in zip(EXAMPLES, (0, 700, 1999), strict=True)]
    table, bias, wanted = predictor.table, model.transformer.latent.head_bias, []
    for item in items:
        packing, tokens, clean, z = noised(predictor, [item])
        given, times, earlier = item.example.prompt_length, np.array([item.time]), None
        if item.self_conditioned:
            first = predictor(packing, clean[:given], z, times, None, whole=False).detach()
            earlier = first if loss != "cross_entropy" else (F.linear(first, table, bias).softmax(1) @ table).detach()
        output = predictor(packing, clean[:given], z, times, earlier, whole=loss != "cross_entropy")
        total = 0 if loss == "diffuseq" else F.cross_entropy(F.linear(output[-len(z) :], table, bias), tokens[given:])
        if loss != "cross_entropy":
            total += F.mse_loss(output, table[tokens] if item.time == 0 else clean)
            total += (math.sqrt(predictor.signal_shares[-1]) * clean).square().mean()
            total += F.cross_entropy(F.linear(clean, table, bias), tokens)
        wanted.append(total)
    results = [example_losses(predictor, items), torch.stack(wanted)]
    weights = list(model.transformer.parameters())
    torch.testing.assert_close(*[(x, torch.autograd.grad(x.sum(), weights, retain_graph=True)) for x in results])


def test_only_the_target_is_diffused_and_towards_the_absorbing_vector(make_model):
    model = make_model("embedding", dtype=torch.float64)
    predictor = predictor_of(model, loss="diffuseq", noise_schedule="sqrt")
    packing, tokens, clean, z = noised(predictor, [Diffused(Example(np.full(9000, 7), 1000), 1200, 1, 0, False)])
    share, centre = predictor.signal_shares[1200], predictor.centre
    assert (clean - predictor.table[tokens]).std().item() == pytest.approx(0.121, abs=0.002)
    assert len(z) == len(packing.owner) == 8000
    absorbed = (z == centre).all(1)
    assert absorbed.double().mean().item() == pytest.approx(0.5 * math.sqrt(1 - share), abs=0.015)
    rest = (z - centre - math.sqrt(share) * (clean[1000:] - centre))[~absorbed]
    assert rest.mean(0).abs().max() < 0.05
    assert rest.std().item() == pytest.approx(math.sqrt(1 - share), rel=0.01)


def test_a_silent_network_gives_bayes_posterior(make_model):
    model = make_model("embedding", dtype=torch.float64)
    model.transformer.latent.outward.weight.data.zero_()
    model.transformer.latent.absorbing.data.zero_()
    predictor, z = predictor_of(model), torch.randn(5, 16, dtype=torch.float64)
    output = predictor(Packing([1], [5], z.device), z[:1], z, np.array([300]), None, whole=False)
    share = predictor.signal_shares[300]
    density = torch.distributions.Normal(math.sqrt(share) * predictor.table, math.sqrt(1 - share)).log_prob(z[:, None])
    posterior = (density.sum(-1) + model.transformer.latent.head_bias).softmax(1)
    torch.testing.assert_close(predictor.estimate(output), posterior @ predictor.table)


def test_clamping_finds_the_nearest_embedding(make_model):
    predictor, z = predictor_of(make_model("embedding"), normalised=False), torch.randn(300, 16) / 4
    assert predictor.nearest(z).tolist() == torch.cdist(z, predictor.table).argmin(1).tolist()


def test_importance_sampling_waits_for_ten_losses_and_is_unbiased(make_model):
    history = [[time % 4 + 1.0] * 10 for time in range(40)]
    assert time_probabilities([history[0][:9], *history[1:]]) == pytest.approx(1 / 40)
    assert time_probabilities(history)[:4] == pytest.approx([0.01, 0.02, 0.03, 0.04], rel=0.01)
    model = make_model("embedding")
    data = TrainingData(None, [], 4000, 0)
    objective = Denoising(model, replace(model.family, diffusion_steps=40), data, True, lambda f, items: f(items))
    items = objective.diffused(EXAMPLES[:1] * 4000, np.random.default_rng(0), time_probabilities(history))
    assert np.bincount([item.time % 4 for item in items]) / 4000 == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)
    assert np.mean([item.weight * (item.time % 4) for item in items]) == pytest.approx(1.5, abs=0.02)

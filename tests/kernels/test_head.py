import pytest
import torch

from diffusionlm_kernels import head


@pytest.mark.parametrize("tokens", [0, 1, 23])
@pytest.mark.parametrize("banned", [None, 10])
@pytest.mark.parametrize("autocast", [False, True])
def test_values_and_gradients_match_float64_reference(tokens, banned, autocast, monkeypatch):
    monkeypatch.setattr(head, "_LEAST_ROWS", 5)
    monkeypatch.setattr(head, "_CPU_CHUNK", 1)
    torch.manual_seed(0)
    inputs = torch.randn(tokens, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    targets, factors = torch.randint(10, [tokens]), torch.randn(tokens)
    wanted, _ = head.log_probs_reference(*(x.double() for x in inputs), targets, banned)
    gradients = torch.autograd.grad(3 * (wanted * factors).sum(), inputs)
    with torch.autocast("cpu", enabled=autocast):
        each = head.log_probs(*inputs, targets, banned)
        total = head.weighted_log_prob(*inputs, targets, banned, factors)
    close = {"atol": 0.3, "rtol": 0.03} if autocast else {"atol": 1e-4, "rtol": 1e-5}
    torch.testing.assert_close(each, wanted.float(), **close)
    for value in (total, (each * factors).sum()):
        torch.testing.assert_close(value, (wanted * factors).sum().float(), **close)
        torch.testing.assert_close(torch.autograd.grad(3 * value, inputs), gradients, **close)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 3.0])
def test_temperature_and_entropy_match_torchs_categorical(temperature, monkeypatch):
    monkeypatch.setattr(head, "_LEAST_ROWS", 5)
    monkeypatch.setattr(head, "_CPU_CHUNK", 1)
    inputs = [torch.randn(n, 8, dtype=torch.float64, requires_grad=True) for n in (23, 11)]
    targets, factors = torch.randint(10, [23]), list(torch.randn(2, 23, dtype=torch.float64))
    oracle = torch.distributions.Categorical(logits=inputs[0] @ inputs[1][:10].T / temperature)
    wanted = oracle.log_prob(targets), oracle.entropy()
    gradients = torch.autograd.grad(wanted, inputs, factors)
    for function in (head.log_probs_and_entropy, head.log_probs_reference):
        got = function(*inputs, targets, 10, temperature)
        torch.testing.assert_close((got, torch.autograd.grad(got, inputs, factors)), (wanted, gradients))
    torch.testing.assert_close(head.log_probs(*inputs, targets, 10, temperature), wanted[0])

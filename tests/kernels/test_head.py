import pytest
import torch

from diffusionlm_kernels import head


@pytest.mark.parametrize("tokens", [0, 1, 23])
@pytest.mark.parametrize("banned", [None, 10])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("vocabulary", [11, 101])
def test_values_and_gradients_match_float64_reference(tokens, banned, autocast, vocabulary, monkeypatch):
    monkeypatch.setattr(head, "_LEAST_ROWS", 5)
    monkeypatch.setattr(head, "_CPU_CHUNK", 1)
    torch.manual_seed(0)
    inputs = torch.randn(tokens, 8, requires_grad=True), torch.randn(vocabulary, 8, requires_grad=True)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("vocabulary", [2, 32, 1001])
def test_log_totals_match_float64_on_a_view_with_banned_and_large_logits(dtype, vocabulary):
    logits = (100 * torch.randn(5, vocabulary + 3)).to(dtype)[:, :vocabulary]
    logits[:, 0] = -torch.inf
    torch.testing.assert_close(head.log_totals(logits).double(), logits.double().logsumexp(-1), atol=1e-4, rtol=1e-6)
    logits[2, 1] = torch.nan
    assert head.log_totals(logits).isnan().tolist() == [False, False, True, False, False]


def test_a_second_backward_pass_is_refused_and_not_scaled_twice():
    inputs = [torch.randn(n, 8, requires_grad=True) for n in (3, 11)]
    total = 2 * head.weighted_log_prob(*inputs, torch.arange(3), None, torch.ones(3))
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()

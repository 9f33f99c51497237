import pytest
import torch
from torch.autograd.functional import jacobian

from diffusionlm.thoughts.relaxations import relaxed

LOGITS, NOISE = torch.tensor([[0.3, -1, 2, 0.5], [1.2, 0.4, -0.7, 0.1]], dtype=torch.float64)
ONE_HOT = torch.eye(4, dtype=torch.float64)


def spread(q):
    return torch.diag(q) - torch.outer(q, q)


def weights(kind, token, temperature):
    return lambda a: relaxed(kind, a[None], NOISE, torch.tensor([token]), temperature)[0]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("straight_through", spread((LOGITS / 2).softmax(0)) / 2),
        ("hard_gumbel", spread(((LOGITS + NOISE) / 2).softmax(0)) / 2),
        ("reinmax", 2 * spread((ONE_HOT[1] + (LOGITS / 2).softmax(0)) / 2) - spread(LOGITS.softmax(0)) / 2),
    ],
)
def test_one_hot_going_forward_and_the_stated_jacobian_going_back(kind, expected):
    assert torch.equal(weights(kind, 1, 2)(LOGITS), ONE_HOT[1])
    torch.testing.assert_close(jacobian(weights(kind, 1, 2), LOGITS), expected)


@pytest.mark.parametrize(
    ("kind", "curvature", "unbiased"),
    [("reinmax", 1, True), ("straight_through", 0, True), ("straight_through", 1, False)],
)
def test_straight_through_is_exact_to_first_order_and_reinmax_to_second(kind, curvature, unbiased):
    def loss(w):
        return w @ NOISE + curvature * (w @ LOGITS) ** 2

    exact = jacobian(lambda a: a.softmax(0) @ loss(ONE_HOT), LOGITS)
    estimates = torch.stack([jacobian(lambda a, t=t: loss(weights(kind, t, 1)(a)), LOGITS) for t in range(4)])
    assert torch.allclose(LOGITS.softmax(0) @ estimates, exact) == unbiased

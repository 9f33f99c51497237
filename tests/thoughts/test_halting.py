import itertools

import pytest
import torch

from diffusionlm.thoughts.halting import ponder_loss, stopping_steps

LOGITS, LOSSES = 2 * torch.randn(2, 30, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def chances(logits):
    """By enumerating every sequence of coin flips."""
    found = torch.zeros(5, dtype=torch.float64)
    for flips in itertools.product([0, 1], repeat=5):
        found[[*flips[:-1], 1].index(1)] += torch.where(torch.tensor(flips) == 1, logits, -logits).sigmoid().prod()
    return found


def test_the_loss_is_the_exact_expectation_with_a_divergence_from_the_geometric():
    prior = torch.tensor([0.3 * 0.7**n for n in range(5)], dtype=torch.float64)
    p = torch.stack([chances(row) for row in LOGITS])
    expected = (p * LOSSES).sum(1) + 0.1 * (p * (p / prior * prior.sum()).log()).sum(1)
    torch.testing.assert_close(ponder_loss(LOSSES, LOGITS, 0.3, 0.1), expected)
    assert torch.autograd.gradcheck(ponder_loss, (LOSSES[:2], LOGITS[:2].clone().requires_grad_(), 0.3, 0.1))


@pytest.mark.parametrize("known", range(1, 6))
def test_decoding_stops_at_the_median_without_looking_ahead(known):
    medians = [int((chances(row).cumsum(0) < 0.5).sum()) for row in LOGITS]
    assert len(set(medians)) > 2
    assert stopping_steps(LOGITS[:, :known], 5).tolist() == [min(median, known) for median in medians]

"""Differentiable halting (PonderNet): the exact expectation of a loss over every time of stopping.

Tensors are [rows, steps]. With stop probabilities h_n, and h = 1 at the last step, P_n = h_n prod_{j<n} (1 - h_j).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def stop_log_probs(logits: Tensor) -> Tensor:
    """log P_n, from the logits of h_n."""
    earlier = logits[:, :-1]
    return F.pad(F.logsigmoid(earlier), (0, 1)) + F.pad(F.logsigmoid(-earlier).cumsum(1), (1, 0))


def ponder_loss(losses: Tensor, logits: Tensor, prior: float, weight: float) -> Tensor:
    """For each row, sum_n P_n Loss_n + weight KL(P, G), where G is geometric with rate `prior`, cut and rescaled."""
    log_p = stop_log_probs(logits)
    log_prior = (torch.arange(logits.shape[1]).to(logits) * math.log1p(-prior)).log_softmax(0)
    return (log_p.exp() * (losses + weight * (log_p - log_prior))).sum(1)


def stopping_steps(logits: Tensor, limit: int) -> Tensor:
    """For each row, the median of P, counted from 0. It needs no later step, so decoding can stop there.

    Given fewer steps than the `limit`, a row that has not stopped gets the number of the next.
    """
    return (F.logsigmoid(-logits[:, : limit - 1]).cumsum(1) > -math.log(2)).sum(1)

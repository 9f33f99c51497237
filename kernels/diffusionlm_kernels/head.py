"""Log-probabilities of target tokens from hidden states, a chunk of logits at a time.

`hidden` is [tokens, width], `weight` [vocabulary, width] and `targets` [tokens]. The token `banned`, if
any, has probability zero.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffusionlm_kernels.hardware import compute_dtype

_CPU_CHUNK, _GPU_CHUNK = 2**21, 2**27  # logits at a time: within the CPU's cache; enough to fill a GPU
_NEVER = -1e9  # a logit with probability zero that, unlike -inf, can be multiplied by it
_LEAST_ROWS = 256  # with fewer, reading the weights costs more than multiplying by them


def log_probs_reference(
    hidden: Tensor, weight: Tensor, targets: Tensor, banned: int | None, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the entropy of each distribution."""
    logits = hidden @ weight.T / temperature
    if banned is not None:
        logits[:, banned] = _NEVER
    log_p = logits.log_softmax(-1)
    return log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, banned: int | None, temperature: float = 1.0) -> Tensor:
    """Each target's log-probability, differentiable. The backward pass computes the logits again."""
    return _LogProbs.apply(hidden / temperature, weight, targets, banned, False)[0]


def log_probs_and_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, banned: int | None, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """As `log_probs`, with each distribution's entropy, which is differentiable too."""
    return _LogProbs.apply(hidden / temperature, weight, targets, banned, True)


def weighted_log_prob(hidden: Tensor, weight: Tensor, targets: Tensor, banned: int | None, factors: Tensor) -> Tensor:
    """`(factors * log_probs(...)).sum()`. Knowing the factors early saves one matrix product of four."""
    return _WeightedLogProb.apply(hidden, weight, targets, banned, factors)


def _chunks(hidden: Tensor, weight: Tensor, banned: int | None) -> Iterator[tuple[slice, Tensor]]:
    """Rows and their whole log-distribution, in a buffer that the next chunk overwrites."""
    size = max(_LEAST_ROWS, (_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // len(weight))
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
    for start in range(0, len(hidden), size):
        part = hidden[start : start + size]
        logits = torch.mm(part, weight.T, out=buffer[: len(part)])
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if banned is not None:
            logits[:, banned] = _NEVER
        yield slice(start, start + size), torch.log_softmax(logits, -1, out=logits)


def _with_gradients(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    banned: int | None,
    factors: Tensor,
    entropy_factors: Tensor | None,
    learn_weight: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """sum(factors * log p), and the gradients of that plus sum(entropy_factors * H).

    d log p / d logits = onehot(target) - p, and d H / d logits = -p (log p + H).
    """
    wide = torch.promote_types(hidden.dtype, torch.float32)
    total, d_hidden = hidden.new_zeros((), dtype=wide), torch.empty_like(hidden)
    d_weight = torch.zeros_like(weight, dtype=wide) if learn_weight else None
    for rows, log_p in _chunks(hidden, weight, banned):
        index, factor = targets[rows, None], factors[rows, None]
        picked = log_p.gather(1, index)
        total += (picked * factor).sum()
        # The logits' gradient is error * scale. Where it can, the scale goes on the narrower hidden states.
        if entropy_factors is None:
            error, scale = log_p.exp_().scatter_(1, index, picked.expm1()), -factor
        else:
            pull = factor + entropy_factors[rows, None] * (log_p + _entropy(log_p)[:, None])
            error, scale = (log_p.exp_() * pull).scatter_add_(1, index, -factor), -torch.ones_like(factor)
        error = error.to(hidden.dtype)
        d_hidden[rows] = (error @ weight) * scale
        if d_weight is not None:
            scaled = (hidden[rows] * scale).to(hidden.dtype)
            if error.dtype == wide:
                d_weight.addmm_(error.T, scaled)
            else:
                d_weight += error.T @ scaled
    return total, d_hidden, d_weight


def _entropy(log_p: Tensor) -> Tensor:
    return -log_p.exp().mul_(log_p).sum(-1)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, banned: int | None, entropy: bool
    ) -> tuple[Tensor, Tensor]:
        dtype = compute_dtype(hidden)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        ctx.save_for_backward(hidden, weight, targets)
        ctx.banned, ctx.entropy = banned, entropy
        picked, entropies = (
            hidden.new_zeros(len(hidden), dtype=torch.promote_types(dtype, torch.float32)) for _ in range(2)
        )
        for rows, log_p in _chunks(hidden, weight, banned):
            picked[rows] = log_p.gather(1, targets[rows, None])[:, 0]
            if entropy:
                entropies[rows] = _entropy(log_p)
        return picked, entropies

    @staticmethod
    def backward(ctx: Any, d_picked: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        _, d_hidden, d_weight = _with_gradients(
            hidden, weight, targets, ctx.banned, d_picked, d_entropy if ctx.entropy else None, ctx.needs_input_grad[1]
        )
        return d_hidden, d_weight, None, None, None


class _WeightedLogProb(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, banned: int | None, factors: Tensor
    ) -> Tensor:
        dtype = compute_dtype(hidden)
        total, *gradients = _with_gradients(
            hidden.to(dtype), weight.to(dtype), targets, banned, factors, None, ctx.needs_input_grad[1]
        )
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        d_hidden, d_weight = ctx.saved_tensors
        return d_hidden * d_out, None if d_weight is None else d_weight * d_out, None, None, None

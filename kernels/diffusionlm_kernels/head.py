"""Log-probabilities of target tokens from hidden states, a chunk of logits at a time.

`hidden` is [tokens, width], `weight` [vocabulary, width] and `targets` [tokens]. The token `banned`, if
any, has probability zero.
"""

import importlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffusionlm_kernels.hardware import compute_dtype, has_cpu_kernel

_CPU_CHUNK, _GPU_CHUNK = 2**21, 2**27  # logits at a time: within the CPU's cache; enough to fill a GPU
NEVER = -1e9  # a logit with probability zero that, unlike -inf, can be multiplied by it
_LEAST_ROWS = 512  # with fewer, reading the weights and their gradient costs as much as multiplying


def log_probs_reference(
    hidden: Tensor, weight: Tensor, targets: Tensor, banned: int | None, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the entropy of each distribution."""
    logits = hidden @ weight.T / temperature
    if banned is not None:
        logits[:, banned] = NEVER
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
    """`(factors * log_probs(...)).sum()`. Knowing the factors early saves one matrix product of four.

    Its backward pass can run only once.
    """
    return _WeightedLogProb.apply(hidden, weight, targets, banned, factors)


def likeliest(hidden: Tensor, weight: Tensor, banned: int | None) -> Tensor:
    """Each state's likeliest token."""
    dtype = compute_dtype(hidden)
    return torch.cat([logits.argmax(-1) for _, logits in _chunks(hidden.to(dtype), weight.to(dtype), banned)])


def log_totals(logits: Tensor) -> Tensor:
    """logsumexp of each row, without a gradient."""
    if not has_cpu_kernel(logits) or logits.stride(1) != 1:
        return logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(-1)
    _cpu().log_totals(logits, totals := torch.empty(len(logits)))
    return totals


def chunk_rows(hidden: Tensor, vocabulary: int) -> int:
    """How many rows of logits to hold at a time on the device of `hidden`."""
    return (_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // vocabulary


def _cpu() -> Any:
    """Imported on first use, so that a GPU job never loads Numba."""
    return importlib.import_module("diffusionlm_kernels.cpu.head")


def _chunks(hidden: Tensor, weight: Tensor, banned: int | None) -> Iterator[tuple[slice, Tensor]]:
    """Rows and their logits, in a buffer that the next chunk overwrites."""
    most = max(_LEAST_ROWS, chunk_rows(hidden, len(weight)))
    size = math.ceil(len(hidden) / math.ceil(len(hidden) / most)) if len(hidden) else 1  # even: no tiny last chunk
    buffer = hidden.new_empty(size, len(weight))
    for start in range(0, len(hidden), size):
        part = hidden[start : start + size]
        logits = torch.mm(part, weight.T, out=buffer[: len(part)])
        if banned is not None:
            logits[:, banned] = NEVER
        yield slice(start, start + size), logits


def _log_softmax(logits: Tensor) -> Tensor:
    """In at least float32, and in place if it can be."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.log_softmax(logits, -1, out=logits)


def _softmax_error(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, and p - onehot(target) in the type of `logits`, which are lost."""
    if has_cpu_kernel(logits):
        if targets.min() < 0 or targets.max() >= logits.shape[1]:  # the kernel checks no index
            raise IndexError(f"a target is beyond the vocabulary of {logits.shape[1]}")
        _cpu().softmax_error(logits, targets.contiguous(), picked := torch.empty(len(logits)))
        return picked, logits
    log_p = _log_softmax(logits)
    picked = log_p.gather(1, targets[:, None])
    return picked[:, 0], log_p.exp_().scatter_(1, targets[:, None], picked.expm1()).to(logits.dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif has_cpu_kernel(left):  # on a CPU, adding across types makes a wide copy first
        _cpu().accumulate(left @ right, total)
    else:
        total += left @ right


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
    for rows, logits in _chunks(hidden, weight, banned):
        index, factor = targets[rows, None], factors[rows, None]
        # The logits' gradient is error * scale. Where it can, the scale goes on the narrower hidden states.
        if entropy_factors is None:
            (picked, error), scale = _softmax_error(logits, targets[rows]), -factor
        else:
            log_p = _log_softmax(logits)
            picked = log_p.gather(1, index)[:, 0]
            pull = factor + entropy_factors[rows, None] * (log_p + _entropy(log_p)[:, None])
            error = (log_p.exp_() * pull).scatter_add_(1, index, -factor).to(hidden.dtype)
            scale = -torch.ones_like(factor)
        total += (picked * factors[rows]).sum()
        d_hidden[rows] = (error @ weight) * scale
        if d_weight is not None:
            _add_product(d_weight, error.T, (hidden[rows] * scale).to(hidden.dtype))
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
        ctx.banned = banned
        ctx.set_materialize_grads(False)  # an entropy that is only logged then costs nothing going back
        picked, entropies = (
            hidden.new_zeros(len(hidden), dtype=torch.promote_types(dtype, torch.float32)) for _ in range(2)
        )
        for rows, logits in _chunks(hidden, weight, banned):
            picked[rows] = logits.gather(1, targets[rows, None])[:, 0] - log_totals(logits)
            if entropy:
                entropies[rows] = _entropy(_log_softmax(logits))
        return picked, entropies

    @staticmethod
    def backward(ctx: Any, d_picked: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        factors = hidden.new_zeros(len(hidden)) if d_picked is None else d_picked
        _, d_hidden, d_weight = _with_gradients(
            hidden, weight, targets, ctx.banned, factors, d_entropy, ctx.needs_input_grad[1]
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
        d_hidden, d_weight = ctx.saved_tensors  # autograd notices the change, and refuses a second pass
        return d_hidden.mul_(d_out), None if d_weight is None else d_weight.mul_(d_out), None, None, None

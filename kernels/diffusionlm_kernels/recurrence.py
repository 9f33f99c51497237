"""Products with a weight that one backward pass meets many times, as it does in a rollout.

Left to autograd, each use casts the weight, keeps that copy, and writes a whole gradient for a few rows. Here the
weight is cast once, and the uses with few rows share one product for its gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm_kernels.hardware import compute_dtype

_LEAST_WEIGHTS = 2**16  # a smaller matrix costs less than the bookkeeping
_MOST_ROWS = 256  # more are worth their own product, and keeping them would undo gradient checkpointing

Uses = list[tuple[Tensor, Tensor]]
current: ContextVar["Recurrence | None"] = ContextVar("recurrence", default=None)


class Recurrence:
    """It holds weights as they were at their first use."""

    def __init__(self) -> None:
        self._weights: dict[tuple[Tensor, torch.dtype], tuple[Tensor, Uses]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Every `Linear` that is called inside goes through `linear`."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """x W^T for x [rows, inputs]."""
        if weight.numel() < _LEAST_WEIGHTS or not torch.is_grad_enabled():
            return F.linear(x, weight)
        dtype = compute_dtype(x)
        if (weight, dtype) not in self._weights:
            uses: Uses = []
            self._weights[weight, dtype] = _Gather.apply(weight, dtype, uses), uses
        cast, uses = self._weights[weight, dtype]
        if len(x) > _MOST_ROWS or not cast.requires_grad:
            return F.linear(x, cast)
        return _Use.apply(x.to(dtype), cast, uses)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype, uses: Uses) -> Tensor:
        ctx.uses = uses
        ctx.set_materialize_grads(False)
        return weight.detach().to(dtype)

    @staticmethod
    def backward(ctx: Any, direct: Tensor | None) -> tuple[Tensor | None, None, None]:
        if not ctx.uses:
            return direct, None, None
        x, d_out = (torch.cat(parts) for parts in zip(*ctx.uses, strict=True))
        ctx.uses.clear()
        return d_out.T @ x if direct is None else direct.addmm(d_out.T, x), None, None


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, uses: Uses) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.uses = uses
        return F.linear(x, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        if not ctx.uses:  # a backward pass that stops short of the weight must leave nothing for the next
            torch.autograd.Variable._execution_engine.queue_callback(ctx.uses.clear)
        ctx.uses.append((x, d_out))
        return d_out @ weight, None, None

"""A layer's small operations: fused on the CPU, and their references on every other device and type."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm_kernels.hardware import compute_dtype, has_cpu_kernel

Heads = tuple[Tensor, Tensor, Tensor]


class Slots(NamedTuple):
    """Where new keys and values go: buffers [rows, key heads, capacity, size] and an `index` [rows, tokens]."""

    keys: Tensor
    values: Tensor
    index: Tensor  # type: ignore[assignment]


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, for x [tokens, width]."""
    if not has_cpu_kernel(x):
        return rms_norm_reference(x, weight, eps)
    weight = weight.clone()  # FSDP frees a weight's memory after a pass, which it cannot once NumPy has seen it
    return (_RMSNorm.apply if torch.is_grad_enabled() else _RMSNorm.forward)(x.contiguous(), weight, eps)


def swiglu_reference(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def swiglu(x: Tensor) -> Tensor:
    """silu(gate) * up, for x [tokens, 2 width] that holds the gate and then the up projection."""
    if not has_cpu_kernel(x):
        return swiglu_reference(x)
    return (_SwiGLU.apply if torch.is_grad_enabled() else _SwiGLU.forward)(x.contiguous())


def rotate_heads_reference(qkv: Tensor, cos: Tensor, sin: Tensor, key_heads: int, into: Slots | None) -> Heads:
    first, second = qkv[:, :, :-key_heads].chunk(2, dim=-1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(qkv.dtype)
    q, k, v = turned[:, :, :-key_heads], turned[:, :, -key_heads:], qkv[:, :, -key_heads:]
    if into is None:
        return q, k.transpose(1, 2), v.transpose(1, 2)
    rows = torch.arange(len(qkv), device=qkv.device)[:, None]
    into.keys[rows, :, into.index], into.values[rows, :, into.index] = k, v
    return q, into.keys, into.values


def rotate_heads(qkv: Tensor, cos: Tensor, sin: Tensor, key_heads: int, into: Slots | None = None) -> Heads:
    """Split `qkv` [rows, tokens, heads + 2 key heads, size] for `attention`, with RoPE on queries and keys.

    `cos` and `sin` are [rows or 1, tokens, size / 2]. With `into`, keys and values are written there,
    outside autograd, and the whole buffers are returned.
    """
    if not has_cpu_kernel(qkv):
        return rotate_heads_reference(qkv, cos, sin, key_heads, into)
    rotate = _RotateHeads.apply if torch.is_grad_enabled() and into is None else _RotateHeads.forward
    return rotate(qkv.contiguous(), cos, sin, key_heads, into)


@functools.cache
def _cpu() -> Any:
    """Imported on first use, so that a GPU job never loads Numba."""
    from diffusionlm_kernels.cpu import layer

    return layer


# `forward` takes no context, so decoding calls it directly: `apply` costs more than these kernels do.
class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x, dtype=compute_dtype(x))
        _cpu().rms_norm(x, weight, eps, out)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, weight, ctx.eps = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        dx, d_weights = torch.empty_like(x), torch.zeros(64, len(weight))
        _cpu().rms_norm_backward(d_out.contiguous(), x, weight, ctx.eps, dx, d_weights)
        return dx, d_weights.sum(0), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[0], x.shape[1] // 2)
        _cpu().swiglu(x, out)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        _cpu().swiglu_backward(d_out.contiguous(), x, dx)
        return dx


class _RotateHeads(torch.autograd.Function):
    @staticmethod
    def forward(qkv: Tensor, cos: Tensor, sin: Tensor, key_heads: int, into: Slots | None) -> Heads:
        rows, tokens, all_heads, size = qkv.shape
        q = qkv.new_empty(rows, tokens, all_heads - 2 * key_heads, size)
        shape = rows, key_heads, tokens, size
        k, v, index = into or (qkv.new_empty(shape), qkv.new_empty(shape), torch.arange(tokens)[None])
        _cpu().rotate_heads(qkv, cos, sin, index, q, k, v, False)
        return q, k, v

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.shape = inputs[0].shape
        ctx.save_for_backward(*inputs[1:3])

    @staticmethod
    def backward(ctx: Any, *d_heads: Tensor) -> tuple[Tensor, None, None, None, None]:
        d_qkv, index = d_heads[0].new_empty(ctx.shape), torch.arange(ctx.shape[1])[None]
        _cpu().rotate_heads(d_qkv, *ctx.saved_tensors, index, *(d.contiguous() for d in d_heads), True)
        return d_qkv, None, None, None, None

"""Attention as it is defined, and the check of a backend against it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from diffusionlm_kernels.visibility import Visibility

Attention = Callable[[Tensor, Tensor, Tensor, Visibility], Tensor]

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""The largest `disagreement` that rounding explains."""


def dense_mask(visibility: Visibility, keys: int) -> Tensor:
    """[rows, queries, keys]: whether each query sees each key."""
    ranges, index = visibility.on_device, torch.arange(keys, device=visibility.device)
    return ((index >= ranges[..., :1]) & (index < ranges[..., 1:])).any(dim=2)


def attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    """softmax(q k^T / sqrt(head size)) v under a dense mask."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("rqhd,rhkd->rhqk", q, k) * q.shape[-1] ** -0.5
    hidden = ~dense_mask(visibility, k.shape[2])[:, None]
    return torch.einsum("rhqk,rhkd->rqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def block_training(length: int, block_size: int, device: torch.device) -> Visibility:
    """A clean copy followed by a noisy one, for checks and benchmarks."""
    start = np.arange(length) // block_size * block_size
    end, zero = np.minimum(start + block_size, length), 0 * start
    clean, noisy = [zero, end, zero, zero], [zero, start, length + start, length + end]
    return Visibility(np.concatenate([np.stack(clean, 1), np.stack(noisy, 1)]).reshape(1, -1, 2, 2), device)


def disagreement(
    backend: Attention,
    visibility: Visibility,
    shape: tuple[int, int, int, int, int],
    dtype: torch.dtype,
    gradients: bool,
    seed: int = 0,
) -> float:
    """The worst error against float64, relative to the largest value, in the output and any gradients.

    `shape` is the rows, heads, key heads, keys and head size of the random inputs. It is NaN if any value is.
    """
    rows, heads, key_heads, keys, size = shape
    shapes = [(rows, visibility.ranges.shape[1], heads, size)] * 2 + [(rows, key_heads, keys, size)] * 2
    results = []
    with torch.inference_mode(False), torch.autocast(visibility.device.type, enabled=False):
        generator = torch.Generator().manual_seed(seed)
        values = [torch.randn(s, generator=generator).to(visibility.device, dtype) for s in shapes]
        for function, kind in ((backend, dtype), (attention, torch.float64)):
            d_out, q, k, v = (x.to(kind, copy=True).requires_grad_(gradients) for x in values)
            with torch.set_grad_enabled(gradients):
                out = function(q, k, v, visibility)
            results.append([out.detach(), *(torch.autograd.grad(out, (q, k, v), d_out) if gradients else ())])
        errors = [
            (got - wanted).abs().max() / wanted.abs().max().clamp(min=1) for got, wanted in zip(*results, strict=True)
        ]
        return torch.stack(errors).max().item()

"""Launching the Triton kernels: tile sizes, splits and autograd. Nothing here waits for the device."""

from typing import Any

import torch
import triton
from torch import Tensor

from diffusionlm_kernels.gpu import triton_kernels as kernels
from diffusionlm_kernels.gpu.tables import tile_lists
from diffusionlm_kernels.visibility import Visibility

_BUSY_PROGRAMS = 256  # about two for each multiprocessor of an H100
_KEYS_PER_SPLIT = 256


def attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    with torch.cuda.device_of(q):  # Triton launches on the current device, which autograd sets for the backward pass
        if torch.is_grad_enabled():
            return _Attention.apply(q, k, v, visibility)
        return _forward(q, k, v, visibility, may_split=True)[0]


def settings(q: Tensor, k: Tensor, ranges: int, *, backward: bool) -> dict[str, int]:
    """The kernels' constants and launch options. They fit the 99 KB of shared memory of the smaller Ampere GPUs."""
    _, queries, heads, size = q.shape
    group, wide = heads // k.shape[1], q.dtype is torch.float32
    largest = 32 if wide else 64 if backward else 128
    query_tile = max(16, min(largest, triton.next_power_of_2(queries * group)))
    return {
        "HEADS": heads,
        "GROUP": group,
        "SIZE": size,
        "PADDED": max(16, triton.next_power_of_2(size)),
        "RANGES": ranges,
        "QUERY_TILE": query_tile,
        "KEY_TILE": 32 if wide else 64,
        "num_warps": 8 if size > 64 and query_tile >= 64 else 4,
        "num_stages": 2 if backward or size > 64 else 3,
    }


def _launch(kernel: Any, inputs: tuple[Tensor, ...], visibility: Visibility, *tensors: Tensor, splits: int = 1) -> None:
    q, k, _ = inputs
    ranges, keys = visibility.on_device, k.shape[2]
    constants = settings(q, k, ranges.shape[2], backward=kernel is not kernels.forward)
    plan = keys, constants["GROUP"], constants["QUERY_TILE"], constants["KEY_TILE"], kernel is kernels.key_gradients
    lists = visibility.shared(("triton", plan), lambda: tile_lists(ranges, *plan))
    grid = k.shape[0] * k.shape[1], lists.counts.shape[1], splits
    kernel[grid](*inputs, ranges, *lists, *tensors, q.shape[3] ** -0.5, q.shape[1], keys, len(ranges), **constants)


def _forward(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, may_split: bool) -> tuple[Tensor, Tensor]:
    """When there are too few queries to fill the GPU, a long cache is split across programs."""
    constants = settings(q, k, 1, backward=False)
    programs = k.shape[0] * k.shape[1] * triton.cdiv(q.shape[1] * constants["GROUP"], constants["QUERY_TILE"])
    useful = min(_BUSY_PROGRAMS // programs, k.shape[2] // _KEYS_PER_SPLIT, 32) if may_split else 1
    splits = triton.next_power_of_2(max(1, useful))
    out, log_totals = torch.empty_like(q), q.new_empty(*q.shape[:3], splits, dtype=torch.float32)
    parts = out if splits == 1 else log_totals.new_empty(*log_totals.shape, q.shape[3])
    _launch(kernels.forward, (q, k, v), visibility, parts, log_totals, splits=splits)
    if splits > 1:
        kernels.join_splits[q.shape[:3].numel(),](parts, log_totals, out, q.shape[3], constants["PADDED"], splits)
    return out, log_totals


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
        out, log_totals = _forward(q, k, v, visibility, may_split=False)
        ctx.save_for_backward(q, k, v, out, log_totals)
        ctx.visibility = visibility
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, log_totals = ctx.saved_tensors
        dq, dk, dv, means = map(torch.empty_like, (q, k, v, log_totals))
        known = log_totals, d_out.contiguous(), means
        _launch(kernels.query_gradients, (q, k, v), ctx.visibility, out, *known, dq)
        _launch(kernels.key_gradients, (q, k, v), ctx.visibility, *known, dk, dv)
        return dq, dk, dv, None

"""A decoding pass through all layers, calling the kernels on arrays that are allocated once.

Streaming the weights evicts the interpreter from the processor's caches, so going through modules and tensors
for each small operation would cost as much as the products do.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffusionlm_kernels.cpu import attention, layer, linear
from diffusionlm_kernels.cpu.jit import Array, as_array, launching
from diffusionlm_kernels.linear import Linear


class LayerWeights(NamedTuple):
    attention_norm: Array
    qkv: linear.PackedWeight
    out: linear.PackedWeight
    mlp_norm: Array
    gate_up: linear.PackedWeight
    down: linear.PackedWeight
    qkv_bias: Array | None
    head_norms: Array | None
    """[heads + key heads, head size]"""

    @staticmethod
    def of(norms: tuple[Tensor, Tensor], linears: Sequence[Linear], head_norms: Tensor | None) -> "LayerWeights":
        qkv, out, gate_up, down = (part.pack() for part in linears)
        optional = (None if x is None else as_array(x.float()) for x in (linears[0].bias, head_norms))
        return LayerWeights(as_array(norms[0]), qkv, out, as_array(norms[1]), gate_up, down, *optional)


def run_layers(
    x: Tensor,
    layers: Sequence[LayerWeights],
    cache: Tensor,
    rope: tuple[Tensor, Tensor],
    slots: Tensor,
    ranges: Array,
    eps: float,
    taps: Sequence[int] = (),
) -> tuple[Tensor, list[Tensor]]:
    """From embeddings [rows, tokens, width] to the float32 output [rows * tokens, width] of the last layer, and of
    the layers in `taps`.

    `cache` is [layers, 2, rows, key heads, capacity, head size]. Each weight's outputs must fill whole vectors.
    """
    (rows, tokens, _), size = x.shape, cache.shape[5]
    result = x.flatten(0, 1).to(torch.float32, copy=True)
    stream, cached, cos, sin, index = map(as_array, (result, cache, *rope, slots))
    first = layers[0]
    normed, mixed, gated = (
        as_array(torch.empty(rows * tokens, w.inputs, dtype=w.input_dtype)) for w in (first.qkv, first.out, first.down)
    )
    normed_words, mixed_words, gated_words = (array.view(np.float32) for array in (normed, mixed, gated))
    qkv, gate_up = (np.empty((rows * tokens, w.outputs), np.float32) for w in (first.qkv, first.gate_up))
    stored = qkv if cached.dtype == qkv.dtype else np.empty_like(qkv, cached.dtype)  # in the cache's precision
    all_heads, mixed_heads = stored.reshape(rows, tokens, -1, size), mixed.reshape(rows, tokens, -1, size)
    q, log_totals = np.empty_like(mixed_heads, cached.dtype), np.empty((*mixed_heads.shape[:3], 1), np.float32)
    tapped = []
    with launching() as threads:
        for depth, (weights, (k, v)) in enumerate(zip(layers, cached, strict=True)):
            layer.rms_norm.compiled(stream, weights.attention_norm, eps, normed)
            linear.multiply.compiled(normed_words, weights.qkv.panels, qkv, False)
            if weights.qkv_bias is not None:
                qkv += weights.qkv_bias
            if weights.head_norms is not None:
                layer.norm_heads.compiled(qkv.reshape(rows * tokens, -1, size), weights.head_norms, eps)
            if stored is not qkv:
                layer.convert.compiled(qkv, stored)
            layer.rotate_heads.compiled(all_heads, cos, sin, index, q, k, v, False)
            attention.forward.compiled(q, k, v, ranges, mixed_heads, log_totals, threads)
            linear.multiply.compiled(mixed_words, weights.out.panels, stream, True)
            layer.rms_norm.compiled(stream, weights.mlp_norm, eps, normed)
            linear.multiply.compiled(normed_words, weights.gate_up.panels, gate_up, False)
            layer.swiglu.compiled(gate_up, gated)
            linear.multiply.compiled(gated_words, weights.down.panels, stream, True)
            if depth in taps:
                tapped.append(torch.from_numpy(stream.copy()))
    return result, tapped

"""A layer's small operations, each as one pass over memory. `diffusionlm_kernels.layer` defines them."""

import numpy as np
from numba import prange

from diffusionlm_kernels.cpu.jit import Array, helper, kernel, load, store
from diffusionlm_kernels.cpu.vector import exp

f32 = np.float32


@helper
def _inverse_rms(row: Array, eps: float) -> np.float32:
    total = f32(0)
    for i in range(len(row)):
        total += load(row, i) * load(row, i)
    return f32(1 / np.sqrt(total / len(row) + eps))


@kernel
def rms_norm(x: Array, weight: Array, eps: float, out: Array) -> None:
    for n in prange(len(x)):
        row, result = x[n], out[n]
        scale = _inverse_rms(row, eps)
        for i in range(len(row)):
            store(result, i, load(row, i) * scale * load(weight, i))


@kernel
def norm_heads(x: Array, weights: Array, eps: float) -> None:
    """`rms_norm` in place on the first heads of x [tokens, heads, size], each with its own row of `weights`."""
    for n in prange(len(x)):
        for h in range(len(weights)):
            head, weight = x[n, h], weights[h]
            scale = _inverse_rms(head, eps)
            for i in range(len(head)):
                head[i] *= scale * load(weight, i)


@kernel
def rms_norm_backward(d_out: Array, x: Array, weight: Array, eps: float, dx: Array, d_weights: Array) -> None:
    """Each row of `d_weights` sums a fixed share of the tokens, so the thread count changes nothing."""
    shares = len(d_weights)
    for share in prange(shares):
        d_weight = d_weights[share]
        for n in range(share * len(x) // shares, (share + 1) * len(x) // shares):
            row, incoming, result = x[n], d_out[n], dx[n]
            scale, along = _inverse_rms(row, eps), f32(0)
            for i in range(len(row)):
                product = load(incoming, i) * load(row, i) * scale
                d_weight[i] += product
                along += product * load(weight, i)
            along = along * scale / f32(len(row))
            for i in range(len(row)):
                store(result, i, scale * (load(incoming, i) * load(weight, i) - load(row, i) * along))


@kernel
def convert(x: Array, out: Array) -> None:
    for n in prange(len(x)):
        row, result = x[n], out[n]
        for i in range(len(row)):
            store(result, i, load(row, i))


@kernel
def swiglu(x: Array, out: Array) -> None:
    width = out.shape[1]
    for n in prange(len(x)):
        gates, ups, result = x[n, :width], x[n, width:], out[n]
        for i in range(width):
            gate = load(gates, i)
            store(result, i, gate * load(ups, i) / (f32(1) + exp(-gate)))


@kernel
def swiglu_backward(d_out: Array, x: Array, dx: Array) -> None:
    width = d_out.shape[1]
    for n in prange(len(x)):
        _swiglu_row_backward(d_out[n], x[n, :width], x[n, width:], dx[n, :width], dx[n, width:])


@helper
def _swiglu_row_backward(incoming: Array, gates: Array, ups: Array, d_gates: Array, d_ups: Array) -> None:
    for i in range(len(gates)):
        gate, up = load(gates, i), load(ups, i)
        sigmoid = f32(1) / (f32(1) + exp(-gate))
        scaled = load(incoming, i) * sigmoid
        store(d_ups, i, scaled * gate)
        store(d_gates, i, scaled * up * (f32(1) + gate * (f32(1) - sigmoid)))


@kernel
def rotate_heads(qkv: Array, cos: Array, sin: Array, slots: Array, q: Array, k: Array, v: Array, back: bool) -> None:
    """Split `qkv` [rows, tokens, all heads, size] into q, k and v; with `back`, join their gradients into it."""
    rows, tokens, all_heads, size = qkv.shape
    heads, key_heads, half = q.shape[2], k.shape[1], size // 2
    for n in prange(rows * tokens):
        r, t = np.int64(n) // tokens, np.int64(n) % tokens
        c, s, slot = cos[r % len(cos), t], sin[r % len(sin), t], slots[r % len(slots), t]
        for h in range(all_heads):
            if h < heads:
                apart = q[r, t, h]
            elif h < heads + key_heads:
                apart = k[r, h - heads, slot]
            else:
                apart = v[r, h - heads - key_heads, slot]
            source, result, sign = (apart, qkv[r, t, h], f32(-1)) if back else (qkv[r, t, h], apart, f32(1))
            if h >= heads + key_heads:
                for i in range(size):
                    result[i] = source[i]
                continue
            upper, upper_result = source[half:], result[half:]
            for i in range(half):
                a, b = load(source, i), load(upper, i)
                store(result, i, a * c[i] - b * sign * s[i])
                store(upper_result, i, b * c[i] + a * sign * s[i])

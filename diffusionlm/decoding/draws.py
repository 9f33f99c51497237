"""Random streams, and drawing tokens from logits."""

import hashlib
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.decoding.options import SamplingOptions

_NUCLEUS_GUESS = 256


def stream_key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


def substreams(keys: Tensor, count: int) -> Tensor:
    """[keys, count]: the start of each key's SplitMix64 stream. It depends on neither the batch nor the device."""
    x = keys[:, None] + torch.arange(1, count + 1, device=keys.device) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shifted(x, 31)


def uniforms(keys: Tensor, count: int) -> Tensor:
    """[keys, count] float64 numbers in (0, 1)."""
    return (_shifted(substreams(keys, count), 12).double() + 0.5) * 2.0**-52


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A right shift of int64 as if it were unsigned."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def draw_tokens(logits: Tensor, options: SamplingOptions, keys: Callable[[], Tensor]) -> Tensor:
    """One token for each row of float32 `logits` [rows, vocabulary], from that row's random stream.

    An exponential race, the Gumbel-max trick, picks one of about sqrt(V) groups by its mass, and another picks
    a token in it. That is exact, keeps the tail, and needs 2 sqrt(V) float64 numbers in place of V. Inverting
    the cumulative sum would need one, but rounding in any logit would then move every later token's interval.
    """
    if options.draw_temperature == 0:
        return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)  # NumPy's is SIMD
    p = tempered(logits, options).softmax(-1)
    side = math.isqrt(p.shape[1] - 1) + 1
    groups = F.pad(p, (0, side * side - p.shape[1])).view(-1, side, side)
    clocks = uniforms(keys(), 2 * side).log_().neg_()
    group = (groups.sum(-1) / clocks[:, :side]).argmax(-1)
    return group * side + (groups[torch.arange(len(p), device=p.device), group] / clocks[:, side:]).argmax(-1)


def tempered(logits: Tensor, options: SamplingOptions) -> Tensor:
    """The logits that tokens are drawn from. At temperature 0 they are only truncated."""
    scaled = (logits - logits.amax(-1, keepdim=True)).div_(max(options.draw_temperature or 1, 1e-30))
    return _truncated(scaled, options.top_k, options.top_p)


def _truncated(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    vocabulary = logits.shape[1]
    if top_k is not None and top_k < vocabulary:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p is not None and top_p < 1:
        p = logits.softmax(-1)
        # A few of the likeliest are usually enough, and far cheaper than a sort; but a GPU must not stop to check.
        best = p.topk(min(_NUCLEUS_GUESS, vocabulary)).values if p.is_cpu else None
        if best is None or best.sum(-1).min() < top_p:
            best = p.sort(descending=True).values
        last = (best.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp_(max=best.shape[1] - 1)
        logits = logits.masked_fill(p < best.gather(1, last), -torch.inf)
    return logits

"""Random streams, and drawing tokens from logits."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.decoding.options import SamplingOptions

_NUCLEUS_GUESS = 256


def stream_key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def uniforms(keys: list[int], count: int, device: torch.device) -> Tensor:
    """[keys, count] float64 numbers in (0, 1): the start of each key's SplitMix64 stream.

    They depend on the key alone, not on the batch or the device.
    """
    u = np.uint64
    x = np.array(keys, u)[:, None] + np.arange(1, count + 1, dtype=u) * u(0x9E3779B97F4A7C15)
    x = (x ^ (x >> u(30))) * u(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> u(27))) * u(0x94D049BB133111EB)
    return torch.from_numpy((((x ^ (x >> u(31))) >> u(12)) + 0.5) * 2.0**-52).to(device)


def draw_tokens(logits: Tensor, options: SamplingOptions, keys: Callable[[], list[int]]) -> Tensor:
    """One token for each row of float32 `logits` [rows, vocabulary], from that row's random stream.

    An exponential race, the Gumbel-max trick, picks one of about sqrt(V) groups by its mass, and another picks
    a token in it. That is exact, keeps the tail, and needs 2 sqrt(V) float64 numbers in place of V. Inverting
    the cumulative sum would need one, but rounding in any logit would then move every later token's interval.
    """
    temperature = options.draw_temperature
    if temperature == 0:
        return logits.max(-1).indices
    scaled = (logits - logits.amax(-1, keepdim=True)).div_(max(temperature, 1e-30))
    p = _truncated(scaled, options.top_k, options.top_p).softmax(-1)
    side = math.isqrt(p.shape[1] - 1) + 1
    groups = F.pad(p, (0, side * side - p.shape[1])).view(-1, side, side)
    clocks = uniforms(keys(), 2 * side, p.device).log_().neg_()
    group = (groups.sum(-1) / clocks[:, :side]).argmax(-1)
    return group * side + (groups[torch.arange(len(p), device=p.device), group] / clocks[:, side:]).argmax(-1)


def _truncated(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    vocabulary = logits.shape[1]
    if top_k is not None and top_k < vocabulary:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p is not None and top_p < 1:
        p = logits.softmax(-1)
        best = p.topk(min(_NUCLEUS_GUESS, vocabulary)).values  # far cheaper than sorting, and usually enough
        if best.sum(-1).min() < top_p:
            best = p.sort(descending=True).values
        last = (best.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp_(max=best.shape[1] - 1)
        logits = logits.masked_fill(p < best.gather(1, last), -torch.inf)
    return logits

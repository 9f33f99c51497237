"""From logits a to the weights w of a thought's embedding w E, with p = softmax(a) and Gumbel noise g."""

import torch
from torch import Tensor

from diffusionlm.decoding.draws import uniforms


def gumbel_noise(keys: Tensor, count: int) -> Tensor:
    return -uniforms(keys, count).log_().neg_().log_()


def relaxed(kind: str, logits: Tensor, noise: Tensor | float, drawn: Tensor, temperature: float) -> Tensor:
    """`drawn` is argmax(a + g), which is a sample from p.

    expected: softmax(a / tau). gumbel: softmax((a + g) / tau). The others are one-hot going forward, and going back
    straight_through is expected, hard_gumbel is gumbel, and reinmax has the Jacobian 2 J(q) - J(p) / 2, where
    q = (onehot + softmax(a / tau)) / 2 and J(q) = diag(q) - q q^T.
    """
    soft = ((logits + noise if kind in ("gumbel", "hard_gumbel") else logits) / temperature).softmax(-1)
    if kind in ("expected", "gumbel"):
        return soft
    one_hot = torch.zeros_like(logits).scatter_(1, drawn[:, None], 1)
    if kind == "reinmax":
        q = (((one_hot + soft.detach()) / 2).log() + (logits - logits.detach())).softmax(-1)
        soft = 2 * q - logits.softmax(-1) / 2
    return one_hot + (soft - soft.detach())

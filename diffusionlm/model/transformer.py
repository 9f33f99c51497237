"""A Llama-style decoder that knows nothing of families: embeddings in, hidden states out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from diffusionlm.errors import InputError
from diffusionlm.model.cache import KVCache
from diffusionlm.model.config import TransformerConfig
from diffusionlm.model.latent import Latent
from diffusionlm_kernels.attention import Job, attention, resolve
from diffusionlm_kernels.errors import BackendError
from diffusionlm_kernels.layer import Slots, rms_norm, rotate_heads, swiglu
from diffusionlm_kernels.linear import Linear, prefers_packed
from diffusionlm_kernels.visibility import Visibility

Attend = Callable[[Tensor, Tensor, Tensor, Visibility], Tensor]


@dataclass(frozen=True)
class Outputs:
    """The hidden states that a caller needs. The last layer computes only keys and values for the others."""

    tail: int
    """Only this many tokens at the end of each row are wanted."""
    index: Tensor
    """Which of those, counted along the flattened [rows, tail]."""


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_norm = nn.Parameter(torch.ones(config.width))
        self.qkv = Linear(config.width, (config.heads + 2 * config.key_heads) * config.head_size)
        self.out = Linear(config.heads * config.head_size, config.width)
        self.mlp_norm = nn.Parameter(torch.ones(config.width))
        self.gate_up = Linear(config.width, 2 * config.mlp_width)
        self.down = Linear(config.mlp_width, config.width)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        attend: Attend,
        visibility: Visibility,
        slots: Slots | None,
        outputs: Outputs | None,
    ) -> Tensor:
        """`x` is [rows * tokens, width]."""
        config, tokens = self.config, cos.shape[1]
        rows = x.shape[0] // tokens
        qkv = self.qkv(rms_norm(x, self.attention_norm, config.norm_eps))
        q, k, v = rotate_heads(qkv.view(rows, tokens, -1, config.head_size), cos, sin, config.key_heads, slots)
        if outputs is not None and outputs.tail < tokens:
            x = x.view(rows, tokens, -1)[:, -outputs.tail :].flatten(0, 1)
            q, visibility = q[:, -outputs.tail :], visibility.last(outputs.tail)
        mixed = attend(q, k, v, visibility).reshape(x.shape[0], -1)
        if outputs is not None:
            x, mixed = x.index_select(0, outputs.index), mixed.index_select(0, outputs.index)
        x = x + self.out(mixed)
        return x + self.down(swiglu(self.gate_up(rms_norm(x, self.mlp_norm, config.norm_eps))))


class Transformer(nn.Module):
    """Its matrices start uninitialised: call `initialise` or load weights."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = None if config.tied_head else nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.layers: Any = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.Parameter(torch.ones(config.width))
        self.head = Linear((config.latent or config).width, config.vocab_size, wide=True)
        self.latent = Latent(config.latent, config.width, config.vocab_size) if config.latent else None
        self.gradient_checkpointing = False
        self.backend = "auto"
        self._attention: Callable[..., Tensor] = attention
        self._frequencies = _rope_frequencies(config)  # not a buffer: it must stay float32 when weights are cast

    @property
    def device(self) -> torch.device:
        return self.norm.device

    @torch.no_grad()
    def initialise(self, seed: int) -> "Transformer":
        """Small normal weights, and smaller still where a layer adds to the residual stream."""
        generator = torch.Generator().manual_seed(seed)
        std = math.sqrt(0.4 / self.config.width)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                weight.normal_(0, std / math.sqrt(2 * self.config.layers) if residual else std, generator=generator)
        return self

    @torch.no_grad()
    def add_token(self, token: int) -> None:
        """Give `token`, a spare row or the next one, the mean embedding, which disturbs the other logits least."""
        for table in (self.embedding, self.head.weight):
            if table is not None:
                mean = table[:token].float().mean(0, keepdim=True).to(table.dtype)
                table.data = torch.cat([table[:token], mean, table[token + 1 :]])
        self.config = replace(self.config, vocab_size=len(self.head.weight))

    def attention_backend(self, dtype: torch.dtype, *, gradients: bool) -> str:
        """What `backend` comes to on this device. It is an error if that cannot run."""
        config = self.config
        try:
            return resolve(
                self.backend, Job(self.device, dtype, config.heads, config.key_heads, config.head_size, gradients)
            )
        except BackendError as error:
            raise InputError(str(error)) from error

    def compile_layers(self) -> None:
        """`torch.compile` the parts of a layer around attention. Layers share their code, so it is done once."""
        self._attention = torch.compiler.disable(attention)
        for layer in self.layers:
            layer.compile()

    def embed(self, tokens: Tensor) -> Tensor:
        if self.embedding is not None:
            return F.embedding(tokens, self.embedding)
        return F.embedding(tokens, self.head.weight, sparse=tokens.is_cpu)  # added into the head's dense gradient

    def forward(
        self,
        embeddings: Tensor,
        positions: Tensor,
        visibility: Visibility,
        cache: KVCache | None = None,
        outputs: Outputs | None = None,
    ) -> Tensor:
        """From [rows, tokens, width] to normalised states [rows * tokens, width], or those named by `outputs`.

        `positions` is [rows or 1, tokens]. Key ranges count the tokens of this pass or, with a cache, its slots.
        """
        self._frequencies = self._frequencies.to(positions.device)
        angles = positions[..., None].to(torch.promote_types(embeddings.dtype, torch.float32)) * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        x, attend = embeddings.flatten(0, 1), partial(self._attention, backend=self.backend)
        if cache is not None and prefers_packed(x) and self._can_fuse():
            x = self._fused_layers(embeddings, cache, (cos, sin), positions, visibility)
            if outputs is not None:
                x = x.view(*embeddings.shape)[:, -outputs.tail :].flatten(0, 1)[outputs.index]
            return rms_norm(x, self.norm, self.config.norm_eps).to(embeddings.dtype)
        for depth, layer in enumerate(self.layers):
            slots = None if cache is None else Slots(*cache.layers[depth], positions)
            inputs = x, cos, sin, attend, visibility, slots, outputs if depth == self.config.layers - 1 else None
            if self.gradient_checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, *inputs, use_reentrant=False)
            else:
                x = layer(*inputs)
        return rms_norm(x, self.norm, self.config.norm_eps)

    def _can_fuse(self) -> bool:
        config = self.config
        widths = config.width, 2 * config.mlp_width, (config.heads + 2 * config.key_heads) * config.head_size
        return self.backend in ("auto", "cpu") and math.gcd(*widths) % 32 == 0

    def _fused_layers(
        self, x: Tensor, cache: KVCache, rope: tuple[Tensor, Tensor], positions: Tensor, visibility: Visibility
    ) -> Tensor:
        """The same as calling each `Layer`, for a small decoding pass on the CPU."""
        from diffusionlm_kernels.cpu.decoding import LayerWeights, run_layers

        if cache.weights is None:
            cache.weights = [
                LayerWeights.of(m.attention_norm, m.qkv, m.out, m.mlp_norm, m.gate_up, m.down) for m in self.layers
            ]
        return run_layers(x, cache.weights, cache.buffer, rope, positions, visibility.ranges, self.config.norm_eps)


def _rope_frequencies(config: TransformerConfig) -> Tensor:
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, config.head_size, 2).float() / config.head_size)
    scaling = config.rope_scaling
    if scaling is None:
        return frequencies
    slowed = frequencies / scaling["factor"]
    if "low_freq_factor" not in scaling:
        return slowed
    # Llama 3 slows only the waves that turn few times within the original context.
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = (turns - scaling["low_freq_factor"]) / (scaling["high_freq_factor"] - scaling["low_freq_factor"])
    return torch.lerp(slowed, frequencies, kept.clamp(0, 1))

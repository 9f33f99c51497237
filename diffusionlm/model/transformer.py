"""A Llama-style decoder that knows nothing of families: embeddings in, hidden states out."""

import contextvars
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from diffusionlm.errors import InputError
from diffusionlm.model.cache import KVCache
from diffusionlm.model.config import ThinkingConfig, TransformerConfig
from diffusionlm.model.latent import Latent
from diffusionlm.model.rope import Rope
from diffusionlm_kernels.attention import Job, attention, resolve
from diffusionlm_kernels.errors import BackendError
from diffusionlm_kernels.layer import Slots, rms_norm, rotate_heads, swiglu
from diffusionlm_kernels.linear import Linear, prefers_packed
from diffusionlm_kernels.visibility import Visibility

Attend = Callable[[Tensor, Tensor, Tensor, Visibility], Tensor]
Keys = tuple[Tensor, Tensor]
"""A layer's keys and values for some tokens, each [rows, key heads, tokens, head size]."""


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
        self.qkv = Linear(config.width, (config.heads + 2 * config.key_heads) * config.head_size, bias=config.qkv_bias)
        self.query_norm, self.key_norm = (
            nn.Parameter(torch.ones(config.head_size)) if config.head_norm else None for _ in range(2)
        )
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
        past: Sequence[Keys] = (),
    ) -> tuple[Tensor, Keys]:
        """`x` is [rows * tokens, width]. Its keys follow those of the `past`, and are returned too."""
        config, tokens = self.config, cos.shape[1]
        rows = x.shape[0] // tokens
        qkv = self.qkv(rms_norm(x, self.attention_norm, config.norm_eps)).view(rows, tokens, -1, config.head_size)
        if (norms := self.head_norms()) is not None:
            wide = qkv[:, :, : len(norms)].to(torch.promote_types(qkv.dtype, torch.float32))
            normed = F.rms_norm(wide, [config.head_size], eps=config.norm_eps) * norms
            qkv = torch.cat([normed.to(qkv.dtype), qkv[:, :, len(norms) :]], 2)
        q, k, v = rotate_heads(qkv, cos, sin, config.key_heads, slots)
        if outputs is not None and outputs.tail < tokens:
            x = x.view(rows, tokens, -1)[:, -outputs.tail :].flatten(0, 1)
            q, visibility = q[:, -outputs.tail :], visibility.last(outputs.tail)
        keys, values = (torch.cat(parts, 2) for parts in zip(*past, (k, v), strict=True)) if past else (k, v)
        mixed = attend(q, keys, values, visibility).reshape(x.shape[0], -1)
        if outputs is not None:
            x, mixed = x.index_select(0, outputs.index), mixed.index_select(0, outputs.index)
        x = x + self.out(mixed)
        return x + self.down(swiglu(self.gate_up(rms_norm(x, self.mlp_norm, config.norm_eps)))), (k, v)

    def head_norms(self) -> Tensor | None:
        """A row for each query head and then each key head."""
        if self.query_norm is None or self.key_norm is None:
            return None
        config = self.config
        return torch.cat([self.query_norm.expand(config.heads, -1), self.key_norm.expand(config.key_heads, -1)])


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
        self.score = Linear(config.width, 1, bias=True) if config.score_head else None
        self.halt = Linear(config.width, 1, bias=True) if config.thinking and config.thinking.halting else None
        self.gradient_checkpointing = False
        self.backend = "auto"
        self._attention: Callable[..., Tensor] = attention
        self._rope = Rope(config)

    @property
    def device(self) -> torch.device:
        return self.norm.device

    @property
    def table(self) -> Tensor:
        """The input embeddings."""
        return self.head.weight if self.embedding is None else self.embedding

    @property
    def flops_per_token(self) -> int:
        """Of the matrix products, with the head that it is read by."""
        modules = self.layers, self.score or self.head
        return 2 * sum(weight.numel() for module in modules for weight in module.parameters() if weight.ndim == 2)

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

    def add_score_head(self, labels: str) -> None:
        self.config = replace(self.config, score_head=labels)
        self.score = Linear(self.config.width, 1, bias=True)
        nn.init.zeros_(self.score.weight)

    def set_thinking(self, thinking: ThinkingConfig) -> None:
        self.config = replace(self.config, thinking=thinking)
        if not thinking.halting:
            self.halt = None
        elif self.halt is None:
            self.halt = Linear(self.config.width, 1, bias=True)
            nn.init.zeros_(self.halt.weight)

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

    def embed(self, tokens: Tensor, thoughts: Tensor | None = None) -> Tensor:
        """With `thoughts` [rows or 1, count, width], the token -1 - i stands for a row's thought i."""
        if thoughts is not None:
            placed = thoughts.take_along_dim((-1 - tokens).clamp(min=0)[..., None], 1).to(self.norm.dtype)
            return torch.where(tokens[..., None] < 0, placed, self.embed(tokens.clamp(min=0)))
        sparse = self.embedding is None and tokens.is_cpu  # it is added into the head's dense gradient
        return F.embedding(tokens, self.table, sparse=sparse).to(self.norm.dtype)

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
        rope = self._rope(positions, embeddings.dtype)
        x, attend = embeddings.flatten(0, 1), partial(self._attention, backend=self.backend)
        taps, tapped = cache.taps if cache else (), list[Tensor]()
        fused = cache is not None and prefers_packed(x) and self._can_fuse()
        pruned = not (fused or taps)
        if cache is not None and fused:
            x, tapped = self._fused_layers(embeddings, cache, rope, positions, visibility)
        for depth, layer in enumerate(() if fused else self.layers):
            slots = None if cache is None else Slots(*cache.layers[depth], positions)
            wanted = outputs if pruned and depth == self.config.layers - 1 else None
            x = self._call(layer, x, *rope, attend, visibility, slots, wanted)[0]
            if depth in taps:
                tapped.append(x)
        if cache is not None and taps:
            cache.write_states(positions, tapped)
        if outputs is not None and not pruned:
            x = x.view(*embeddings.shape)[:, -outputs.tail :].flatten(0, 1)[outputs.index]
        x = rms_norm(x, self.norm, self.config.norm_eps)
        return x.to(embeddings.dtype) if fused else x

    def extend(
        self,
        embeddings: Tensor,
        positions: Tensor,
        visibility: Visibility,
        past: Sequence[Sequence[Keys]],
        outputs: Outputs,
    ) -> tuple[Tensor, list[Keys]]:
        """As `forward`, with gradients through the past. Also returns this pass's keys, for each layer.

        `past` holds what earlier passes returned. Key ranges count its tokens, and then those of this pass.
        """
        rope = self._rope(positions, embeddings.dtype)
        x, attend, added = embeddings.flatten(0, 1), partial(self._attention, backend=self.backend), []
        for depth, layer in enumerate(self.layers):
            wanted = outputs if depth == self.config.layers - 1 else None
            x, keys = self._call(layer, x, *rope, attend, visibility, None, wanted, [keys[depth] for keys in past])
            added.append(keys)
        return rms_norm(x, self.norm, self.config.norm_eps), added

    def _call(self, layer: Layer, *inputs: Any) -> tuple[Tensor, Keys]:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(contextvars.copy_context().run, layer, *inputs, use_reentrant=False)  # for `Recurrence`
        return layer(*inputs)

    def _can_fuse(self) -> bool:
        config = self.config
        widths = config.width, 2 * config.mlp_width, (config.heads + 2 * config.key_heads) * config.head_size
        return self.backend in ("auto", "cpu") and math.gcd(*widths) % 32 == 0

    def _fused_layers(
        self, x: Tensor, cache: KVCache, rope: tuple[Tensor, Tensor], positions: Tensor, visibility: Visibility
    ) -> tuple[Tensor, list[Tensor]]:
        """The same as calling each `Layer`, for a small decoding pass on the CPU."""
        from diffusionlm_kernels.cpu.decoding import LayerWeights, run_layers

        if cache.weights is None:
            cache.weights = [
                LayerWeights.of((m.attention_norm, m.mlp_norm), (m.qkv, m.out, m.gate_up, m.down), m.head_norms())
                for m in self.layers
            ]
        eps = self.config.norm_eps
        return run_layers(x, cache.weights, cache.buffer, rope, positions, visibility.ranges, eps, cache.taps)

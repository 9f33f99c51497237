"""The shape of a transformer."""

from dataclasses import dataclass
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.options import check_range


@dataclass(frozen=True)
class ModelSize:
    """Pass one as `model` to train a size that no preset has."""

    layers: int
    width: int
    heads: int
    mlp_width: int
    key_heads: int | None = None
    """Fewer than `heads` gives grouped-query attention."""

    def __post_init__(self) -> None:
        check_range(self, "layers width heads mlp_width key_heads", 1)
        if self.width % (2 * self.heads) or self.heads % (self.key_heads or self.heads):
            raise InputError("model: width must be a multiple of 2 x heads, and heads a multiple of key_heads")


PRESETS = {
    "micro": ModelSize(layers=2, width=64, heads=4, mlp_width=192),
    "tiny": ModelSize(layers=4, width=128, heads=4, mlp_width=512),
    "mini": ModelSize(layers=3, width=256, heads=4, mlp_width=512),
    "small": ModelSize(layers=6, width=256, heads=4, mlp_width=768),
    "base": ModelSize(layers=12, width=768, heads=12, mlp_width=2048),
    "medium": ModelSize(layers=24, width=1024, heads=16, mlp_width=3072, key_heads=8),
    "1b": ModelSize(layers=16, width=2048, heads=32, mlp_width=8192, key_heads=8),
    "8b": ModelSize(layers=32, width=4096, heads=32, mlp_width=14336, key_heads=8),
}


@dataclass(frozen=True)
class LatentConfig:
    """For embedding diffusion: the width of a token's embedding, and what else the network takes."""

    width: int
    self_conditioning: bool
    absorbing: bool


@dataclass(frozen=True)
class ThinkingConfig:
    """How a model that was trained by rollout thinks between a prompt and its answer."""

    thoughts: str
    count: int
    """With `halting`, the most."""
    temperature: float
    halting: bool


@dataclass(frozen=True)
class TransformerConfig:
    layers: int
    width: int
    heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    vocab_size: int
    context: int
    """The most positions that a query has seen in training."""
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, float] | None = None
    """Llama 3's or YaRN's settings, by their published names. `factor` alone is linear scaling."""
    norm_eps: float = 1e-5
    tied_head: bool = True
    latent: LatentConfig | None = None
    qkv_bias: bool = False
    """Qwen2's biases on queries, keys and values."""
    head_norm: bool = False
    """Qwen3's normalisation of each head's query and key."""
    score_head: str | None = None
    """For a reward model, the labels that its head of one logit learnt: hard, soft or outcome."""
    thinking: ThinkingConfig | None = None

    @staticmethod
    def from_json(settings: dict[str, Any]) -> "TransformerConfig":
        kinds = {"latent": LatentConfig, "thinking": ThinkingConfig}
        nested = {name: kind(**settings[name]) for name, kind in kinds.items() if settings.get(name)}
        return TransformerConfig(**settings | nested)

    @staticmethod
    def of(size: ModelSize, vocab_size: int, context: int) -> "TransformerConfig":
        return TransformerConfig(
            layers=size.layers,
            width=size.width,
            heads=size.heads,
            key_heads=size.key_heads or size.heads,
            head_size=size.width // size.heads,
            mlp_width=size.mlp_width,
            vocab_size=vocab_size,
            context=context,
        )

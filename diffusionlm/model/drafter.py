"""A small block-diffusion model that guesses an autoregressive model's next tokens (after DFlash).

It reads the model's hidden states, each with the token that came next, and fills a block of masks in one
bidirectional pass. It borrows the model's embeddings, and its head for the commonest tokens. Each mask is also
offered a token copied from the context, and p(token) = g [token is the copy] + (1 - g) p_head(token).
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusionlm.errors import InputError
from diffusionlm.model.checkpoint import naming, read_settings, write_settings
from diffusionlm.model.config import TransformerConfig
from diffusionlm.model.transformer import Transformer
from diffusionlm.model.weights import read_weights, write_weights
from diffusionlm_kernels.head import log_probs, log_totals
from diffusionlm_kernels.linear import Linear

_MATCH_KINDS = 16


@dataclass(frozen=True)
class DrafterConfig:
    transformer: TransformerConfig
    masks: int
    taps: tuple[int, ...]
    """The model's layers whose outputs it reads."""
    common: int
    """Tokens in its head."""
    target: tuple[int, int, int]
    """The model's layers, width and vocabulary."""


def shape_of(target: Transformer) -> tuple[int, int, int]:
    return target.config.layers, target.config.width, target.config.vocab_size


class Drafter(nn.Module):
    common: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, config: DrafterConfig, target: Transformer) -> None:
        super().__init__()
        self.config, self._borrowed = config, (target.table.detach(), target.head.weight.detach())
        width, theirs, inputs = config.transformer.width, target.config.width, len(config.taps) + 1
        self.transformer = Transformer(config.transformer)  # its head, of two rows, gives the gate and "another token"
        self.inward, self.copy = Linear(inputs * theirs, width), Linear(theirs, width)
        self.outward = Linear(theirs, width)
        self.offsets = nn.Parameter(torch.zeros(config.masks, width))
        self.matches = nn.Parameter(torch.zeros(_MATCH_KINDS, width))
        self.register_buffer("common", torch.zeros(config.common, dtype=torch.int64))
        self.register_buffer("centre", torch.zeros(inputs, theirs))
        self.register_buffer("spread", torch.ones(inputs, theirs))
        self._head: Linear | None = None

    @torch.no_grad()
    def initialise(self, seed: int, counts: Tensor, states: Tensor, following: Tensor) -> None:
        """`counts` has an entry for each token. The others are a sample of what `read` gets."""
        self.transformer.initialise(seed)
        generator = torch.Generator().manual_seed(seed)
        for weight in (self.inward.weight, self.copy.weight, self.outward.weight, self.offsets):
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.2 * weight.shape[1] ** -0.5)
        self.common.copy_(counts.argsort(descending=True, stable=True)[: len(self.common)])
        # A few coordinates of a language model's states are far larger than the rest, and would drown them.
        inputs = self._standard(torch.cat([states, self._borrowed[0][following].cpu()], 1))
        self.centre.copy_(inputs.mean(0).view_as(self.centre))
        self.spread.copy_(inputs.std(0, correction=0).view_as(self.centre) + 1e-3)

    def read(self, states: Tensor, following: Tensor) -> Tensor:
        """The input at context positions, from the model's `states` [positions, taps * width] and the next tokens."""
        return self.inward(self._standard(torch.cat([states, self._borrowed[0][following]], 1)))

    def blocks(self, last: Tensor, copied: Tensor, matches: Tensor) -> Tensor:
        """The input [blocks, masks, width], from each block's last context input, its copy and that copy's match."""
        offers = self.copy(self._standard(self._borrowed[0][copied.flatten()], -1)).view(*copied.shape, -1)
        return (last + F.embedding(matches, self.matches))[:, None] + self.offsets + offers

    def log_probs(self, hidden: Tensor, copied: Tensor, targets: Tensor) -> Tensor:
        """Of each target. One that is neither common nor the copy is scored as "another token"."""
        classes = self.common.new_full([self.config.target[2]], len(self.common))
        classes[self.common] = torch.arange(len(self.common), device=classes.device)
        table = self._table()
        gate = (hidden @ table[-1:].T)[:, 0].float()
        by_head = F.logsigmoid(-gate) + log_probs(hidden, table[:-1], classes[targets], None)
        by_copy = F.logsigmoid(gate)
        both = torch.where(classes[targets] < len(self.common), torch.logaddexp(by_head, by_copy), by_copy)
        return torch.where(copied == targets, both, by_head)

    def guess(self, hidden: Tensor, copied: Tensor) -> tuple[Tensor, Tensor]:
        """The likelier of the head's best token and the copy, and its probability."""
        logits = self._head(hidden).float() if self._head else (hidden @ self._table().T).float()
        gate, (best, index) = logits[:, -1].sigmoid(), logits[:, :-2].max(1)
        chance, token = (best - log_totals(logits[:, :-1].contiguous())).exp() * (1 - gate), self.common[index]
        return token.where(chance > gate, copied), torch.where(token == copied, chance + gate, chance.maximum(gate))

    def write(self, folder: Path, earlier: Path | None = None) -> None:
        write_settings(folder, {"drafter": asdict(self.config)})
        self.write_trained(folder)

    def write_trained(self, folder: Path, metadata: dict[str, str] | None = None) -> None:
        write_weights(folder, self.state_dict(), metadata)

    @torch.no_grad()
    def freeze(self, dtype: torch.dtype) -> None:
        """For decoding: cast the weights, and multiply the borrowed head out once."""
        table = self._table()
        self._head = Linear(table.shape[1], len(table), wide=True)
        self._head.weight.data = table
        for weight in self.requires_grad_(False).parameters():
            weight.data = weight.data.to(dtype)

    def _table(self) -> Tensor:
        """A row for each common token, then "another token", then the gate."""
        rows = self._borrowed[1][self.common].to(self.outward.weight.dtype)
        rows = F.rms_norm(rows - rows.mean(0), rows.shape[1:], eps=1e-12) @ self.outward.weight.T
        return torch.cat([rows.to(self.outward.weight.dtype), self.transformer.head.weight])

    def _standard(self, x: Tensor, first: int = 0) -> Tensor:
        centre = self.centre[first:]
        x = F.rms_norm(x.view(len(x), *centre.shape).float(), centre.shape[1:], eps=1e-12)
        return ((x - centre) / self.spread[first:]).flatten(1).to(self.offsets.dtype)


def read_drafter(source: str | Path, target: Transformer) -> Drafter:
    """In float32, on the target's device."""
    folder, settings = read_settings(source)
    with naming(source):
        if "drafter" not in settings:
            raise InputError("it is not a drafter; train one with --objective draft")
        found: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in settings["drafter"].items()}
        config = DrafterConfig(TransformerConfig.from_json(found.pop("transformer")), **found)
        if config.target != shape_of(target):
            raise InputError(f"it drafts for layers, width and vocabulary of {config.target}, not {shape_of(target)}")
        drafter = Drafter(config, target)
        read_weights(drafter, folder, torch.float32, target.device)
    return drafter

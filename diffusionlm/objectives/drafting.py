"""Training a drafter on a frozen model's own outputs, at many anchors in each.

A position's loss is weighted by the chance that the draft is accepted up to it, as the drafter itself estimates.
So the weights fall along the block, and fall faster where drafting is hard.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.data.examples import TrainingData
from diffusionlm.decoding.copying import copy_after, searchable
from diffusionlm.families.base import Ints
from diffusionlm.model.config import TransformerConfig
from diffusionlm.model.drafter import Drafter, DrafterConfig, shape_of
from diffusionlm.model.transformer import Outputs, Transformer
from diffusionlm.objectives.base import Batch, Objective, Product, Spread
from diffusionlm.objectives.options import DraftOptions
from diffusionlm.objectives.traces import Trace
from diffusionlm_kernels.visibility import Visibility

_ANCHORS = 48
_COMMON = 4096
_LEAST_WEIGHT = 0.05  # so that later positions learn something before the first ones are good
_HEAD_SIZE = 64


@dataclass(frozen=True)
class Anchored:
    trace: Trace
    anchors: Ints
    """The positions of last known tokens."""


def taps_of(target: Transformer) -> tuple[int, ...]:
    layers = target.config.layers
    return tuple(sorted({max(0, layers * sixths // 6 - 1) for sixths in (3, 5, 6)}))


def new_drafter(target: Transformer, data: TrainingData[Trace], options: DraftOptions) -> Drafter:
    counts, longest = torch.zeros(target.config.vocab_size), 0
    for trace in data.take(0, len(data.train)):
        tokens = trace.read("tokens")
        counts[tokens[trace.prompt_length :].unique()] += 1  # by output, so that a loop counts once
        longest = max(longest, len(tokens))
    size = min(_HEAD_SIZE, target.config.head_size)
    key_heads = max(1, round(target.config.width * 2 / 3 / (3 * size)))
    width = 3 * key_heads * size
    inner = TransformerConfig(options.draft_layers, width, 3 * key_heads, key_heads, size, 3 * width, 2, longest)
    common = min(_COMMON, len(counts))
    drafter = Drafter(DrafterConfig(inner, options.draft_tokens, taps_of(target), common, shape_of(target)), target)
    sample = data.take(0, 32)
    states, following = (
        torch.cat([t.read(part)[skip:] for t in sample]) for part, skip in (("states", 0), ("tokens", 1))
    )
    rarity = torch.arange(len(counts)) / len(counts)  # among unseen tokens, a BPE's earlier ones are commoner
    drafter.initialise(data.seed, counts - rarity, states, following)
    return drafter.to(target.device)


class Drafting(Objective):
    def __init__(self, drafter: Drafter, data: TrainingData[Trace], spread: Spread) -> None:
        super().__init__()
        self.drafter, self.data, self.spread, self.saved_state = drafter, data, spread, {}
        self._accepted = 0.0

    def product(self) -> Product:
        return self.drafter

    def batch(self, step: int) -> Batch:
        rng = np.random.default_rng([self.data.seed, step])
        items = [_anchored(trace, rng) for trace in self.data.batch(step)]
        anchors = sum(len(item.anchors) for item in items)
        return Batch(items, anchors, sum(len(item.trace.read("tokens")) for item in items))

    def forward(self, items: Sequence[Anchored]) -> Tensor:
        hidden, copied, targets, real = self._fill(items)
        log_probs = self.drafter.log_probs(hidden, copied.flatten(), targets.flatten()).view_as(targets)
        reached = F.pad(log_probs.detach().cumsum(1)[:, :-1], (1, 0)).exp()
        weights = (reached + _LEAST_WEIGHT) * real
        return -(weights * log_probs).sum()

    def validation_scores(self) -> dict[str, float]:
        """The mean number of a draft's tokens that are right before the first that is wrong."""
        return {"validation_accepted": self._accepted}

    @torch.no_grad()
    def validation_loss(self) -> float | None:
        """Nats for each drafted token. The same pass counts the accepted tokens."""
        if not self.data.validation:
            return None

        def measure(trace: Trace) -> list[float]:
            hidden, copied, targets, real = self._fill([_anchored(trace, np.random.default_rng(trace.index))])
            log_probs = self.drafter.log_probs(hidden, copied.flatten(), targets.flatten()).view_as(targets)
            right = (self.drafter.guess(hidden, copied.flatten())[0].view_as(targets) == targets) & real
            return [-log_probs[real].sum().item(), real.sum().item(), right.cumprod(1).sum().item(), len(targets)]

        loss, tokens, accepted, drafts = np.sum(self.spread(lambda s: list(map(measure, s)), self.data.validation), 0)
        self._accepted = float(accepted / drafts)
        return float(loss / tokens)

    def _fill(self, items: Sequence[Anchored]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The masks' hidden states; and as [blocks, masks], their copies, their targets and which of those exist.

        It is one row: every context, then every block. A block sees itself and its context before its anchor.
        """
        drafter, masks, device = self.drafter, self.drafter.config.masks, self.drafter.transformer.device
        tokens = [item.trace.read("tokens").numpy() for item in items]
        lengths = np.array([item.anchors.max() for item in items])
        starts, total = np.cumsum(lengths) - lengths, int(lengths.sum())
        states = torch.cat([item.trace.read("states")[:n] for item, n in zip(items, lengths, strict=True)])
        following = np.concatenate([t[1 : n + 1] for t, n in zip(tokens, lengths, strict=True)])
        copies, targets = [], []
        for item, sequence in zip(items, tokens, strict=True):
            text = searchable(sequence.tolist())
            copies += [copy_after(text, anchor + 1, masks) for anchor in item.anchors.tolist()]
            targets.append(
                np.pad(sequence, (0, masks), constant_values=-1)[item.anchors[:, None] + 1 + np.arange(masks)]
            )
        anchors = np.concatenate([item.anchors for item in items])
        first = starts.repeat([len(item.anchors) for item in items])
        own, zeros = total + masks * np.arange(len(anchors)), np.zeros(total, np.int64)
        ranges = np.concatenate(
            [
                np.stack([starts.repeat(lengths), np.arange(total) + 1, zeros, zeros], 1),
                np.stack([first, first + anchors, own, own + masks], 1).repeat(masks, 0),
            ]
        )
        positions = [np.arange(total) - starts.repeat(lengths), (anchors[:, None] + np.arange(masks)).ravel()]

        def placed(x: object) -> Tensor:
            return torch.as_tensor(x, device=device)

        copied, matches = map(placed, zip(*copies, strict=True))
        context = drafter.read(placed(states), placed(following))
        blocks = drafter.blocks(context[placed(first + anchors - 1)], copied, matches).flatten(0, 1)
        hidden = drafter.transformer(
            torch.cat([context.to(blocks.dtype), blocks])[None],
            placed(np.concatenate(positions))[None],
            Visibility(ranges.reshape(1, -1, 2, 2), device),
            outputs=Outputs(len(blocks), torch.arange(len(blocks), device=device)),
        )
        wanted = placed(np.concatenate(targets))
        return hidden, copied, wanted.clamp(min=0), wanted >= 0


def _anchored(trace: Trace, rng: np.random.Generator) -> Anchored:
    """An output of one token has nothing to draft, so there the anchor is the prompt's last token."""
    end = len(trace.read("tokens")) - 1
    candidates = np.arange(max(1, min(trace.prompt_length, end - 1)), max(2, end))
    return Anchored(trace, np.sort(rng.permutation(candidates)[:_ANCHORS]))

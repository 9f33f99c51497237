"""A remasking schedule is three independent choices: a ranking, a quota and a revision.

Each is a function of a `Proposal`, and works on tensors of [rows, positions in the block].

- A ranking gives scores. Masks with higher scores are revealed first, and ties go to the left.
- A quota also gets each position's place in that order, from 0, and says which masks to reveal.
  If it picks none, the first is revealed.
- A revision also gets the largest chance that ReMDM allows, [rows, 1], and the option `revision_rate`.
  It gives each revealed token's chance of being masked again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from diffusionlm.decoding.draws import stream_key, uniforms
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm_kernels.head import log_totals


@dataclass(frozen=True)
class Proposal:
    """What one pass proposes. The first three fields have an entry for each prediction; `spread` lays those out."""

    logits: Tensor
    tokens: Tensor
    cells: Tensor
    masked: Tensor
    past_log_probs: Tensor
    """Under `revision`, the log-probability with which each visible token was revealed, and -inf elsewhere."""
    keys: Tensor
    scheduled: Tensor
    """[rows, 1]: under `steps`, the masks that should be left after this pass."""

    def spread(self, values: Tensor) -> Tensor:
        """From [predictions] to [rows, positions], with zero where there is no mask."""
        grid = values.new_zeros(self.masked.numel()).scatter_(0, self.cells, values)
        return grid.view_as(self.masked).masked_fill_(~self.masked, 0)

    @cached_property
    def log_probs(self) -> Tensor:
        """[predictions, vocabulary], before temperature and truncation."""
        return self.logits.log_softmax(-1)

    @cached_property
    def drawn_log_probs(self) -> Tensor:
        return self.logits.gather(1, self.tokens[:, None])[:, 0] - log_totals(self.logits)

    @cached_property
    def confidence(self) -> Tensor:
        """The probability of the drawn token."""
        return self.spread(self.drawn_log_probs.exp())

    @cached_property
    def margin(self) -> Tensor:
        best = self.log_probs.topk(2).values.exp()
        return self.spread(best[:, 0] - best[:, 1])

    @cached_property
    def entropy(self) -> Tensor:
        return self.spread(-(self.log_probs.exp() * self.log_probs.clamp(min=-1e4)).sum(-1))

    def uniform(self, purpose: str) -> Tensor:
        """Numbers in (0, 1) from each row's own stream, new at each pass and for each purpose."""
        return uniforms(self.keys ^ stream_key(purpose), self.masked.shape[1])


Ranking = Callable[[Proposal], Tensor]
Quota = Callable[[Proposal, Tensor], Tensor]
Revision = Callable[[Proposal, Tensor, float], Tensor]

RANKINGS: dict[str, Ranking] = {
    "low_confidence": lambda proposal: proposal.confidence,
    "margin": lambda proposal: proposal.margin,
    "entropy": lambda proposal: -proposal.entropy,
    "left_to_right": lambda proposal: torch.zeros_like(proposal.masked, dtype=torch.float),
    "random": lambda proposal: proposal.uniform("ranking"),
}


def masks_left(schedule: str, size: int, step: int, steps: int) -> int:
    """How many of a block's `size` masks remain after `step` of its `steps` passes."""
    if step >= steps:
        return 0
    if schedule == "cosine":
        left = math.ceil(size * math.cos(math.pi / 2 * step / steps))
        return left if steps > size else max(steps - step, min(left, size - step))
    if steps > size:  # only with revision
        return size - size * step // steps
    return size - step * (size // steps) - min(step, size % steps)


def _factor(factor: float, proposal: Proposal, place: Tensor) -> Tensor:
    """Fast-dLLM: the largest n with (n + 1)(1 - the least confidence among the first n) <= factor."""
    least = _in_order(proposal.confidence, place).cummin(-1).values.gather(1, place)
    return (place + 2) * (1 - least) <= factor


def _entropy_bound(bound: float, proposal: Proposal, place: Tensor) -> Tensor:
    entropy = _in_order(proposal.entropy, place)
    return (entropy.cumsum(-1) - entropy.cummax(-1).values).gather(1, place) <= bound


def _in_order(values: Tensor, place: Tensor) -> Tensor:
    return torch.empty_like(values).scatter_(1, place, values)


def _places(scores: Tensor, eligible: Tensor) -> Tensor:
    """Each position's place by falling score, with all that are not eligible last."""
    return (
        scores.double().nan_to_num().masked_fill(~eligible, -torch.inf).argsort(descending=True, stable=True).argsort()
    )


def _by_confidence(proposal: Proposal, limit: Tensor, rate: float) -> Tensor:
    """As rescale on average, shared out by softmax(-confidence) over the visible tokens."""
    visible = proposal.past_log_probs > -torch.inf
    shares = (-proposal.past_log_probs.exp()).exp() * visible
    shares = shares * visible.sum(-1, keepdim=True) / shares.sum(-1, keepdim=True).clamp(min=1e-9)
    return (rate * shares).clamp(max=1) * limit


REVISIONS: dict[str, Revision] = {
    "cap": lambda proposal, limit, rate: limit.clamp(max=rate),
    "rescale": lambda proposal, limit, rate: limit * rate,
    "confidence": _by_confidence,
}


class Remasking:
    def __init__(self, options: SamplingOptions) -> None:
        ranking = options.remasking or ("low_confidence" if options.entropy_bound is None else "entropy")
        self.ranking: Ranking = RANKINGS[ranking] if isinstance(ranking, str) else ranking
        self.quota = _quota(options)
        revision = options.revision
        self.revision: Revision | None = REVISIONS[revision] if isinstance(revision, str) else revision
        self.revision_rate = options.revision_rate
        # With more steps than tokens, some passes of ReMDM only swap tokens, or do nothing.
        self.may_idle = revision is not None and options.steps is not None

    def choose(self, proposal: Proposal) -> tuple[Tensor, Tensor | None]:
        """Which masks to reveal, and which visible tokens to mask again."""
        masked, scores = proposal.masked, self.ranking(proposal)
        place = _places(scores, masked)
        reveal = self.quota(proposal, place) & masked
        if not self.may_idle:
            reveal |= (place == 0) & ~reveal.any(-1, keepdim=True)
        if self.revision is None:
            return reveal, None
        # ReMDM, with a_t and a_s the visible shares before and after the quota, so the limit (1 - a_s) / a_t
        # is masks left over tokens visible. Each remasked token is paid for by revealing one more mask: that is
        # ReMDM's rate of revealing on average, and the block still ends when the quota says.
        visible, waiting = proposal.past_log_probs > -torch.inf, masked & ~reveal
        left = waiting.sum(-1, keepdim=True)
        limit = (left / visible.sum(-1, keepdim=True).clamp(min=1)).clamp(max=1)
        luck = proposal.uniform("revision")
        remask = visible & (luck < self.revision(proposal, limit, self.revision_rate))
        remask &= _places(luck, remask) < left
        return reveal | (_places(scores, waiting) < remask.sum(-1, keepdim=True)), remask


def _quota(options: SamplingOptions) -> Quota:
    if options.quota is not None:
        return options.quota
    if options.steps is not None:
        return lambda proposal, place: place < proposal.masked.sum(-1, keepdim=True) - proposal.scheduled
    if options.factor is not None:
        return partial(_factor, options.factor)
    if options.entropy_bound is not None:
        return partial(_entropy_bound, options.entropy_bound)
    if (threshold := options.threshold) is not None:
        return lambda proposal, place: proposal.confidence >= threshold
    return lambda proposal, place: place < (options.tokens_per_step or 1)

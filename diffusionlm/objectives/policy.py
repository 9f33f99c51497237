"""Policy gradients within groups: GRPO's clipped ratio, and Kimi's mirror descent."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from diffusionlm.families.schedule import Floats
from diffusionlm.objectives.answers import Answer, Scored
from diffusionlm.objectives.base import Batch
from diffusionlm.objectives.rollouts import Posed
from diffusionlm.objectives.rounds import Group, Rounds

_LARGEST_LOG_RATIO = 20  # beyond it a ratio is as good as infinite, and its exponential would overflow the loss


def length_rewards(group: Group) -> Floats:
    """1/2 - (T - T_min) / (T_max - T_min): zero when lengths are equal, and never positive for a wrong answer."""
    lengths = np.array([len(answer.tokens) for answer in group])
    rewards = 0.5 - (lengths - lengths.min()) / np.ptp(lengths) if np.ptp(lengths) else np.zeros(len(group))
    return np.where([answer.right is False for answer in group], np.minimum(rewards, 0), rewards)


class _Policy(Rounds):
    """An item is one answer."""

    def prepare(self, posed: Sequence[Posed], groups: list[Group]) -> list[Group]:
        for group in groups:
            rewards = np.array([answer.reward for answer in group]) + self.options.length_weight * length_rewards(group)
            advantages = (rewards - rewards.mean()) * (np.ptp(rewards) > 0) / self.scale(rewards)
            for answer, advantage in zip(group, advantages.tolist(), strict=True):
                answer.advantage = [advantage]
        if self.round_steps > 1:
            self.remember_log_probs([answer for group in groups for answer in group if self.teaches(answer)])
        return groups

    def batch_of(self, units: list[Group], first: bool) -> Batch:
        answers = [replace(answer, old=[]) if first else answer for group in units for answer in group]
        tokens = sum(answer.size for answer in answers)
        return Batch(list(filter(self.teaches, answers)), self.divisor(answers), tokens)

    def scale(self, rewards: Floats) -> float:
        """What a group's advantages are divided by."""
        return 1.0

    def teaches(self, answer: Answer) -> bool:
        """Otherwise its loss and gradient are zero, and it is not run."""
        return True

    def divisor(self, answers: Sequence[Answer]) -> float:
        return len(answers)

    def log_ratios(self, scored: Scored, answers: Sequence[Answer]) -> Tensor:
        """Exactly zero in a round's first update, however the batch is split."""
        old = scored.flat([answer.old for answer in answers]) if answers[0].old else scored.log_probs.detach()
        return scored.log_probs - old


class Grpo(_Policy):
    """Maximise min(rho A, clip(rho) A) - beta KL, where A is a reward's distance from its group's mean.

    KL is (u - 1 - log u) p / p_old with u = p_ref / p. The last factor makes its gradient that of the divergence.
    """

    default_round_steps = 1

    def scale(self, rewards: Floats) -> float:
        return float(rewards.std(ddof=1)) + 1e-4 if self.options.scale_rewards else 1.0

    def teaches(self, answer: Answer) -> bool:
        return bool(self.options.kl_weight or self.options.entropy_weight or any(answer.advantage))

    def divisor(self, answers: Sequence[Answer]) -> float:
        if self.options.normalise == "tokens":
            return sum(map(self.estimator.length, answers))
        return len(answers) * (
            (self.sampler.sampling.max_new_tokens or 1) if self.options.normalise == "constant" else 1
        )

    def loss(self, items: Sequence[Answer]) -> Tensor:
        reference = self.reference_log_probs(items) if self.options.kl_weight else None
        scored = self.estimator(self.transformer, items, entropy=True)
        losses = self.token_losses(scored, items, reference)
        return (losses / scored.lengths[scored.owner] if self.options.normalise == "sequence" else losses).sum()

    def token_losses(self, scored: Scored, answers: Sequence[Answer], reference: Tensor | None) -> Tensor:
        options, lengths = self.options, scored.lengths[scored.owner]
        log_ratios = pooled = self.log_ratios(scored, answers)
        if options.ratio != "token":
            pooled = scored.sums(log_ratios)[scored.owner] / (lengths if options.ratio == "geometric" else 1)
        ratios, advantages = _exp(pooled), scored.flat([answer.advantage for answer in answers])
        clipped = ratios.clamp(1 - options.clip, 1 + (options.clip_high or options.clip)) * advantages
        losses = -torch.minimum(ratios * advantages, clipped)
        if options.ratio == "sequence":  # the product is one term for the answer, which its tokens share
            losses = losses / lengths
        assert scored.entropy is not None
        self.note(entropy=scored.entropy, clipped=clipped < ratios * advantages)
        if reference is not None:
            divergence = _divergence(reference - scored.log_probs)
            losses = losses + options.kl_weight * divergence * _exp(log_ratios)
            self.note(kl=divergence)
        return losses - options.entropy_weight * scored.entropy if options.entropy_weight else losses


class Kimi(_Policy):
    """With d = l(y) - l_old(y), loss = -(r - mean r) d + (tau / 2) d^2. The optimiser restarts each round."""

    default_round_steps = 4

    def batch_of(self, units: list[Group], first: bool) -> Batch:
        return replace(super().batch_of(units, first), restart=first)

    def loss(self, items: Sequence[Answer]) -> Tensor:
        scored = self.estimator(self.transformer, items, entropy=True)
        log_ratios = self.log_ratios(scored, items)
        moved, advantages = scored.sums(log_ratios), log_ratios.new_tensor([answer.advantage[0] for answer in items])
        assert scored.entropy is not None
        self.note(entropy=scored.entropy, kl=_divergence(log_ratios))
        return (self.options.tau / 2 * moved**2 - advantages * moved).sum()


def _divergence(log_ratios: Tensor) -> Tensor:
    """u - 1 - log u"""
    return _exp(log_ratios) - 1 - log_ratios


def _exp(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp()

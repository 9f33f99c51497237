"""Learning from steps (Math-Shepherd): a process reward model, and PPO on its scores."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusionlm.decoding.draws import stream_key
from diffusionlm.families.passes import in_passes
from diffusionlm.families.schedule import Floats
from diffusionlm.objectives.answers import Answer, Scored
from diffusionlm.objectives.base import Batch
from diffusionlm.objectives.policy import Grpo
from diffusionlm.objectives.rollouts import Posed, Request, Sampler
from diffusionlm.objectives.rounds import Group, Parts, Rounds
from diffusionlm.verifier import Verifier


class Prm(Rounds):
    """The frozen starting model writes solutions, and continues from each of their steps to label it."""

    default_round_steps = 50

    def __init__(self, parts: Parts, sampler: Sampler, verifier: Verifier) -> None:
        super().__init__(parts, sampler)
        self.verifier = verifier
        if not self.options.nll_weight:
            self.transformer.head.requires_grad_(False)  # it predicts no token

    def prepare(self, posed: Sequence[Posed], groups: list[Group]) -> list[Group]:
        """Solutions that begin alike share the continuations of that beginning. A last step's label is the outcome."""
        count, starts, steps = self.options.continuations, dict[tuple[int, ...], int](), list[list[int]]()
        requests: list[Request] = []
        for number, (problem, group) in enumerate(zip(posed, groups, strict=True)):
            for answer in group:
                steps.append([])
                for end in self.verifier.step_ends(answer.tokens)[:-1]:
                    begun = answer.tokens[: end + 1]
                    steps[-1].append(starts.setdefault((number, *begun), len(requests)))
                    if steps[-1][-1] == len(requests):
                        requests += [Request(problem, stream_key(answer.key, begun, n), begun) for n in range(count)]
        right = [bool(answer.right) for answer in self.sampler(requests)]
        for answer, firsts in zip((answer for group in groups for answer in group), steps, strict=True):
            shares = [statistics.fmean(right[first : first + count]) for first in firsts]
            labels = [float(share > 0) for share in shares] if self.options.labels == "hard" else shares
            answer.targets = [*labels, float(bool(answer.right))]
        return groups

    def batch_of(self, units: list[Group], first: bool) -> Batch:
        answers = [answer for group in units for answer in group]
        return Batch(answers, sum(len(answer.targets) for answer in answers), sum(answer.size for answer in answers))

    def loss(self, items: Sequence[Answer]) -> Tensor:
        """With `nll_weight` it goes on predicting the tokens of right solutions too (Cobbe et al., 2110.14168)."""
        logits, scores = self.verifier.read([answer.example for answer in items])
        labels = logits.new_tensor([label for answer in items for label in answer.targets])
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        if weight := self.options.nll_weight:  # the batch's count is of steps
            factors = [f for a in items for f in [bool(a.right) * len(a.targets) / len(a.tokens)] * len(a.tokens) + [0]]
            loss = loss - weight * replace(scores, weights=logits.new_tensor(factors)).weighted_sum()
        return loss

    def validation_loss(self) -> float | None:
        """Cross-entropy for each step. The scores set the best-scored sample of each group beside one sample."""
        if not self.data.validation:
            return None
        answers = [answer for group in self._held_out for answer in group]
        chances = self.spread(self.verifier.chances, [answer.example for answer in answers])
        right = np.reshape([answer.right for answer in answers], (len(self._held_out), -1))
        best = np.reshape([self.verifier.overall(steps) for steps in chances], right.shape).argmax(1)
        self._validated = {
            "validation_best_of_group": float(right[np.arange(len(right)), best].mean()),
            "validation_one_sample": float(right.mean()),
        }
        found, labels = (torch.from_numpy(np.concatenate(x)) for x in (chances, [a.targets for a in answers]))
        return F.binary_cross_entropy(found, labels).item()

    @cached_property
    def _held_out(self) -> list[Group]:
        return self.prepare(self.data.validation, self.sample(self.data.validation, "validation"))


def advantages_of(rewards: Floats, values: Floats, decay: float) -> Floats:
    """GAE with no discount: A_t = r_t + V_(t+1) - V_t + lambda A_(t+1), with nothing after the last token."""
    advantages = rewards + np.append(values[1:], 0) - values
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += decay * advantages[t + 1]
    return advantages


class Ppo(Grpo):
    """GRPO's loss, with an advantage for each token from a value head on the policy's own hidden states."""

    default_round_steps = 2

    def __init__(self, parts: Parts, sampler: Sampler, verifier: Verifier | None) -> None:
        super().__init__(parts, sampler)
        self.verifier = verifier
        self.value = nn.Parameter(self.transformer.norm.new_zeros(self.transformer.config.width))
        self.value_bias = nn.Parameter(self.transformer.norm.new_zeros(1))

    def teaches(self, answer: Answer) -> bool:
        return True

    def prepare(self, posed: Sequence[Posed], groups: list[Group]) -> list[Group]:
        answers, found = [answer for group in groups for answer in group], []
        for answer, (old, values, rewards) in zip(answers, self.spread(self._assess, answers), strict=True):
            found.append(advantages_of(rewards, values, self.options.gae_lambda))
            answer.old, answer.targets = old, (found[-1] + values).tolist()
        whole = np.concatenate(found)
        for answer, advantages in zip(answers, found, strict=True):
            answer.advantage = ((advantages - whole.mean()) / (whole.std() + 1e-4)).tolist()
        return groups

    def token_losses(self, scored: Scored, answers: Sequence[Answer], reference: Tensor | None) -> Tensor:
        errors = (self._values(scored) - scored.flat([answer.targets for answer in answers])) ** 2 / 2
        self.note(value_loss=errors)
        return super().token_losses(scored, answers, reference) + self.options.value_weight * errors

    def _values(self, scored: Scored) -> Tensor:
        return (scored.hidden * self.value).sum(1) + self.value_bias

    @torch.no_grad()
    def _assess(self, answers: Sequence[Answer]) -> list[tuple[list[float], Floats, Floats]]:
        """Each answer's log-probabilities, values and rewards, token by token."""
        results, rises = [], self.options.step_reward == "rise"
        for batch in in_passes(answers, lambda answer: answer.size):
            scored = self.estimator(self.transformer, batch)
            old, values = (
                x.double().cpu().split(scored.lengths.tolist()) for x in (scored.log_probs, self._values(scored))
            )
            paid = self.verifier.chances([answer.example for answer in batch]) if self.verifier else None
            for i, answer in enumerate(batch):
                rewards = np.zeros(len(answer.tokens))
                if self.verifier and paid:
                    rewards[self.verifier.step_ends(answer.tokens)] = np.diff(paid[i], prepend=0) if rises else paid[i]
                    rewards[-1] += answer.reward - bool(answer.right)  # the verifier stands in for the task alone
                else:
                    rewards[-1] = answer.reward
                results.append((old[i].tolist(), values[i].numpy(), rewards))
        return results

"""DPO on given pairs, and iterative RPO on pairs of the model's own samples.

m = [l(y+) - l_ref(y+)] - [l(y-) - l_ref(y-)], and loss = -log sigmoid(beta m) - alpha l(y+) / |y+|.
"""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.decoding.draws import stream_key
from diffusionlm.families.passes import in_passes
from diffusionlm.objectives.answers import Answer
from diffusionlm.objectives.base import Batch
from diffusionlm.objectives.rollouts import Posed
from diffusionlm.objectives.rounds import Group, PostTraining, Rounds

log = logging.getLogger(__name__)

_ROUNDING = 1e-4


class _Preference(PostTraining):
    """An item is a chosen and a rejected answer."""

    default_nll_weight: float

    def loss(self, items: Sequence[Group]) -> Tensor:
        losses, measures = self.measure(items)
        self.note(**measures)
        return losses.sum()

    def measure(self, pairs: Sequence[Group]) -> tuple[Tensor, dict[str, Tensor]]:
        options, answers = self.options, [answer for pair in pairs for answer in pair]
        reference = self.reference_log_probs(answers) if self.reference else None
        scored = self.estimator(self.transformer, answers)
        reference = scored.flat([answer.old for answer in answers]) if reference is None else reference
        gains = scored.sums(scored.log_probs - reference).view(-1, 2)
        margins, means = gains[:, 0] - gains[:, 1], (scored.sums(scored.log_probs) / scored.lengths).view(-1, 2)
        nll_weight = self.default_nll_weight if options.nll_weight is None else options.nll_weight
        losses = -options.preference_weight * F.logsigmoid(options.beta * margins) - nll_weight * means[:, 0]
        return losses, {
            "margin": options.beta * margins,
            "preferred": margins > _ROUNDING,
            "chosen_log_prob": means[:, 0],
            "rejected_log_prob": means[:, 1],
        }

    def pair_batch(self, pairs: list[Group]) -> Batch:
        return Batch(pairs, self.data.batch_size, sum(answer.size for pair in pairs for answer in pair))


class Dpo(_Preference):
    default_nll_weight = 0.0

    def batch(self, step: int) -> Batch:
        return self.pair_batch(_keyed(self.data.batch(step), (self.data.seed, step)))

    @torch.no_grad()
    def validation_loss(self) -> float | None:
        def losses(pairs: Sequence[Group]) -> list[float]:
            passes = in_passes(pairs, lambda pair: (pair[0].size + pair[1].size) * self.estimator.draws)
            return [loss for batch in passes for loss in self.measure(batch)[0].tolist()]

        return statistics.fmean(self.spread(losses, _keyed(self.data.validation, ()))) if self.data.validation else None


class Rpo(Rounds, _Preference):
    """The model at the start of each round is that round's reference."""

    default_nll_weight, default_round_steps = 1.0, 100
    by_groups = False

    def prepare(self, posed: Sequence[Posed], groups: list[Group]) -> list[Group]:
        pairs = [pair for group in groups for pair in pairs_of(group, self.options.pairs_per_prompt)]
        if not pairs:
            log.warning("No prompt of this round has both a better and a worse sample, so it teaches nothing")
        self.remember_log_probs(list({id(answer): answer for pair in pairs for answer in pair}.values()))
        return pairs

    def batch_of(self, units: list[Group], first: bool) -> Batch:
        return self.pair_batch(units)


def pairs_of(group: Group, most: int) -> list[Group]:
    """Right against wrong or, with no task, above the mean reward against the rest. Repeats count once."""
    mean, sides = statistics.mean(answer.reward for answer in group), (list[Answer](), list[Answer]())
    for answer in {tuple(answer.tokens): answer for answer in group}.values():
        sides[answer.reward > mean if answer.right is None else answer.right].append(answer)
    losers, winners = sides
    winners.sort(key=lambda answer: -answer.reward)
    count = min(most, max(map(len, sides))) if all(sides) else 0
    return [[winners[i % len(winners)], losers[i % len(losers)]] for i in range(count)]


def _keyed(pairs: Sequence[Group], stream: object) -> list[Group]:
    return [[replace(answer, key=stream_key(stream, i)) for answer in pair] for i, pair in enumerate(pairs)]

"""Learning to revise (Snell et al.): after some wrong attempts of the model's own, write a right one."""

import difflib
import logging
import random
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from diffusionlm.decoding.draws import stream_key
from diffusionlm.objectives.answers import Answer
from diffusionlm.objectives.base import Batch
from diffusionlm.objectives.rollouts import Posed
from diffusionlm.objectives.rounds import Group, Rounds

log = logging.getLogger(__name__)


class Revise(Rounds):
    """A unit is one right answer, whose prompt holds the attempts. Only that answer is scored."""

    default_round_steps = 100
    by_groups = False

    def prepare(self, posed: Sequence[Posed], groups: list[Group]) -> list[Group]:
        units = [[answer] for group in groups for answer in self._revisions(group)]
        if not units:
            log.warning("No prompt of this round has a right sample, so it teaches nothing")
        return units

    def _revisions(self, group: Group) -> list[Answer]:
        """One for each number of attempts. The last attempt is the wrong answer that is most like the right one."""
        distinct = {tuple(answer.tokens): answer for answer in group if answer.stopped}.values()
        right, wrong = ([answer for answer in distinct if bool(answer.right) == side] for side in (True, False))
        rng, found = random.Random(group[0].key), []
        for count in range(min(self.options.attempts, len(wrong)) + 1 if right else 0):
            answer = rng.choice(right)
            *others, last = sorted(wrong, key=lambda w: _likeness(w, answer)) or [answer]
            shown = [*rng.sample(others, count - 1), last] if count else []
            prompt = self.sampler.model.tokenizer.after_attempts(answer.prompt, [w.tokens[:-1] for w in shown])
            end = self.estimator.family.canvas_end(len(prompt), len(prompt) + len(answer.tokens))
            if end <= self.transformer.config.context:
                found.append(replace(answer, prompt=prompt, key=stream_key(answer.key, count)))
        return found

    def batch_of(self, units: list[Group], first: bool) -> Batch:
        answers = [answer for [answer] in units]
        return Batch(answers, max(1, sum(map(self.estimator.length, answers))), sum(a.size for a in answers))

    def loss(self, items: Sequence[Answer]) -> Tensor:
        return -self.estimator(self.transformer, items).log_probs.sum()


def _likeness(one: Answer, other: Answer) -> float:
    return difflib.SequenceMatcher(None, one.tokens, other.tokens, autojunk=False).ratio()

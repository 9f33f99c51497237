"""What the post-training objectives share: averaged statistics, a reference model, and rounds of samples."""

import statistics
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from diffusionlm.data.examples import Listed, TrainingData
from diffusionlm.decoding.draws import stream_key
from diffusionlm.model.transformer import Transformer
from diffusionlm.objectives.answers import Answer, Estimator
from diffusionlm.objectives.base import Batch, Metrics, Objective, Spread
from diffusionlm.objectives.options import PostTrainingOptions
from diffusionlm.objectives.rollouts import Posed, Request, Sampler

Group = list[Answer]
Reference = Callable[[], AbstractContextManager[Transformer]]
"""Gives the model as it was when the run began."""


@dataclass(frozen=True)
class Parts:
    transformer: Transformer
    estimator: Estimator
    reference: Reference | None
    data: TrainingData[Any]
    options: PostTrainingOptions
    spread: Spread


class PostTraining(Objective):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.transformer, self.estimator, self.reference = parts.transformer, parts.estimator, parts.reference
        self.data, self.options, self.spread, self.saved_state = parts.data, parts.options, parts.spread, {}
        self._noted: list[tuple[str, Tensor, int]] = []

    @abstractmethod
    def loss(self, items: Sequence[Any]) -> Tensor:
        """`forward`, for at least one item."""

    def forward(self, items: Sequence[Any]) -> Tensor:
        if items:
            return self.loss(items)
        # A share with nothing to learn from still takes part in the sum over processes.
        return torch.stack([0 * p.flatten()[0] for p in self.parameters() if p.requires_grad]).sum()

    def note(self, **values: Tensor) -> None:
        """Log the mean of each over the whole batch."""
        self._noted += [(name, x.detach().float().sum(), x.numel()) for name, x in values.items()]

    def after_update(self) -> dict[str, float]:
        totals, counts = dict[str, float](), Counter[str]()
        for name, total, count in self.spread(lambda _: [(n, x.item(), c) for n, x, c in self._noted], []):
            totals[name], counts[name] = totals.get(name, 0) + total, counts[name] + count
        self._noted = []
        return {name: total / counts[name] for name, total in totals.items()}

    @torch.no_grad()
    def reference_log_probs(self, answers: Sequence[Answer]) -> Tensor:
        assert self.reference is not None
        with self.reference() as transformer:
            return self.estimator(transformer, answers).log_probs


class Rounds(PostTraining):
    """Each round samples a group of answers to each of some prompts, and then makes a few updates on them.

    All that a round needs of the model as it began is worked out at once and kept with the answers. So no earlier
    model is held, and a run resumes exactly in mid-round.
    """

    default_round_steps: ClassVar[int]
    by_groups: ClassVar[bool] = True
    """Whether batches are made of whole groups. Otherwise a prompt gives about two units, which `batch_size` counts."""

    def __init__(self, parts: Parts, sampler: Sampler) -> None:
        super().__init__(parts)
        self.sampler, self.round_steps = sampler, self.options.round_steps or self.default_round_steps
        self._validated: dict[str, float] = {}

    @property
    def units_per_batch(self) -> int:
        return self.data.batch_size // (self.options.group_size if self.by_groups else 1)

    @property
    def round_prompts(self) -> int:
        return self.options.round_prompts or max(
            1, self.units_per_batch * self.round_steps // (1 if self.by_groups else 2)
        )

    @abstractmethod
    def prepare(self, posed: Sequence[Posed], groups: list[Group]) -> list[Group]:
        """From a round's samples to the units that its batches are made of."""

    @abstractmethod
    def batch_of(self, units: list[Group], first: bool) -> Batch:
        """`first` says that the weights are still those that sampled."""

    def batch(self, step: int) -> Batch:
        (number, offset), metrics = divmod(step - 1, self.round_steps), {}
        if not offset:
            posed = self.data.take(number * self.round_prompts, self.round_prompts)
            groups = self.sample(posed, (self.data.seed, number))
            metrics = dict(self._describe(groups))
            self.saved_state = {"units": self.prepare(posed, groups)}
        units = self.saved_state["units"]
        if offset == self.round_steps - 1:
            self.saved_state = {}
        order = TrainingData(Listed(units), [], self.units_per_batch, stream_key(self.data.seed, number))
        batch = self.batch_of(order.batch(offset + 1) if units else [], not offset)
        return replace(batch, metrics=metrics)

    def restore(self, saved_state: dict[str, Any]) -> None:
        self.saved_state = {
            name: [[Answer(**a) for a in unit] for unit in units] for name, units in saved_state.items()
        }

    def sample(self, posed: Sequence[Posed], stream: object) -> list[Group]:
        size = self.options.group_size
        answers = self.sampler([Request(posed[i // size], stream_key(stream, i)) for i in range(len(posed) * size)])
        for i, answer in enumerate(answers):
            answer.key = stream_key(stream, "noise", i // size)
        return [answers[start : start + size] for start in range(0, len(answers), size)]

    def remember_log_probs(self, answers: Sequence[Answer]) -> None:
        found = self.spread(lambda share: self.estimator.log_probs(self.transformer, share), answers)
        for answer, old in zip(answers, found, strict=True):
            answer.old = old

    def validation_loss(self) -> float | None:
        """Minus the mean reward of greedy answers, under the user's own schedule."""
        if not self.data.validation:
            return None
        greedy = replace(self.options.sampling(0), temperature=0, max_new_tokens=self.sampler.sampling.max_new_tokens)
        answers = self.sampler([Request(posed, i) for i, posed in enumerate(self.data.validation)], greedy)
        self._validated = {f"validation_{name}": value for name, value in _means(answers).items()}
        return -self._validated["validation_reward"]

    def validation_scores(self) -> dict[str, float]:
        return self._validated

    def _describe(self, groups: list[Group]) -> Metrics:
        silent = [len({answer.reward for answer in group}) == 1 for group in groups]
        ranked = sorted(groups[silent.index(min(silent))], key=lambda answer: answer.reward)
        return {
            **_means([answer for group in groups for answer in group]),
            "no_signal": statistics.fmean(silent),
            "sample_prompt": self.sampler.model.tokenizer.decode(ranked[0].prompt),
            "sample_best": self.sampler.text(ranked[-1]),
            "sample_worst": self.sampler.text(ranked[0]),
        }


def _means(answers: Sequence[Answer]) -> dict[str, float]:
    columns: dict[str, list[float]] = {
        "reward": [answer.reward for answer in answers],
        "accuracy": [float(answer.right) for answer in answers if answer.right is not None],
        "length": [len(answer.tokens) for answer in answers],
        "unfinished": [not answer.stopped for answer in answers],
    }
    return {name: statistics.fmean(values) for name, values in columns.items() if values}

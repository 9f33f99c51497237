"""Sampling answers to problems with the engine, and rewarding them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from diffusionlm.decoding.engine import Engine
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.decoding.row import Row
from diffusionlm.language_model import LanguageModel
from diffusionlm.model.adapters import frozen_copy
from diffusionlm.objectives.answers import HIDDEN, Answer
from diffusionlm.objectives.base import Spread
from diffusionlm.tasks.base import Problem
from diffusionlm.tasks.rewards import Rewards


class Posed(NamedTuple):
    problem: Problem
    prompt: list[int]


@dataclass(frozen=True)
class Request:
    posed: Posed
    key: int
    """Its random stream, which no other sample of the run has."""
    begun: list[int] = field(default_factory=list)
    """The start of the answer."""


@dataclass(frozen=True)
class Sampler:
    model: LanguageModel
    sampling: SamplingOptions
    rewards: Rewards
    dtype: torch.dtype
    spread: Spread
    record_steps: bool = False

    def __call__(self, requests: Sequence[Request], sampling: SamplingOptions | None = None) -> list[Answer]:
        """Every process gets every answer, and they do not depend on how many processes there are."""
        return self.spread(lambda share: self._sample(share, sampling or self.sampling), requests)

    def text(self, answer: Answer) -> str:
        return self.model.tokenizer.decode(answer.tokens[: len(answer.tokens) - answer.stopped], after=answer.prompt)

    def _sample(self, requests: Sequence[Request], sampling: SamplingOptions) -> list[Answer]:
        engine = replace(self.model, transformer=frozen_copy(self.model.transformer, self.dtype)).engine(sampling)
        assert isinstance(engine, Engine)
        answers: dict[int, Answer] = {}

        def row(index: int, request: Request) -> Row:
            return engine.canvas.new_row(index, request.posed.prompt + request.begun, request.key, len(request.begun))

        for rows in engine.finish(map(row, range(len(requests)), requests)):
            answers |= {row.index: self._answer(row, requests[row.index]) for row in rows if row.completion}
        return [answers[index] for index in range(len(requests))]

    def _answer(self, row: Row, request: Request) -> Answer:
        assert row.completion is not None
        (problem, prompt), stops = request.posed, {*self.model.stop_ids, *self.sampling.stop_token_ids}
        stopped = row.settled in row.revealed and row.tokens[row.settled] in stops
        answer = Answer(prompt, row.tokens[len(prompt) : row.settled + stopped], stopped, request.key)
        if self.record_steps:
            end = min(row.limit, self.model.family.visible_end(row.block.start, row.limit))
            answer.canvas = row.tokens[row.start : end]
            answer.steps = [row.revealed.get(position, [HIDDEN])[0] for position in range(row.start, end)]
        text = self.text(answer) if request.begun else row.completion.text
        answer.reward, answer.right = self.rewards(problem, text)
        return answer

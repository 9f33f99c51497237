"""What a family decides, and the values that it works on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from diffusionlm.errors import InputError
from diffusionlm.families.schedule import NoiseSchedule

Ints = NDArray[np.int64]
Position = TypeVar("Position", int, Ints)


@dataclass(frozen=True)
class Example:
    """Tokens whose first `prompt_length`, at least one, are given. The rest are the answer, which is scored.

    A window of text is an example with a prompt of one token, so every family scores the same tokens.
    """

    tokens: Ints
    prompt_length: int
    thoughts: Tensor | None = None
    """[count, width]. In the prompt, the token -1 - i stands for thought i."""

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length


@dataclass(frozen=True)
class Noised:
    """An example under one draw of noise. It is a value, so two models can be scored on the same draw."""

    example: Example
    weights: NDArray[np.float64]
    """For each answer token, the factor on its log-probability. Diffusion masks those that are not zero."""
    masked: NDArray[np.bool_] | None = None
    """To replay a step of decoding: the answer tokens that were masks in it, scored or not."""


@dataclass(frozen=True)
class Family(ABC):
    """Its fields are stored in the checkpoint. Methods on positions take an integer or an array."""

    name: ClassVar[str]
    exact: ClassVar[bool] = False
    """Whether the likelihood is exact, and not a bound."""

    mask_id: int | None = None

    @property
    def shift(self) -> int:
        """The logits for position p are read at p - shift."""
        return 0

    @abstractmethod
    def visible_end(self, position: Position, canvas_end: Any) -> Position:
        """A query at `position` sees the positions before this one."""

    def clean_end(self, position: Position) -> Position:
        """In training, a scored query sees the positions before this one in a second, clean copy."""
        return position * 0

    def final_end(self, position: int) -> int:
        """In decoding, keys before this cannot change once the tokens before `position` are known."""
        return self.clean_end(position)

    def reusable(self, common: int, first: int) -> int:
        """The keys that a row which predicts from position `first` can take from one with `common` equal tokens."""
        return min(self.final_end(common), first - self.shift)

    def canvas_end(self, prompt_length: int, end: int) -> int:
        """How many positions the model is shown when the tokens of interest stop at `end`."""
        return end

    def filled(self, example: Example, end_id: int | None = None) -> Example:
        """The answer with the end token, by default its last, repeated to the end of the canvas."""
        tokens = example.tokens
        count = self.canvas_end(example.prompt_length, len(tokens)) - len(tokens)
        return replace(example, tokens=np.append(tokens, np.full(count, tokens[-1] if end_id is None else end_id)))


@dataclass(frozen=True)
class FixedCanvas(Family):
    """Every position sees every other, on a canvas whose length is settled before decoding starts."""

    answer_length: int | None = None
    """Fine-tuning fills every answer to this length, so the canvas says nothing of where an answer ends."""
    seq_len: int | None = None
    """After a long prompt, that fill stops here."""

    def visible_end(self, position: Position, canvas_end: Any) -> Position:
        return position * 0 + canvas_end

    def canvas_end(self, prompt_length: int, end: int) -> int:
        if self.answer_length is None or self.seq_len is None:
            return end
        return max(end, min(prompt_length + self.answer_length, self.seq_len))


@dataclass(frozen=True)
class TokenFamily(Family):
    """The model reads tokens and scores tokens, so it has a likelihood or a bound on one."""

    @abstractmethod
    def training_noise(
        self, examples: Sequence[Example], rng: np.random.Generator, schedule: NoiseSchedule
    ) -> list[Noised]:
        """One draw for each example of a global batch."""

    @abstractmethod
    def likelihood_noise(self, example: Example, rng: np.random.Generator, draws: int) -> list[Noised]:
        """Draws whose mean score estimates the log-likelihood of the answer, or a lower bound on it."""


def with_likelihood(family: Family) -> TokenFamily:
    if not isinstance(family, TokenFamily):
        raise InputError(f"the {family.name} family has no likelihood or perplexity; evaluate its samples instead")
    return family


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens the two begin with alike."""
    differing = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))

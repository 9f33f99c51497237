"""An answer's log-probability under any token family, as the preference and policy losses need it.

For ar it is exact. For diffusion there are three estimators:

- `replay` scores each token in the state in which decoding revealed it. Their sum is the log-probability of the
  trajectory, exactly so if the order of revealing does not depend on the weights.
- `bound` is the likelihood bound over a few draws of noise, shared out evenly among the tokens (VRPO, ESPO).
- `one_pass` masks the whole answer, or each whole block, and so cannot see one token depend on another (diffu-GRPO).

Noise is keyed on the answer, so every model that scores it sees the same. Answers that are compared have one key:
where they agree, their gradients then cancel exactly, and not just on average.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffusionlm.families.base import Example, Noised, TokenFamily
from diffusionlm.families.masked import Masked
from diffusionlm.families.passes import in_passes
from diffusionlm.families.scoring import score
from diffusionlm.model.transformer import Transformer

_MASKED_PROMPT = 0.15
HIDDEN = -1


@dataclass
class Answer:
    """Its fields are JSON values, so a round of them can be saved."""

    prompt: list[int]
    tokens: list[int]
    """With the token that stopped it, if one did."""
    stopped: bool
    key: int
    canvas: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    """For replay: the canvas as decoding left it, and the pass that revealed each token of it, or `HIDDEN`."""
    reward: float = 0.0
    right: bool | None = None
    advantage: list[float] = field(default_factory=list)
    """One number, or one for each token."""
    targets: list[float] = field(default_factory=list)
    """What a head learns: each step's label, or each token's return."""
    old: list[float] = field(default_factory=list)
    """Each token's log-probability when the round began."""

    @property
    def example(self) -> Example:
        return Example(np.array(self.prompt + self.tokens), len(self.prompt))

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.tokens)


class Scored(NamedTuple):
    """One entry for each token of each answer."""

    log_probs: Tensor
    owner: Tensor
    lengths: Tensor
    """One entry for each answer."""
    hidden: Tensor
    entropy: Tensor | None

    def sums(self, values: Tensor) -> Tensor:
        """For each answer."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.owner, values)

    def flat(self, values: Sequence[Sequence[float]]) -> Tensor:
        """From a value for each token of each answer, or one for the whole of it."""
        parts = [np.broadcast_to(part, length) for part, length in zip(values, self.lengths.tolist(), strict=True)]
        return torch.from_numpy(np.concatenate(parts)).to(self.log_probs)


@dataclass(frozen=True)
class Estimator:
    family: TokenFamily
    kind: str = "bound"
    draws: int = 1
    temperature: float = 1.0
    end_id: int | None = None
    """What fills a canvas, even after another token has stopped the answer."""

    def length(self, answer: Answer) -> int:
        """The tokens that are scored. A finished answer is filled to the end of its canvas, as in fine-tuning."""
        if self.kind == "replay":
            return len(answer.steps) - answer.steps.count(HIDDEN)
        end = self.family.canvas_end(len(answer.prompt), answer.size) if answer.stopped else answer.size
        return end - len(answer.prompt)

    def __call__(self, transformer: Transformer, answers: Sequence[Answer], entropy: bool = False) -> Scored:
        noise = [self._noise(answer) for answer in answers]
        scores, device = score(transformer, self.family, [n for draws in noise for n in draws]), transformer.device
        found = [*scores.log_probs_and_entropy(self.temperature)] if entropy else [scores.log_probs(self.temperature)]
        lengths = torch.tensor([self.length(answer) for answer in answers], device=device)
        owner = torch.arange(len(answers), device=device).repeat_interleave(lengths)
        if self.kind == "bound" and not self.family.exact:
            source = scores.example // self.draws
            totals = (x.new_zeros(len(answers)).index_add(0, source, x * scores.weights) for x in found)
            found = [(total / (self.draws * lengths))[owner] for total in totals]
        return Scored(found[0], owner, lengths, scores.hidden, found[1] if entropy else None)

    @torch.no_grad()
    def log_probs(self, transformer: Transformer, answers: Sequence[Answer]) -> list[list[float]]:
        scored = (self(transformer, batch) for batch in in_passes(answers, lambda answer: answer.size * self.draws))
        return [part.tolist() for found in scored for part in found.log_probs.split(found.lengths.tolist())]

    def _noise(self, answer: Answer) -> list[Noised]:
        if self.kind == "replay":
            return self._replayed(answer)
        example = self.family.filled(answer.example, self.end_id) if answer.stopped else answer.example
        if self.family.exact:
            return [Noised(example, np.ones(example.answer_length))]
        rng = np.random.default_rng(answer.key % 2**64)
        if self.kind == "bound":
            return self.family.likelihood_noise(example, rng, self.draws)
        if isinstance(self.family, Masked):  # a block model has only ever read clean prompts
            hidden = np.pad(rng.random(example.prompt_length) < _MASKED_PROMPT, (0, example.answer_length))
            example = replace(example, tokens=np.where(hidden, self.family.mask_id or 0, example.tokens))
        return [Noised(example, np.ones(example.answer_length))]

    def _replayed(self, answer: Answer) -> list[Noised]:
        """Given their clean context blocks are independent, so one draw holds the nth step of every block."""
        example, steps = Example(np.array(answer.prompt + answer.canvas), len(answer.prompt)), np.array(answer.steps)
        steps = np.where(steps == HIDDEN, np.inf, steps)
        blocks = self.family.clean_end(np.arange(len(steps)) + example.prompt_length)
        _, starts, block = np.unique(blocks, return_index=True, return_inverse=True)
        steps -= np.minimum.reduceat(steps, starts)[block]
        return [Noised(example, (steps == n) * 1.0, steps >= n) for n in np.unique(steps[steps < np.inf])]

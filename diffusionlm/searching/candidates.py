"""One prompt's candidates, what they have cost, and choosing among them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from diffusionlm.decoding.row import Row
from diffusionlm.errors import InputError
from diffusionlm.language_model import Prompt

Extract = Callable[[str], str | None]


@dataclass
class Spent:
    forward_passes: int = 0
    """Summed over candidates, though those of one batch run together."""
    generated_tokens: int = 0
    """Discarded ones too."""
    model_tokens: int = 0
    """The positions that were run through the model. What candidates share counts once."""
    verifier_tokens: int = 0
    flops: int = 0
    """Twice the weights in matrix products, for each of those positions. Attention is left out."""


@dataclass(frozen=True)
class Found:
    """The chosen candidate."""

    text: str
    token_ids: list[int]
    finish_reason: str
    score: float | None
    spent: Spent
    candidates: list[tuple[str, float | None]]
    """Every finished candidate's text and score, in the order of writing."""

    def summary(self, details: bool) -> dict[str, Any]:
        fields = vars(self) | vars(self.spent) | {"spent": None, "candidates": self.candidates if details else None}
        return {name: value for name, value in fields.items() if value is not None}


@dataclass(eq=False)
class Quest:
    """The search for one prompt's answer."""

    prompt: Prompt
    tokens: list[int]
    finished: list["Candidate"] = field(default_factory=list)
    spent: Spent = field(default_factory=Spent)
    verdicts: dict[tuple[str, bool], tuple[list[float], float]] = field(default_factory=dict)
    """By text and whether it stopped: the verifier's scores for its whole lines, and its score overall."""

    def copy(self) -> "Quest":
        return replace(self, finished=[*self.finished], spent=replace(self.spent), verdicts={**self.verdicts})

    def choose(self, rule: str, extract: Extract) -> Found:
        """A candidate with no answer has no vote. Ties go to the earlier one."""
        pool = self.finished[-1:] if rule == "last" else self.finished
        if rule == "weighted" and min(candidate.rank for candidate in pool) < 0:
            raise InputError("a weighted vote sums the verifier's scores, so they cannot be negative; choose the best")
        if rule in ("majority", "weighted"):
            answers, votes = {text: extract(text) for text in {c.text for c in pool}}, defaultdict[str, float](float)
            for candidate in pool:
                if (answer := answers[candidate.text]) is not None:
                    votes[answer] += 1 if rule == "majority" else candidate.rank
            winner = max(votes, key=votes.__getitem__, default=None)
            pool = [candidate for candidate in pool if answers[candidate.text] == winner]
        chosen = max(pool, key=lambda candidate: candidate.rank)
        done = chosen.row.completion
        assert done is not None
        listed = [(candidate.text, candidate.score) for candidate in self.finished]
        return Found(done.text, done.token_ids, done.finish_reason, chosen.score, self.spent, listed)


@dataclass(eq=False)
class Candidate:
    quest: Quest
    row: Row
    end: int
    """The position that it reaches. An unfinished one's row may have revealed tokens beyond it."""
    text: str
    known: list[float] = field(default_factory=list)
    """The verifier's scores for as many of its first lines as have been scored."""
    score: float | None = None

    @property
    def rank(self) -> float:
        return self.score or 0.0

    @property
    def stopped(self) -> bool:
        return self.row.completion is not None and self.row.completion.finish_reason == "stop"

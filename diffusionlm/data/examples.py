"""A corpus as examples: in a training order that is a function of seed and offset, or in order for evaluation."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

import numpy as np

from diffusionlm.data.corpus import Corpus
from diffusionlm.families.base import Example

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Drawn = TypeVar("Drawn", covariant=True)

STREAM_CHUNK = 8192
"""Streamed examples are shuffled in chunks of this many, so reading further never changes the earlier order."""
_PATTERN = 10_000  # examples, after which a mixture repeats its order of sources


def shuffled(index: int, size: int, key: object) -> int:
    """Item `index` of a permutation of range(size), in constant memory: a Feistel network with cycle walking."""
    bits = max(1, (size - 1).bit_length() + 1 >> 1)
    low = (1 << bits) - 1
    while True:
        for turn in range(4):
            scramble = int.from_bytes(hashlib.blake2b(repr((key, turn, index & low)).encode(), digest_size=8).digest())
            index = (index & low) << bits | (index >> bits) ^ (scramble & low)
        if index < size:
            return index


@dataclass(frozen=True)
class Windows:
    """Full windows of documents joined by end tokens, so a window's length says nothing of where a text ends.

    Each window starts with the last token of the one before, which is context and is not scored. The tokens
    form a ring, so the first document follows the last one's end token.
    """

    tokens: np.ndarray
    seq_len: int

    def __len__(self) -> int:
        return -(-len(self.tokens) // (self.seq_len - 1))

    def train_example(self, index: int, epoch: int, seed: int) -> Example:
        """Later epochs cut the windows at other places."""
        offset = shuffled(epoch % (self.seq_len - 1), self.seq_len - 1, seed) if epoch else 0
        return Example(self._read(index * (self.seq_len - 1) + offset - 1, self.seq_len), 1)

    def example(self, index: int) -> Example:
        """Together these score every token once. The last window reaches back for a longer context."""
        start = index * (self.seq_len - 1)
        end = min(start + self.seq_len - 1, len(self.tokens))
        first = max(-1, end - self.seq_len)
        return Example(self._read(first, end - first), start - first)

    def split(self, held_out: int) -> tuple["Windows", "Windows"]:
        """The first `held_out` windows, and the rest."""
        cut = held_out * (self.seq_len - 1)
        return Windows(self.tokens[:cut], self.seq_len), Windows(self.tokens[cut:], self.seq_len)

    def _read(self, start: int, length: int) -> np.ndarray:
        return np.asarray(self.tokens[np.arange(start, start + length) % len(self.tokens)], np.int64)


@dataclass(frozen=True)
class Pairs:
    """Prompts with their answers. An answer that does not fit is cut, and so loses its end token."""

    tokens: np.ndarray
    pairs: np.ndarray
    seq_len: int
    answer_length: int
    streamed: bool = False

    def __len__(self) -> int:
        return len(self.pairs)

    def train_example(self, index: int, epoch: int, seed: int) -> Example:
        return self.example(index)

    def example(self, index: int) -> Example:
        start, prompt, answer = self.pairs[index].tolist()
        length = prompt + min(answer, self.seq_len - prompt, self.answer_length)
        return Example(np.asarray(self.tokens[start : start + length], np.int64), prompt)

    def split(self, held_out: int) -> tuple["Pairs", "Pairs"]:
        """Rows from all over the file, since files are often sorted, and the rest."""
        among = min(len(self), STREAM_CHUNK) if self.streamed else len(self)
        chosen = _held_out(held_out, among)
        held, rest = self.pairs[chosen], np.delete(self.pairs, chosen, axis=0)
        return replace(self, pairs=held), replace(self, pairs=rest)


@dataclass(frozen=True)
class Listed(Generic[Item]):
    """Rows that are held in memory."""

    rows: Sequence[Item]

    def __len__(self) -> int:
        return len(self.rows)

    def train_example(self, index: int, epoch: int, seed: int) -> Item:
        return self.rows[index]

    def split(self, held_out: int) -> tuple[list[Item], "Listed[Item]"]:
        chosen = dict.fromkeys(_held_out(held_out, len(self)))
        return [self.rows[i] for i in chosen], Listed([row for i, row in enumerate(self.rows) if i not in chosen])


def _held_out(count: int, among: int) -> list[int]:
    return [shuffled(i, among, "held out") for i in range(count)]


Examples = Windows | Pairs


def examples_of(corpus: Corpus, seq_len: int, answer_length: int | None = None, streamed: bool = False) -> Examples:
    if corpus.pairs is None:
        return Windows(corpus.tokens, seq_len)
    _, prompts, answers = corpus.pairs.T
    if cut := np.count_nonzero(answers > np.minimum(seq_len - prompts, answer_length or seq_len)):
        log.warning("%s: cut %d of %d answers that do not fit seq_len or answer_length", corpus.name, cut, len(answers))
    return Pairs(corpus.tokens, corpus.pairs, seq_len, answer_length or seq_len, streamed)


class Rows(Protocol[Drawn]):
    def __len__(self) -> int: ...

    def train_example(self, index: int, epoch: int, seed: int) -> Drawn: ...


def shares_of(weights: Sequence[float]) -> list[float]:
    return [weight / sum(weights) for weight in weights]


class Mixture(Generic[Item]):
    """Several sources, evenly interleaved in a pattern that repeats. Each has its own order and its own epochs."""

    def __init__(self, parts: Sequence[Rows[Item]], shares: Sequence[float]) -> None:
        self.parts, self._counts = parts, [max(1, round(share * _PATTERN)) for share in shares]
        places = [((k + 0.5) / count, part, k) for part, count in enumerate(self._counts) for k in range(count)]
        self._pattern = [place[1:] for place in sorted(places)]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def locate(self, offset: int) -> tuple[Rows[Item], int]:
        """The source of the run's example `offset`, and how many it has given before."""
        repeats, place = divmod(offset, len(self._pattern))
        part, earlier = self._pattern[place]
        return self.parts[part], repeats * self._counts[part] + earlier


@dataclass(frozen=True)
class TrainingData(Generic[Item]):
    train: Rows[Item] | Mixture[Item]
    validation: list[Item]
    batch_size: int
    seed: int
    streamed: bool = False

    @property
    def is_text(self) -> bool:
        return isinstance(self.train.parts[0] if isinstance(self.train, Mixture) else self.train, Windows)

    def batch(self, step: int) -> list[Item]:
        """The examples of update `step`."""
        return self.take((step - 1) * self.batch_size, self.batch_size)

    def take(self, start: int, count: int) -> list[Item]:
        """From an endless order in which each epoch visits every example once."""
        batch = []
        for offset in range(start, start + count):
            rows, given = self.train.locate(offset) if isinstance(self.train, Mixture) else (self.train, offset)
            epoch, index = divmod(given, size := len(rows))
            chunk = STREAM_CHUNK if self.streamed and not epoch else size
            first = index - index % chunk
            index = first + shuffled(index - first, min(chunk, size - first), (self.seed, epoch, first))
            batch.append(rows.train_example(index, epoch, self.seed))
        return batch

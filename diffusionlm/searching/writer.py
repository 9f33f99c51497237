"""Writing candidates with the engine, whole or a step at a time, and charging for them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from diffusionlm.decoding.draws import stream_key
from diffusionlm.decoding.engine import Engine
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.decoding.row import Row
from diffusionlm.errors import InputError
from diffusionlm.language_model import LanguageModel
from diffusionlm.searching.candidates import Candidate, Quest

Reach = Callable[[Row, int], int | None]
"""For a row that began at some position: where it stops, once it has got that far."""


def to_the_end(row: Row, begun: int) -> None:
    """A `Reach` for whole candidates that keep their keys."""


class Writer:
    def __init__(self, model: LanguageModel, options: SamplingOptions) -> None:
        self.model, self.options = model, options
        self.canvas, self._flops = model.engine(options).canvas, model.transformer.flops_per_token

    def steps(self, kind: str, count: int = 1) -> Reach:
        """`count` lines or blocks."""

        def reach(row: Row, begun: int) -> int | None:
            if kind == "block":
                end = begun
                for _ in range(count):
                    end = self.model.family.visible_end(end, None)
                return end if end <= row.settled else None
            ends = self.model.tokenizer.line_ends(row.tokens[begun : row.settled])
            return begun + ends[count - 1] + 1 if len(ends) >= count else None

        return reach

    def begin(self, quests: Sequence[Quest], count: int, reach: Reach | None = None) -> list[Candidate]:
        """`count` for each quest, side by side: the same as so many of `generate`'s samples."""
        options, prompts = replace(self.options, num_samples=count), [quest.tokens for quest in quests]
        if reach is None:
            passes = self.model.engine(options).run(prompts)
        else:
            engine = self._engine(options)
            passes = engine.finish(engine.rows(prompts), lambda row: reach(row, row.start) is not None)
        rows = {row.index: row for batch in passes for row in batch}
        return [self._candidate(quests[i // count], rows[i], reach, rows[i].start, (0, 0)) for i in range(len(rows))]

    def extend(self, parents: Sequence[Candidate], reach: Reach) -> list[Candidate]:
        """A child of each. A parent that is listed several times has different children."""

        def rows() -> Iterator[Row]:
            seen: dict[Candidate, int] = {}
            for parent in parents:
                seen[parent] = seen.get(parent, 0) + 1
                key = stream_key(parent.row.key, seen[parent])
                row = self.canvas.resumed(parent.row, key, range(parent.row.start, parent.end))
                row.passes = parent.row.passes  # `steps` spreads the whole completion over so many
                yield row

        children = self.write([parent.quest for parent in parents], rows(), reach)
        for parent, child in zip(parents, children, strict=True):
            child.known = parent.known
        return children

    def write(self, quests: Sequence[Quest], rows: Iterable[Row], reach: Reach = to_the_end) -> list[Candidate]:
        """A candidate from each row, for the quest beside it."""
        rows = list(rows)
        begun, before = [row.settled for row in rows], [(row.passes, len(row.revealed)) for row in rows]
        for index, row in enumerate(rows):
            row.index = index
        for _ in self._engine(self.options).finish(iter(rows), lambda row: reach(row, begun[row.index]) is not None):
            pass
        return [self._candidate(quests[i], row, reach, begun[i], before[i]) for i, row in enumerate(rows)]

    def _engine(self, options: SamplingOptions) -> Engine:
        if type(engine := self.model.engine(options)) is not Engine:
            raise InputError("a model that thinks, or of the embedding family, takes majority, best_of_n or weighted")
        return engine

    def _candidate(self, quest: Quest, row: Row, reach: Reach | None, begun: int, before: tuple[int, int]) -> Candidate:
        spent = quest.spent
        spent.forward_passes += (row.completion.forward_passes if row.completion else row.passes) - before[0]
        spent.generated_tokens += len(row.revealed) - before[1]
        spent.model_tokens += row.fed
        spent.flops += row.fed * self._flops
        if row.completion:
            return Candidate(quest, row, row.settled, row.completion.text)
        end = reach(row, begun) if reach else None
        assert end is not None
        return Candidate(quest, row, end, self.model.tokenizer.decode(row.tokens[row.start : end], after=quest.tokens))

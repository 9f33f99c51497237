"""The decoding engine: `run` is a loop over `step` on an explicit `State`, for the token families.

A pass feeds each row from the end of its final keys to the end of what its block can see. So the prompt is
read in the first pass, and a finished block is run clean in the next block's first pass: no pass only writes
the cache. Rows are kept on the host, which reads one small tensor back after each pass.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from diffusionlm.decoding import replay
from diffusionlm.decoding.canvas import Canvas
from diffusionlm.decoding.denoise import KEEP, REMASK, Denoiser
from diffusionlm.decoding.layout import lay_out
from diffusionlm.decoding.prefixes import lenders_first, share_prefixes
from diffusionlm.decoding.row import Row
from diffusionlm.model.cache import KVCache
from diffusionlm.model.transformer import Transformer

_FIRST_CAPACITY = 512  # slots beyond a pass that are allocated at once; after that the cache doubles
_PASS_COST = 64  # padding, in tokens, that is cheaper than running rows of other widths apart
_MOST_TOKENS = 8192  # in one call of the model, unless a single row has more


@dataclass
class State:
    """Unfinished rows, in the order of the cache's rows. Guidance gives each two of those."""

    rows: list[Row]
    cache: KVCache
    pause: Callable[[Row], bool] | None = None
    """Rows for which this holds leave too. Every row that leaves then takes its keys along, for `Canvas.resumed`."""


class Engine:
    def __init__(self, transformer: Transformer, canvas: Canvas) -> None:
        self.transformer, self.canvas = transformer, canvas
        self.options, self.denoiser = canvas.options, Denoiser(transformer, canvas)
        self._copies = 2 if self.options.guidance else 1
        # A graph needs tiles that are planned on the device, and would not run a user's Python rule again.
        backend = transformer.attention_backend(transformer.norm.dtype, gradients=False)
        own_rules = any(map(callable, (self.options.remasking, self.options.quota, self.options.revision)))
        self.replayer = (
            replay.Replayer() if self.options.cuda_graphs and backend == "triton" and not own_rules else None
        )

    def run(self, prompts: Sequence[list[int]]) -> Iterator[list[Row]]:
        """Yield the rows of each pass. When a row finishes, a waiting prompt takes its place."""
        return self.finish(self.rows(prompts))

    def rows(self, prompts: Sequence[list[int]]) -> Iterator[Row]:
        return self.canvas.rows(prompts)

    def finish(self, waiting: Iterator[Row], pause: Callable[[Row], bool] | None = None) -> Iterator[list[Row]]:
        """`run`, for rows that the caller has made."""
        state = self.start([])
        state.pause = pause
        while True:
            state.rows += lenders_first(itertools.islice(waiting, self.options.batch_size - len(state.rows)))
            if not state.rows:
                return
            yield self.step(state)

    @torch.inference_mode()
    def start(self, prompts: Sequence[list[int]]) -> State:
        return State(list(self.rows(prompts)), self._empty_cache())

    @torch.inference_mode()
    def fork(self, state: State, rows: Sequence[int]) -> State:
        """An independent state with these rows. The first copy of a row keeps its random stream."""
        self._reserve(state)
        forked = []
        for n, i in enumerate(rows):
            forked.append(row := copy.deepcopy(state.rows[i]))
            if i in rows[:n]:
                row.key = row.stream("fork", n, [other.key for other in state.rows if other.index == row.index])
        return State(forked, state.cache.select([i * self._copies + c for i in rows for c in range(self._copies)]))

    @torch.inference_mode()
    def step(self, state: State) -> list[Row]:
        """One pass. Returns the rows that took part; those that finished have a `completion` and leave the state."""
        self._reserve(state)
        copies = self._copies
        for i, row in enumerate(state.rows):
            if row.parked is not None:
                self._keys(state, i).copy_(row.parked[..., : row.cached, :])
                row.parked = None
        for start, end, loans in share_prefixes(self.canvas, state.rows):
            for lender, borrower, length in loans:
                state.rows[borrower].cached = length
                for c in range(copies):
                    state.cache.move(lender * copies + c, borrower * copies + c, length)
            for a, b in groups([self.canvas.pass_end(row) - row.cached for row in state.rows[start:end]]):
                self._pass(
                    state.rows[start + a : start + b], state.cache.view((start + a) * copies, (start + b) * copies)
                )
        rows = list(state.rows)
        self._drop_finished(state)
        return rows

    def _pass(self, rows: list[Row], cache: KVCache) -> None:
        tokens = cache.rows * max(self.canvas.pass_end(row) - row.cached for row in rows)
        replayer = self.replayer if tokens <= replay.MOST_TOKENS else None
        inputs, tail = lay_out(self.canvas, rows, cache.capacity, static=replayer is not None)
        changes, log_probs = (replayer or replay.run_directly)(self.denoiser, inputs, tail, cache).tolist()
        for row, *result in zip(rows, changes, log_probs, strict=True):
            row.fed += self._copies * (self.canvas.pass_end(row) - row.cached)
            self._apply(row, *result)

    def _keys(self, state: State, i: int) -> torch.Tensor:
        return state.cache.buffer[:, :, i * self._copies : (i + 1) * self._copies, :, : state.rows[i].cached]

    def _empty_cache(self) -> KVCache:
        return KVCache.allocate(self.transformer.config, 0, 0, self.transformer.norm)

    def _reserve(self, state: State) -> None:
        """Make room for every row's pass, and for one last slot that padding writes to."""
        cache, rows = state.cache, len(state.rows) * self._copies
        needed = max(map(self.canvas.pass_end, state.rows), default=0) + 1
        capacity = cache.capacity
        if needed > capacity:
            capacity = min(max(needed + _FIRST_CAPACITY, 2 * capacity), max(len(row.tokens) for row in state.rows) + 1)
        if rows > cache.rows or capacity > cache.capacity:
            state.cache = cache.grown(max(rows, cache.rows), capacity)

    def _apply(self, row: Row, changes: list[float], log_probs: list[float]) -> None:
        for position, change, log_prob in zip(row.block, changes, log_probs, strict=False):
            if change == REMASK:
                row.tokens[position] = self.canvas.family.mask_id or 0
                del row.revealed[position]
            elif change != KEEP:
                row.tokens[position], row.revealed[position] = int(change), (row.passes, log_prob)
        self.canvas.advance(row)

    def _drop_finished(self, state: State) -> None:
        """Move the last row into each gap, which copies one row of the cache and not all of them."""
        for i in reversed(range(len(state.rows))):
            if state.rows[i].completion is not None or (state.pause and state.pause(state.rows[i])):
                if state.pause:
                    state.rows[i].parked = self._keys(state, i).clone()
                last = state.rows.pop()
                if i < len(state.rows):
                    state.rows[i] = last
                    for c in range(self._copies):
                        state.cache.move(len(state.rows) * self._copies + c, i * self._copies + c, len(last.tokens))


def groups(widths: list[int]) -> Iterator[tuple[int, int]]:
    """Runs of neighbouring rows to pad to one width. A new prompt beside rows in mid-answer runs by itself."""
    start, widest = 0, max(widths[:1], default=0)
    for i, width in enumerate(widths[1:], 1):
        padding = (i - start) * (width - widest) if width > widest else widest - width
        if (padding > _PASS_COST and max(width, widest) > 2 * min(width, widest)) or (i - start + 1) * max(
            width, widest
        ) > _MOST_TOKENS:
            yield start, i
            start, widest = i, width
        widest = max(widest, width)
    if widths:
        yield start, len(widths)

"""The decoding engine: `run` is a loop over `step` on an explicit `State`, for every family.

A pass feeds each row from the end of its final keys to the end of what its block can see. So the prompt is
read in the first pass, and a finished block is run clean in the next block's first pass: no pass only writes
the cache. Rows are kept on the host, and the device sees tokens, positions and key ranges.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffusionlm.decoding.canvas import Canvas
from diffusionlm.decoding.draws import draw_tokens, stream_key
from diffusionlm.decoding.remasking import Proposal, Remasking
from diffusionlm.decoding.replay import Pass, Replayer, run_pass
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


class Engine:
    def __init__(self, transformer: Transformer, canvas: Canvas) -> None:
        self.transformer, self.canvas = transformer, canvas
        self.family, self.options = canvas.family, canvas.options
        self.remasking = Remasking(self.options)
        self._copies = 2 if self.options.guidance else 1
        # Only the Triton backend plans its tiles on the device, as a graph needs.
        graphs = (
            self.options.cuda_graphs
            and transformer.attention_backend(transformer.norm.dtype, gradients=False) == "triton"
        )
        self._run_pass: Callable[[Transformer, Pass, KVCache], Tensor] = Replayer() if graphs else run_pass

    def run(self, prompts: Sequence[list[int]]) -> Iterator[list[Row]]:
        """Yield the rows of each pass. When a row finishes, a waiting prompt takes its place."""
        waiting, state = self._rows(prompts), self.start([])
        while True:
            state.rows += itertools.islice(waiting, self.options.batch_size - len(state.rows))
            if not state.rows:
                return
            yield self.step(state)

    @torch.inference_mode()
    def start(self, prompts: Sequence[list[int]]) -> State:
        cache = KVCache.allocate(self.transformer.config, 0, 0, self.transformer.norm)
        return State(list(self._rows(prompts)), cache)

    @torch.inference_mode()
    def fork(self, state: State, rows: Sequence[int]) -> State:
        """An independent state with these rows. The first copy of a row keeps its random stream."""
        self._reserve(state)
        forked, seen = [], Counter[int]()
        for i in rows:
            forked.append(row := copy.deepcopy(state.rows[i]))
            if seen[i]:
                row.key = row.stream("fork", seen[i])
            seen[i] += 1
        return State(forked, state.cache.select([i * self._copies + c for i in rows for c in range(self._copies)]))

    @torch.inference_mode()
    def step(self, state: State) -> list[Row]:
        """One pass. Returns the rows that took part; those that finished have a `completion` and leave the state."""
        rows = list(state.rows)
        masks = [row.masks() for row in rows]
        logits = self._logits(state, masks)
        owners = [(row, position) for row, positions in zip(rows, masks, strict=True) for position in positions]
        if self.family.mask_id is not None:
            logits[:, self.family.mask_id] = -torch.inf
        if early := [i for i, (row, position) in enumerate(owners) if position < row.stop_from]:
            for token in self.canvas.stop_ids:
                logits[slice(None) if len(early) == len(owners) else early, token] = -torch.inf
        tokens = draw_tokens(logits, self.options, lambda: [row.stream(position) for row, position in owners])
        self._reveal(Proposal(rows, logits, tokens), owners)
        for row in rows:
            row.cached = self.family.final_end(row.block.start) if self.options.cache else 0
            self.canvas.advance(row)
            if self.options.approximate_cache and row.block_step:  # a block's first pass refreshes every key
                row.cached = row.block.start
        self._drop_finished(state)
        return rows

    def _rows(self, prompts: Sequence[list[int]]) -> Iterator[Row]:
        """A prompt that is given twice gets two different samples."""
        self.canvas.check(prompts)
        seen, samples = Counter[int](), self.options.num_samples
        for index in range(len(prompts) * samples):
            prompt = prompts[index // samples]
            key = stream_key(self.options.seed, prompt)
            yield self.canvas.new_row(index, prompt, stream_key(key, seen[key]))
            seen[key] += 1

    def _pass_end(self, row: Row) -> int:
        if self.options.approximate_cache == "dual" and row.block_step:
            return row.block.stop
        return self.family.visible_end(row.block.stop - 1 - self.family.shift, len(row.tokens))

    def _reserve(self, state: State) -> None:
        """Make room for every row's pass, and for one last slot that padding writes to."""
        cache, rows = state.cache, len(state.rows) * self._copies
        needed = max(map(self._pass_end, state.rows), default=0) + 1
        capacity = cache.capacity
        if needed > capacity:
            capacity = min(max(needed + _FIRST_CAPACITY, 2 * capacity), max(len(row.tokens) for row in state.rows) + 1)
        if rows > cache.rows or capacity > cache.capacity:
            state.cache = cache.grown(max(rows, cache.rows), capacity)

    def _logits(self, state: State, masks: list[list[int]]) -> Tensor:
        self._reserve(state)
        widths = [self._pass_end(row) - row.cached for row in state.rows]
        parts = [
            self._hidden(state.rows[a:b], masks[a:b], state.cache.view(a * self._copies, b * self._copies))
            for a, b in _groups(widths)
        ]
        hidden = parts[0] if len(parts) == 1 else torch.cat(parts)
        logits = self.transformer.head(hidden)
        return logits if logits.dtype is torch.float64 else logits.float()

    def _hidden(self, rows: list[Row], masks: list[list[int]], cache: KVCache) -> Tensor:
        """The states from which the masks are predicted. Rows are padded on the left, so their blocks line up."""
        family, copies = self.family, self._copies
        ends = [self._pass_end(row) for row in rows]
        width = max(end - row.cached for row, end in zip(rows, ends, strict=True))
        tail = max(end - own[0] + family.shift for own, end in zip(masks, ends, strict=True))
        tokens = np.zeros((len(rows), width), np.int64)
        for i, (row, end) in enumerate(zip(rows, ends, strict=True)):
            tokens[i, row.cached - end :] = row.tokens[row.cached : end]
        end, cached, start, length = np.array(
            [(e, r.cached, r.start, len(r.tokens)) for r, e in zip(rows, ends, strict=True)]
        ).T[..., None]
        positions = end + np.arange(-width, 0)
        ranges = np.empty((*positions.shape, 1, 2), np.int64)
        ranges[..., 0, 1] = family.visible_end(np.maximum(positions, cached), length)
        ranges[..., 0, 0] = np.maximum(0, ranges[..., 0, 1] - self.transformer.config.context)
        index = [(i * copies + 1) * tail + p - family.shift - ends[i] for i, own in enumerate(masks) for p in own]
        if copies == 2:
            tokens = np.stack([tokens, np.where(positions < start, family.mask_id or 0, tokens)], 1).reshape(-1, width)
            index += [i + tail for i in index]
        positions = np.where(positions < cached, cache.capacity - 1, positions)
        inputs = Pass(tokens, positions.repeat(copies, 0), ranges.repeat(copies, 0), tail, np.array(index))
        hidden = self._run_pass(self.transformer, inputs, cache)
        if copies == 1:
            return hidden
        prompted, unprompted = hidden.chunk(2)  # the head is linear, so guiding states guides logits
        return torch.lerp(unprompted, prompted, 1 + self.options.guidance)

    def _reveal(self, proposal: Proposal, owners: list[tuple[Row, int]]) -> None:
        rows, revising = proposal.rows, self.remasking.revision is not None
        chosen, remask = [True] * len(owners), None
        if revising or len(owners) > len(rows):  # a row's only mask needs no ranking
            reveal, remask = self.remasking.choose(proposal)
            chosen = reveal[proposal.masked].tolist()
        log_probs = proposal.drawn_log_probs.tolist() if revising or self.options.details else [0.0] * len(owners)
        proposed = zip(owners, proposal.tokens.tolist(), log_probs, strict=True)
        for (row, position), token, log_prob in itertools.compress(proposed, chosen):
            row.tokens[position], row.revealed[position] = token, (row.passes, log_prob)
        for i, offset in [] if remask is None else remask.nonzero().tolist():
            position = rows[i].block[offset]
            rows[i].tokens[position] = self.family.mask_id or 0
            del rows[i].revealed[position]

    def _drop_finished(self, state: State) -> None:
        """Move the last row into each gap, which copies one row of the cache and not all of them."""
        for i in reversed(range(len(state.rows))):
            if state.rows[i].completion is not None:
                last = state.rows.pop()
                if i < len(state.rows):
                    state.rows[i] = last
                    for c in range(self._copies):
                        state.cache.move(len(state.rows) * self._copies + c, i * self._copies + c)


def _groups(widths: list[int]) -> Iterator[tuple[int, int]]:
    """Runs of neighbouring rows to pad to one width. A new prompt beside rows in mid-answer runs by itself."""
    start, widest = 0, widths[0]
    for i, width in enumerate(widths[1:], 1):
        padding = (i - start) * (width - widest) if width > widest else widest - width
        if (padding > _PASS_COST and max(width, widest) > 2 * min(width, widest)) or (i - start + 1) * max(
            width, widest
        ) > _MOST_TOKENS:
            yield start, i
            start, widest = i, width
        widest = max(widest, width)
    yield start, len(widths)

"""Writing thoughts by each family's own way of sampling, with gradients through every pass."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from diffusionlm.decoding.chain import Chain
from diffusionlm.decoding.draws import stream_key, substreams, uniforms
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.errors import InputError
from diffusionlm.families.base import Family, Ints
from diffusionlm.families.embedding import Embedding
from diffusionlm.families.prediction import Predictor
from diffusionlm.model.transformer import Transformer
from diffusionlm.thoughts.context import Context
from diffusionlm.thoughts.options import ThinkingOptions
from diffusionlm.thoughts.relaxations import gumbel_noise, relaxed
from diffusionlm_kernels.head import NEVER, log_probs
from diffusionlm_kernels.recurrence import Recurrence


@dataclass(frozen=True)
class Thoughts:
    """Tensors are [rows, thoughts, ...]."""

    context: Context
    """With the thoughts appended."""
    embeddings: Tensor
    states: Tensor
    """The hidden state that wrote each."""
    _thinker: "Thinker"
    _logits: Tensor | None = None
    _drawn: Tensor | None = None

    @cached_property
    def logits(self) -> Tensor:
        if self._logits is not None:
            return self._logits
        return self._thinker.logits(self.states.flatten(0, 1)).unflatten(0, self.states.shape[:2])

    @property
    def tokens(self) -> Tensor:
        """Each thought's token, or the nearest to it."""
        return self.logits.argmax(-1) if self._drawn is None else self._drawn

    @property
    def log_probs(self) -> Tensor:
        return self.logits.log_softmax(-1).gather(2, self.tokens[..., None])[..., 0]

    @property
    def entropy(self) -> Tensor:
        log_p = self.logits.log_softmax(-1)
        return -(log_p.exp() * log_p).sum(-1)


class Thinker:
    """It keeps what it derives from the weights, so make a new one after each update."""

    def __init__(self, transformer: Transformer, family: Family, options: ThinkingOptions) -> None:
        self.transformer, self.family, self.options = transformer, family, options
        self.predictor = Predictor(transformer, family) if isinstance(family, Embedding) else None
        self.table = self.predictor.table if self.predictor else transformer.table
        self.width = self.table.shape[1]
        """Of the embeddings that it reads."""
        self._recurrence, self._columns = Recurrence(), self.table.T

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.table)

    def start(self, prompts: Tensor | Sequence[Tensor | Sequence[int]], seed: int | Tensor | None = None) -> Context:
        """Each prompt is token ids, or embeddings [tokens, width] such as an encoder's view of a scene.

        `seed` is a number, or one for each row. Without it there is no noise, and one-hot thoughts are greedy.
        """
        device, padding = self.table.device, np.zeros(1, np.int64)
        if not len(prompts) or not all(map(len, prompts[:1] if isinstance(prompts, Tensor) else prompts)):
            raise InputError("thinking needs at least one prompt, and a token or embedding in each")
        if not isinstance(prompts, Tensor):
            if any(isinstance(prompt, str) for prompt in prompts):
                raise InputError("prompts must be token ids or embeddings; lm.encode turns text into ids")
            lengths = np.array([len(prompt) for prompt in prompts])
            rows = [torch.as_tensor(prompt, device=device) for prompt in prompts]
            if any(row.is_floating_point() for row in rows):
                rows = [row if row.is_floating_point() else self.embed(row) for row in rows]
            prompts, padding = pad_sequence(rows, True, padding_side="left"), lengths.max() - lengths
        embeddings = prompts.to(self.table) if prompts.is_floating_point() else self.embed(prompts.to(device))
        if embeddings.ndim != 3 or embeddings.shape[2] != self.width:
            raise InputError(f"prompts must be [rows, tokens, {self.width}], not {list(embeddings.shape)}")
        if isinstance(seed, numbers.Integral):
            seed = substreams(torch.tensor([stream_key(int(seed))], device=device), len(embeddings))[0]
        streams = None if seed is None else torch.as_tensor(seed, device=device)
        return Context(self.transformer, self.family, self._recurrence, embeddings, padding, streams)

    def think(self, context: Context, count: int = 1, given: Tensor | None = None) -> Thoughts:
        """Write `count` thoughts. With `given` [rows, count], those tokens are written, so that they can be scored."""
        if count < 1:
            raise InputError(f"count must be at least 1, not {count}")
        if self.predictor and given is not None:
            raise InputError("the embedding family draws no tokens, so none can be given")
        self._check_room(context, count)
        streams, context = context.split_streams(count + 1)
        if self.predictor:
            return self._denoise(self.predictor, context, count, streams)
        return self._reveal(context, count, streams, given)

    def log_likelihood(self, context: Context, answers: Sequence[Sequence[int]], mark: int | None = None) -> Tensor:
        """For ar: each row's log p(answer | context), with gradients. The token `mark` is read first, unscored."""
        if not self.family.exact:
            raise InputError(f"a {self.family.name} model gives an answer no exact likelihood; read its states instead")
        if len(answers) != context.rows or not all(map(len, answers)):
            raise InputError(f"each of the {context.rows} rows needs an answer of at least one token")
        device, opening = self.table.device, [] if mark is None else [mark]
        tokens = pad_sequence([torch.tensor([*opening, *answer]) for answer in answers], batch_first=True).to(device)
        self._check_room(context, np.array([len(opening) + len(answer) for answer in answers]))
        rows, slots = (np.arange(tokens.shape[1]) < np.array([[len(answer)] for answer in answers])).nonzero()
        first, context = context.columns + len(opening) - 1, context.append(self.embed(tokens[:, :-1]))
        ends = context.columns - context.padding
        states = context.read(rows, first + slots, ends, ends)[0]
        owners, head = torch.from_numpy(rows).to(device), self.transformer.head.weight
        scores = log_probs(states, head, tokens[owners, torch.from_numpy(slots + len(opening))], self.family.mask_id)
        return scores.new_zeros(context.rows).index_add(0, owners, scores)

    def logits(self, states: Tensor) -> Tensor:
        if self.predictor:
            return self.predictor.over_logits(states, lambda logits: logits)
        with self._recurrence.active():
            logits = self.transformer.head(states).to(torch.promote_types(states.dtype, torch.float32))
        if self.family.mask_id is not None:
            logits[:, self.family.mask_id] = NEVER
        return logits

    def _check_room(self, context: Context, counts: int | Ints) -> None:
        if (end := (context.columns - context.padding + counts).max()) > self.transformer.config.context:
            raise InputError(f"that takes {end} positions; the model's context is {self.transformer.config.context}")

    def _reveal(self, context: Context, count: int, streams: Tensor | None, given: Tensor | None) -> Thoughts:
        family, device, first = self.family, self.table.device, context.columns
        starts = first - context.padding
        ends = np.array([family.canvas_end(start, start + count) for start in starts.tolist()])
        spare = int((ends - starts).max()) - count
        mask = self.table.new_zeros(()) if family.exact else self.table[family.mask_id]
        context = context.append(mask.expand(context.rows, count + spare, self.width))
        schedule, cells, parts = self._schedule(starts, count, streams), [], []
        for step in range(schedule.max() + 1):
            rows, slots = np.broadcast_to(schedule == step, (context.rows, count)).nonzero()
            known = starts + (schedule < step).cumprod(1).sum(1)
            states, context = context.read(rows, first + slots - family.shift, known, ends)
            cell = torch.from_numpy(rows).to(device), torch.from_numpy(slots).to(device)
            thought, *others = self._choose(states, *(x if x is None else x[cell] for x in (streams, given)))
            place = cell[0], cell[1] + (first - context.cached)
            context = replace(context, pending=context.pending.index_put(place, thought.to(context.pending.dtype)))
            cells.append(rows * count + slots)
            parts.append((thought, states, *others))
        order = torch.from_numpy(np.concatenate(cells).argsort()).to(device)
        embeddings, states, *others = (
            (torch.cat(part)[order] if count > 1 else part[0]).unflatten(0, (-1, count))
            for part in zip(*parts, strict=True)
        )
        return Thoughts(context.drop(spare), embeddings, states, self, *others)

    def _schedule(self, starts: Ints, count: int, streams: Tensor | None) -> Ints:
        """[rows or 1, count]: the pass that reveals each thought. Blocks go in turn, and no weight affects it."""
        slots = np.arange(count)
        if self.family.exact:
            return slots[None]
        blocks = self.family.clean_end(starts[:, None] + slots)
        opens = np.diff(blocks, prepend=-1) != 0
        first = np.maximum.accumulate(slots * opens, 1)
        sorted_steps = np.cumsum((slots - first) % self.options.tokens_per_step == 0, 1) - 1
        if streams is None:
            return sorted_steps
        ranks = np.argsort(blocks + uniforms(streams[:, -1], count).cpu().numpy(), 1).argsort(1)
        return np.take_along_axis(sorted_steps, ranks, 1)

    def _choose(self, states: Tensor, streams: Tensor | None, given: Tensor | None) -> tuple[Tensor, ...]:
        """The thoughts' embeddings and, if the head has run, their logits and tokens."""
        kind, one_hot = self.options.thoughts, self.options.hard or given is not None
        if kind == "hidden" and not one_hot:
            return (states,)
        logits, noisy = self.logits(states), kind not in ("hidden", "expected")
        noise = gumbel_noise(streams, logits.shape[1]).to(logits.dtype) if streams is not None and noisy else 0.0
        drawn = (logits.detach() + noise).argmax(-1) if given is None else given
        if one_hot or kind == "sampled":
            return self.embed(drawn), logits, drawn
        weights = relaxed(kind, logits, noise, drawn, self.options.temperature)
        return self._recurrence.linear(weights.to(self.table.dtype), self._columns), logits, drawn

    def _denoise(self, predictor: Predictor, context: Context, count: int, streams: Tensor | None) -> Thoughts:
        steps, width = self.options.steps, predictor.width
        noises = self.table.new_zeros(context.rows * count, steps * width)
        if streams is not None:
            noises = torch.special.ndtri(uniforms(streams[:, :count].flatten(), steps * width))
        chain = Chain(
            predictor, *context.packed(count), iter(noises.split(width, 1)).__next__, SamplingOptions(steps=steps)
        )
        with self._recurrence.active():
            while not chain.finished:
                output = chain.step()
        assert chain.estimate is not None
        thoughts = self.embed(self.logits(output).argmax(-1)) if self.options.hard else chain.estimate
        embeddings, states = (x.unflatten(0, (-1, count)) for x in (thoughts, output))
        return Thoughts(context.append(embeddings), embeddings, states, self)

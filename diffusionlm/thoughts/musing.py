"""The thinking of a model that was trained by rollout: a prompt, its thoughts, a line break, and then the answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from diffusionlm.decoding.canvas import Canvas
from diffusionlm.decoding.engine import Engine
from diffusionlm.decoding.row import Musing, Row
from diffusionlm.errors import InputError
from diffusionlm.families.base import Example, Family
from diffusionlm.model.cache import KVCache
from diffusionlm.model.config import ThinkingConfig
from diffusionlm.model.tokenizer import Tokenizer
from diffusionlm.model.transformer import Transformer
from diffusionlm.thoughts.context import Context
from diffusionlm.thoughts.halting import stopping_steps
from diffusionlm.thoughts.options import SOFT, ThinkingOptions
from diffusionlm.thoughts.thinker import Thinker, Thoughts


@dataclass(frozen=True)
class Muser:
    transformer: Transformer
    family: Family
    tokenizer: Tokenizer

    @property
    def config(self) -> ThinkingConfig:
        assert self.transformer.config.thinking is not None
        return self.transformer.config.thinking

    @cached_property
    def mark(self) -> int:
        """It ends the thoughts. Without it, one distribution would be both the next thought and the answer's start."""
        return (self.tokenizer.encode(["\n"])[0] or [self.tokenizer.start_id])[-1]

    def placeholders(self, count: int) -> list[int]:
        return [*range(-1, -1 - count, -1), self.mark]

    def thinker(self, temperature: float | None = None, hard: bool = False) -> Thinker:
        config = self.config
        options = ThinkingOptions(thoughts=config.thoughts, temperature=temperature or config.temperature, hard=hard)
        return Thinker(self.transformer, self.family, options)

    def ponder(self, thinker: Thinker, context: Context, limit: int) -> Iterator[tuple[Thoughts, Tensor]]:
        """One thought at a time, each with the halting logits so far."""
        assert self.transformer.halt is not None
        logits = []
        for _ in range(limit):
            thoughts = thinker.think(context)
            logits.append(self.transformer.halt(thoughts.states[:, 0]))
            context = thoughts.context
            yield thoughts, torch.cat(logits, 1).to(torch.promote_types(logits[0].dtype, torch.float32))

    @torch.inference_mode()
    def muse(self, prompts: Sequence[list[int]], batch_size: int = 16, hard: bool = False) -> list[Musing]:
        """With no noise, so a prompt always has the same thoughts."""
        config, thinker, found = self.config, self.thinker(hard=hard), {}
        distinct = sorted(dict.fromkeys(map(tuple, prompts)), key=len)
        for start in range(0, len(distinct), batch_size):
            batch = distinct[start : start + batch_size]
            context, counts = thinker.start(batch), [config.count] * len(batch)
            parts = [] if config.halting else [thinker.think(context, config.count)]
            for thoughts, logits in self.ponder(thinker, context, config.count) if config.halting else ():
                parts.append(thoughts)
                counts = (1 + stopping_steps(logits, config.count)).tolist()
                if max(counts) <= len(parts):
                    break
            embeddings, nearest = torch.cat([p.embeddings for p in parts], 1), torch.cat([p.tokens for p in parts], 1)
            for i, (prompt, n) in enumerate(zip(batch, counts, strict=True)):
                found[prompt] = Musing([*prompt, *self.placeholders(n)], embeddings[i, :n], nearest[i, :n].tolist())
        return [found[tuple(prompt)] for prompt in prompts]

    def with_thoughts(self, examples: Sequence[Example]) -> list[Example]:
        """Each with the model's thoughts after its prompt, if it is a model that thinks."""
        if not self.transformer.config.thinking:
            return list(examples)
        musings = self.muse([example.tokens[: example.prompt_length].tolist() for example in examples])
        return [
            Example(np.concatenate([m.prompt, example.tokens[example.prompt_length :]]), len(m.prompt), m.embeddings)
            for example, m in zip(examples, musings, strict=True)
        ]


class ThinkingEngine(Engine):
    """It decodes each answer after the prompt's thoughts."""

    def __init__(self, transformer: Transformer, canvas: Canvas) -> None:
        super().__init__(transformer, canvas)
        if self.options.draft is not None:
            raise InputError("draft cannot be used with a model that thinks")
        self.muser, self.replayer = Muser(transformer, canvas.family, canvas.tokenizer), None
        if self.options.hard_thoughts and self.muser.config.thoughts not in SOFT:
            raise InputError(f"hard_thoughts has no effect on {self.muser.config.thoughts} thoughts, which are tokens")

    def rows(self, prompts: Sequence[list[int]]) -> Iterator[Row]:
        options, longest = self.options, self.muser.placeholders(self.muser.config.count)
        self.canvas.check([prompt + longest for prompt in prompts])
        musings = self.muser.muse(prompts, options.batch_size, options.hard_thoughts)
        for row in self.canvas.rows([musing.prompt for musing in musings]):
            yield replace(row, musing=musings[row.index // options.num_samples])

    def _pass(self, rows: list[Row], cache: KVCache) -> None:
        musings = [row.musing for row in rows if row.musing]
        thoughts = torch.nn.utils.rnn.pad_sequence([musing.embeddings for musing in musings], batch_first=True)
        self.denoiser.thoughts = thoughts.repeat_interleave(cache.rows // len(rows), 0)
        super()._pass(rows, cache)
        for row, musing in zip(rows, musings, strict=True):
            if done := row.completion:
                nearest = [self.canvas.tokenizer.decode([token]) for token in musing.nearest]
                row.completion = replace(done, thoughts=nearest, forward_passes=done.forward_passes + len(nearest))

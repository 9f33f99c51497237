"""The things that a benchmark times, behind one call."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.language_model import LanguageModel, Prompts
from diffusionlm.model.export import to_transformers


@dataclass(frozen=True)
class Timing:
    seconds: float
    first_token_seconds: float
    """Until a completion's first token is final, on average over the first batch."""
    tokens: int
    """Answer tokens before the end token."""
    passes: int
    """Summed over completions."""
    texts: list[str]


@dataclass(frozen=True)
class Contender:
    """A model on our engine, with sampling options of its own."""

    model: LanguageModel
    setting: str
    overrides: dict[str, Any] = field(default_factory=dict)
    meaningful: bool = True
    """False for weights that are decoded in a way that they were not trained for."""
    engine = "diffusionlm"

    def run(self, prompts: Prompts, options: SamplingOptions) -> Timing:
        """The clock covers prefill, decoding and turning tokens into text."""
        engine, encoded = self.model.engine(replace(options, **self.overrides)), self.model.encode(prompts)
        start, first, done = time.perf_counter(), dict[int, float](), {}
        for rows in engine.run(encoded):
            for row in rows:
                if row.index < options.batch_size and (row.settled > row.start or row.completion):
                    first.setdefault(row.index, time.perf_counter() - start)
                if row.completion:
                    done[row.index] = row.completion
        seconds, results = time.perf_counter() - start, [done[i] for i in sorted(done)]
        tokens, passes = sum(len(c.token_ids) for c in results), sum(c.forward_passes for c in results)
        return Timing(seconds, sum(first.values()) / len(first), tokens, passes, [c.text for c in results])


@dataclass(frozen=True)
class TransformersContender(Contender):
    """The same weights under `transformers.generate`, with its default attention and cache."""

    engine = "transformers"

    @cached_property
    def _llama(self) -> Any:
        return to_transformers(self.model.transformer)

    def run(self, prompts: Prompts, options: SamplingOptions) -> Timing:
        llama, model, clock = self._llama, self.model, _Clock()
        torch.manual_seed(options.seed)
        encoded, answers, start = model.encode(prompts), [], time.perf_counter()
        sampling = {"do_sample": True, "temperature": t, "top_k": 0} if (t := options.draw_temperature) else {}
        for offset in range(0, len(encoded), options.batch_size):
            batch = encoded[offset : offset + options.batch_size]
            width = max(map(len, batch))
            output = llama.generate(
                torch.tensor([[0] * (width - len(p)) + p for p in batch], device=llama.device),
                attention_mask=torch.tensor(
                    [[0] * (width - len(p)) + [1] * len(p) for p in batch], device=llama.device
                ),
                max_new_tokens=options.max_new_tokens,
                min_new_tokens=options.min_new_tokens,
                eos_token_id=model.stop_ids,
                pad_token_id=model.stop_ids[0],
                streamer=clock,
                **sampling,
            )
            answers += [_before_stop(row, model.stop_ids) for row in output[:, width:].tolist()]
        texts = [model.tokenizer.decode(answer, after=p) for answer, p in zip(answers, encoded, strict=True)]
        passes = sum(len(answer) + (len(answer) != options.max_new_tokens) for answer in answers)
        return Timing(time.perf_counter() - start, clock.times[1] - start, sum(map(len, answers)), passes, texts)


class _Clock:
    """A streamer for transformers, which puts the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _before_stop(tokens: list[int], stop_ids: Sequence[int]) -> list[int]:
    return tokens[: next((i for i, token in enumerate(tokens) if token in stop_ids), len(tokens))]

"""A frozen model's own outputs with its hidden states, made once and kept on disk for a drafter to learn from."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from diffusionlm.data.corpus import cached
from diffusionlm.data.options import SourceOptions
from diffusionlm.decoding.engine import Engine, State
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.language_model import LanguageModel
from diffusionlm.model.cache import KVCache
from diffusionlm.model.weights import fingerprint
from diffusionlm.objectives.base import Spread
from diffusionlm.options import changed

log = logging.getLogger(__name__)

_CHUNK = 512  # prompts in a file; a stopped run loses at most one file's work
_FILE = "traces.safetensors"


@dataclass(frozen=True)
class Trace:
    file: Path
    index: int
    prompt_length: int

    def read(self, part: str) -> Tensor:
        """`tokens`, with the one that stopped it; or `states` [tokens - 1, taps * width]."""
        with safe_open(self.file, "pt") as file:
            return file.get_tensor(f"{part}/{self.index}")


class _Tracer(Engine):
    taps: Sequence[int]
    found: dict[str, Tensor]

    def _empty_cache(self) -> KVCache:
        return KVCache.allocate(self.transformer.config, 0, 0, self.transformer.norm, self.taps)

    def _drop_finished(self, state: State) -> None:
        for i, row in enumerate(state.rows):
            if row.completion:
                self.found[f"tokens/{row.index}"] = torch.tensor(row.tokens[: row.cached + 1])
                self.found[f"states/{row.index}"] = state.cache.states[i, : row.cached].to(
                    "cpu", torch.bfloat16, copy=True
                )
        super()._drop_finished(state)


def trace(
    model: LanguageModel,
    prompts: list[list[int]],
    sampling: SamplingOptions,
    taps: Sequence[int],
    options: SourceOptions,
    spread: Spread,
) -> list[Trace]:
    """A trace for each prompt. Processes share the work, and then any that lacks a file makes it."""
    settings = {name: getattr(sampling, name) for name in changed(sampling, vars(sampling).keys() - {"batch_size"})}
    identity = [fingerprint(model.transformer), model.stop_ids, list(taps), settings]
    starts = range(0, len(prompts), _CHUNK)

    def chunk(start: int) -> list[Trace]:
        part = prompts[start : start + _CHUNK]

        def build(folder: Path) -> None:
            log.info("Sampling from prompts %d to %d of %d", start + 1, start + len(part), len(prompts))
            engine = _Tracer(model.transformer, model.engine(sampling).canvas)
            engine.taps, engine.found = taps, {}
            for _ in engine.run(part):
                pass
            save_file(engine.found, folder / _FILE)

        file = cached(options, [identity, part], build) / _FILE
        return [Trace(file, i, len(prompt)) for i, prompt in enumerate(part)]

    spread(lambda share: [len(chunk(start)) for start in share], starts)
    return [found for start in starts for found in chunk(start)]

"""Running a pass on a GPU by replaying a CUDA graph."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffusionlm.decoding.denoise import Denoiser
from diffusionlm.decoding.layout import Inputs
from diffusionlm.model.cache import KVCache
from diffusionlm_kernels.visibility import Visibility

log = logging.getLogger(__name__)

MOST_TOKENS = 1024  # a larger pass is bound by arithmetic, not by launches
_MOST_GRAPHS = 64
_SIGHTINGS = 3  # a shape is captured once it has come this often; a prompt's comes once


def run_directly(denoiser: Denoiser, inputs: Inputs[np.ndarray], tail: int, cache: KVCache) -> Tensor:
    device = cache.buffer.device
    tensors = Inputs(*[torch.from_numpy(array).to(device) for array in inputs])
    return denoiser(tensors, Visibility(inputs.ranges, device), tail, cache)


class Recorder:
    """Captures graphs that share their memory, so one's output must be read before another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._first: torch.cuda.CUDAGraph | None = None

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record `function`'s kernels. The result replays them, and returns the same tensor each time."""
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        with torch.cuda.device(self.device), torch.cuda.graph(graph, pool, torch.cuda.Stream()):
            output = function()
        output.fill_(torch.nan)  # so that a graph which does nothing fails its check
        self._first = self._first or graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class Replayer:
    """`run_directly` for static inputs, with a graph for each shape that recurs.

    A pass can be run twice with no further effect, so each new graph is checked against a direct run.
    """

    def __init__(self) -> None:
        self.enabled = True
        self._cache: Tensor | None = None
        self._seen = Counter[Any]()
        self._graphs: dict[Any, tuple[Inputs[Tensor], Callable[[], Tensor]]] = {}

    def __call__(self, denoiser: Denoiser, inputs: Inputs[np.ndarray], tail: int, cache: KVCache) -> Tensor:
        if self._cache is None or self._cache.untyped_storage() is not cache.buffer.untyped_storage():
            self._cache, self._seen, self._graphs = cache.buffer, Counter(), {}  # graphs hold the old addresses
            self._recorder = Recorder(cache.buffer.device)
        key = cache.buffer.data_ptr(), inputs.tokens.shape, inputs.masked.shape
        self._seen[key] += 1
        if self.enabled and self._seen[key] == _SIGHTINGS and len(self._graphs) < _MOST_GRAPHS:
            self._capture(key, denoiser, inputs, tail, cache)
        if key not in self._graphs:
            return run_directly(denoiser, inputs, tail, cache)
        buffers, replay = self._graphs[key]
        for buffer, array in zip(buffers, inputs, strict=True):
            buffer.copy_(torch.from_numpy(array), non_blocking=True)
        return replay()

    def _capture(self, key: Any, denoiser: Denoiser, inputs: Inputs[np.ndarray], tail: int, cache: KVCache) -> None:
        device = cache.buffer.device
        buffers = Inputs(*[torch.from_numpy(array).to(device, copy=True) for array in inputs])

        def static() -> Tensor:
            return denoiser(buffers, Visibility(inputs.ranges, device, buffers.ranges.int()), tail, cache)

        direct = static()
        try:
            replay = self._recorder.capture(static)
            torch.testing.assert_close(replay(), direct, atol=1e-2, rtol=0)
            self._graphs[key] = buffers, replay
        except (RuntimeError, AssertionError) as error:
            log.warning("Decoding without CUDA graphs: %s", error)
            self.enabled, self._graphs = False, {}

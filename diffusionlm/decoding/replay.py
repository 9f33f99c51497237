"""Running the model for one decoding pass: directly, or on a GPU by replaying a CUDA graph."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffusionlm.families.base import Ints
from diffusionlm.model.cache import KVCache
from diffusionlm.model.transformer import Outputs, Transformer
from diffusionlm_kernels.visibility import Visibility

log = logging.getLogger(__name__)

_MOST_TOKENS = 1024  # a larger pass is bound by arithmetic, not by launches
_SIGHTINGS = 3  # a shape is captured once it has come this often; a prompt's comes once


class Pass(NamedTuple):
    """The inputs of a pass, on the host. `tail` and `index` are as in `Outputs`."""

    tokens: Ints
    positions: Ints
    ranges: Ints
    tail: int
    wanted: Ints


def run_pass(transformer: Transformer, inputs: Pass, cache: KVCache) -> Tensor:
    device = transformer.device
    tokens, positions, wanted = (
        torch.from_numpy(x).to(device) for x in (inputs.tokens, inputs.positions, inputs.wanted)
    )
    visibility = Visibility(inputs.ranges, device)
    return transformer(transformer.embed(tokens), positions, visibility, cache, Outputs(inputs.tail, wanted))


def capture(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record `function`'s kernels. The result replays them, and returns the same tensor each time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class Replayer:
    """`run_pass` with a graph for each recurring shape. A graph reads all of its inputs from one buffer.

    A pass can be run twice with no further effect, so each new graph is checked against a direct run.
    """

    def __init__(self) -> None:
        self.enabled = True
        self._cache: Tensor | None = None
        self._seen = Counter[Any]()
        self._graphs: dict[Any, tuple[Tensor, Callable[[], Tensor]]] = {}

    def __call__(self, transformer: Transformer, inputs: Pass, cache: KVCache) -> Tensor:
        if self._cache is None or self._cache.untyped_storage() is not cache.buffer.untyped_storage():
            self._cache, self._seen, self._graphs = cache.buffer, Counter(), {}  # graphs hold the old addresses
        rows, width = inputs.tokens.shape
        key = cache.buffer.data_ptr(), rows, width
        self._seen[key] += 1
        if not self.enabled or self._seen[key] < _SIGHTINGS or rows * width > _MOST_TOKENS:
            return run_pass(transformer, inputs, cache)
        columns = [inputs.tokens, inputs.positions, inputs.ranges[..., 0, 0], inputs.ranges[..., 0, 1]]
        packed = torch.stack([torch.from_numpy(column) for column in columns], dim=-1)
        row, column = divmod(inputs.wanted, inputs.tail)
        wanted = torch.from_numpy((row + 1) * width - inputs.tail + column).to(transformer.device)
        if key not in self._graphs:
            buffer = packed.to(transformer.device, copy=True)

            def static() -> Tensor:
                visibility = Visibility(inputs.ranges, buffer.device, on_device=buffer[:, :, None, 2:].int())
                return transformer(transformer.embed(buffer[..., 0]), buffer[..., 1].contiguous(), visibility, cache)

            direct = static()
            try:
                replay = capture(static)
                torch.testing.assert_close(replay()[wanted], direct[wanted], atol=1e-2, rtol=1e-2)
            except (RuntimeError, AssertionError) as error:
                log.warning("Decoding without CUDA graphs: %s", error)
                self.enabled = False
                return run_pass(transformer, inputs, cache)
            self._graphs[key] = buffer, replay
        buffer, replay = self._graphs[key]
        buffer.copy_(packed)
        return replay()[wanted]

"""Check and time every attention backend, and a whole model, on this machine. It needs no network or weights.

    python kernels/benchmark.py [--only check attention decoding training] [--preset 1b] [--lengths 1024 4096]

On a GPU it uses the 1b preset in bfloat16, and on a CPU the small one. It prints JSON Lines, and fails if a
backend that can run disagrees with the float64 reference.
"""

import argparse
import json
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.evaluation.contenders import Contender, TransformersContender
from diffusionlm.evaluation.machine import hardware, weight_bytes
from diffusionlm.families.autoregressive import Autoregressive
from diffusionlm.families.base import Example
from diffusionlm.families.block import Block
from diffusionlm.families.schedule import NoiseSchedule
from diffusionlm.families.scoring import score
from diffusionlm.language_model import LanguageModel
from diffusionlm.loading import choose_device, choose_dtype
from diffusionlm.model.config import PRESETS, TransformerConfig
from diffusionlm.model.tokenizer import Tokenizer
from diffusionlm.model.transformer import Transformer
from diffusionlm_kernels import reference
from diffusionlm_kernels.attention import BACKENDS, Job, attention, resolve
from diffusionlm_kernels.errors import BackendError
from diffusionlm_kernels.hardware import keep_freed_memory
from diffusionlm_kernels.visibility import Visibility

Result = dict[str, Any]
HEADS, KEY_HEADS, HEAD_SIZE, BLOCK, VOCABULARY = 9, 3, 64, 16, 49_152


class Benchmark:
    def __init__(self, preset: str | None, lengths: list[int] | None, repeats: int) -> None:
        self.device, self.repeats = choose_device(None), repeats
        self.gpu, self.dtype = self.device.type == "cuda", choose_dtype(None, self.device)
        self.size = PRESETS[preset or ("1b" if self.gpu else "small")]
        self.lengths = lengths or ([1024, 2048, 4096, 8192] if self.gpu else [1024, 4096])
        self.backends = [name for name in BACKENDS if name != "reference" and self._runs(name)]

    def check(self) -> Iterator[Result]:
        causal = Visibility(np.array([[[[0, i + 1]] for i in range(333)]]), self.device)
        cached = Visibility(np.array([[[[0, end]]] * BLOCK for end in (BLOCK, 2999)]), self.device)
        cases = [
            ("block training", reference.block_training(500, 12, self.device), 1000, 64, True),
            ("causal", causal, 333, 128, True),
            ("cache", cached, 3000, 32, False),
        ]
        for backend in self.backends:
            for pattern, visibility, keys, size, gradients in cases:
                function, shape = partial(attention, backend=backend), (2, HEADS, KEY_HEADS, keys, size)
                result: Result = {"backend": backend, "pattern": pattern}
                try:
                    gap = reference.disagreement(function, visibility, shape, self.dtype, gradients)
                    yield result | {"error": gap, "agrees": gap <= reference.TOLERANCES[self.dtype]}
                except BackendError as refusal:
                    yield result | {"refused": str(refusal)}
                except Exception as error:  # a compiler's failure must not hide the other backends' results
                    yield result | {"failed": repr(error), "agrees": False}
                    self.backends = [name for name in self.backends if name != backend]

    def attention(self) -> Iterator[Result]:
        """Block training, forward and backward; then one block against a cache. Plans are built outside the clock."""
        rows = 8 if self.gpu else 1
        for length in self.lengths:
            training = reference.block_training(length, BLOCK, self.device)
            yield {"pattern": "block training", "tokens": length} | self._attention(training, rows, 2 * length, True)
            cached = Visibility(np.array([[[[0, length]]] * BLOCK]), self.device)
            yield {"pattern": "cache", "tokens": length} | self._attention(cached, 1, length, False)

    def decoding(self) -> Iterator[Result]:
        """128 tokens after 128, at batch 1, prefill included. A block pass reveals 4 tokens."""
        transformer, tokenizer = self._transformer().to(self.dtype), Tokenizer.train(["a"], 257)
        ar, block = (LanguageModel(transformer, tokenizer, f, [0]) for f in (Autoregressive(), Block(VOCABULARY - 1)))
        contenders = {"transformers": TransformersContender(ar, ""), "ar": Contender(ar, "")}
        contenders["block"] = Contender(block, "", {"tokens_per_step": 4})
        if self.gpu:
            contenders["ar, no graphs"] = Contender(ar, "", {"cuda_graphs": False})
        options = SamplingOptions(max_new_tokens=128, min_new_tokens=128)
        seconds = self._medians(
            {name: partial(c.run, [list(range(1, 129))], options) for name, c in contenders.items()}
        )
        yield {
            "tokens_per_second": {name: 128 / value for name, value in seconds.items()},
            "ar_over_transformers": seconds["transformers"] / seconds["ar"],
            "block_pass_over_ar_pass": 4 * seconds["block"] / seconds["ar"],
            "ar_weight_gigabytes_per_second": weight_bytes(transformer, packed=False) * 128 / seconds["ar"] / 1e9,
        }

    def training(self) -> Iterator[Result]:
        """Whole block updates. The arithmetic counts both streams, the head on masks, and visible pairs only."""
        transformer, family, rng = self._transformer(), Block(VOCABULARY - 1), np.random.default_rng(0)
        rows, length = 4, min(512, *self.lengths)
        if self.gpu:  # the 1b preset needs about 16 GB for its state, and 8 GB for each row
            rows, length = max(1, min(4, int(torch.cuda.mem_get_info()[1] / 8e9) - 3)), 2048
        examples = [Example(tokens, 1) for tokens in rng.integers(0, VOCABULARY - 1, (rows, length))]
        optimiser = torch.optim.AdamW(transformer.parameters(), 1e-5, fused=True)

        def update() -> None:
            with torch.autocast(self.device.type, torch.bfloat16, self.dtype is torch.bfloat16):
                loss = -score(transformer, family, family.training_noise(examples, rng, NoiseSchedule())).weighted_sum()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        config, body = transformer.config, sum(p.numel() for p in transformer.layers.parameters())
        per_token = (
            12 * body + 3 * transformer.head.weight.numel() + 12 * config.layers * config.width * (length + BLOCK)
        )
        for compiled in (False, True) if self.gpu else (False,):
            if compiled:
                transformer.compile_layers()
                update()  # the second shape makes it compile again, for any number of masks
            rate = rows * length / self._medians({"": update})[""]
            yield {"compiled": compiled, "tokens_per_second": rate, "teraflops": rate * per_token / 1e12}

    def _attention(self, visibility: Visibility, rows: int, keys: int, gradients: bool) -> Result:
        shapes = [(rows, visibility.ranges.shape[1], HEADS, HEAD_SIZE), *[(rows, KEY_HEADS, keys, HEAD_SIZE)] * 2]
        q, k, v = (torch.randn(s, device=self.device, dtype=self.dtype, requires_grad=gradients) for s in shapes)
        mask, calls = reference.dense_mask(visibility, keys)[:, None], 1 if gradients and not self.gpu else 10

        def dense() -> torch.Tensor:
            repeated = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (k, v))  # masked GPU kernels need it
            return scaled_dot_product_attention(q.transpose(1, 2), next(repeated), next(repeated), mask)

        def run(function: Callable[[], torch.Tensor]) -> None:
            for _ in range(calls):
                with torch.set_grad_enabled(gradients):
                    out = function()
                if gradients:
                    torch.autograd.grad(out, (q, k, v), out.detach())

        names = [name for name in self.backends if not (gradients and name == "flash")]
        functions = {"dense sdpa": dense} | {name: partial(attention, q, k, v, visibility, name) for name in names}
        seconds = self._medians({name: partial(run, function) for name, function in functions.items()})
        return {
            "milliseconds": {name: value * 1000 / calls for name, value in seconds.items()},
            "over_dense_sdpa": {name: seconds["dense sdpa"] / seconds[name] for name in names},
        }

    def _medians(self, functions: dict[str, Callable[[], object]]) -> dict[str, float]:
        """Seconds for each, run in turn so that drift hits all alike. The first round warms up."""

        def timed(function: Callable[[], object]) -> float:
            start = time.perf_counter()
            function()
            if self.gpu:
                torch.cuda.synchronize()
            return time.perf_counter() - start

        rounds = [{name: timed(function) for name, function in functions.items()} for _ in range(self.repeats + 1)]
        return {name: statistics.median(times[name] for times in rounds[1:]) for name in functions}

    def _transformer(self) -> Transformer:
        return Transformer(TransformerConfig.of(self.size, VOCABULARY, 2048)).initialise(0).to(self.device)

    def _runs(self, backend: str) -> bool:
        try:
            return bool(resolve(backend, Job(self.device, self.dtype, HEADS, KEY_HEADS, HEAD_SIZE, False)))
        except BackendError:
            return False


def main() -> None:
    parts = ["check", "attention", "decoding", "training"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--preset", choices=PRESETS)
    parser.add_argument("--lengths", nargs="+", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    keep_freed_memory()
    benchmark, agreed = Benchmark(options.preset, options.lengths, options.repeats), True
    print(
        json.dumps({"hardware": hardware(benchmark.device), "torch": torch.__version__, "dtype": str(benchmark.dtype)})
    )
    for part in options.only:
        try:
            for result in getattr(benchmark, part)():
                print(json.dumps({"part": part} | result), flush=True)
                agreed &= result.get("agrees", True)
        except Exception:
            traceback.print_exc()
            agreed = False
    raise SystemExit(0 if agreed else "a part failed, or a backend disagrees with the reference")


if __name__ == "__main__":
    main()

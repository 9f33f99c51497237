"""The demo: block diffusion and its autoregressive twin learn the same problems from nothing, then race."""

import json
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.evaluation.throughput import bench
from diffusionlm.language_model import LanguageModel, check_free
from diffusionlm.loading import load
from diffusionlm.tasks.tripling import ANSWER_DIGITS, DIGITS, tripling_problems
from diffusionlm.training.options import TrainOptions
from diffusionlm.training.trainer import Trainer

log = logging.getLogger(__name__)

_THRESHOLD = 0.9
_BLOCK_SIZE = 12  # a prompt is three blocks, and its answer fits three more


def run_demo(
    out: str | Path | None,
    show: Callable[[LanguageModel, str, SamplingOptions], None],
    steps: int = 1200,
    unseen: int = 500,
) -> list[dict[str, Any]]:
    """Returns the benchmark's result for each model, on unseen problems, one at a time."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(out or scratch).expanduser()
        check_free(folder)
        folder.mkdir(parents=True, exist_ok=True)
        twin = TrainOptions(
            model="micro",
            family="ar",
            data=folder / "train.jsonl",
            out=folder / "ar",
            cache_dir=Path(scratch) / "cache",
            dtype="float32",  # at this size, casting to bfloat16 costs more than it saves
            seq_len=6 * _BLOCK_SIZE,
            steps=steps,
            lr=4e-3,
            decay_share=0.6,
            validation_size=64,
            eval_every=400,
            save_every=steps,
        )
        problems = tripling_problems(unseen + steps * twin.batch_size + twin.validation_size, seed=0)
        for name, rows in (("test", problems[:unseen]), ("train", problems[unseen:])):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

        log.info("Two models of one size learn to triple %d-digit numbers, from the same examples.", DIGITS)
        Trainer(replace(twin, family="block", block_size=_BLOCK_SIZE, out=folder / "block")).run()
        Trainer(twin).run()

        sampling = SamplingOptions(max_new_tokens=ANSWER_DIGITS + 2, threshold=_THRESHOLD)
        show(load(folder / "block", dtype="float32"), problems[0]["prompt"], sampling)
        return bench(
            model=folder / "block",
            baseline=folder / "ar",
            dtype="float32",
            prompts=folder / "test.jsonl",
            limit=unseen,
            quality="accuracy",
            schedules=[f"threshold={_THRESHOLD}"],
            new_tokens=[ANSWER_DIGITS + 2],
            batch_sizes=[1],
            repeats=1,
            transformers=False,
        )

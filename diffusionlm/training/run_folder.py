"""A run's folder: its options, metrics, checkpoints and best weights."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from diffusionlm.errors import InputError
from diffusionlm.files import atomic, is_occupied, locked, read_json, remove, write_json
from diffusionlm.model.checkpoint import FORMAT_VERSION, saved_steps
from diffusionlm.objectives.base import Product
from diffusionlm.options import as_json, differences, record_of
from diffusionlm.training.options import TrainOptions

Digest = Callable[[int | None], tuple[int, str]]
"""The number of tokens in the data, or in that many of a stream's first, and a hash of them."""

# These change no update, or are checked by content, so they may differ when a run resumes.
_FREE = {
    *("out", "resume", "steps", "accumulation", "gradient_checkpointing", "dtype", "cache_dir", "log_with"),
    *("eval_every", "save_every", "keep_checkpoints", "data", "validation_data", "attention", "compile"),
    "sample_batch_size",
}


@dataclass
class Progress:
    step: int = 0
    best_loss: float | None = None
    objective: dict[str, Any] = field(default_factory=dict)


class RunFolder:
    """Making one writes nothing. Only the main process calls the methods that do."""

    def __init__(self, options: TrainOptions) -> None:
        self.path = Path(options.out).expanduser()
        self.options = options
        self.record = record_of(options)
        self.metrics = self.path / "metrics.jsonl"
        is_run = (self.path / "run.json").exists()
        if not is_run and is_occupied(self.path, ignoring=(".lock", ".run.json.partial")):
            raise InputError(f"{self.path} exists and is not a run; choose another out")
        self.latest = next(reversed(saved_steps(self.path)), None)
        self.progress = Progress(**read_json(self.latest / "progress.json")) if self.latest else Progress()
        logged = self.metrics.read_bytes().count(b"\n") if self.metrics.exists() else 0
        # A run that failed before its first update has nothing to lose.
        started = is_run and (logged or self.latest or (self.path / "best").exists())
        self.previous = read_json(self.path / "run.json") if started else None
        if self.previous is None:
            return
        if not options.resume:
            raise InputError(f"{self.path} already holds a run; pass --resume to continue it, or choose another out")
        # An option that is newer than the run had its default value then.
        before = {f.name: as_json(f.default) for f in fields(options)} | self.previous["options"]
        if changed := differences(before, self.record, _FREE):
            raise InputError(f"cannot resume {self.path} with other options: {changed}")
        if self.latest is None and logged > min(before["save_every"], options.steps):
            raise InputError(f"cannot resume {self.path}: it made {logged} updates, but its checkpoints are gone")
        if self.progress.step > options.steps:
            raise InputError(f"{self.path} is already at step {self.progress.step}, beyond steps={options.steps}")

    def check_data(self, digest: Digest) -> None:
        if self.previous and list(digest(self.previous["data"][0])) != self.previous["data"]:
            raise InputError(f"cannot resume {self.path}: the data has changed, or a frozen model has")

    @contextmanager
    def claim(self, digest: Digest) -> Iterator[None]:
        """Lock the folder, record the options, and forget what happened after the latest checkpoint."""
        with locked(self.path):
            # Preparing the data can take long enough for another run to come and go.
            if RunFolder(self.options).latest != self.latest:
                raise InputError(f"another process has just trained in {self.path}")
            record = {"format_version": FORMAT_VERSION, "options": self.record, "data": digest(None)}
            write_json(self.path / "run.json", record)
            with self.metrics.open("ab+") as file:
                file.seek(0)
                file.truncate(sum(len(file.readline()) for _ in range(self.progress.step)))
            yield

    def log(self, metrics: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def save_best(self, product: Product) -> None:
        """Only the trained weights differ from one best to the next, so replacing that file is enough."""
        best = self.path / "best"
        if not best.exists():
            with atomic(best) as scratch:
                product.write(scratch, self._earlier())
        product.write_trained(best, {"step": str(self.progress.step)})

    def save(self, product: Product, optimiser_state: dict[str, Tensor]) -> None:
        with atomic(self.path / "checkpoints" / f"step-{self.progress.step:06d}") as scratch:
            product.write(scratch, self._earlier())
            save_file(optimiser_state, scratch / "optimiser.safetensors")
            (scratch / "progress.json").write_text(json.dumps(asdict(self.progress)) + "\n")
        for old in saved_steps(self.path)[: -self.options.keep_checkpoints]:
            remove(old)

    def _earlier(self) -> Path:
        return [self.path / "best", *saved_steps(self.path)][-1]

    def optimiser_state(self) -> dict[str, Tensor] | None:
        try:
            return load_file(self.latest / "optimiser.safetensors") if self.latest else None
        except (OSError, SafetensorError) as error:
            raise InputError(f"{self.latest}: optimiser.safetensors is missing or damaged: {error}") from error

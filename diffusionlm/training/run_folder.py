"""A run's folder: its options, metrics, checkpoints and best weights."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffusionlm.errors import InputError, at
from diffusionlm.files import atomic, is_occupied, locked, read_json, remove, write_json
from diffusionlm.model.checkpoint import FORMAT_VERSION, naming, saved_steps
from diffusionlm.model.weights import read_tensor, tensor_names, write_weights
from diffusionlm.objectives.base import Product
from diffusionlm.options import as_json, differences, record_of
from diffusionlm.training.options import TrainOptions

Digest = Callable[[Any], tuple[Any, str]]
"""The number of tokens in the data, or in that many of a stream's first, and a hash of them. A mixture has a list."""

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
    """Making one writes nothing. Only the main process calls the methods that do, but for `stage`."""

    def __init__(self, options: TrainOptions) -> None:
        self.path = Path(options.out).expanduser()
        self.options = options
        self.record = record_of(options)
        self.metrics = self.path / "metrics.jsonl"
        is_run = (self.path / "run.json").exists()
        if not is_run and is_occupied(self.path, ignoring=(".lock", ".run.json.partial")):
            raise InputError(f"{self.path} exists and is not a run; choose another out")
        self.latest = next(reversed(saved_steps(self.path)), None)
        with naming(self.latest or self.path):
            self.progress = Progress(**read_json(self.latest / "progress.json")) if self.latest else Progress()
        self._staged = self.path / "checkpoints" / ".optimiser.partial"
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
        if self.previous is None:
            return
        tokens, hashed = self.previous["data"]
        found = digest(tokens)
        if list(found) != [tokens, hashed]:
            how = f"it had {tokens} tokens, now {found[0]}" if found[0] != tokens else "its content differs"
            other = "" if tokens else ", or the weights of a frozen model do"
            was = self.previous["options"]["data"]
            raise InputError(f"cannot resume {self.path}: the data has changed from {was}: {how}{other}")

    @contextmanager
    def claim(self, digest: Digest) -> Iterator[None]:
        """Lock the folder, record the options, and forget what happened after the latest checkpoint."""
        with locked(self.path), ExitStack() as cleanup:
            # Preparing the data can take long enough for another run to come and go.
            if RunFolder(self.options).latest != self.latest:
                raise InputError(f"another process has just trained in {self.path}")
            record = {"format_version": FORMAT_VERSION, "options": self.record, "data": digest(None)}
            write_json(self.path / "run.json", record)
            for leftover in (*self.path.glob(".*.partial"), *self.path.glob("*/.*.partial")):
                remove(leftover)
            with self.metrics.open("ab+") as file:
                file.seek(0)
                file.truncate(sum(len(file.readline()) for _ in range(self.progress.step)))
            cleanup.callback(remove, self._staged)
            yield

    @property
    def fallback(self) -> str:
        """For a message about a run that cannot go on."""
        saved = saved_steps(self.path)
        return f"The last good checkpoint is {saved[-1]}" if saved else "No checkpoint has been saved yet"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # safetensors and tokenizers have errors of their own for a full disk
            if not isinstance(error, OSError) and "os error" not in str(error):
                raise
            raise InputError(
                f"cannot write to {self.path} at step {self.progress.step}: {error}. {self.fallback}"
            ) from error

    def log(self, metrics: dict[str, Any]) -> None:
        with self._writing(), self.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def save_best(self, product: Product) -> None:
        """Only the trained weights differ from one best to the next, so replacing that file is enough."""
        with self._writing():
            if not (best := self.path / "best").exists():
                with atomic(best) as scratch:
                    product.write(scratch, self._earlier())
            product.write_trained(best, {"step": str(self.progress.step)})

    def stage(self, optimiser_state: dict[str, Tensor], shard: int = 0, shards: int = 1) -> None:
        """Write the optimiser's state, or one process's rows of it, for the next `save` to take."""
        name = f"optimiser-{shard + 1:05d}-of-{shards:05d}" if shards > 1 else "optimiser"
        with self._writing():
            write_weights(self._staged, optimiser_state, name=f"{name}.safetensors")

    def save(self, product: Product) -> None:
        with self._writing(), atomic(self.path / "checkpoints" / f"step-{self.progress.step:06d}") as scratch:
            self._staged.rename(scratch)
            product.write(scratch, self._earlier())
            (scratch / "progress.json").write_text(json.dumps(asdict(self.progress)) + "\n")
        for old in saved_steps(self.path)[: -self.options.keep_checkpoints]:
            remove(old.rename(old.with_name(f".{old.name}.partial")))  # half of one must not look like a checkpoint

    def _earlier(self) -> Path:
        return [self.path / "best", *saved_steps(self.path)][-1]

    def optimiser_state(self) -> Callable[[str], Tensor]:
        """Reads a tensor of the latest checkpoint's, whole, however many processes saved it."""
        folder = self.latest
        assert folder is not None
        first = next(folder.glob("optimiser-*-of-*.safetensors"), None)
        count = int(first.stem.split("-")[-1]) if first else 0
        files = [folder / f"optimiser-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)]
        files = files or [folder / "optimiser.safetensors"]
        with at(folder):
            names = set.intersection(*(set(tensor_names(file)) for file in files))

        def read(name: str) -> Tensor:
            with at(folder):
                if name not in names:
                    raise InputError(f"{files[0].name} has no {name}")
                parts = [read_tensor(file, name) for file in files]
            return torch.cat(parts) if len(parts) > 1 and parts[0].ndim else parts[0]

        return read

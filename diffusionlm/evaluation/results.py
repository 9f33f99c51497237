"""An evaluation's work and its record: shared out among processes, and kept as it is done so that it resumes."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from diffusionlm.errors import InputError
from diffusionlm.evaluation.metric import Metric
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.files import atomic, is_occupied, locked, read_json, write_json
from diffusionlm.journal import Journal
from diffusionlm.model.transformer import Transformer
from diffusionlm.model.weights import fingerprint
from diffusionlm.options import differences, record_of

Item = TypeVar("Item")
# Work is looked up by its content, so these may differ when an evaluation resumes.
_FREE = {"out", "limit", "batch_size", "device", "attention", "cache_dir", "code_seconds", "code_megabytes"}
_LIBRARIES = ("diffusionlm", "torch", "transformers", "datasets", "lm_eval", "math-verify", "sacrebleu")


class Results:
    """Every process makes the same calls, and gets the same values. Only the first writes."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        """Each row's output."""
        self.notes: dict[str, Any] = {}
        self._out: Path | None = None
        self._journal: Journal | None = None
        self._known: dict[str, Any] = {}
        self._rank, self._processes = 0, int(os.environ.get("WORLD_SIZE", "1"))
        if self._processes > 1:
            from accelerate import PartialState

            self._rank = PartialState(cpu=not torch.cuda.is_available()).process_index  # it also picks this one's GPU

    @contextlib.contextmanager
    def kept(self, options: EvalOptions) -> Iterator[None]:
        """Claim the folder `out`, if there is one."""
        self._settings = record_of(options)
        if options.out is None or self._rank:
            yield
            return
        out = self._out = Path(options.out).expanduser()
        if is_occupied(out, ignoring=(".lock", ".settings.json.partial")) and not (out / "settings.json").exists():
            raise InputError(f"{out} exists and is not an evaluation; choose another out")
        with locked(out):
            self._journal = Journal(out / "progress.jsonl")
            self._known = dict(self._journal.records)
            started = self._known or (out / "results.json").exists()
            self._before = read_json(out / "settings.json") if started else {}
            self.depends_on({})
            yield

    def depends_on(self, things: dict[str, Transformer | Any]) -> None:
        """Record models by their weights, since the latest in a run folder changes, and other things as they are."""
        if self._out is None:
            return
        for name, thing in things.items():
            self._settings[name] = (
                f"{fingerprint(thing)[:16]} in {thing.norm.dtype}" if isinstance(thing, Transformer) else thing
            )
        if changed := differences(self._before, self._settings, _FREE):
            raise InputError(f"{self._out} holds an evaluation with other settings: {changed}. Choose another out")
        write_json(self._out / "settings.json", self._before | self._settings)

    def map(
        self,
        kind: Any,
        items: Sequence[Item],
        work: Callable[[list[Item]], Sequence[Any]],
        chunk: int,
        keep: bool = True,
    ) -> list[Any]:
        """`work`'s value for each item, from calls on `chunk` at a time. Kind, items and values are JSON."""
        keys = [hashlib.sha256(json.dumps([kind, item]).encode()).hexdigest()[:32] for item in items]
        values = dict(self._gather([(key, self._known[key]) for key in keys if key in self._known]))
        waiting = [*{key: item for key, item in zip(keys, items, strict=True) if key not in values}.items()]
        size, console = chunk * self._processes, Console(stderr=True)
        quiet = bool(self._rank) or len(waiting) <= size or not sys.stderr.isatty()
        for start in track(range(0, len(waiting), size), "", console=console, transient=True, disable=quiet):
            part = waiting[start : start + size]
            mine = part[self._rank * len(part) // self._processes : (self._rank + 1) * len(part) // self._processes]
            done = work([item for _, item in mine]) if mine else []
            found = self._gather([(key, value) for (key, _), value in zip(mine, done, strict=True)])
            values.update(found)
            if self._journal and keep:
                self._journal.extend(found)
        return [values[key] for key in keys]

    def write(self, metrics: Sequence[Metric]) -> None:
        if self._out is None:
            return
        with atomic(self._out / "rows.jsonl") as scratch, scratch.open("w") as file:
            file.writelines(json.dumps(row, default=_plain) + "\n" for row in self.rows)
        versions = {"python": sys.version.split()[0]}
        for name in _LIBRARIES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(name)
        record = {"metrics": [*map(asdict, metrics)], "settings": self._settings, "versions": versions}
        write_json(self._out / "results.json", record | self.notes)

    def _gather(self, mine: list[Any]) -> list[Any]:
        if self._processes == 1:
            return mine
        from accelerate.utils import gather_object

        return gather_object(mine)

    @property
    def is_main(self) -> bool:
        return self._rank == 0


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)

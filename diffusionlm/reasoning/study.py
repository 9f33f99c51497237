"""Running a study's trials side by side, and keeping each result as it comes, so that a study resumes."""

import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import asdict, replace
from pathlib import Path

import loky
import torch
from filelock import FileLock, Timeout

from diffusionlm.errors import InputError
from diffusionlm.files import is_occupied
from diffusionlm.options import called_with
from diffusionlm.reasoning.arms import ARMS
from diffusionlm.reasoning.gradients import estimator, measure_estimator
from diffusionlm.reasoning.options import StudyOptions
from diffusionlm.reasoning.trial import Condition, Record, Trial, run_trial
from diffusionlm.reasoning.tuning import tune
from diffusionlm_kernels.hardware import keep_freed_memory

log = logging.getLogger(__name__)


class Ledger:
    """A file with a line for each finished trial."""

    def __init__(self, path: Path) -> None:
        self.path, self.records = path, list[Record]()
        *lines, self._unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
        for number, line in enumerate([*lines, self._unfinished], 1):
            try:
                self.records += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                if number <= len(lines):
                    raise InputError(f"{path}, line {number} is damaged; delete it to run that again") from error
                os.truncate(path, path.stat().st_size - len(line))  # a write was cut short
                self._unfinished = b""

    def find(self, trial: Trial) -> Record | None:
        record = next((r for r in self.records if trial.identity.items() <= r.items()), None)
        if record and (record["budget"], record["settings"]) != (trial.budget, asdict(trial.arm)):
            raise InputError(f"{self.path} has {trial.name} with other trajectories or settings; choose another out")
        return record

    def add(self, trial: Trial, record: Record) -> None:
        self.records.append(record := record | {"budget": trial.budget, "settings": asdict(trial.arm)})
        with self.path.open("a") as file:
            file.write("\n" * bool(self._unfinished) + json.dumps(record) + "\n")
        self._unfinished = b""


@called_with(StudyOptions)
def study(options: StudyOptions) -> list[Record]:
    """Run a study with the fields of `StudyOptions` as keywords, write its report, and return its results."""
    from diffusionlm.reasoning.report import write_report

    out = Path(options.out).expanduser()
    if is_occupied(out, ignoring=(".lock",)) and not any((out / f).exists() for f in ("results.jsonl", "tuning.jsonl")):
        raise InputError(f"{out} exists and is not a study; choose another out")
    try:
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"another process is running a study in {out}") from error
    with lock:
        results, tuning = Ledger(out / "results.jsonl"), Ledger(out / "tuning.jsonl")
        _run(options, results, tuning)
        write_report(results.records, out)
    log.info("The report is %s", out / "report.md")
    return [record for trial in _trials(options, tuning) if (record := results.find(trial))]


def _trials(options: StudyOptions, tuning: Ledger) -> Iterator[Trial]:
    """For each arm, its next trial of tuning or, once there is none, all of its seeds."""
    scene = options.scene if options.name == "driving" else None
    condition = Condition(options.name, options.attention, scene, options.halting)
    for name in options.arm_names:
        arm = estimator(name) if options.name == "gradients" else ARMS[options.name][name]
        first = Trial(condition, name, arm, 0, options.budget)
        tuned = tune(first, options.trials, tuning.find)
        yield from (
            [tuned] if isinstance(tuned, Trial) else [replace(first, arm=tuned, seed=s) for s in range(options.seeds)]
        )


def _run(options: StudyOptions, results: Ledger, tuning: Ledger) -> None:
    work = measure_estimator if options.name == "gradients" else run_trial
    processes, running = options.processes or torch.get_num_threads(), dict[futures.Future[Record], Trial]()
    # Unlike the standard library's, loky's workers do not run the user's script again.
    with loky.ProcessPoolExecutor(processes, initializer=_start_worker, initargs=(os.getpid(),)) as pool:
        while True:
            waiting = [t for t in _trials(options, tuning) if t not in running.values() and not results.find(t)]
            waiting.sort(key=lambda trial: (not trial.cutoff, trial.seed))
            running |= {pool.submit(work, trial): trial for trial in waiting[: processes - len(running)]}
            if not running:
                return
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                trial, record = running.pop(future), future.result()
                (tuning if trial.cutoff else results).add(trial, record)
                summary = "{arm}, seed {seed}: {score:.3f} after {trajectories:,} trajectories, {seconds:.0f} s"
                log.info("%s%s", "Tuning " * bool(trial.cutoff), summary.format(**record))


def _start_worker(parent: int) -> None:
    """One thread, so that a result does not depend on the number of cores; and never outlive the study."""

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    torch.set_num_threads(1)
    keep_freed_memory()

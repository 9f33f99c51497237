"""Running a study's trials side by side, and keeping each result as it comes, so that a study resumes."""

import logging
from collections.abc import Iterator
from concurrent import futures
from dataclasses import asdict, replace
from pathlib import Path

import torch

from diffusionlm.errors import InputError
from diffusionlm.files import is_occupied, locked
from diffusionlm.journal import Journal
from diffusionlm.options import called_with
from diffusionlm.reasoning.arms import ARMS
from diffusionlm.reasoning.gradients import estimator, measure_estimator
from diffusionlm.reasoning.options import StudyOptions
from diffusionlm.reasoning.trial import Condition, Record, Trial, run_trial
from diffusionlm.reasoning.tuning import tune
from diffusionlm.reasoning.workers import workers

log = logging.getLogger(__name__)


class Ledger(Journal):
    """A line for each finished trial."""

    def find(self, trial: Trial) -> Record | None:
        record = next((r for r in self.records if trial.identity.items() <= r.items()), None)
        if record and (record["budget"], record["settings"]) != (trial.budget, asdict(trial.arm)):
            raise InputError(f"{self.path} has {trial.name} with other trajectories or settings; choose another out")
        return record

    def add(self, trial: Trial, record: Record) -> None:
        self.extend([record | {"budget": trial.budget, "settings": asdict(trial.arm)}])


@called_with(StudyOptions)
def study(options: StudyOptions) -> list[Record]:
    """Run a study with the fields of `StudyOptions` as keywords, write its report, and return its results."""
    from diffusionlm.reasoning.report import write_report

    out = Path(options.out).expanduser()
    if is_occupied(out, ignoring=(".lock",)) and not any((out / f).exists() for f in ("results.jsonl", "tuning.jsonl")):
        raise InputError(f"{out} exists and is not a study; choose another out")
    with locked(out):
        results, tuning = Ledger(out / "results.jsonl"), Ledger(out / "tuning.jsonl")
        if any((record["study"] == "search") != (options.name == "search") for record in results.records):
            raise InputError(f"{out} holds another kind of study; search needs a folder of its own")
        if options.name == "search":
            from diffusionlm.reasoning.search_study import study_search

            return study_search(options, out, results)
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
    with workers(processes) as pool:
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

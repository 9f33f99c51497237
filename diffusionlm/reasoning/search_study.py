"""Accuracy against compute for every method of search, beside a model of four times the size that does not search."""

import contextlib
import io
import json
import logging
import math
import time
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from diffusionlm.errors import InputError
from diffusionlm.evaluation.evaluate import evaluate
from diffusionlm.files import atomic, read_json, write_json
from diffusionlm.journal import Journal
from diffusionlm.model.checkpoint import saved_steps
from diffusionlm.model.config import PRESETS
from diffusionlm.reasoning.options import StudyOptions
from diffusionlm.reasoning.trial import Record
from diffusionlm.reasoning.workers import workers
from diffusionlm.tasks.registry import generated_rows
from diffusionlm.training.trainer import train

log = logging.getLogger(__name__)

FAMILIES = ("ar", "block")
BASELINES = ("greedy", "sample", "large_greedy", "large_sample")
ENOUGH = 0.35
"""A model's training stops once this share of its samples is right on validation, which leaves search room to help."""
_SMALL = PRESETS["micro"]
_LARGE = replace(_SMALL, width=2 * _SMALL.width, mlp_width=2 * _SMALL.mlp_width)
_TRAINING = {"dtype": "float32", "optimiser": "muon", "batch_size": 64, "resume": True, "validation_size": 32}


@dataclass(frozen=True)
class Bench:
    """One family's models, in the study's folder."""

    out: Path
    family: str
    task: str
    updates: int
    new_tokens: int
    seq_len: int

    def run(self, name: str) -> Path:
        return self.out / self.family / name

    def train_models(self) -> None:
        """Each run resumes. The large model reads the same examples as the small one."""
        if (done := self.run("trained.json")).exists():
            return
        shared: dict[str, Any] = _TRAINING | {"data": self.out / "train.jsonl", "eval_every": self.updates}
        fresh: dict[str, Any] = shared | {"family": self.family, "seq_len": self.seq_len, "decay_share": 0}
        fresh |= {"block_size": 8} if self.family == "block" else {}
        rounds: dict[str, Any] = shared | {
            "model": self.run("model"),
            "task": self.task,
            "max_new_tokens": self.new_tokens,
        }
        rounds |= {"sample_batch_size": 256, "round_steps": (third := math.ceil(self.updates / 3))}
        with contextlib.redirect_stderr(io.StringIO()):  # the progress bars of several processes
            saved = saved_steps(self.run("model"))
            steps = int(saved[-1].name.split("-")[-1]) if saved else min(100, self.updates)
            while True:
                train(model=_SMALL, out=self.run("model"), steps=steps, **fresh)
                if steps == self.updates or self.measure("sample", 1, 400, "validation")["accuracy"] >= ENOUGH:
                    break
                steps = min(self.updates, steps + steps // 16)
            train(model=_LARGE, out=self.run("large"), steps=steps, **fresh)
            labelling: dict[str, Any] = {
                "group_size": 4,
                "continuations": 1,
                "nll_weight": 20,
                "round_prompts": 4 * third,
            }
            train(objective="prm", out=self.run("verifier"), steps=self.updates, lr=4e-3, **labelling, **rounds)
            train(objective="revise", out=self.run("reviser"), steps=third, lr=2e-3, round_prompts=3 * third, **rounds)
        write_json(done, {"steps": steps})

    def settings(self, arm: str, budget: int) -> dict[str, Any] | None:
        """An arm's options for `evaluate`, or None where it does not apply or would repeat another."""
        if arm in BASELINES:
            model, temperature = self.run("large" if "large" in arm else "model"), float("sample" in arm)
            return {"model": model, "search": "majority", "budget": 1, "temperature": temperature}
        if arm == "coverage":
            return {"pass_at": [budget], "temperature": 1.0}
        method, chains = arm.removeprefix("block_").removesuffix("_split"), round(math.sqrt(budget))
        if self.family == "ar" and (arm == "block_beam" or method == "remask"):
            return None
        if (budget == 1 and arm != "revise") or (arm.endswith("_split") and chains == 1):
            return None
        settings: dict[str, Any] = {"search": method, "budget": budget}
        settings |= {"verifier": self.run("verifier")} if method != "majority" else {}
        settings |= {"reviser": self.run("reviser")} if method in ("revise", "optimal") else {}
        settings |= {"chains": chains} if arm.endswith("_split") else {}
        settings |= {"step": "block"} if arm == "block_beam" else {}
        planning = {"validation_data": self.out / "validation.jsonl", "plan": self.run(f"plan-{budget}.json")}
        return settings | (planning if method == "optimal" else {})

    def measure(self, arm: str, budget: int, problems: int, split: str = "test") -> Record:
        start, data = time.perf_counter(), self.out / f"{split}.jsonl"
        options: dict[str, Any] = {"model": self.run("model"), "task": self.task, "data": data, "limit": problems}
        options |= {"dtype": "float32", "device": "cpu", "batch_size": 256, "max_new_tokens": self.new_tokens}
        metrics = evaluate(**options | (self.settings(arm, budget) or {}))
        score = metrics[-1 if arm == "coverage" else 0]
        found = {m.metric: m.value for m in metrics if arm != "coverage"} | {
            "accuracy": score.value,
            "stderr": score.stderr,
        }
        identity = {"study": "search", "family": self.family, "arm": arm, "budget": budget, "problems": problems}
        return identity | found | {"count": score.count, "seconds": time.perf_counter() - start}


def study_search(options: StudyOptions, out: Path, results: Journal) -> list[Record]:
    from diffusionlm.reasoning.search_report import write_search_report

    results.extend([])  # marks the folder as a study's
    benches = _benches(options, out)
    wanted = [(bench, arm, 1) for bench in benches for arm in BASELINES]
    for budget in sorted(set(options.budgets)):
        arms = ["coverage", *options.arm_names]
        wanted += [(bench, arm, budget) for bench in benches for arm in arms if bench.settings(arm, budget)]

    def find(bench: Bench, arm: str, budget: int) -> Record | None:
        identity = {"family": bench.family, "arm": arm, "budget": budget, "problems": options.problems}
        return next((record for record in results.records if identity.items() <= record.items()), None)

    with workers(options.processes or torch.get_num_threads()) as pool:
        log.info("Training the models, verifiers and revisers")
        training: dict[futures.Future[Any], Bench] = {pool.submit(bench.train_models): bench for bench in benches}
        running = set(training)
        try:
            while running:
                done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                for future in done:
                    if (record := future.result()) is None:
                        jobs = [job for job in wanted if job[0] == training[future] and not find(*job)]
                        running |= {pool.submit(b.measure, arm, budget, options.problems) for b, arm, budget in jobs}
                    else:
                        results.extend([record])
                        log.info("{family}, {arm}, budget {budget}: {accuracy:.3f}, {seconds:.0f} s".format(**record))
        finally:
            for future in running:
                future.cancel()
    steps = {bench.family: read_json(bench.run("trained.json"))["steps"] for bench in benches}
    write_search_report([r for r in results.records if r["problems"] == options.problems], options.data, steps, out)
    log.info("The report is %s", out / "report.md")
    return [record for job in wanted if (record := find(*job))]


def _benches(options: StudyOptions, out: Path) -> list[Bench]:
    """Writes the three splits, which are disjoint."""
    task, _, description = options.data.partition(":")
    settings, path = {"data": options.data, "updates": options.updates}, out / "settings.json"
    if path.exists() and read_json(path) != settings:
        raise InputError(f"{out} has models for other data or updates, {read_json(path)}; choose another out")
    longest = {"prompt": 0, "completion": 0}
    for split, count in ("train", min(20_000, 64 * options.updates)), ("validation", 400), ("test", options.problems):
        rows = generated_rows(task, f"{description},{split},rows={count}", split)
        with atomic(out / f"{split}.jsonl") as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if split == "train":  # no text has more tokens than characters
            longest = {name: max(len(row[name]) for row in rows) for name in longest}
    write_json(path, settings)
    new_tokens = longest["completion"] + 4
    seq_len = math.ceil((longest["prompt"] + 4 * new_tokens + 96) / 8) * 8  # room for attempts, or a critique
    return [Bench(out, family, task, options.updates, new_tokens, seq_len) for family in FAMILIES]

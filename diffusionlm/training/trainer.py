"""The one training loop, for one process or many."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers
from accelerate.utils import gather_object
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.loading import choose_dtype
from diffusionlm.objectives.base import Product
from diffusionlm.options import called_with
from diffusionlm.training.optimiser import Optimiser, local, peak_lr, whole
from diffusionlm.training.options import TrainOptions
from diffusionlm.training.pairings import check_objective
from diffusionlm.training.post_training import preferences, rounds
from diffusionlm.training.run_folder import RunFolder
from diffusionlm.training.setup import Setup, drafting, likelihood, thinking
from diffusionlm.training.signals import Signals
from diffusionlm.training.starting import configure, starting_model
from diffusionlm_kernels.hardware import keep_freed_memory

log = logging.getLogger(__name__)


@called_with(TrainOptions)
def train(options: TrainOptions) -> Path:
    """Train with the fields of `TrainOptions` as keywords, and return the run folder."""
    Trainer(options).run()
    return Path(options.out)


class Trainer:
    def __init__(self, options: TrainOptions) -> None:
        self.options = options
        check_objective(options)
        self.folder = RunFolder(options)
        self.accelerator = accelerator = _accelerator(options)
        self.dtype = choose_dtype(options.dtype, accelerator.device)
        sources = [Source(name, options) for name in options.data_names]  # a typo fails before a model is loaded
        start = partial(starting_model, options, sources, self.folder.latest, self.dtype)
        if sharded := os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and accelerator.num_processes > 1:
            from diffusionlm.training import sharding  # it takes a second to import

            sharding.check_shardable(options)
            self.model = sharding.built_once(start, accelerator.is_main_process)
        else:
            self.model = start()
            self.model.transformer.to(accelerator.device)
        transformer = self.model.transformer
        configure(transformer, replace(options, compile=False) if options.objective == "draft" else options)
        if not sharded:
            transformer.attention_backend(self.dtype, gradients=True)
        builders = {"nll": likelihood, "draft": drafting, "dpo": preferences, "rollout": thinking}
        build, self.shards = builders.get(options.objective_name, rounds), None
        setup = Setup(options, self.model, sources, self.folder.latest, self.dtype, accelerator.device, self.spread)
        self.objective, self.digest = build(setup)
        self.folder.check_data(self.digest)
        keep_freed_memory()
        if sharded:
            self.shards = sharding.Shards(self.objective, accelerator.device)
        self.optimiser = Optimiser(self.objective, options, peak_lr(options, transformer.config.width))
        if self.folder.latest:
            self.optimiser.restore(self.folder.optimiser_state())
            self.objective.restore(self.folder.progress.objective)
        replicated = accelerator.num_processes > 1 and not sharded
        self.wrapped = accelerator.prepare_model(self.objective) if replicated else self.objective

    def spread(self, function: Callable[[Sequence[Any]], Sequence[Any]], items: Sequence[Any]) -> list[Any]:
        """Shares may be uneven or empty: no item is repeated to even them out."""
        with self.shards.gathered() if self.shards and items else contextlib.nullcontext(), self._autocast():
            mine = function(_share(items, self.accelerator.process_index, self.accelerator.num_processes))
        return gather_object(list(mine))

    def run(self) -> None:
        options, accelerator, progress = self.options, self.accelerator, self.folder.progress
        accelerator.wait_for_everyone()  # every process has read the folder before the main one writes to it
        with contextlib.ExitStack() as stack:
            if accelerator.is_main_process:
                stack.enter_context(self.folder.claim(self.digest))
                self._announce()
            accelerator.init_trackers(self.folder.path.name, {k: str(v) for k, v in self.folder.record.items()})
            stack.callback(lambda: [tracker.finish() for tracker in accelerator.trackers])
            bar = stack.enter_context(_progress_bar(accelerator.is_main_process))
            task = bar.add_task("", total=options.steps, completed=progress.step)
            signals = stack.enter_context(Signals(alone=accelerator.num_processes == 1))
            accelerator.wait_for_everyone()  # the main one has tidied the folder before the others write to it
            for step in range(progress.step + 1, options.steps + 1):
                metrics = self.update(step)
                progress.step, progress.objective = step, self.objective.saved_state
                stopping = self._anywhere(bool(signals.received))
                self._record(metrics, stopping)
                if stopping:
                    accelerator.wait_for_everyone()  # a launcher kills the others when one process leaves
                    log.info("Stopped after saving step %d. Pass --resume to go on", step)
                    signals.leave()
                rate = metrics["tokens_per_second"]
                bar.update(task, advance=1, description=f"loss {metrics['loss']:.3f}, {rate:,.0f} tokens/s")
        accelerator.wait_for_everyone()

    def update(self, step: int) -> dict[str, Any]:
        accelerator, passes, start = self.accelerator, self.options.accumulation, time.perf_counter()
        batch = self.objective.batch(step)
        mine = _share(batch.items, accelerator.process_index, accelerator.num_processes)
        total = torch.zeros((), device=accelerator.device)
        for index in range(passes):
            local_only = index < passes - 1 and self.wrapped is not self.objective  # only DDP can put off its sum
            with accelerator.no_sync(self.wrapped) if local_only else contextlib.nullcontext():
                with self._autocast():
                    loss = self.wrapped(_share(mine, index, passes)) / batch.count
                (loss * accelerator.num_processes).backward()  # DDP averages, and the shares must add up
            total += loss.detach()
        gradients = [p.grad for p in self.objective.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        loss, grad_norm = accelerator.reduce(total, "sum").item(), whole(norm).item()
        if not math.isfinite(loss + grad_norm):
            raise InputError(
                f"the loss or its gradient is not finite at step {step}; try a lower lr. {self.folder.fallback}"
            )
        if 0 < self.options.max_grad_norm < grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.objective.parameters(), self.options.max_grad_norm, norm)
        if batch.restart:
            self.optimiser.restart()
        self.optimiser.step(step)
        rate = batch.tokens / (time.perf_counter() - start)
        metrics = {"step": step, "loss": loss, "lr": self.optimiser.lr(step), "tokens_per_second": rate}
        return {**metrics, "grad_norm": grad_norm, **batch.metrics, **self.objective.after_update()}

    def _record(self, metrics: dict[str, Any], stopping: bool) -> None:
        """Validate, log and save, in that order, so that a checkpoint never gets ahead of the metrics."""
        options, progress, accelerator = self.options, self.folder.progress, self.accelerator
        step, last, main = progress.step, progress.step == options.steps, accelerator.is_main_process
        saving, validating = last or stopping or step % options.save_every == 0, last or step % options.eval_every == 0
        if saving or validating:
            weights = self.optimiser.parameters.values()
            if self._anywhere(not all(local(weight.detach()).isfinite().all() for weight in weights)):
                raise InputError(
                    f"the weights are not finite after step {step}; try a lower lr. {self.folder.fallback}"
                )
        if saving and self.shards:
            self.folder.stage(self.optimiser.state(), accelerator.process_index, accelerator.num_processes)
            accelerator.wait_for_everyone()
        elif saving and main:
            self.folder.stage(self.optimiser.state())
        with self.optimiser.averaged() if saving or validating else contextlib.nullcontext():
            best = validating and self._validate(metrics)
            product = self._product() if best or saving else None
            if main:
                if product and best:
                    self.folder.save_best(product)
                self.folder.log(metrics)
                accelerator.log(metrics, step=step)
                if product and saving:
                    self.folder.save(product)

    def _validate(self, metrics: dict[str, Any]) -> bool:
        """Adds to the metrics, and says whether these weights are the best so far."""
        if (loss := self.objective.validation_loss()) is None:
            return False
        scores, progress = self.objective.validation_scores(), self.folder.progress
        metrics |= (measured := {"validation_loss": loss} | scores)
        summary = ", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in measured.items())
        log.info("Step %d of %d: %s", progress.step, self.options.steps, summary)
        badness = -next(iter(scores.values())) if scores else loss
        if best := badness <= (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_loss = badness
        return best

    def _anywhere(self, condition: bool) -> bool:
        """Whether it holds on any process."""
        return bool(self.accelerator.reduce(torch.tensor(int(condition), device=self.accelerator.device), "sum"))

    def _product(self) -> Product:
        model = self.shards.collected(self.model) if self.shards else self.model
        return self.objective.product() or model.checkpoint()

    def _autocast(self) -> torch.autocast:
        # Ours, not accelerate's, whose precision is fixed for the life of the process. Its cache of cast weights
        # would hand those from a pass without gradients to the next pass, which needs them.
        enabled = self.dtype is torch.bfloat16
        return torch.autocast(self.accelerator.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def _announce(self) -> None:
        options = self.options
        log.info(
            "Training %s (%.1fM parameters, %s, %d x %s%s) from step %d to %d: %d examples, %d held out",
            self.model.family.name + ("" if options.objective_name == "nll" else f" by {options.objective}"),
            sum(p.numel() for p in self.optimiser.parameters.values()) / 1e6,
            str(self.dtype).removeprefix("torch."),
            self.accelerator.num_processes,
            self.accelerator.device.type,
            ", sharded" * bool(self.shards),
            self.folder.progress.step,
            options.steps,
            len(self.objective.data.train),
            len(self.objective.data.validation),
        )


def _accelerator(options: TrainOptions) -> Accelerator:
    trackers = [options.log_with] if isinstance(options.log_with, str) else list(options.log_with)
    if missing := set(trackers) - {str(tracker) for tracker in get_available_trackers()}:
        raise InputError(f"log_with: {', '.join(sorted(missing))} is not a tracker, or is not installed")
    # Without cpu=True, CPU processes that were launched together each believe that they are alone.
    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision="no",
        log_with=trackers or None,
        project_dir=str(options.out),
    )
    if accelerator.distributed_type.value not in ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP"):
        raise InputError(f"{accelerator.distributed_type.value} is not supported; launch with DDP or FSDP")
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") not in ("no", "bf16"):
        raise InputError("only bfloat16 mixed precision is supported; drop --mixed_precision and use --dtype")
    if options.batch_size < accelerator.num_processes * options.accumulation:
        raise InputError(
            f"batch_size ({options.batch_size}) is global, and must be at least "
            f"processes ({accelerator.num_processes}) x accumulation ({options.accumulation})"
        )
    return accelerator


def _share(items: Sequence[Any], index: int, count: int) -> Sequence[Any]:
    return items[index * len(items) // count : (index + 1) * len(items) // count]


def _progress_bar(shown: bool) -> Progress:
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    return Progress(
        *columns, console=Console(stderr=True), disable=not shown, refresh_per_second=2, redirect_stdout=False
    )

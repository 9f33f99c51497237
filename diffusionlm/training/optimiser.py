"""AdamW or Muon, with the learning-rate schedule and an optional moving average, as plain tensors for a checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from diffusionlm.training.options import TrainOptions


def peak_lr(options: TrainOptions, width: int) -> float:
    name = options.objective_name
    scale = (
        0.25 if options.preset or name == "draft" else 0.025 if name in ("nll", "prm", "revise", "rollout") else 0.0025
    )
    return options.lr or scale * (10 if options.lora_rank else 1) / width


class Optimiser:
    def __init__(self, module: nn.Module, options: TrainOptions, peak_lr: float) -> None:
        self.options, self.peak_lr = options, peak_lr
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        by_muon = {
            n for n, p in self.parameters.items() if options.optimiser == "muon" and ".layers." in n and p.ndim > 1
        }
        weights = [p for name, p in self.parameters.items() if name not in by_muon]
        groups = [
            {"params": [p for p in weights if p.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [p for p in weights if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.rules: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, betas=options.betas, fused=True)]
        if by_muon:  # its updates are scaled to the size of AdamW's, so one rate serves both
            matrices = [p for name, p in self.parameters.items() if name in by_muon]
            self.rules.append(
                torch.optim.Muon(matrices, weight_decay=options.weight_decay, adjust_lr_fn="match_rms_adamw")
            )
        self._rule = {p: rule for rule in self.rules for group in rule.param_groups for p in group["params"]}
        kept = {name: p for name, p in self.parameters.items() if name.startswith(("transformer.", "drafter."))}
        self.average = {name: p.detach().clone() for name, p in kept.items() if options.ema}
        self._unsaved = [name for name in self.parameters if name in self.average or name not in kept]
        """The weights that a checkpoint holds averaged, or not at all, as with a value head."""

    def lr(self, step: int) -> float:
        """Warm up, hold, then decay. Only the decay depends on the run's length, so a run extends well."""
        warmup, steps = self.options.warmup_steps, self.options.steps
        if step <= warmup:
            return self.peak_lr * step / warmup
        return self.peak_lr * min(1, (steps - step + 1) / max(1, self.options.decay_share * (steps - warmup)))

    @torch.no_grad()
    def step(self, step: int) -> None:
        for rule in self.rules:
            for group in rule.param_groups:
                group["lr"] = self.lr(step)
            rule.step()
            rule.zero_grad()
        if decay := self.options.ema:
            # Adam's bias correction: the initial weights have no share in the average.
            share = (1 - decay) / (1 - decay**step)
            for name, average in self.average.items():
                average.lerp_(self.parameters[name], share)

    def restart(self) -> None:
        for rule in self.rules:
            rule.state.clear()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the moving average, if there is one, in place of the weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self.average.items():
            live = self.parameters[name].clone()
            self.parameters[name].copy_(average)
            average.copy_(live)

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint's weights, which are the averaged ones, leave out. Of a sharded tensor, this one's rows."""
        state = {f"{key}/{name}": x for name, p in self.parameters.items() for key, x in self._rule[p].state[p].items()}
        state |= {f"live/{name}": self.parameters[name].detach() for name in self._unsaved}
        return {name: local(x) for name, x in state.items()}

    @torch.no_grad()
    def restore(self, read: Callable[[str], Tensor]) -> None:
        """Call it when the module holds the checkpoint's weights. `read` gives each tensor of `state`, whole."""
        for name, p in self.parameters.items():
            adam = self._rule[p] is self.rules[0]
            state = {
                key: _like(p, read(f"{key}/{name}"))
                for key in (["exp_avg", "exp_avg_sq"] if adam else ["momentum_buffer"])
            }
            self._rule[p].state[p] = state | ({"step": read(f"step/{name}").to(p.device, copy=True)} if adam else {})
            if name in self._unsaved:
                p.copy_(_like(p, read(f"live/{name}")))


def local(x: Any) -> Tensor:
    return x.to_local() if hasattr(x, "to_local") else x


def whole(x: Any) -> Tensor:
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def _like(weight: Any, x: Tensor) -> Tensor:
    """A copy that is placed, and sharded, as the weight is."""
    if not hasattr(weight, "device_mesh"):
        return x.to(weight.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(x, weight.device_mesh, weight.placements, src_data_rank=None).clone()

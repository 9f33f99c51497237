"""AdamW with its learning-rate schedule and an optional moving average, as plain tensors for a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from diffusionlm.training.options import TrainOptions


class Optimiser:
    def __init__(self, module: nn.Module, options: TrainOptions, peak_lr: float) -> None:
        self.options, self.peak_lr = options, peak_lr
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        weights = list(self.parameters.values())
        groups = [
            {"params": [p for p in weights if p.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [p for p in weights if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, betas=options.betas, fused=True)
        self.average = {name: p.detach().clone() for name, p in self.parameters.items() if options.ema}

    def lr(self, step: int) -> float:
        """Warm up, hold, then decay. Only the decay depends on the run's length, so a run extends well."""
        warmup, steps = self.options.warmup_steps, self.options.steps
        if step <= warmup:
            return self.peak_lr * step / warmup
        return self.peak_lr * min(1, (steps - step + 1) / max(1, self.options.decay_share * (steps - warmup)))

    @torch.no_grad()
    def step(self, step: int) -> None:
        for group in self.adam.param_groups:
            group["lr"] = self.lr(step)
        self.adam.step()
        self.adam.zero_grad()
        if decay := self.options.ema:
            # Adam's bias correction: the initial weights have no share in the average.
            share = (1 - decay) / (1 - decay**step)
            for name, average in self.average.items():
                average.lerp_(self.parameters[name], share)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the moving average, if there is one, in place of the weights."""
        live = {name: self.parameters[name].data for name in self.average}
        try:
            for name, average in self.average.items():
                self.parameters[name].data = average
            yield
        finally:
            for name, weight in live.items():
                self.parameters[name].data = weight

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint's weights, which are the averaged ones, leave out."""
        state = {f"{key}/{name}": x for name, p in self.parameters.items() for key, x in self.adam.state[p].items()}
        return state | {f"live/{name}": self.parameters[name].detach() for name in self.average}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        """Call it when the module holds the checkpoint's weights."""
        for name, p in self.parameters.items():
            self.adam.state[p] = {
                k: state[f"{k}/{name}"].to(p.device, copy=True) for k in ("step", "exp_avg", "exp_avg_sq")
            }
            if name in self.average:
                p.copy_(state[f"live/{name}"])

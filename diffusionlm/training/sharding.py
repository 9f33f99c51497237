"""FSDP2: each process holds a slice of the rows of every weight, of its gradient and of the optimiser's state.

accelerate launches and joins the processes. The sharding is torch's own `fully_shard`, called here, because accelerate
would replace it with DDP on a CPU, and the code that GPUs run could then not be tested without them.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

from diffusionlm.errors import InputError
from diffusionlm.language_model import LanguageModel
from diffusionlm.model.transformer import Layer, Transformer
from diffusionlm.training.options import TrainOptions


def check_shardable(options: TrainOptions) -> None:
    if os.environ.get("FSDP_VERSION") != "2" or os.environ.get("FSDP_OFFLOAD_PARAMS", "false").lower() == "true":
        raise InputError("sharding needs fsdp_version 2, without fsdp_offload_params; see train/accelerate/fsdp.yaml")
    if options.objective_name not in ("nll", "dpo"):
        raise InputError(f"{options.objective} cannot be sharded: its processes make different numbers of passes")
    if options.lora_rank or options.optimiser == "muon":
        raise InputError("lora_rank and the muon optimiser cannot be sharded; launch with plain data parallelism")


def built_once(build: Callable[[], LanguageModel], main: bool) -> LanguageModel:
    """The main process has the weights, in its host memory. The others have only their shapes."""
    model = build() if main else None
    outline: Any = model and (replace(model, transformer=None), model.transformer.config)  # type: ignore[arg-type]
    [(rest, config)] = broadcast_object_list([outline])
    if config.latent:
        raise InputError("the embedding family cannot be sharded: its processes make different numbers of passes")
    with torch.device("meta"):
        return model or replace(rest, transformer=Transformer(config))


class Shards:
    """Each layer is gathered for its own pass. The rest stays whole through an update, since losses read the head."""

    def __init__(self, objective: nn.Module, device: torch.device) -> None:
        self.main = torch.distributed.get_rank() == 0
        weights = objective.state_dict() if self.main else {}
        mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
        objective.to("meta")
        self.reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"
        layers = [layer for layer in objective.modules() if isinstance(layer, Layer)]
        self.layers: list[FSDPModule] = [fully_shard(m, mesh=mesh, reshard_after_forward=self.reshard) for m in layers]
        self.root: Any = fully_shard(objective, mesh=mesh, reshard_after_forward=False)
        # By default the order of earlier passes decides this, and after `gathered` that differs between processes.
        for module, earlier in zip([*self.layers, self.root], [self.layers[0], *self.layers], strict=True):
            module.set_modules_to_backward_prefetch([earlier])
        objective.to_empty(device=device)
        set_model_state_dict(
            objective, weights, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        )
        # A call of the root that does nothing but gather its own weights.
        setattr(objective, "gather", lambda: None)  # noqa: B010
        register_fsdp_forward_method(objective, "gather")

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Every weight whole on every process, so that each can make its own number of passes without gradients."""
        with torch.no_grad():
            self.root.gather()
        for layer in self.layers:
            layer.set_reshard_after_forward(False)
            layer.unshard()
        try:
            yield
        finally:
            for layer in self.layers:
                layer.set_reshard_after_forward(self.reshard)
                layer.reshard()
            self.root.reshard()

    def collected(self, model: LanguageModel) -> LanguageModel:
        """Every process calls this, and the main one gets a plain model in its host memory."""
        weights: dict[str, Tensor] = {}
        for name, shard in model.transformer.state_dict().items():
            whole = shard.full_tensor()
            weights[name] = whole.cpu() if self.main else whole.to("meta")
        with torch.device("meta"):
            plain = Transformer(model.transformer.config)
        plain.load_state_dict(weights, assign=True)
        return replace(model, transformer=plain)

"""What follows the chain: decisions in a closed loop, and a loss on the state that they reach."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.tasks import driving
from diffusionlm.tasks.chain import POINTS


@dataclass(frozen=True)
class Simulator:
    """The goal is the end of the chain. Only `loss` and `success` are told it."""

    decisions: int
    action_size: int
    start: Callable[[np.random.Generator, int], Tensor]
    observe: Callable[[Tensor], Tensor]
    """From states to [rows, views, features]."""
    step: Callable[[Tensor, Tensor], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor]
    success: Callable[[Tensor, Tensor], Tensor]
    is_choice: bool = False
    """Whether an action is the logits of a choice."""


ANSWER = Simulator(
    decisions=1,
    action_size=POINTS,
    start=lambda rng, rows: torch.zeros(rows, POINTS),
    observe=lambda state: state.new_ones(len(state), 1, 1),
    step=lambda state, logits: logits,
    loss=lambda logits, goal: F.cross_entropy(logits, goal, reduction="none"),
    success=lambda logits, goal: logits.argmax(1) == goal,
    is_choice=True,
)
DRIVING = Simulator(
    decisions=driving.DECISIONS,
    action_size=2,
    start=driving.draw_poses,
    observe=driving.state_vector,
    step=driving.drive,
    loss=driving.parking_loss,
    success=driving.is_parked,
)
SIMULATORS = {None: ANSWER, "state": DRIVING, "cameras": replace(DRIVING, observe=driving.camera_views)}
"""By scene. The chain alone has none."""

"""The driving task: a differentiable vehicle, five bays on the unit circle, and what the vehicle sees of them.

A pose is [rows, 3]: x, y and heading. The scene never says which bay is the goal.
"""

import math

import numpy as np
import torch
from torch import Tensor

from diffusionlm.tasks.chain import POINTS

DECISIONS = 4
BAY_RADIUS, MOST_SKEW = 0.25, math.radians(30)
BAY_HEADINGS = torch.arange(POINTS, dtype=torch.float64) * 2 * math.pi / POINTS - 4 * math.pi / POINTS
"""Each bay lies in this direction from the centre, and is entered nose outwards."""
CAMERAS, IMAGE = 6, (3, 4, 8)
_MOST_TRAVEL, _MOST_TURN = 0.6, math.pi / 2  # in one decision
_HEADING_WEIGHT = 0.25
_COLOURS = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1]])

BLIND_LOSS = 1 + _HEADING_WEIGHT
"""The least mean loss without knowing the goal: over the five bays it is 1 + x^2 + y^2 + 0.25 at any heading."""


def draw_poses(rng: np.random.Generator, rows: int) -> Tensor:
    return torch.from_numpy(rng.uniform(-1, 1, (rows, 3)) * [0.2, 0.2, math.pi / 6]).float()


def drive(pose: Tensor, action: Tensor) -> Tensor:
    """Follow the arc of a constant speed and turn rate, which are the tanh of `action` [rows, 2]."""
    travel, turn = _MOST_TRAVEL * action[:, 0].tanh(), _MOST_TURN * action[:, 1].tanh()
    chord, direction = travel * torch.sinc(turn / (2 * math.pi)), pose[:, 2] + turn / 2
    return pose + torch.stack([chord * direction.cos(), chord * direction.sin(), turn], 1)


def parking_loss(pose: Tensor, goal: Tensor) -> Tensor:
    squared_distance, alignment = _errors(pose, goal)
    return squared_distance + _HEADING_WEIGHT * (1 - alignment)


def is_parked(pose: Tensor, goal: Tensor) -> Tensor:
    squared_distance, alignment = _errors(pose, goal)
    return (squared_distance < BAY_RADIUS**2) & (alignment > math.cos(MOST_SKEW))


def state_vector(pose: Tensor) -> Tensor:
    """[rows, 1, 10]: each bay's place, ahead of the vehicle and to its left."""
    return torch.cat(_bays_from(pose), 1)[:, None]


def camera_views(pose: Tensor) -> Tensor:
    """[rows, cameras, 3 * 4 * 8]: six views that go once round the vehicle, as colours by rows by columns.

    Each bay has a post of its own colour behind it, which is drawn taller as it comes nearer.
    """
    _, height, width = IMAGE
    ahead, left = _bays_from(pose, radius=1.5)
    distance = (ahead**2 + left**2 + 0.01).sqrt()[..., None]
    angles = torch.arange(CAMERAS * width).to(pose) * 2 * math.pi / (CAMERAS * width)
    facing = (ahead[..., None] * angles.cos() + left[..., None] * angles.sin()) / distance
    across, up = (8 * (facing - 1)).exp(), (2 * (3 / distance - torch.arange(height).to(pose))).sigmoid()
    pixels = (_COLOURS.to(pose)[:, :, None] * up[:, :, None]).flatten(2).mT @ across
    return pixels.unflatten(2, (CAMERAS, width)).transpose(1, 2).flatten(2)


def _bays_from(pose: Tensor, radius: float = 1.0) -> tuple[Tensor, Tensor]:
    headings = BAY_HEADINGS.to(pose)
    x, y = radius * headings.cos() - pose[:, :1], radius * headings.sin() - pose[:, 1:2]
    cos, sin = pose[:, 2:].cos(), pose[:, 2:].sin()
    return x * cos + y * sin, y * cos - x * sin


def _errors(pose: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    heading = BAY_HEADINGS.to(pose)[goal]
    return (pose[:, 0] - heading.cos()) ** 2 + (pose[:, 1] - heading.sin()) ** 2, (pose[:, 2] - heading).cos()

"""Measuring an agent, with no noise, on chains that come from their own random stream."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffusionlm.reasoning.agent import Agent, Edit
from diffusionlm.tasks.chain import LONGEST, PERMUTATIONS, Chains, draw_chains
from diffusionlm.thoughts.halting import stopping_steps
from diffusionlm.thoughts.options import ThinkingOptions

VALIDATION, TEST = 1, 2  # training draws from stream 0
SPARE_STEPS = 3
"""Under halting, how many blanks follow the longest chain."""
_TEST_ROWS, _PATHS, _CENTRES = 2000, 25, 16


@dataclass(frozen=True)
class Exam:
    agent: Agent
    options: ThinkingOptions
    halting: bool
    stream: int
    length: int
    rows: int

    @cached_property
    def problems(self) -> tuple[Chains, Tensor]:
        rng = np.random.default_rng([self.length, self.stream])
        return draw_chains(rng, self.rows, self.length, self.length), self.agent.simulator.start(rng, self.rows)

    @property
    def goal(self) -> Tensor:
        return torch.from_numpy(self.problems[0].ends)

    @torch.no_grad()
    def sit(self, edit: Edit | None = None) -> tuple[Tensor, Tensor]:
        """The simulator's states, [rows, decisions + 1, ...], and how many thoughts each row took."""
        agent, (chains, start), limit = self.agent, self.problems, LONGEST + SPARE_STEPS if self.halting else None
        stages = list(agent.think(chains, self.options, edit=edit, limit=limit))
        stops = (
            stopping_steps(agent.halting_logits(stages), limit) if limit else torch.full([self.rows], len(stages) - 1)
        )
        steps, index = stops.unique(return_inverse=True)
        states = [torch.stack(agent.act(stages[step].context, start).states, 1) for step in steps]
        return torch.stack(states)[index, torch.arange(self.rows)], stops + 1

    def score(self, edit: Edit | None = None) -> float:
        return _mean(self.agent.simulator.success(self.sit(edit)[0][:, -1], self.goal))

    def loss(self) -> float:
        return _mean(self.agent.simulator.loss(self.sit()[0][:, -1], self.goal))


def final_exam(agent: Agent, options: ThinkingOptions, halting: bool) -> dict[str, Any]:
    exams = [Exam(agent, options, halting, TEST, length, _TEST_ROWS) for length in range(1, LONGEST + 1)]
    sat, simulator, exam = [exam.sit() for exam in exams], agent.simulator, exams[-1]
    scores = [_mean(simulator.success(states[:, -1], e.goal)) for e, (states, _) in zip(exams, sat, strict=True)]
    states = sat[-1][0]
    found: dict[str, Any] = {"score": scores[-1], "loss": _mean(simulator.loss(states[:, -1], exam.goal))}
    found |= {"score_by_length": scores} | swap_test(exam)
    if agent.arm.is_soft:
        found["hard_score"] = hard_score(exam)
    if halting:
        found["thoughts_by_length"] = [_mean(counts) for _, counts in sat]
    if simulator.decisions > 1:
        found |= {
            "paths": states[:_PATHS, :, :2].double().round(decimals=3).tolist(),
            "goals": exam.goal[:_PATHS].tolist(),
        }
    return found


def swap_test(exam: Exam) -> dict[str, float]:
    """Halfway, each row gets its neighbour's thought. If thoughts are used, it ends where the neighbour's point would.

    Only rows whose two points differ are counted, so an agent that ignores thoughts cannot follow by luck.
    """
    chains, half = exam.problems[0], exam.length // 2
    points = np.roll(chains.points[:, half], 1)
    for links in chains.links.T[half:]:
        points = PERMUTATIONS[links, points]
    final = exam.sit(lambda step, thoughts: thoughts.roll(1, 0) if step == half - 1 else thoughts)[0][:, -1]
    donated, success = torch.from_numpy(points), exam.agent.simulator.success
    differ = donated != exam.goal
    return {
        "swap_follows": _mean(success(final, donated)[differ]),
        "swap_keeps": _mean(success(final, exam.goal)[differ]),
    }


def hard_score(exam: Exam) -> float:
    """With each thought as one symbol. States have no symbols, so they are rounded to clusters of validation's."""
    if exam.agent.arm.thoughts != "hidden":
        return replace(exam, options=replace(exam.options, hard=True)).score()
    seen: list[Tensor] = []

    def record(step: int, thoughts: Tensor) -> Tensor:
        seen.append(thoughts[:, 0])
        return thoughts

    replace(exam, stream=VALIDATION).sit(record)
    centres = _k_means(torch.stack(seen, 1).flatten(0, 1))
    return exam.score(lambda step, thoughts: centres[torch.cdist(thoughts[:, 0], centres).argmin(1, keepdim=True)])


def _k_means(points: Tensor) -> Tensor:
    centres = points[:: len(points) // _CENTRES + 1].clone()
    for _ in range(30):
        nearest = torch.cdist(points, centres).argmin(1, keepdim=True).expand_as(points)
        centres.scatter_reduce_(0, nearest, points, "mean", include_self=False)
    return centres


def _mean(values: Tensor) -> float:
    return round(values.double().mean().item(), 4)

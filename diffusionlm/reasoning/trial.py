"""One run of one arm: training by a schedule that all arms share, and then a test on fresh chains."""

import copy
import math
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from diffusionlm.reasoning.agent import Agent
from diffusionlm.reasoning.arms import Arm
from diffusionlm.reasoning.exams import SPARE_STEPS, VALIDATION, Exam, final_exam
from diffusionlm.reasoning.rules import batch_loss
from diffusionlm.reasoning.simulators import SIMULATORS
from diffusionlm.tasks.chain import LONGEST, draw_chains
from diffusionlm.thoughts.options import ThinkingOptions, annealed

Record = dict[str, Any]
GOAL = 0.9
_LEVELS = (1, 2, 4, LONGEST)
_PATIENCE = (0.6, 0.7, 0.8)  # the share of the budget after which each level is left, learnt or not
_WARMUP_UPDATES, _REFERENCE_UPDATES, _ANNEALING_TRAJECTORIES, _COOLING = 10, 10, 100_000, 0.2
_CHAIN_STEPS = 3


@dataclass(frozen=True)
class Condition:
    study: str
    attention: str
    scene: str | None
    halting: bool


@dataclass(frozen=True)
class Trial:
    condition: Condition
    name: str
    arm: Arm
    seed: int
    budget: int
    cutoff: int | None = None
    """In tuning: give up after this many trajectories, and use no test chains."""

    @property
    def identity(self) -> Record:
        return asdict(self.condition) | {"arm": self.name, "seed": self.seed}


class Learner:
    """Chains grow longer whenever validation passes the goal. Once the longest do, the rate cools and the run ends."""

    def __init__(self, trial: Trial) -> None:
        condition, self.trial, self.arm = trial.condition, trial, trial.arm
        self.agent = Agent(trial.arm, SIMULATORS[condition.scene], condition.attention == "sealed", trial.seed)
        self.reference = copy.deepcopy(self.agent)
        matrices = {p: None for p in self.agent.transformer.layers.parameters() if p.ndim > 1}
        others, decay = [p for p in self.agent.parameters() if p not in matrices], self.arm.weight_decay
        self.optimisers = [
            torch.optim.Muon(list(matrices), weight_decay=decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=decay, fused=True),
        ]
        self.rng, self.trajectories, self.seconds, self.level = np.random.default_rng([trial.seed, 0]), 0, 0.0, 0
        self.cooling = (1 - _COOLING) * trial.budget, float(trial.budget)

    @property
    def options(self) -> ThinkingOptions:
        arm, progress = self.arm, self.trajectories / (2 * _ANNEALING_TRAJECTORIES)
        temperature = annealed(arm.temperature, arm.temperature * arm.annealing, progress)
        kind = "sampled" if arm.thoughts in ("none", "pause") else arm.thoughts
        return ThinkingOptions(thoughts=kind, temperature=temperature, steps=_CHAIN_STEPS)

    def update(self, longest: int) -> None:
        arm, began, updates = self.arm, time.process_time(), self.trajectories // self.arm.batch
        if arm.rule == "dpo" and updates % _REFERENCE_UPDATES == 0:
            self.reference.load_state_dict(self.agent.state_dict())
        chains = draw_chains(self.rng, arm.batch // arm.group, 1, longest)
        limit = longest + SPARE_STEPS if self.trial.condition.halting else None
        batch_loss(self.agent, self.reference, chains, self.options, self.rng, limit).backward()
        torch.nn.utils.clip_grad_norm_(self.agent.parameters(), 1.0, foreach=True)
        start, end = self.cooling
        lr = arm.lr * min(1, (updates + 1) / _WARMUP_UPDATES, (end - self.trajectories) / (end - start))
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = lr
            optimiser.step()
            optimiser.zero_grad()
        self.trajectories += len(chains) * arm.group
        self.seconds += time.process_time() - began

    def validation(self, length: int) -> Exam:
        return Exam(self.agent, self.options, self.trial.condition.halting, VALIDATION, length, 400)

    def learn(self) -> Record:
        curve, reached, due, tuning = [], None, 0, self.trial.cutoff is not None
        while self.trajectories < min(self.cooling[1], self.trial.cutoff or math.inf) and not (reached and tuning):
            self.update(length := _LEVELS[self.level])
            if self.trajectories < min(due, self.cooling[1]):
                continue
            due = max(self.trajectories + 1000, int(1.04 * self.trajectories))
            score = self.validation(length).score()
            longest = score if length == LONGEST else self.validation(LONGEST).score()
            curve.append([self.trajectories, round(self.seconds, 2), round(longest, 4)])
            if longest >= GOAL and not reached:
                reached, self.level = curve[-1], len(_LEVELS) - 1
                if self.trajectories < self.cooling[0]:
                    self.cooling = self.trajectories, self.trajectories / (1 - _COOLING)
            elif length < LONGEST and (score >= GOAL or self.trajectories > _PATIENCE[self.level] * self.trial.budget):
                self.level += 1
        return {
            "trajectories": self.trajectories,
            "seconds": round(self.seconds, 2),
            "trajectories_to_goal": reached and reached[0],
            "seconds_to_goal": reached and reached[1],
            "curve": curve,
        }


def run_trial(trial: Trial) -> Record:
    learner = Learner(trial)
    learnt = learner.learn()
    if trial.cutoff is None:
        scores = final_exam(learner.agent, learner.options, trial.condition.halting)
    else:
        # Nothing parks until late in learning, so a drive that falls short is judged by its loss.
        exams = map(learner.validation, _LEVELS)
        marks = [math.exp(-exam.loss()) if trial.condition.scene else exam.score() for exam in exams]
        scores = {"score": float(np.mean(marks)), "curve": []}
    return trial.identity | {"score": None} | learnt | scores

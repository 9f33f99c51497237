"""Each estimator's bias and variance. Sealed one-hot thoughts are a Markov chain, so the exact gradient is known."""

import time
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.reasoning.agent import Agent
from diffusionlm.reasoning.arms import ARMS, Arm
from diffusionlm.reasoning.rules import batch_loss
from diffusionlm.reasoning.trial import Learner, Record, Trial
from diffusionlm.tasks.chain import Chains, draw_chains
from diffusionlm.thoughts.options import ThinkingOptions
from diffusionlm.thoughts.thinker import Thinker

TEMPERATURES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0)
_LENGTH, _CHAINS, _GROUP, _PARTLY_LEARNT = 3, 64, 4, 0.6


def exact_loss(agent: Agent, chains: Chains) -> Tensor:
    """The mean loss over chains of one length, summed over every sequence of symbols."""
    thinker, rows = Thinker(agent.transformer, agent.family, ThinkingOptions(thoughts="sampled")), len(chains)
    symbols = thinker.table.expand(rows, -1, -1)
    thoughts = F.embedding(torch.from_numpy(chains.points[:, :1]), agent.starts)
    chances = thoughts.new_ones(rows, 1, 1)
    for link in F.embedding(torch.from_numpy(chains.links), agent.links).unbind(1):
        pairs = torch.stack([thoughts, link[:, None].expand_as(thoughts)], 2).flatten(0, 1)
        transitions = thinker.think(thinker.start(pairs)).logits.softmax(-1).view(rows, thoughts.shape[1], -1)
        chances, thoughts = chances @ transitions, symbols
    goals = torch.from_numpy(chains.ends).repeat_interleave(symbols.shape[1])
    start = agent.simulator.start(np.random.default_rng(0), len(goals)).to(symbols)
    answers = agent.act(thinker.start(symbols.flatten(0, 1)[:, None]), start).states[-1]
    return (chances.flatten() * agent.simulator.loss(answers, goals)).sum() / rows


def estimator(name: str) -> Arm:
    """With no bonus or scaling, each of which would add a bias of its own."""
    return Arm("sampled", "hybrid", group=_GROUP, scaled=False) if name == "hybrid" else Arm(name, group=_GROUP)


def measure_estimator(trial: Trial) -> Record:
    """On the thought head of a half-trained chain of thought. Both measures are relative to the exact gradient."""
    began, learner = time.process_time(), Learner(replace(trial, arm=ARMS["chain"]["cot"], budget=10**9))
    while learner.validation(_LENGTH).score() < _PARTLY_LEARNT:
        learner.update(_LENGTH)
    agent, rng = learner.agent, np.random.default_rng([trial.seed, 3])
    chains, weight, agent.arm = draw_chains(rng, _CHAINS, _LENGTH, _LENGTH), agent.transformer.head.weight, trial.arm
    exact = torch.autograd.grad(exact_loss(agent, chains), weight)[0].flatten().double()
    temperatures = [1.0] if trial.name == "hybrid" else [t for t in TEMPERATURES if t >= (trial.name == "reinmax")]
    draws, points = max(2, trial.budget // (_CHAINS * _GROUP)), []
    for temperature in temperatures:
        options = ThinkingOptions(thoughts=trial.arm.thoughts, temperature=temperature)
        losses = (batch_loss(agent, agent, chains, options, rng, None) for _ in range(draws))
        samples = torch.stack([torch.autograd.grad(loss, weight)[0].flatten().double() for loss in losses])
        mean, variance, size = samples.mean(0), samples.var(0).sum(), exact.square().sum()
        squared_bias = (mean - exact).square().sum() - variance / draws  # less what chance alone would give
        measures = {"bias": (squared_bias.clamp(min=0) / size).sqrt(), "variance": variance / size}
        measures["cosine"] = F.cosine_similarity(mean, exact, 0)
        points.append({"temperature": temperature} | {name: round(x.item(), 4) for name, x in measures.items()})
    return trial.identity | {
        "score": max(point["cosine"] for point in points),
        "trajectories": draws * _CHAINS * _GROUP * len(temperatures),
        "seconds": round(time.process_time() - began, 2),
        "temperatures": points,
    }

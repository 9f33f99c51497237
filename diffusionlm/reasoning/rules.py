"""How each arm turns a batch of chains into a loss. Every rule but cot's hears only the simulator's final loss."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.reasoning.agent import Agent, Episode, Stage, aligned
from diffusionlm.reasoning.arms import Arm
from diffusionlm.tasks.chain import Chains
from diffusionlm.thoughts.halting import ponder_loss
from diffusionlm.thoughts.options import ThinkingOptions

_ANSWER_BARRIER = 0.03  # without cross-entropy, nothing else would revive an answer that has died out
_HALTING_PRIOR, _HALTING_WEIGHT = 0.2, 0.05


def batch_loss(
    agent: Agent,
    reference: Agent,
    chains: Chains,
    options: ThinkingOptions,
    rng: np.random.Generator,
    limit: int | None,
) -> Tensor:
    """Each chain gives `group` trajectories. `reference` is for dpo, and `limit` turns halting on."""
    arm, simulator = agent.arm, agent.simulator
    start, chains = simulator.start(rng, len(chains)).repeat_interleave(arm.group, 0), chains.repeat(arm.group)
    goal, given = torch.from_numpy(chains.ends), None
    if arm.rule == "supervised":
        points = aligned(chains.points[:, 1:], chains.links.shape[1] - chains.lengths)
        given = list(torch.from_numpy(points).T[..., None])
    stages = list(agent.think(chains, options, int(rng.integers(2**62)), given, limit=limit))
    explore = _explorer(arm, rng) if arm.samples_actions else None
    episodes = [agent.act(stage.context, start, explore) for stage in (stages if limit else stages[-1:])]
    losses = torch.stack([simulator.loss(episode.states[-1], goal) for episode in episodes], 1)
    episode, drawn_answer = episodes[-1], arm.samples_actions and not arm.noise
    losses = -(-losses).expm1() if arm.bounded else losses
    losses = (
        ponder_loss(losses, agent.halting_logits(stages), _HALTING_PRIOR, _HALTING_WEIGHT) if limit else losses[:, 0]
    )

    loss = -_bonus(arm, stages) if arm.has_symbols else torch.zeros(())
    if simulator.is_choice and (arm.bounded or drawn_answer):
        loss = loss - _ANSWER_BARRIER * torch.stack([e.outputs[0] for e in episodes]).log_softmax(-1).mean()
    if not arm.samples_actions:
        loss = loss + losses.mean()
    if arm.rule == "backpropagation":
        return loss
    log_probs = log_prob(arm, stages, episode)
    if arm.rule == "supervised":
        return loss - log_probs.mean()
    rewards = simulator.success(episode.states[-1], goal).to(losses) if drawn_answer else -losses.detach()
    rewards, log_probs = rewards.view(-1, arm.group), log_probs.view(-1, arm.group)
    if arm.rule != "dpo":
        return loss - (advantages(rewards, arm.scaled) * log_probs).mean()
    with torch.no_grad():
        again = list(reference.think(chains, options, given=[s.thoughts.tokens for s in stages if s.thoughts]))
        replayed = reference.act(again[-1].context, start, lambda decision, _: episode.actions[decision])
    gains = log_probs - log_prob(arm, again, replayed).view(-1, arm.group)
    margins, better = gains[:, :, None] - gains[:, None], rewards[:, :, None] > rewards[:, None]
    return loss - (F.logsigmoid(arm.beta * margins) * better).mean() * 4 / arm.beta  # at first, as steep as grpo


def advantages(rewards: Tensor, scaled: bool) -> Tensor:
    """Unscaled, each reward is compared with the mean of the others, so that the gradient has no bias."""
    centred, group = rewards - rewards.mean(1, keepdim=True), rewards.shape[1]
    return centred / (rewards.std(1, keepdim=True) + 1e-4) if scaled else centred * group / (group - 1)


def log_prob(arm: Arm, stages: Sequence[Stage], episode: Episode) -> Tensor:
    """Of all that each trajectory drew, up to a constant."""
    rows = stages[-1].begun
    parts = [F.pad(s.thoughts.log_probs[: s.begun].sum(1), (0, rows - s.begun)) for s in stages if s.thoughts]
    total = torch.stack(parts).sum(0)
    if not arm.samples_actions:
        return total
    outputs, actions = torch.stack(episode.outputs), torch.stack(episode.actions)
    terms = -((actions - outputs) / arm.noise).square() / 2 if arm.noise else actions * outputs.log_softmax(-1)
    return total + terms.sum((0, 2))


def _explorer(arm: Arm, rng: np.random.Generator) -> Callable[[int, Tensor], Tensor]:
    def explore(decision: int, output: Tensor) -> Tensor:
        if arm.noise:
            return output + arm.noise * torch.from_numpy(rng.standard_normal(output.shape)).to(output)
        return F.one_hot((output + torch.from_numpy(rng.gumbel(size=output.shape))).argmax(1), output.shape[1]).to(
            output
        )

    return explore


def _bonus(arm: Arm, stages: Sequence[Stage]) -> Tensor:
    logits = [stage.thoughts.logits[: stage.begun, :, : arm.symbols] for stage in stages if stage.thoughts]
    log_p = torch.cat(logits).flatten(0, 1).log_softmax(-1)
    p = log_p.exp()
    each = arm.barrier * log_p.mean(1) - arm.entropy * (p * log_p).sum(1)
    return each.sum() / stages[-1].begun - arm.usage * (p.mean(0) * (p.mean(0) + 1e-9).log()).sum()

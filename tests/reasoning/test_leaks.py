"""The ways in which a comparison of thinking could cheat."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from diffusionlm.reasoning import exams, trial
from diffusionlm.reasoning.agent import Agent
from diffusionlm.reasoning.arms import ARMS
from diffusionlm.reasoning.rules import batch_loss
from diffusionlm.reasoning.simulators import ANSWER, SIMULATORS
from diffusionlm.reasoning.trial import Condition, Learner, Trial, run_trial
from diffusionlm.reasoning.tuning import choices, tune
from diffusionlm.tasks.chain import Chains, draw_chains

CHAIN = ARMS["chain"]
SEALED = Condition("chain", "sealed", None, False)
CHAINS = draw_chains(np.random.default_rng(0), 12, 1, 4)


@pytest.fixture(autouse=True)
def _short_exams(monkeypatch):
    monkeypatch.setattr(exams, "_TEST_ROWS", 50)


def learner(name, condition=SEALED, **settings):
    return Learner(Trial(condition, name, replace(ARMS[condition.study][name], **settings), 0, 1000))


def gradient(learner, chains, agent=None):
    agent = agent or learner.agent
    loss = batch_loss(agent, learner.reference, chains, learner.options, np.random.default_rng(0), None)
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(agent.parameters()), materialize_grads=True)])


def outcome(learner, chains, edit=None):
    *_, last = learner.agent.think(chains, learner.options, edit=edit)
    return learner.agent.act(last.context, ANSWER.start(None, len(chains))).states[-1]


@pytest.mark.parametrize("name", CHAIN)
def test_no_weight_ties_thoughts_to_answers(name):
    agent = learner(name).agent
    places = [p.data_ptr() for _, p in agent.named_parameters(remove_duplicate=False)]
    assert len(set(places)) == len(places)
    assert agent.transformer.config.vocab_size >= 8 > len(agent.action)
    one = learner(name)
    answer = outcome(one, CHAINS, lambda step, thoughts: torch.ones_like(thoughts))
    [action, head] = torch.autograd.grad(
        answer.sum(), [one.agent.action, one.agent.transformer.head.weight], allow_unused=True
    )
    assert action.any() and head is None


@pytest.mark.parametrize("name", CHAIN)
@pytest.mark.parametrize("condition", [SEALED, Condition("driving", "open", "state", False)], ids=["chain", "driving"])
def test_only_cot_has_a_loss_on_intermediate_states(name, condition):
    points = CHAINS.points.copy()
    points[:, 1:-1] = (points[:, 1:-1] + 1) % 5
    one = learner(name, condition)
    assert torch.equal(gradient(one, CHAINS), gradient(one, Chains(CHAINS.links, points))) == (name != "cot")


@pytest.mark.parametrize("name", CHAIN)
def test_the_goal_enters_only_through_the_loss(name):
    points, one = CHAINS.points.copy(), learner(name)
    points[:, 1:] = 0
    assert torch.equal(outcome(one, CHAINS), outcome(one, Chains(CHAINS.links, points)))


@pytest.mark.parametrize("name", [name for name in CHAIN if name != "none"])
@pytest.mark.parametrize("attention", ["sealed", "open"])
def test_under_sealed_attention_nothing_crosses_but_the_thought(name, attention):
    one, (first, second) = (
        learner(name, replace(SEALED, attention=attention)),
        (draw_chains(np.random.default_rng(i), 6, 4, 4) for i in range(2)),
    )
    second.links[:, 2:] = first.links[:, 2:]

    def fixed(step, thoughts):
        return torch.ones_like(thoughts) if step == 1 else thoughts

    assert torch.equal(outcome(one, first, fixed), outcome(one, second, fixed)) == (attention == "sealed")


@pytest.mark.parametrize("name", CHAIN)
@pytest.mark.parametrize("attention", ["sealed", "open"])
def test_a_short_chain_is_not_changed_by_longer_batch_mates(name, attention):
    one = learner(name, replace(SEALED, attention=attention))
    alone = [
        Chains(CHAINS.links[i : i + 1, :k], CHAINS.points[i : i + 1, : k + 1]) for i, k in enumerate(CHAINS.lengths)
    ]
    torch.testing.assert_close(
        outcome(one, CHAINS), torch.cat([outcome(one, chain) for chain in alone]), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["expected", "gumbel", "hidden", "diffuseq"])
def test_soft_arms_are_also_scored_with_few_distinct_thoughts(name, monkeypatch):
    one, distinct, act = learner(name), [], Agent.act

    def spy(self, context, *others):
        distinct.append(len(context.pending.unique(dim=0)))
        return act(self, context, *others)

    assert "hard_score" in exams.final_exam(one.agent, one.options, False)
    exam = exams.Exam(one.agent, one.options, False, exams.TEST, 8, 200)
    monkeypatch.setattr(Agent, "act", spy)
    exam.score(), exams.hard_score(exam)
    assert distinct[-1] <= 32 < distinct[0]


@pytest.mark.parametrize("study", ["chain", "driving"])
@pytest.mark.parametrize("name", ["grpo", "dpo", "hybrid"])
def test_trial_and_error_can_hear_the_same_dense_loss(name, study):
    """On the chain, tuning chooses between that and a drawn answer. In driving it is the only reward."""
    arm = ARMS[study][name]
    noises = choices(arm, study).get("noise", [0])
    assert name == "hybrid" or (max(noises) > 0 and (study == "chain" or min(noises) > 0))
    one = learner(name, Condition(study, "sealed", "state" if study == "driving" else None, False), noise=max(noises))
    before, simulator = gradient(one, CHAINS), one.agent.simulator
    one.agent.simulator = replace(simulator)
    same = gradient(one, CHAINS)
    one.agent.simulator = replace(simulator, success=None)
    assert torch.equal(gradient(one, CHAINS), same) and before.any()
    one.agent.simulator = replace(simulator, loss=lambda state, goal: simulator.loss(state, goal).round())
    assert not torch.equal(gradient(one, CHAINS), same)


@pytest.mark.parametrize("name", ["grpo", "dpo"])
def test_no_gradient_reaches_grpo_or_dpo_through_the_simulator(name):
    one, states = learner(name, Condition("driving", "sealed", "state", False)), []
    one.agent.simulator = replace(SIMULATORS["state"], loss=lambda state, goal: states.append(state) or state[:, 0])
    assert gradient(one, CHAINS).any() and not states[0].requires_grad


@pytest.mark.parametrize("name", CHAIN)
def test_every_rollout_is_charged(name):
    one, rows = learner(name, batch=64), []
    one.agent.simulator = replace(ANSWER, loss=lambda state, goal: rows.append(len(state)) or ANSWER.loss(state, goal))
    one.update(3), one.update(2)
    assert one.trajectories == sum(rows) == 128


@pytest.mark.parametrize("study", ARMS)
@pytest.mark.parametrize("name", CHAIN)
def test_every_arm_gets_the_same_number_of_settings_and_keeps_the_best(study, name):
    def cost(arm):
        return 1 + int(1e6 * arm.lr) + arm.batch

    tried = []
    first = Trial(replace(SEALED, study=study), name, ARMS[study][name], 0, 10**6)
    best = tune(first, 12, lambda t: tried.append(t) or {"trajectories_to_goal": cost(t.arm)})
    assert len({t.arm for t in tried}) == 12 and cost(best) == min(cost(t.arm) for t in tried)
    assert all(t.cutoff and t.seed >= 1000 for t in tried)


def test_no_choice_is_made_on_test_chains(monkeypatch):
    seen, think = [], Agent.think
    monkeypatch.setattr(
        Agent, "think", lambda self, chains, *a, **k: seen.append(chains) or think(self, chains, *a, **k)
    )
    monkeypatch.setattr(trial, "_LEVELS", (8,))

    def longest():
        return {tuple(links) for chains in seen for links in chains.links[chains.lengths == 8]}

    one = learner("hidden")
    exams.Exam(one.agent, one.options, False, exams.TEST, 8, 2000).score()
    test = longest()
    seen.clear()
    one.learn(), run_trial(replace(one.trial, cutoff=500))
    assert len(test) >= 50 and len(longest()) > 400 and len(test & longest()) == 0

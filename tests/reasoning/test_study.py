import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import diffusionlm
from diffusionlm import InputError
from diffusionlm.cli.main import main
from diffusionlm.reasoning.agent import Agent
from diffusionlm.reasoning.arms import ARMS, Arm
from diffusionlm.reasoning.gradients import estimator, exact_loss
from diffusionlm.reasoning.report import interval
from diffusionlm.reasoning.rules import batch_loss
from diffusionlm.reasoning.simulators import ANSWER, SIMULATORS
from diffusionlm.reasoning.trial import Condition, Trial, run_trial
from diffusionlm.tasks.chain import draw_chains
from diffusionlm.thoughts.options import ThinkingOptions

SAMPLED = ThinkingOptions(thoughts="sampled")


def test_the_exact_loss_sums_over_every_sequence_of_symbols(check_slopes):
    agent = Agent(Arm("sampled", symbols=3), ANSWER, True, 0).double()
    chains, total = draw_chains(np.random.default_rng(0), 4, 3, 3), 0
    for symbols in itertools.product(range(3), repeat=3):
        stages = list(agent.think(chains, SAMPLED, given=[torch.full((4, 1), symbol) for symbol in symbols]))
        answers = agent.act(stages[-1].context, torch.zeros(4, 5).double()).states[-1]
        chances = sum(stage.thoughts.log_probs[:, 0] for stage in stages).exp()
        total += (chances * ANSWER.loss(answers, torch.from_numpy(chains.ends))).mean()
    torch.testing.assert_close(exact_loss(agent, chains), total)
    check_slopes(lambda: exact_loss(agent, chains), list(agent.parameters()))


def test_hybrid_averages_to_the_exact_gradient():
    agent, rng = Agent(replace(estimator("hybrid"), symbols=3, group=10_000), ANSWER, True, 0), np.random.default_rng(0)
    chains, weights = draw_chains(rng, 2, 2, 2), [agent.transformer.head.weight, agent.links, agent.action]
    found = torch.autograd.grad(batch_loss(agent, agent, chains, SAMPLED, rng, None), weights)
    for estimate, exact in zip(found, torch.autograd.grad(exact_loss(agent, chains), weights), strict=True):
        assert (estimate - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize(
    ("name", "scene", "sealed", "limit"),
    [
        ("hidden", "state", True, None),
        ("gumbel", "cameras", False, None),
        ("diffuseq", None, False, None),
        ("expected", None, True, 4),
    ],
)
def test_a_whole_episode_matches_finite_differences(check_slopes, name, scene, sealed, limit):
    simulator = SIMULATORS[scene]
    wide = replace(simulator, start=lambda rng, rows: simulator.start(rng, rows).double())
    agent, chains = Agent(ARMS["chain"][name], wide, sealed, 0).double(), draw_chains(np.random.default_rng(0), 3, 1, 3)
    options = ThinkingOptions(thoughts=agent.arm.thoughts, steps=2)
    check_slopes(
        lambda: batch_loss(agent, agent, chains, options, np.random.default_rng(0), limit), list(agent.parameters())
    )


def test_chain_of_thought_learns_the_chain_and_its_thoughts_are_used():
    record = run_trial(Trial(Condition("chain", "sealed", None, False), "cot", ARMS["chain"]["cot"], 0, 60_000))
    assert min(record["score"], record["swap_follows"]) > 0.9 and record["swap_keeps"] < 0.05
    assert record["trajectories_to_goal"] < record["trajectories"] < 60_000


def test_a_study_resumes_grows_and_reports(tmp_path, capsys):
    def lines():
        return [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]

    def study(name="chain", **options):
        return diffusionlm.study(
            **{"name": name, "out": tmp_path, "trajectories": 600, "processes": 1, "seeds": 1} | options
        )

    main(
        [
            "study",
            "chain",
            "--arms",
            "none,hybrid",
            "--seeds",
            "1",
            "--trajectories",
            "600",
            "--out",
            str(tmp_path),
            "--json",
        ]
    )
    first = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(r["arm"], r["attention"], r["seed"]) for r in first] == [("none", "sealed", 0), ("hybrid", "sealed", 0)]
    assert all(0.1 < r["score"] < 0.3 and r["trajectories"] >= 600 and r["seconds"] > 0 for r in first)
    kept = lines()
    (tmp_path / "results.jsonl").write_text(json.dumps(kept[0]) + "\n" + json.dumps(kept[1])[:50])
    study(arms=["none", "hybrid"], seeds=2)
    assert len(lines()) == 4 and lines()[0] == kept[0]
    assert {**lines()[1], "seconds": 0, "curve": 0} == {**kept[1], "seconds": 0, "curve": 0}
    with pytest.raises(InputError, match="other trajectories or settings"):
        study(arms="none", trajectories=700)

    study("driving", arms="grpo", scene="cameras", trials=2), study(arms="hidden", halting=True)
    unbiased, reinmax = study("gradients", arms="hybrid,reinmax", trajectories=2000)
    assert unbiased["score"] > 0.7 and [point["temperature"] for point in reinmax["temperatures"]] == [1, 2, 4]
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.count("\n## ") == 4 and len((tmp_path / "tuning.jsonl").read_text().splitlines()) >= 3
    assert sorted(line.split("(")[1][:-1] for line in report.splitlines() if line.startswith("![")) == sorted(
        path.name for path in tmp_path.glob("*.png")
    )


def test_the_interval_is_students():
    assert interval([1.0]) is None and interval([1.0, 2.0, 3.0]) == pytest.approx(4.303 / 3**0.5, rel=1e-3)
    assert interval([0.0, 2.0] * 8) == pytest.approx(2.131 * (16 / 15) ** 0.5 / 4, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "maze"}, "must be one of chain"),
        ({"arms": "cot,soft"}, "not 'soft'"),
        ({"arms": "grpo", "halting": True}, "with halting"),
        ({"scene": "cameras"}, "scene cannot be used"),
        ({"name": "gradients", "attention": "open"}, "attention cannot be used"),
        ({}, "is not a study"),
    ],
)
def test_bad_studies_are_refused(tmp_path, options, message):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(InputError, match=message):
        diffusionlm.study(**{"name": "chain", "out": tmp_path} | options)

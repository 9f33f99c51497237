import json
import math

import numpy as np
import pytest
import torch

import diffusionlm
from diffusionlm import InputError
from diffusionlm.model.export import to_transformers

COMMON = {"dtype": "float32", "warmup_steps": 5}
# After the line "a" the answer is right three times in four, and after "b" never.
SOLUTIONS = ["a\n1"] * 3 + ["a\n2"] + ["b\n2"] * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory, size):
    folder = tmp_path_factory.mktemp("steps")
    for name, rows in (("worked", [{"completion": s} for s in SOLUTIONS]), ("problems", [{"answer": "1"}] * 8)):
        (folder / f"{name}.json").write_text(json.dumps([{"prompt": "Go:", **row} for row in rows]))
    options = {"seq_len": 16, "steps": 120, "validation_share": 0, **COMMON}
    diffusionlm.train(model=size, family="ar", data=folder / "worked.json", out=folder / "policy", **options)
    return folder


@pytest.fixture(scope="module")
def train(folder):
    def run(name, **options):
        given = {"model": folder / "policy", "data": folder / "problems.json", "task": "gsm8k", "lr": 0.01, **COMMON}
        return diffusionlm.train(out=folder / name, resume=True, **given | {"batch_size": 32, "steps": 40} | options)

    return run


@pytest.mark.parametrize(
    ("labels", "after_a", "after_b"), [("soft", [0.75], [0]), ("hard", [1], [0]), ("outcome", [], [])]
)
def test_a_reward_model_learns_each_steps_chance(train, labels, after_a, after_b):
    run = train(labels, objective="prm", labels=labels, round_steps=5)
    verifier = diffusionlm.load_verifier(run, dtype="float32")
    solutions = ["a\n1", "a\n2", "b\n2"]
    steps = verifier.step_scores(["Go:"] * 3, solutions)
    assert steps == [pytest.approx(x, abs=0.15) for x in ([*after_a, 1], [*after_a, 0], [*after_b, 0])]
    assert verifier.scores(["Go:"] * 3, solutions) == [min(s) if labels == "hard" else s[-1] for s in steps]

    model = verifier.model
    [prompt], [answer] = model.encode("Go:"), model.tokenizer.encode_answers(["a\n1"])
    head, model.transformer.score = model.transformer.score, None
    states = to_transformers(model.transformer).model(torch.tensor([prompt + answer])).last_hidden_state[0]
    assert steps[0] == pytest.approx(head(states[[-3, -1]]).sigmoid()[-len(steps[0]) :, 0].tolist(), abs=1e-5)
    with pytest.raises(InputError, match="reward model"):
        diffusionlm.load(run)


def test_steps_end_at_lines_that_are_not_blank(train):
    verifier = diffusionlm.load_verifier(train("soft", objective="prm", round_steps=5))
    [answer] = verifier.model.tokenizer.encode_answers(["\n1\n\n2\n3"])
    assert verifier.step_ends(answer) == [2, 5, 7]


def test_ppo_is_paid_at_step_ends_and_climbs(train, folder, objective_of):
    prm = train("soft", objective="prm", round_steps=5)
    options = {"objective": "ppo", "verifier": prm}
    for step_reward, paid in (("score", np.array), ("rise", np.cumsum)):
        given = {"model": folder / "policy", "data": folder / "problems.json", "task": "gsm8k"}
        ppo = objective_of("ar", step_reward=step_reward, **given, **options)
        [answers] = ppo.sample(ppo.data.take(0, 1), 0)
        for answer, (_, _, rewards) in zip(answers, ppo._assess(answers), strict=True):
            [wanted] = ppo.verifier.step_scores("Go:", ppo.sampler.text(answer))
            assert np.flatnonzero(rewards).tolist() == [1, 3]
            assert paid(rewards[[1, 3]]) == pytest.approx(wanted, abs=1e-4)

    lines = [*map(json.loads, (train("ppo", lr=0.003, **options) / "metrics.jsonl").read_text().splitlines())]
    assert lines[0]["accuracy"] < 0.6 < 0.9 < lines[-2]["accuracy"]
    assert lines[-2]["length"] < 5  # paid the score itself, it writes lines until it is cut off
    assert lines[-1]["value_loss"] < lines[0]["value_loss"] / 2


def test_a_reward_models_token_loss_is_on_right_solutions(folder, objective_of):
    options = {"model": folder / "policy", "data": folder / "problems.json", "task": "gsm8k", "objective": "prm"}
    plain, joint = (objective_of("ar", round_steps=1, **options, **more) for more in ({}, {"nll_weight": 3}))
    batch = joint.batch(1)
    right = [answer for answer in batch.items if answer.right]
    policy = diffusionlm.load(folder / "policy", dtype="float32")
    totals = policy.log_likelihood([a.prompt for a in right], [a.tokens for a in right])
    wanted = -3 * sum(total * len(a.targets) / len(a.tokens) for total, a in zip(totals, right, strict=True))
    assert (joint(batch.items) - plain(batch.items)).item() == pytest.approx(wanted, rel=1e-3)
    assert 0 < len(right) < len(batch.items)


def test_a_reviser_learns_the_right_answer_after_wrong_ones(train, folder, objective_of):
    options = {"objective": "revise", "round_steps": 40, "round_prompts": 16, "attempts": 2, "max_new_tokens": 4}
    objective = objective_of("ar", model=folder / "policy", data=folder / "problems.json", task="gsm8k", **options)
    decode, answers = objective.sampler.model.tokenizer.decode, objective.batch(1).items
    shown = [decode(answer.prompt).removeprefix("Go:").split("<|endoftext|>")[:-1] for answer in answers]
    assert {decode(answer.tokens) for answer in answers} == {"a\n1<|endoftext|>"} and {*map(len, shown)} == {0, 1, 2}
    assert all(attempts[-1] == "a\n2" for attempts in shown if len(attempts) == 2 and "a\n2" in attempts)
    assert not any(attempt.endswith("1") for attempts in shown for attempt in attempts)

    models = [diffusionlm.load(run, dtype="float32") for run in (folder / "policy", train("reviser", **options))]
    before, after = (math.exp(m.log_likelihood("Go:b\n2<|endoftext|>", "a\n1")[0]) for m in models)
    assert before < 0.5 and after > 0.9

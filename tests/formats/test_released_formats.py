"""Runs that released versions stored, a folder for each format. Never regenerate them: add a migration."""

import json
import shutil
from pathlib import Path

import pytest

import diffusionlm

RUNS = sorted(path.parent for path in Path(__file__).parent.glob("1/*/run.json"))
LATER = {"2": ["shifted", "dpo", "grpo", "rpo", "prm", "ppo", "draft"], "3": ["halting", "curriculum"]}


def test_every_family_is_kept():
    assert {run.name for run in RUNS} == {"ar", "masked", "block", "embedding"}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_a_released_run_opens_and_continues(run, tmp_path):
    expected = json.loads((run.parent / "expected.json").read_text())[run.name]
    for folder in (run, run / "best"):
        [out] = diffusionlm.load(folder, dtype="float32").generate(
            "5+6=", max_new_tokens=3, min_new_tokens=3, details=True, **expected.get("sampling", {})
        )
        assert (out.token_ids, out.log_probs) == (expected["token_ids"], pytest.approx(expected["log_probs"], abs=1e-4))

    copy = shutil.copytree(run, tmp_path / "run")
    size = diffusionlm.ModelSize(layers=1, width=4, heads=2, mlp_width=8, key_heads=1)
    diffusionlm.train(model=size, data=run.parent / "rows.jsonl", out=copy, steps=6, resume=True, **expected["options"])
    losses = [json.loads(line)["loss"] for line in (copy / "metrics.jsonl").read_text().splitlines()]
    assert losses[5] == pytest.approx(expected["loss_at_6"], rel=1e-3)


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in LATER for name in LATER[version]])
def test_a_run_in_a_later_format_opens_and_continues(version, name, tmp_path, monkeypatch):
    """`grpo` and `halting` have adapters, and each run with rounds stopped in the middle of one."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / version, tmp_path / "runs"))
    expected = json.loads(Path("expected.json").read_text())[name]
    if name == "prm":
        [found] = diffusionlm.load_verifier(name, dtype="float32").step_scores("5+6=", "1\n1")
    else:
        model, draft = ("start", name) if name == "draft" else (name, None)
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "details": True, "draft": draft}
        found = diffusionlm.load(model, dtype="float32").generate("5+6=", **options)[0].log_probs
    assert found == pytest.approx(expected["output"], abs=1e-4)
    diffusionlm.train(out=name, steps=6, resume=True, **expected["options"])
    assert json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[5])["loss"] == pytest.approx(
        expected["loss_at_6"], rel=1e-3, abs=1e-5
    )


def test_a_sharded_run_on_a_mixture_continues_on_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "3-sharded", tmp_path / "runs"))
    expected = json.loads(Path("expected.json").read_text())
    size = diffusionlm.ModelSize(layers=1, width=4, heads=2, mlp_width=8, key_heads=1)
    diffusionlm.train(model=size, out="run", steps=6, resume=True, **expected["options"])
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[5])
    assert last["loss"] == pytest.approx(expected["loss_at_6"], rel=1e-3)

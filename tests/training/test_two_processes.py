"""Two real CPU processes under `accelerate launch`."""

import json
from pathlib import Path

import pytest
import torch

import diffusionlm

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("entry", "held_out", "extra"),
    [
        (
            [ROOT / "train/run.py", "--resume"],
            5,
            {"family": "block", "block_size": 4, "batch_size": 8, "noise_search_every": 3},
        ),
        (
            ["-m", "diffusionlm", "train", "--resume"],
            1,
            {"family": "masked", "batch_size": 7, "accumulation": 2},
        ),
        ([ROOT / "train/run.py", "--resume"], 3, {"family": "embedding", "batch_size": 5}),
    ],
)
def test_two_processes_equal_one(launch, tmp_path, saved, pairs_file, weights, metrics, entry, held_out, extra):
    """The two take over a run that one began, and validate on rows that do not divide between them."""
    rows = pairs_file.read_text().splitlines()[:held_out]
    (tmp_path / "held.jsonl").write_text("\n".join(rows))
    options = {
        "model": saved / ("embedding" if extra["family"] == "embedding" else "ar"),
        "data": pairs_file,
        "validation_data": tmp_path / "held.jsonl",
        "dtype": "float32",
    }
    options |= {"steps": 6, "warmup_steps": 6, "lr": 0.003, "eval_every": 2, **extra}
    one = diffusionlm.train(out=tmp_path / "one", **options | {"accumulation": 1})
    two = diffusionlm.train(out=tmp_path / "two", **options | {"steps": 2})
    launch(entry, options | {"out": two})
    torch.testing.assert_close(weights(two), weights(one), atol=1e-4, rtol=0)
    assert metrics(two) == [pytest.approx(line, rel=1e-4) for line in metrics(one)]
    assert json.loads((two / "run.json").read_text())["options"]["steps"] == 6


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("block", {"objective": "grpo", "round_steps": 2, "kl_weight": 0, "lora_rank": 2}),
        ("ar", {"objective": "ppo"}),
        ("masked", {"objective": "dpo"}),
    ],
)
def test_post_training_on_two_processes_equals_one(
    launch, tmp_path, saved, preferences_file, reward, metrics, close, family, extra
):
    """Three groups do not divide between them."""
    options = {
        "model": saved / family,
        "data": preferences_file,
        "dtype": "float32",
        "steps": 3,
        "batch_size": 6,
        **extra,
    }
    if extra["objective"] != "dpo":
        options |= {"reward": reward, "group_size": 2, "max_new_tokens": 5}
    one = diffusionlm.train(out=tmp_path / "one", lr=0.01, **options)
    launch(["-m", "diffusionlm", "train"], options | {"out": tmp_path / "two", "lr": 0.01})
    assert metrics(tmp_path / "two") == close(metrics(one))

"""FSDP2 on two real CPU processes, from the launch file that GPUs use."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file

import diffusionlm
from diffusionlm.model.checkpoint import saved_steps

SPY = """
import json, os, signal, sys
from diffusionlm.cli.main import main
from diffusionlm.training.trainer import Trainer

real = Trainer.update

def update(self, step):
    metrics = real(self, step)
    [rule] = self.optimiser.rules
    held = {
        name: [p.numel(), p.to_local().numel(), rule.state[p]["exp_avg"].to_local().numel()]
        for name, p in self.objective.named_parameters()
    }
    with open(f"{__file__}.{os.environ['RANK']}", "w") as file:
        json.dump(held, file)
    if step == 4 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)
    return metrics

Trainer.update = update
main(["train", *sys.argv[1:]])
"""


def test_weights_are_sharded_and_the_updates_are_one_processs(launch, tmp_path, text_file, weights, metrics):
    """The two begin a run, are stopped by a signal to one of them, and resume. One process then finishes it."""
    options = {"model": "micro", "data": text_file, "dtype": "float32", "seq_len": 32, "block_size": 4, "ema": 0.9}
    options |= {"batch_size": 7, "warmup_steps": 9, "eval_every": 2, "noise_search_every": 3, "max_grad_norm": 0.5}
    options |= {"validation_share": 0.2}
    one, two = diffusionlm.train(out=tmp_path / "one", steps=8, **options), tmp_path / "two"
    (spy := tmp_path / "spy.py").write_text(SPY)
    arguments = options | {"out": two, "steps": 6, "accumulation": 2}
    done = launch([spy, "--resume"], arguments, "fsdp", succeeds=False)
    assert f"exitcode  : {128 + signal.SIGTERM}" in done.stderr and saved_steps(two)[-1].name == "step-000004"
    launch([spy, "--resume", "--gradient_checkpointing"], arguments, "fsdp")

    first, second = (json.loads((tmp_path / f"spy.py.{rank}").read_text()) for rank in range(2))
    assert len(first) == len(weights(one))
    for name, (size, own, moments) in first.items():
        assert own == moments == size - second[name][1] and 0.49 < own / size < 0.51
    parts = [load_file(path) for path in sorted(saved_steps(two)[-1].glob("optimiser*"))]
    assert [part["exp_avg/transformer.norm"].shape for part in parts] == [(32,), (32,)]

    diffusionlm.train(out=two, steps=8, resume=True, **options)
    torch.testing.assert_close(weights(two), weights(one), atol=1e-5, rtol=0)
    assert metrics(two) == [pytest.approx(line, rel=1e-4) for line in metrics(one)]
    best = [diffusionlm.load(run / "best", dtype="float32").transformer.state_dict() for run in (one, two)]
    torch.testing.assert_close(*best, atol=1e-5, rtol=0)


def test_sharded_dpo_takes_over_from_one_process(launch, tmp_path, saved, preferences_file, metrics, close):
    options = {"model": saved / "masked", "objective": "dpo", "data": preferences_file, "dtype": "float32"}
    options |= {"batch_size": 5, "lr": 0.01, "warmup_steps": 9, "eval_every": 1}
    one = diffusionlm.train(out=tmp_path / "one", steps=4, **options)
    two = diffusionlm.train(out=tmp_path / "two", steps=1, **options)
    done = launch(["-m", "diffusionlm", "train", "--resume"], options | {"out": two, "steps": 4}, "fsdp")
    assert "sharded" in done.stderr and metrics(two) == close(metrics(one))

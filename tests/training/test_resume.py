import itertools
import json
import math
import os
import resource
import shutil
import signal

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import diffusionlm
from diffusionlm import InputError
from diffusionlm.data import corpus, examples
from diffusionlm.model.checkpoint import saved_steps
from diffusionlm.training import setup
from diffusionlm.training.optimiser import Optimiser


@pytest.mark.parametrize("options", [{"family": "ar"}, {"family": "masked", "ema": 0.9}, {"noise_search_every": 4}])
@pytest.mark.parametrize("data", ["text_file", "pairs_file"])
def test_twelve_steps_equal_stops_at_five_and_nine(run, weights, metrics, stop_at, request, options, data):
    """Both sets of data have under 72 examples, so an epoch ends on the way."""
    options = options | {"data": request.getfixturevalue(data), "steps": 12, "batch_size": 6, "eval_every": 3}
    straight = run("straight", **options)
    stop_at(7, lambda: run(save_every=5, resume=True, **options))
    stop_at(9, lambda: run(save_every=9, resume=True, **options))
    resumed = run(resume=True, **options)
    torch.testing.assert_close(weights(resumed), weights(straight), atol=0, rtol=0)
    assert metrics(resumed) == metrics(straight)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_finished_run_extends(run, weights, monkeypatch, tmp_path, sentences, streaming):
    for module in (examples, setup):
        monkeypatch.setattr(module, "STREAM_CHUNK", 8)
    monkeypatch.setattr(corpus, "_BATCH_CHARACTERS", 200)
    (tmp_path / "long.jsonl").write_text("\n".join(json.dumps({"text": s}) for s in sentences * 9))
    options = {
        "data": tmp_path / "long.jsonl",
        "streaming": streaming,
        "decay_share": 0,
        "validation_size": 2,
    }
    for steps in (5, 9, 12, 12):
        extended = run(steps=steps, resume=True, cache_dir=tmp_path / "cache", **options)
    torch.testing.assert_close(weights(extended), weights(run("straight", steps=12, **options)), atol=0, rtol=0)
    assert (len(list(tmp_path.glob("cache/*/tokens"))) > 1) == streaming  # a stream is read only as far as needed


def test_an_existing_run_or_folder_is_never_overwritten(run, tmp_path):
    folder = run()
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    (tmp_path / "other.txt").write_text("The cat sat. " * 50)
    for options, message in [
        ({}, "already holds a run"),
        ({"resume": True, "lr": 0.5, "steps": 9}, "lr was None, now 0.5"),
        ({"resume": True, "steps": 2}, "already at step 4"),
        ({"resume": True, "steps": 9, "data": tmp_path / "other.txt"}, "data has changed"),
    ]:
        with pytest.raises(InputError, match=message):
            run(**options)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
    with pytest.raises(InputError, match="is not a run"):
        run(".", resume=True)
    with FileLock(folder / ".lock"), pytest.raises(InputError, match="another process"):
        run(resume=True, steps=9)


@pytest.mark.parametrize("room", [700, 5000, 100_000])
def test_a_full_disk_leaves_the_last_checkpoint_and_says_so(run, weights, room):
    """The limit on a file's size fails the metrics or either file of tensors, as a full disk would."""
    before, limits = weights(folder := run()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(room, (folder / "run.json").stat().st_size), limits[1]))
    try:
        with pytest.raises(InputError, match=r"File too large.*last good checkpoint is .*step-000004"):
            run(resume=True, steps=40 if room == 700 else 6, keep_checkpoints=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    torch.testing.assert_close(diffusionlm.load(folder, dtype="float32").transformer.state_dict(), before)
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-000004"]
    assert len((run(resume=True, steps=6) / "metrics.jsonl").read_text().splitlines()) == 6


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_first(run, weights, metrics, tmp_path, number, error):
    calls, handler = itertools.count(1), signal.getsignal(number)

    def loss(scores):
        if next(calls) == 3:
            signal.raise_signal(number)
        return -scores.weighted_sum()

    with pytest.raises(error):
        run(objective=loss, steps=6)
    assert [path.name for path in saved_steps(tmp_path / "run")] == ["step-000003"]
    resumed, straight = run(objective=loss, steps=6, resume=True), run("straight", steps=6)
    torch.testing.assert_close(weights(resumed), weights(straight), atol=0, rtol=0)
    assert metrics(resumed) == metrics(straight) and signal.getsignal(number) == handler


def test_a_kill_at_any_change_to_the_folder_loses_nothing(run, weights, metrics, tmp_path, monkeypatch):
    """A copy of the folder, taken before each renaming or deletion, is what a kill there would leave."""
    options, copies = {"steps": 4, "save_every": 1, "eval_every": 2, "keep_checkpoints": 1, "resume": True}, []

    def copying(real):
        def call(*arguments, **keywords):
            if (tmp_path / "run").exists():
                copies.append(shutil.copytree(tmp_path / "run", tmp_path / f"copy-{len(copies)}"))
            return real(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        straight = run(**options)
    assert len(copies) > 20
    for copy in copies:
        resumed = run(copy.name, **options)
        torch.testing.assert_close(weights(resumed), weights(straight), atol=0, rtol=0)
        assert metrics(resumed) == metrics(straight) and not list(resumed.rglob("*.partial"))
        torch.testing.assert_close(
            *(load_file(f / "best/model.safetensors") for f in (resumed, straight)), atol=0, rtol=0
        )


@pytest.mark.parametrize("name", ["model.safetensors", "optimiser.safetensors", "progress.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_checkpoint_is_named(run, name, damage):
    path = saved_steps(run())[-1] / name
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.unlink() if damage == "gone" else path.write_bytes(data[: len(data) // 2] if damage == "cut" else data)
    with pytest.raises(InputError, match=f"step-000004.*{name.partition('.')[0]}"):
        run(resume=True, steps=5)


def test_weights_that_overflow_are_not_saved(run, weights):
    before = weights(folder := run(steps=1))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match=r"weights are not finite.*step-000001"):
        patch.setattr(Optimiser, "lr", lambda self, step: math.inf)
        run(steps=2, resume=True, keep_checkpoints=1)
    torch.testing.assert_close(weights(folder), before)


def test_a_loss_that_is_not_finite_stops_the_run(run, tmp_path):
    factors = iter([1, 1, torch.nan])
    with pytest.raises(InputError, match="not finite at step 3"):
        run(objective=lambda scores: -scores.weighted_sum() * next(factors), save_every=1)
    assert all(p.isfinite().all() for p in diffusionlm.load(tmp_path / "run").transformer.parameters())


def test_a_run_whose_checkpoints_were_deleted_keeps_its_best(run):
    folder = run(save_every=2)
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(InputError, match="checkpoints are gone"):
        run(resume=True, steps=9)
    assert diffusionlm.load(folder / "best").family.name == "block"


def test_a_run_that_never_started_does_not_block_the_corrected_command(run, metrics):
    with pytest.raises(InputError, match="noise_schedule"):
        run(noise_schedule=lambda t: t)
    assert len(metrics(run())) == 4


def test_a_changed_stream_is_refused(run, tmp_path):
    (path := tmp_path / "long.txt").write_text("The cat sat. " * 5000 + "Owl")
    run(data=path, streaming=True)
    path.write_text("The cat sat. " * 5000 + "Dog")
    with pytest.raises(InputError, match="data has changed"):
        run(data=path, streaming=True, resume=True, steps=5)

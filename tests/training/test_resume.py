import json
import shutil

import pytest
import torch
from filelock import FileLock

import diffusionlm
from diffusionlm import InputError
from diffusionlm.data import corpus, examples
from diffusionlm.training import run_folder, setup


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


def test_a_failed_save_leaves_the_last_checkpoint(run, weights, monkeypatch):
    before = weights(folder := run())

    def full_disk(*arguments):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(run_folder, "save_file", full_disk)
        run(resume=True, steps=6, keep_checkpoints=1)
    torch.testing.assert_close(diffusionlm.load(folder, dtype="float32").transformer.state_dict(), before)
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-000004"]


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

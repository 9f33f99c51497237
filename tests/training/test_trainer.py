import json
import math

import pytest
import torch
from accelerate import tracking
from safetensors.torch import load_file

import diffusionlm
from diffusionlm import InputError

FAMILIES = ["ar", "masked", "block"]
SAME = {"atol": 0, "rtol": 0}
ROUNDING = {
    "atol": 2e-4,
    "rtol": 0,
}  # of a step of 8e-3: Adam magnifies rounding where a gradient is near zero


@pytest.mark.parametrize("family", FAMILIES)
def test_fine_tuning_learns_answers_of_different_lengths(run, tmp_path, family):
    rows = {"cat?": "It sat in the barn.", "Where is the dog?": "Hid.", "7": "An owl slept."}
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in rows.items()
    ]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, chats)))
    folder = run(family=family, data=tmp_path / "chat.jsonl", seq_len=64, steps=300, batch_size=6, validation_share=0)
    results = diffusionlm.load(folder).generate(list(rows), chat=True)
    assert [(r.text, r.finish_reason) for r in results] == [(answer, "stop") for answer in rows.values()]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pretraining_logs_each_update_and_keeps_the_best(run, dtype):
    folder = run(steps=40, eval_every=10, save_every=10, dtype=dtype, validation_share=0.2)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 41))
    assert all(line["lr"] > 0 and line["tokens_per_second"] > 0 and math.isfinite(line["loss"]) for line in lines)
    losses = [line["validation_loss"] for line in lines[9::10]]
    assert losses[-1] < losses[0] < math.log(290)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-000030", "step-000040"]
    assert {x.dtype for x in load_file(folder / "best/model.safetensors").values()} == {torch.float32}


def test_best_is_the_least_validation_loss_not_the_last(run, weights, metrics, tmp_path):
    (tmp_path / "other.txt").write_text("0123456789" * 9)
    folder = run(steps=12, eval_every=1, save_every=1, keep_checkpoints=12, validation_data=tmp_path / "other.txt")
    step = min(metrics(folder), key=lambda line: line["validation_loss"])["step"]
    assert step < 12
    wanted = load_file(folder / f"checkpoints/step-{step:06d}/model.safetensors")
    torch.testing.assert_close(
        diffusionlm.load(folder / "best", dtype="float32").transformer.state_dict(), wanted, **SAME
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_accumulation_and_checkpointing_change_no_update(run, weights, pairs_file, family):
    options = {"family": family, "data": pairs_file, "batch_size": 8}
    wanted = weights(run("plain", **options))
    for name, change in {"2x4": {"accumulation": 2}, "uneven": {"accumulation": 3}}.items():
        torch.testing.assert_close(weights(run(name, **options, **change)), wanted, **ROUNDING)
    torch.testing.assert_close(weights(run("again", **options, gradient_checkpointing=True)), wanted, **SAME)


def test_validation_does_not_disturb_training(run, weights):
    options = {"ema": 0.5, "noise_search_every": 3}
    torch.testing.assert_close(weights(run("often", eval_every=1, **options)), weights(run("once", **options)), **SAME)


def test_ema_is_the_average_of_the_live_weights(run, weights):
    folder = run("live", save_every=1, keep_checkpoints=4)
    history = [load_file(path / "model.safetensors")["norm"] for path in sorted((folder / "checkpoints").iterdir())]
    wanted = sum(x * share for x, share in zip(history, [1, 2, 4, 8], strict=True)) / 15
    torch.testing.assert_close(weights(run("averaged", ema=0.5))["norm"], wanted)


@pytest.mark.parametrize(
    "change",
    [
        *({"seed": 1}, {"lr": 1e-3}, {"warmup_steps": 0}, {"decay_share": 1.0}, {"weight_decay": 0.0}),
        *({"betas": (0.5, 0.9)}, {"max_grad_norm": 0.0}, {"block_size": 4}, {"dtype": "bfloat16"}),
        *({"noise_schedule": "cosine"}, {"noise_schedule": lambda t: 1 - t**2}, {"noise_range": (0.5, 0.6)}),
        {"objective": lambda scores: -scores.log_probs().sum()},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_option_changes_the_weights(run, weights, change):
    assert not torch.equal(weights(run("default"))["head.weight"], weights(run("changed", **change))["head.weight"])


def test_a_users_loss_can_rebuild_the_default(run, weights):
    ours = weights(run("ours", objective=lambda scores: -(scores.weights * scores.log_probs()).sum()))
    torch.testing.assert_close(ours, weights(run("default")), **ROUNDING)


def test_the_vocabulary_is_the_tokenizers_plus_a_mask(run, saved, tokenizer):
    for family, extra in (("ar", 0), ("masked", 1)):
        model = diffusionlm.load(run(family, family=family, tokenizer=saved / "ar"))
        assert model.transformer.config.vocab_size == len(tokenizer) + extra


def test_training_continues_from_a_checkpoint_of_another_family(run, saved, weights):
    folder = run(model=saved / "ar", family="block", block_size=8, lr=1e-6)
    assert diffusionlm.load(folder).family.block_size == 8
    wanted = load_file(saved / "ar/model.safetensors")["layers.0.qkv.weight"]
    torch.testing.assert_close(weights(folder)["layers.0.qkv.weight"], wanted, atol=1e-4, rtol=0)


def test_trackers_get_every_update(run, monkeypatch):
    logged = []

    class Recorder(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "wandb", False, None

        def __init__(self, name):
            super().__init__()

        def log(self, values, step):
            logged.append((step, values["step"]))

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "wandb", Recorder)
    monkeypatch.setattr(tracking, "_available_trackers", [tracking.LoggerType.WANDB])
    run(log_with="wandb")
    assert logged == [(step, step) for step in range(1, 5)]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model": "huge"}, "not a preset"),
        ({"family": "ar", "block_size": 4}, "block_size"),
        ({"family": "ar", "noise_range": (0.1, 0.5)}, "noise_range"),
        ({"answer_length": 8}, "answer_length"),
        ({"family": "masked", "answer_length": 8}, "plain text"),
        ({"seq_len": 30}, "multiple of block_size"),
        ({"accumulation": 5}, "batch_size"),
        ({"steps": 0}, "steps"),
        ({"noise_range": (0.5, 0.1)}, "noise_range"),
        ({"log_with": "nothing"}, "log_with"),
        ({"data": "absent.txt"}, "no such file"),
        ({"validation_data": "absent.txt"}, "no such file"),
    ],
)
def test_bad_options_are_named_and_leave_no_run(run, tmp_path, options, named):
    with pytest.raises(InputError, match=named):
        run(**options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", [{"attention": "portable"}, {"attention": "reference"}, {"compile": True}])
def test_backends_and_compiling_change_no_update(run, weights, monkeypatch, options):
    """Compiling traces the whole layer here, but generates no C++, which would need a compiler and a minute."""
    traced, real = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f: real(f, backend=lambda graph, inputs: traced.append(graph) or graph)
    )
    torch.testing.assert_close(weights(run("other", **options)), weights(run("default")), **ROUNDING)
    assert bool(traced) == ("compile" in options)

import contextlib
import io
import json
import random

import pytest
import torch

import diffusionlm
from diffusionlm import InputError, ModelSize
from diffusionlm.cli.main import main

PUBLISHED = {
    "embedding_loss": "diffuseq",
    "noise_schedule": "sqrt",
    "normalise_embeddings": False,
    "self_conditioning": False,
    "absorbing": False,
    "importance_sampling": True,
    "diffusion_steps": 32,
}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_it_learns_to_copy_from_pure_noise_whatever_the_reference_says(tmp_path, metrics):
    rng = random.Random(0)
    sources = list(dict.fromkeys("".join(rng.choices("0123456789", k=rng.randint(4, 9))) for _ in range(9000)))
    run = diffusionlm.train(
        model=ModelSize(layers=2, width=64, heads=4, mlp_width=128),
        family="embedding",
        data=write(tmp_path / "train.jsonl", [{"src": s, "trg": s} for s in sources[200:]]),
        out=tmp_path / "run",
        seq_len=20,
        batch_size=32,
        steps=600,
        validation_size=32,
        dtype="float32",
    )
    test = write(tmp_path / "test.jsonl", [{"src": s, "trg": s} for s in sources[:200]])
    found = {m.metric: m.value for m in diffusionlm.evaluate(model=run, task="seq2seq", data=test, temperature=1)}
    assert found["exact_match"] > 0.95
    other = write(
        tmp_path / "other.jsonl", [{"src": s, "trg": "7" * (1 + i % 40)} for i, s in enumerate(sources[:200])]
    )
    outputs = [run_sample(run, path) for path in (test, other)]
    assert outputs[0] == outputs[1]
    last = metrics(run)[-1]
    assert last["validation_chrf"] > 90
    assert {f"loss_noise_{band}" for band in (1, 2, 3, 4)} < last.keys()


def run_sample(run, path):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["sample", str(run), "--prompts", str(path), "--json", "--details", "--temperature", "1"])
    return out.getvalue()


@pytest.mark.parametrize("options", [{}, PUBLISHED])
def test_resuming_accumulating_and_validating_change_no_update(run, weights, metrics, pairs_file, options):
    options = options | {"family": "embedding", "data": pairs_file, "batch_size": 96, "decay_share": 0}
    straight = run("straight", steps=7, eval_every=2, validation_size=3, **options)
    run("stopped", steps=5, validation_size=3, **options)
    resumed = run("stopped", steps=7, validation_size=3, resume=True, **options)
    torch.testing.assert_close(weights(resumed), weights(straight), atol=0, rtol=0)
    split = run("split", steps=7, accumulation=3, validation_size=3, **options)
    assert metrics(split)[-1] == pytest.approx(metrics(straight)[-1], rel=1e-3)


def test_bfloat16_self_conditioning_trains_every_weight(run, weights, pairs_file):
    options = {"family": "embedding", "data": pairs_file, "dtype": "bfloat16", "weight_decay": 0}
    first, later = weights(run("first", steps=1, **options)), weights(run("later", steps=3, **options))
    assert [name for name in first if torch.equal(first[name], later[name])] == []


@pytest.mark.parametrize("kind", ["text", "no source", "empty source"])
def test_rows_with_no_source_train_unconditional_generation(run, tmp_path, text_file, kind):
    rows = [{"trg": "one two three"} | ({"src": ""} if kind == "empty source" else {})] * 40
    data = text_file if kind == "text" else write(tmp_path / "rows.jsonl", rows)
    model = diffusionlm.load(run(family="embedding", data=data, steps=4 if kind == "text" else 120, lr=0.02))
    outputs = model.generate("", num_samples=4, min_new_tokens=31 * (kind == "text"))
    if kind == "text":
        assert len({tuple(out.token_ids) for out in outputs if len(out.token_ids) == 31}) == 4
    else:
        assert [out.text for out in outputs] == ["one two three"] * 4


def test_long_sources_and_targets_are_counted(run, tmp_path, caplog):
    rows = [{"src": "1", "trg": "2"}] * 4 + [{"src": "1" * 40, "trg": "2"}] * 2 + [{"src": "1", "trg": "2" * 9}] * 3
    run(family="embedding", data=write(tmp_path / "rows.jsonl", rows), answer_length=6)
    assert "skipped 2 rows whose prompts fill" in caplog.text
    assert "cut 3 of 7 answers" in caplog.text


def test_a_users_schedule_is_kept_in_the_checkpoint(run):
    model = diffusionlm.load(run(family="embedding", noise_schedule=lambda t: 1 - t, diffusion_steps=50))
    assert model.family.signal_shares(8, 8)[[0, -1]] == pytest.approx([0.99, 0.01])


def test_options_that_would_do_nothing_are_refused(run, saved):
    for options, message in [
        ({"family": "masked", "absorbing": False}, "absorbing cannot be used with the masked"),
        ({"family": "block", "noise_schedule": "sqrt"}, "noise_schedule must be one of linear, cosine"),
        ({"family": "embedding", "noise_range": (0.1, 0.9)}, "noise_range cannot"),
        ({"family": "embedding", "normalise_embeddings": False}, "needs normalise_embeddings"),
        ({"family": "embedding", "noise_schedule": lambda t: t}, "must fall"),
        ({"model": saved / "embedding", "embedding_width": 8}, "only for a preset"),
        ({"model": saved / "ar", "family": "embedding"}, "cannot become"),
    ]:
        with pytest.raises(InputError, match=message):
            run(**options)

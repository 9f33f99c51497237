import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import diffusionlm
from diffusionlm.cli import display
from diffusionlm.cli.main import main, parse
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.demo import run_demo
from diffusionlm.evaluation.plots import plot_reveal_steps

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        main([str(argument) for argument in arguments])
        out = capsys.readouterr().out
        return [json.loads(line) for line in out.splitlines()] if "--json" in arguments else out

    return run


@pytest.mark.parametrize("arguments", [[], ["train"], ["sample"], ["eval"], ["bench"], ["chat"], ["export"]])
def test_help_does_not_import_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "diffusionlm", *arguments, "--help"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout[:18]) == (0, "usage: diffusionlm")
    assert "torch" not in done.stderr


def test_every_sampling_option_is_on_the_command_line(capsys):
    with pytest.raises(SystemExit):
        main(["sample", "--help"])
    out = capsys.readouterr().out
    assert [f.name for f in fields(SamplingOptions) if f"--{f.name}" not in out] == ["quota"]


def test_train_sample_eval_bench_and_convert(command, tmp_path, text_file):
    run = tmp_path / "run"
    command(
        "train",
        "--model",
        "tiny",
        "--data",
        text_file,
        "--out",
        run,
        "--steps",
        2,
        "--seq_len",
        32,
        "--batch_size",
        2,
    )
    (tmp_path / "prompts.txt").write_text("The cat\n007\nThe\n")
    lines = command("sample", run, "--prompts", tmp_path / "prompts.txt", "--max_new_tokens", 6, "--steps", 3, "--json")
    wanted = diffusionlm.load(run).generate(["The cat", "007", "The"], max_new_tokens=6, steps=3)
    assert lines == [
        {k: getattr(c, k) for k in ("text", "token_ids", "finish_reason", "forward_passes")} for c in wanted
    ]
    assert (
        command("sample", run, "--prompt", "007", "--max_new_tokens", 6, "--steps", 3, "--show")
        == wanted[1].text + "\n"
    )
    command("sample", run, "--prompt", "The", "--max_new_tokens", 6, "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    scoring = "eval", run, "--task", "perplexity", "--data", text_file, "--limit", 3
    assert list(command(*scoring, "--json")[0]) == ["task", "metric", "value", "stderr", "count"]
    assert "perplexity_upper_bound" in command(*scoring)
    timing = "bench", run, "--batch_sizes", 1, "--new_tokens", 4, "--repeats", 1, "--schedules", "steps=2"
    assert [line["family"] for line in command(*timing, "--json")] == ["block", "ar", "ar"]
    assert "threads" in command(*timing)
    command("convert", run, "--family", "masked", "--out", tmp_path / "masked")
    assert diffusionlm.load(tmp_path / "masked").family.name == "masked"


@pytest.mark.parametrize("text", ["007", "null", "[1, 2]", "a: b", "", " two\nlines "])
def test_text_stays_as_typed(text):
    options, _ = parse("sample", ["model", "--prompt", text, "--suffix", text])
    assert (options.prompt, options.suffix) == (text, text)
    assert parse("sample", ["model", "--prompt", "a", "--stop", text or "x"])[0].stop == [text or "x"]


def test_the_command_line_overrides_a_recipe(tmp_path):
    recipe = "model: tiny\r\ndata: a.txt\r\nout: run\r\nlr: 1e-3\r\nsteps: 5\r\nstreaming: true\r\nlog_with: wandb\r\n"
    recipe += "family:\r\ntokenizer: null\r\nresume: True"
    (tmp_path / "recipe.yaml").write_bytes(recipe.encode("utf-8-sig"))
    options, _ = parse("train", ["--steps", "7", "--config", str(tmp_path / "recipe.yaml"), "--no_streaming"])
    assert (options.model, options.lr, options.steps, options.streaming) == ("tiny", 0.001, 7, False)
    assert (options.log_with, options.family, options.tokenizer, options.resume) == (["wandb"], None, None, True)


@pytest.mark.parametrize(
    "recipe", [*ROOT.glob("train/recipes/*"), *ROOT.glob("sample/recipes/*")], ids=lambda p: p.name
)
def test_recipes_parse(recipe):
    name = "train" if recipe.parts[-3] == "train" else "bench" if recipe.name.startswith("bench") else "sample"
    given = {"train": [], "bench": ["model"], "sample": ["model", "--prompt", "a"]}[name]
    assert parse(name, [*given, "--config", str(recipe)])[0].model


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("fly", "fly is not a command"),
        ("train --model tiny", "--data, --out"),
        ("train --model tiny --data a.txt --out run --stepz 3", "--stepz"),
        ("train --model tiny --data a.txt --out run --steps many", "steps"),
        ("train --config absent.yaml", "absent.yaml"),
        ("sample model", "--prompt"),
        ("sample model --prompts absent.txt", "absent.txt"),
        ("sample model --prompt a --device abacus", "device"),
        ("eval model --task fly", "perplexity, generation"),
        ("eval model --task perplexity", "needs data"),
    ],
)
def test_errors_are_short_and_name_the_cause(arguments, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    captured = capsys.readouterr()
    assert (captured.out, captured.err[:7]) == ("", "error: ")
    assert named in captured.err


def test_text_is_never_markup(make_model, capsys, tmp_path):
    hostile = "[bold]\x1b[2J $\\frac{$ <b>"
    list(display.animate(make_model("block"), [hostile], SamplingOptions(max_new_tokens=4)))
    frames = capsys.readouterr().err
    assert "[bold]\\x1b[2J" in frames
    assert "\N{LIGHT SHADE}" in frames
    plot_reveal_steps([(hostile, ["$x^$", "\n", "b"], [1, 0, 2])], tmp_path / "plot.svg")
    assert "$x^$" in (tmp_path / "plot.svg").read_text()


def test_a_short_demo_races_twins_on_unseen_problems(tmp_path, capsys):
    results = run_demo(tmp_path, display.show_demo_problem, steps=5, unseen=3)
    assert [(r["family"], r["batch_size"], r["accuracy"]) for r in results] == [("block", 1, 0), ("ar", 1, 0)]
    train, test = ((tmp_path / f"{name}.jsonl").read_text().splitlines() for name in ("train", "test"))
    assert not set(train) & set(test)
    row = json.loads(test[0])
    assert row["prompt"] in capsys.readouterr().err
    assert int(row["completion"]) == 3 * int(row["prompt"][2:-1])
    assert len(diffusionlm.load(tmp_path / "block").tokenizer.encode([row["completion"]])[0]) >= 32


def test_a_quota_on_the_command_line_replaces_the_recipes():
    arguments = ["model", "--prompt", "a", "--config", str(ROOT / "sample/recipes/llada.yaml"), "--threshold", "0.9"]
    options, _ = parse("sample", arguments)
    assert (options.threshold, options.steps, options.block_size) == (0.9, None, 32)


def test_a_recipes_names_may_be_typed_loosely(tmp_path):
    (recipe := tmp_path / "r.yaml").write_text("Model: micro\nDATA: a.txt\nout: x\nBatch Size: 3\nseq-len: 32\n")
    options, _ = parse("train", ["--config", str(recipe)])
    assert (options.model, options.batch_size, options.seq_len) == ("micro", 3, 32)

import json

import pytest
import torch

import diffusionlm
from diffusionlm import InputError
from diffusionlm.cli.main import main
from diffusionlm.data.options import SourceOptions
from diffusionlm.data.source import Source
from diffusionlm.data.worked import read_worked
from diffusionlm.model.config import ThinkingConfig
from diffusionlm.training.options import TrainOptions
from diffusionlm.training.trainer import Trainer

PROMPTS = ["The cat", "T", "The owl hid in"]


@pytest.fixture
def think(run, pairs_file):
    return lambda name="run", **options: run(name, **{"objective": "rollout", "data": pairs_file} | options)


@pytest.fixture
def worked(tmp_path):
    rows = [
        {"question": f"{a}+{b}+1", "steps": [f"{a + b}", "+1"], "answer": f"={a + b + 1}"}
        for a in range(4)
        for b in range(4)
    ]
    (path := tmp_path / "worked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"thoughts": "gumbel", "final_thought_temperature": 0.5, "halting": True},
        {"thoughts": "reinmax", "family": "block", "block_size": 4},
        {"thoughts": "straight_through", "family": "masked"},
    ],
    ids=str,
)
def test_stopping_accumulating_and_checkpointing_change_nothing(think, weights, stop_at, options):
    whole = weights(think("whole", **options))
    stop_at(2, lambda: think(save_every=2, **options))
    torch.testing.assert_close(weights(think(resume=True, **options)), whole, atol=0, rtol=0)
    split = think("split", accumulation=2, gradient_checkpointing=True, **options)
    torch.testing.assert_close(weights(split), whole, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["ar", "masked", "block"])
def test_a_model_learns_through_its_thoughts_and_needs_them(run, tmp_path, family, capsys):
    rows = [{"prompt": f"{n}:", "completion": str(n * 7 % 10)} for n in range(10)]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"steps": 150, "batch_size": 20, "validation_data": data, "thought_count": 2, "lr": 0.01}
    folder = run(
        objective="rollout", data=data, family=family, **options, **{"block_size": 2} if family == "block" else {}
    )
    assert diffusionlm.evaluate(model=folder, task="gsm8k", data=data)[0].value >= 0.9
    assert diffusionlm.evaluate(model=folder, task="perplexity", data=data)[0].value < 1.3
    main(["sample", str(folder), "--prompt", "3:", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert len(printed["thoughts"]) == 2 and printed["forward_passes"] > 2
    main(["sample", str(folder), "--prompt", "3:"])
    assert f"thoughts: {printed['thoughts'][0]!r}" in capsys.readouterr().err
    lm = diffusionlm.load(folder, dtype="float32")
    soft, hard = (lm.generate("3:", details=True, hard_thoughts=hard)[0].log_probs for hard in (False, True))
    assert soft != pytest.approx(hard, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"thoughts": "expected"}, {"halting": True}], ids=str)
def test_sampling_likelihood_and_training_see_the_same_thoughts(think, options):
    lm = diffusionlm.load(think(**options), dtype="float32")
    if options.get("halting"):
        lm.transformer.halt.weight.data.normal_(0, 1, generator=torch.Generator().manual_seed(2))
    prompts = [*PROMPTS, "fox", "in the", "slept."]
    together = lm.generate(prompts, max_new_tokens=3, min_new_tokens=3, details=True)
    assert (len({len(out.thoughts) for out in together}) > 1) == bool(options.get("halting"))
    for prompt, out in zip(prompts, together, strict=True):
        [alone] = lm.generate(prompt, max_new_tokens=3, min_new_tokens=3)
        assert (alone.token_ids, alone.thoughts) == (out.token_ids, out.thoughts)
        thinker = lm.thinker(options.get("thoughts", "hidden"))
        context = thinker.think(thinker.start(lm.encode(prompt)), len(out.thoughts)).context
        trained = thinker.log_likelihood(context, [out.token_ids], lm.muser.mark).item()
        assert trained == pytest.approx(lm.log_likelihood(prompt, [out.token_ids])[0], abs=1e-4)
    [free] = lm.generate(prompts[0], max_new_tokens=3, details=True)
    assert sum(free.log_probs) == pytest.approx(lm.log_likelihood(prompts[0], [free.token_ids])[0], abs=1e-4)


@pytest.mark.parametrize("family", ["masked", "block"])
def test_one_hot_thoughts_act_as_the_tokens_that_they_are(make_model, think, tmp_path, family):
    make_model(family).save(tmp_path / "start")
    lm = diffusionlm.load(think(model=tmp_path / "start", thoughts="reinmax"), dtype="float32")
    prompts = lm.encode(PROMPTS)
    musings, found = lm.muser.muse(prompts), lm.generate(PROMPTS, max_new_tokens=5, guidance=0.5)
    object.__setattr__(lm.transformer.config, "thinking", None)
    spelt = [[*prompt, *musing.nearest, lm.muser.mark] for prompt, musing in zip(prompts, musings, strict=True)]
    assert [out.token_ids for out in found] == [
        out.token_ids for out in lm.generate(spelt, max_new_tokens=5, guidance=0.5)
    ]


def test_the_curriculum_trades_steps_for_thoughts(worked, size, tmp_path):
    options = {
        "objective": "rollout",
        "curriculum": 2,
        "thoughts_per_step": 2,
        "thought_count": 2,
        "validation_share": 0,
    }
    trainer = Trainer(TrainOptions(model=size, data=worked, out=tmp_path / "run", batch_size=16, **options))
    seen = []
    for step in range(1, 8):
        batch, decode = trainer.objective.batch(step), trainer.model.tokenizer.decode
        [example] = [item.noised.example for item in batch.items if decode(item.prompt) == "1+2+1"]
        seen.append(((example.tokens < 0).sum(), decode(example.tokens[example.prompt_length : -1]), batch.restart))
    assert seen[::2] == [(0, "3\n+1\n=4", False), (2, "+1\n=4", True), (2, "=4", True), (2, "=4", False)]
    assert seen[1::2] == [(count, text, False) for count, text, _ in seen[:6:2]]


def test_steps_can_be_the_lines_of_an_answer(think, metrics):
    folder = think(data="arithmetic:digits=1,rows=40", curriculum=1, thought_count=2, seq_len=64)
    assert [line["thoughts"] for line in metrics(folder)] == [0, 1, 2, 2]


@pytest.mark.parametrize("cell", ['"[""a b"", 7]"', '"a b\n7"'])
def test_a_cell_holds_steps_as_a_list_or_as_lines(tmp_path, cell):
    (path := tmp_path / "rows.csv").write_text(f"Question,Steps,Answer\nq,{cell},007\nunanswered,,\n")
    assert read_worked(Source(path, SourceOptions()), with_steps=True) == [("q", ["a b", "7"], "007")]


def test_held_out_rows_need_no_steps(think, worked, pairs_file, metrics):
    assert (
        metrics(think(data=worked, validation_data=pairs_file, curriculum=1, thought_count=1))[-1]["validation_loss"]
        > 0
    )


def test_training_further_keeps_the_way_of_thinking(think):
    first = think("first", thoughts="gumbel", thought_count=3, final_thought_temperature=0.5, halting=True)
    lm = diffusionlm.load(think(model=first))
    assert lm.transformer.config.thinking == ThinkingConfig("gumbel", 3, 0.5, True)
    assert (lm.thinker().options.thoughts, lm.thinker().options.temperature) == ("gumbel", 0.5)
    changed = diffusionlm.load(think("changed", model=first, thoughts="reinmax", halting=False))
    assert changed.transformer.config.thinking == ThinkingConfig("reinmax", 3, 1.0, False)


def test_bench_leaves_out_transformers_which_cannot_think(think):
    results = diffusionlm.bench(model=think(), batch_sizes=[1], new_tokens=[2], repeats=1)
    assert {result["engine"] for result in results} == {"diffusionlm"}


def test_adapters_learn_to_halt(think, saved):
    lm = diffusionlm.load(think(model=saved / "ar", lora_rank=2, halting=True), dtype="float32")
    assert lm.transformer.halt.weight.any() and lm.generate("The", max_new_tokens=2)[0].thoughts


def test_what_would_drop_the_thoughts_is_refused(think, run, saved, tmp_path):
    folder = think()
    lm = diffusionlm.load(folder)
    for call, message in [
        (lambda: lm.export(tmp_path / "public"), "a model that thinks"),
        (lambda: lm.convert("block"), "cannot become block"),
        (lambda: lm.generate("The", draft="context"), "a model that thinks"),
        (lambda: lm.generate([[5] * 30]), "has 35 tokens"),
        (lambda: run("plain", model=folder), "only the rollout objective"),
        (lambda: diffusionlm.load(saved / "ar").generate("The", hard_thoughts=True), "rollout objective"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curriculum": 1, "thought_count": 1}, "no steps for a curriculum"),
        ({"curriculum": 2}, "begins after 10 updates"),
        ({"family": "masked", "answer_length": 2}, "more than answer_length"),
        ({"family": "block", "halting": True}, "halting cannot be used"),
        ({"family": "embedding"}, "embedding family"),
        ({"thought_temperature": 2.0}, "no effect on hidden"),
        ({"halting_prior": 0.5}, "without halting"),
        ({"objective": "nll", "thought_count": 2}, "cannot be used with the nll"),
        ({"thought_count": 40}, "no row fits"),
    ],
)
def test_bad_options_are_refused(think, options, message):
    with pytest.raises(InputError, match=message):
        think(**options)

import itertools
import json
from collections import Counter

import pytest
import torch

import diffusionlm
from diffusionlm import InputError
from diffusionlm.decoding.copying import copy_after, searchable
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.training.options import TrainOptions
from diffusionlm.training.trainer import Trainer

PROMPTS = ["The cat", "The dog sat in the barn. The dog", "", "The owl hid in", "The"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, size, sentences):
    """A model of the sentences, and the options of a drafter that has been trained for it."""
    folder = tmp_path_factory.mktemp("draft")
    common = {"dtype": "float32", "batch_size": 8, "warmup_steps": 5}
    (folder / "long.txt").write_text(" ".join(sentences))
    diffusionlm.train(
        model=size, family="ar", data=folder / "long.txt", out=folder / "ar", seq_len=64, steps=100, **common
    )
    (folder / "prompts.txt").write_text("\n".join(s[: 3 + i % 20] for i, s in enumerate(sentences)))
    options = TrainOptions(
        model=folder / "ar",
        objective="draft",
        data=folder / "prompts.txt",
        out=folder / "drafter",
        max_new_tokens=24,
        draft_tokens=4,
        draft_layers=1,
        steps=40,
        resume=True,
        **common,
    )
    Trainer(options).run()
    return diffusionlm.load(folder / "ar", dtype="float32"), options


@pytest.mark.parametrize("kind", ["drafter", "context"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 1, "max_new_tokens": 100},
        {"batch_size": 2, "temperature": 0.7, "num_samples": 3},
        {"top_k": 3, "stop": "wood", "min_new_tokens": 4},
        {"stop_token_ids": [14], "max_new_tokens": 1},
    ],
)
def test_a_draft_changes_the_passes_and_not_the_output(trained, kind, options):
    """100 new tokens go beyond the context, and a batch of 2 admits prompts in mid-answer."""
    model, run = trained
    options = {"max_new_tokens": 30, "details": True} | options
    plain = model.generate(PROMPTS, **options)
    drafted = model.generate(PROMPTS, draft=run.out if kind == "drafter" else kind, **options)
    for a, b in zip(plain, drafted, strict=True):
        assert (b.token_ids, b.text, b.finish_reason) == (a.token_ids, a.text, a.finish_reason)
        assert b.log_probs == pytest.approx(a.log_probs, abs=1e-4)
    passes = [sum(result.forward_passes for result in results) for results in (plain, drafted)]
    assert passes[1] < passes[0] or options["max_new_tokens"] == 1


def test_drafted_samples_have_the_models_distribution(trained, canvas_logits):
    """Three tokens, each from the likeliest three, against enumeration on transformers."""
    model, run = trained
    [prompt], count, exact = model.encode("The cat sat in the barn. The"), 3000, {}
    for ranks in itertools.product(range(3), repeat=3):
        tokens, chance = [], 1.0
        for rank in ranks:
            best = (canvas_logits(model, prompt + tokens)[-1] / 1.5).topk(3)
            tokens, chance = [*tokens, int(best.indices[rank])], chance * float(best.values.softmax(0)[rank])
        exact[tuple(tokens)] = chance
    options = {"max_new_tokens": 3, "top_k": 3, "temperature": 1.5, "num_samples": count, "batch_size": 8}
    results = model.generate(prompt, draft=run.out, **options)
    found = Counter(tuple(result.token_ids) for result in results)
    assert found.keys() <= exact.keys()
    assert sum((found[t] - count * p) ** 2 / (count * p) for t, p in exact.items()) < 54  # chi-squared at 0.001
    assert sum(result.forward_passes for result in results) < 2.9 * count


def test_decoding_feeds_the_drafter_what_training_did(trained, monkeypatch):
    model, run = trained
    objective = Trainer(run).objective
    [item] = objective.batch(1).items[:1]
    with torch.no_grad():
        wanted = dict(zip(item.anchors.tolist(), objective._fill([item])[0].split(4), strict=True))
    engine = model.engine(SamplingOptions(draft=run.out, max_new_tokens=24))
    state, compared = engine.start([item.trace.read("tokens")[: item.trace.prompt_length].tolist()]), []

    def guess(hidden, copied, real=engine.drafter.guess):
        if (anchor := state.rows[0].cached) in wanted:  # traces keep their states in bfloat16
            torch.testing.assert_close(hidden, wanted[anchor], atol=0.05, rtol=0)
            compared.append(anchor)
        return real(hidden, copied)

    monkeypatch.setattr(engine.drafter, "guess", guess)
    while state.rows:
        engine.step(state)
    assert len(compared) >= 3


def test_the_drafter_learns_and_beats_copying(trained):
    model, run = trained
    last = json.loads((run.out / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["validation_accepted"] > 2
    passes = [model.generate("The cat", max_new_tokens=24, draft=d)[0].forward_passes for d in (run.out, "context")]
    assert passes[0] < passes[1]


def test_a_failing_drafter_is_asked_less(trained, monkeypatch):
    model, run = trained
    engine, asked = model.engine(SamplingOptions(draft=run.out, max_new_tokens=100)), []

    def guess(hidden, copied):
        asked.append(1)
        return torch.ones_like(copied), torch.full([len(copied)], 0.9)

    monkeypatch.setattr(engine.drafter, "guess", guess)
    monkeypatch.setattr("diffusionlm.decoding.speculation.copy_after", lambda text, end, count: ([1] * count, 0))
    passes = len(list(engine.run(model.encode("The cat"))))
    assert len(asked) < passes / 4


def test_copies_follow_the_latest_of_the_longest_matches():
    tokens = [1, 2, 3, 9, 2, 4, 1, 2, 5, 7, 2, 6, 1, 2]
    assert copy_after(searchable(tokens), len(tokens), 3) == ([5, 7, 2], 2)
    assert copy_after(searchable([8, 1, 2, 1]), 4, 5) == ([2, 1, 2, 1, 2], 1)
    assert copy_after(searchable([8, 1, 2]), 3, 2)[1] == 0


def test_the_wrong_folder_or_family_is_refused(trained, make_model):
    model, run = trained
    with pytest.raises(InputError, match="it is a drafter"):
        diffusionlm.load(run.out)
    with pytest.raises(InputError, match="not a drafter"):
        model.generate("a", draft=run.model)
    with pytest.raises(InputError, match="draft cannot be used"):
        make_model("block").generate("a", draft="context")
    other = make_model("masked")
    other.convert("ar")
    with pytest.raises(InputError, match="it drafts for"):
        other.generate("a", draft=run.out)

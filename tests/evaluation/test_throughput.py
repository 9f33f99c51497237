import pytest
import torch

import diffusionlm
from diffusionlm import InputError
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.evaluation.contenders import Contender, TransformersContender
from diffusionlm.evaluation.machine import working_bytes
from diffusionlm.evaluation.plots import overtaking_batch


def test_only_answer_tokens_count_and_every_pass_does(scripted):
    model = scripted("block", lambda p: {0 if p >= 6 else 9: 0})
    timing = Contender(model, "", {"tokens_per_step": 4}).run([[1], [1] * 6], SamplingOptions(max_new_tokens=30))
    assert (timing.tokens, timing.passes, len(timing.texts)) == (5, 3, 2)
    assert timing.passes == sum(model.transformer.rows_run)


def test_transformers_does_the_same_work_as_our_engine(make_model):
    model, prompts = make_model("ar"), [[5], [6, 7, 8, 9], [10, 11]]
    model.stop_ids = [0, model.generate([[6, 7, 8, 9]], max_new_tokens=8)[0].token_ids[-1]]
    options = SamplingOptions(max_new_tokens=12, batch_size=2)
    ours, theirs = (kind(model, "").run(prompts, options) for kind in (Contender, TransformersContender))
    assert (ours.tokens, ours.passes, ours.texts) == (theirs.tokens, theirs.passes, theirs.texts)
    assert ours.tokens < 36


def test_the_grid_the_quality_and_the_plot(saved, tmp_path):
    results = diffusionlm.bench(
        model=saved / "block",
        baseline=saved / "ar",
        batch_sizes=[1, 3],
        new_tokens=[7],
        schedules=["tokens_per_step=4", "steps=7,remasking=random"],
        quality="generation",
        judge=saved / "ar",
        limit=3,
        repeats=1,
        plot=tmp_path / "bench.svg",
    )
    wanted = [
        ("block", "diffusionlm", 3.5),
        ("block", "diffusionlm", 1),
        ("ar", "diffusionlm", 1),
        ("ar", "transformers", 1),
    ]
    assert [(r["family"], r["engine"], r["tokens_per_pass"]) for r in results] == wanted * 2
    assert all({"generative_perplexity", "entropy", "repetition", "hardware", "dtype"} <= r.keys() for r in results)
    assert results[0]["hardware"] in (tmp_path / "bench.svg").read_text()


def test_borrowed_weights_get_no_quality(saved, pairs_file):
    results = diffusionlm.bench(
        model=saved / "masked",
        prompts=pairs_file,
        quality=lambda prompts, texts: len(texts),
        schedules=["steps=2"],
        batch_sizes=[2],
        new_tokens=[4],
        limit=3,
        transformers=False,
    )
    assert [(r["setting"], r.get("quality")) for r in results] == [("steps=2", 3), ("same weights", None)]


def test_bad_settings_are_refused(saved):
    for options, message in [
        ({"schedules": ["fast"]}, "NAME=VALUE"),
        ({"baseline": saved / "block"}, "not ar"),
        ({"new_tokens": [100]}, "leaves room"),
        ({"plot": "plot.txt"}, "image format"),
    ]:
        with pytest.raises(InputError, match=message):
            diffusionlm.bench(model=saved / "masked", **options)


def test_working_memory_is_the_peak_of_live_tensors():
    existing = torch.zeros(10_000)

    def run():
        for _ in range(3):
            torch.cat([torch.zeros(1000), existing[:1000]]).view(2, -1).add_(1)

    assert working_bytes(run, torch.device("cpu")) == 4 * 3000


def test_where_ar_overtakes():
    def line(*speeds):
        return [{"batch_size": 2**i, "tokens_per_second": speed} for i, speed in enumerate(speeds)]

    assert overtaking_batch(line(5, 6, 7, 7), line(2, 4, 8, 16)) == 4
    assert overtaking_batch(line(5, 6), line(2, 4)) is None


def test_an_embedding_model_is_timed_on_its_own_canvas(saved):
    results = diffusionlm.bench(model=saved / "embedding", baseline=saved / "ar", batch_sizes=[2], repeats=1)
    assert [(r["new_tokens"], r["tokens_per_pass"]) for r in results] == [(12, 1.2), (12, 0.6), (12, 1), (12, 1)]
    with pytest.raises(InputError, match="baseline"):
        diffusionlm.bench(model=saved / "embedding")

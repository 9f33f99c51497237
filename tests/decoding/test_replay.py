"""The static pass, with a stand-in for graph capture that calls the recorded function again."""

import pytest
import torch

from diffusionlm.decoding import replay
from diffusionlm.decoding.layout import lay_out
from diffusionlm.decoding.options import SamplingOptions

PROMPTS = [[7], [3, 1, 5, 2, 9], list(range(20, 37)), [4, 4]]
CASES = [
    ("ar", {"top_k": 20, "top_p": 0.9, "min_new_tokens": 5}),
    ("block", {"threshold": 0.1, "guidance": 1.0, "remasking": "margin"}),
    ("block", {"steps": 30, "revision": "confidence", "revision_rate": 0.5, "remasking": "random"}),
    ("block", {"entropy_bound": 5.0}),
    ("masked", {"block_size": 7, "approximate_cache": "dual", "factor": 2.0}),
]


def engine_for(model, **options):
    model.transformer.backend = "reference"  # like Triton, it reads the ranges from the device
    return model.engine(SamplingOptions(max_new_tokens=24, temperature=1, batch_size=3, **options))


def decode(model, replayer, **options):
    engine = engine_for(model, **options)
    engine.replayer = replayer
    return {row.index: row.completion for rows in engine.run(PROMPTS) for row in rows if row.completion}


@pytest.mark.parametrize(("family", "options"), CASES)
def test_replaying_gives_the_same_completions(make_model, monkeypatch, family, options):
    model, replays = make_model(family), []
    monkeypatch.setattr(
        replay.Recorder, "capture", lambda self, function: lambda: replays.append(function) or function()
    )
    assert decode(model, replay.Replayer(), **options) == decode(model, None, **options)
    assert len(replays) > 2 * len(set(replays)) > 0


@pytest.mark.parametrize(("family", "options"), CASES)
def test_a_pass_never_reads_a_value_from_the_device(make_model, family, options):
    """Meta tensors have no values, so a synchronisation, or a shape that depends on data, is an error."""
    model = make_model(family)
    model.transformer.to("meta")
    engine = engine_for(model, details=True, **options)
    state = engine.start(PROMPTS)
    cache = state.cache.grown(4 * (2 if "guidance" in options else 1), 64)
    inputs, tail = lay_out(engine.canvas, state.rows, cache.capacity, static=True)
    with torch.inference_mode():
        result = replay.run_directly(engine.denoiser, inputs, tail, cache)
    assert (result.device.type, result.shape) == ("meta", (2, *inputs.masked.shape))


def test_a_graph_that_disagrees_is_dropped(make_model, monkeypatch, caplog):
    model = make_model("ar")
    monkeypatch.setattr(replay.Recorder, "capture", lambda self, function: lambda: function() + 1)
    assert decode(model, replay.Replayer()) == decode(model, None)
    assert "without CUDA graphs" in caplog.text

"""The static pass, with a stand-in for graph capture that calls the recorded function again."""

import pytest

from diffusionlm.decoding import replay
from diffusionlm.decoding.options import SamplingOptions

PROMPTS = [[7], [3, 1, 5, 2, 9], list(range(20, 37)), [4, 4]]


def decode(model, replayer, **options):
    engine = model.engine(SamplingOptions(max_new_tokens=24, temperature=1, batch_size=3, **options))
    engine._run_pass = replayer
    return {row.index: row.completion for rows in engine.run(PROMPTS) for row in rows if row.completion}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ar", {}),
        ("block", {"threshold": 0.1, "guidance": 1.0}),
        ("masked", {"block_size": 8, "approximate_cache": "dual"}),
    ],
)
def test_replaying_gives_the_same_completions(make_model, monkeypatch, family, options):
    model, replays = make_model(family), []
    model.transformer.backend = "reference"  # like Triton, it reads the ranges from the device
    monkeypatch.setattr(replay, "capture", lambda function: lambda: replays.append(function) or function())
    assert decode(model, replay.Replayer(), **options) == decode(model, replay.run_pass, **options)
    assert len(replays) > 3 * len(set(replays)) > 0


def test_a_graph_that_disagrees_is_dropped(make_model, monkeypatch, caplog):
    model = make_model("ar")
    monkeypatch.setattr(replay, "capture", lambda function: lambda: function() + 1)
    assert decode(model, replay.Replayer()) == decode(model, replay.run_pass)
    assert "without CUDA graphs" in caplog.text

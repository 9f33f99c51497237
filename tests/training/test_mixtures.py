import json
from collections import Counter

import pytest
import torch

from diffusionlm import InputError
from diffusionlm.cli.main import parse
from diffusionlm.data.examples import Listed, Mixture, TrainingData


def test_every_batch_has_the_shares_and_each_source_its_own_epochs():
    parts = [Listed([(name, i) for i in range(size)]) for name, size in (("a", 50), ("b", 7), ("c", 300))]
    data = TrainingData(Mixture(parts, [0.7, 0.2, 0.1]), [], 20, seed=0)
    for step in (1, 2, 500, 501, 10**9):
        assert Counter(name for name, _ in data.batch(step)) == {"a": 14, "b": 4, "c": 2}
    small = [i for name, i in data.take(0, 10_100) if name == "b"]
    epochs = [small[start : start + 7] for start in range(0, len(small) - 7, 7)]
    assert all(sorted(epoch) == [*range(7)] for epoch in epochs) and epochs[0] != epochs[1]


@pytest.fixture
def sources(tmp_path):
    for name, rows in ("a", 90), ("b", 30):
        lines = [json.dumps({"prompt": f"{i}", "completion": name}) for i in range(rows)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    return [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]


@pytest.mark.parametrize(("weights", "wanted"), [((), [4, 12]), ((1, 7), [2, 14])])
def test_training_sees_the_mixture(run, sources, weights, wanted):
    seen = Counter()

    def loss(scores):
        seen.update(scores.targets[::2].tolist())
        return -scores.weighted_sum()

    run(data=sources, data_weights=weights, family="ar", objective=loss)
    assert [seen[token] for token in sorted(seen)] == (wanted if weights else wanted[::-1])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixture_resumes_and_refuses_changes(run, weights, sources, stop_at, streaming):
    options = {"data": sources, "data_weights": [1, 2], "streaming": streaming, "save_every": 2, "resume": True}
    stop_at(3, lambda: run(**options))
    with pytest.raises(InputError, match=r"data_weights was \[1, 2\], now \[1, 3\]"):
        run(**options | {"data_weights": [1, 3]})
    with pytest.raises(InputError, match=r"data has changed.*tokens, now"):
        run(**options | {"data": sources[::-1]})
    torch.testing.assert_close(weights(run(**options)), weights(run("straight", **options)), atol=0, rtol=0)


def test_refusals_and_the_command_line(run, sources, text_file):
    for options, message in [
        ({"data": [*sources, text_file]}, "must all be text"),
        ({"data": sources, "data_weights": [1]}, "one number for each"),
        ({"data": sources, "streaming": True}, "needs data_weights"),
        ({"data": sources, "objective": "dpo"}, "only nll mixes"),
    ]:
        with pytest.raises(InputError, match=message):
            run(**options)
    parsed, _ = parse("train", ["--model", "tiny", "--data", "a", "007", "--data_weights", "3", "0.5", "--out", "x"])
    assert (parsed.data_names, parsed.data_weights) == (["a", "007"], [3, 0.5])

import json

import numpy as np
import pytest
import torch

from diffusionlm.objectives.likelihood import least_variance_range
from diffusionlm.training.options import TrainOptions
from diffusionlm.training.trainer import Trainer


@pytest.fixture
def objective(tmp_path, size):
    def make(data, **options):
        settings = {"seq_len": 32, "batch_size": 4, "validation_share": 0, "dtype": "float32"} | options
        return Trainer(TrainOptions(model=size, data=data, out=tmp_path / "run", **settings)).objective

    return make


@pytest.mark.parametrize(("options", "lengths"), [({"family": "masked"}, [10] * 4), ({"block_size": 8}, [8, 8, 8, 16])])
def test_the_canvas_does_not_give_the_length_away(objective, tmp_path, options, lengths):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "12", "completion": "3" * n}) for n in (1, 2, 5, 7)))
    made = objective(path, noise_range=(1, 1), **options)
    shown = []
    made.transformer.embed = lambda tokens, _, embed=made.transformer.embed: shown.append(tokens[0]) or embed(tokens)
    batch = made.batch(1)
    items = sorted(batch.items, key=lambda item: np.count_nonzero(item.example.tokens))
    assert [len(item.example.tokens) for item in items] == lengths
    assert all(item.weights.all() and item.example.tokens[-1] == 0 for item in items)  # the fill is scored
    for item in items[:3]:
        made([item])
    assert torch.equal(shown[0], shown[1])
    assert torch.equal(shown[0], shown[2])
    assert (batch.tokens, batch.count) == (4 * 3 + 15, sum(lengths) - 4 * 2)


def test_the_fill_does_not_depend_on_batch_mates(objective, pairs_file):
    alone, together = (objective(pairs_file, family="masked", batch_size=n).batch(1).items[0] for n in (1, 8))
    assert alone.example.tokens.tolist() == together.example.tokens.tolist()


def test_about_one_masked_batch_in_a_hundred_is_shortened(objective, text_file):
    made = objective(text_file, family="masked", batch_size=1)
    assert 8 < sum(made.batch(step).tokens < 32 for step in range(1, 2001)) < 35


def test_the_range_with_least_variance_is_chosen():
    rng = np.random.default_rng(0)
    times = rng.random(20_000)
    losses = rng.normal(size=20_000) * (0.1 + 10 * abs(times - 0.55))
    assert least_variance_range(times, losses) == (0.3, 0.8)


def test_block_searches_unless_it_is_given_a_range(objective, text_file):
    searching, fixed = (objective(text_file, noise_search_every=2, noise_range=r) for r in (None, (0.2, 0.3)))
    assert searching.batch(1).metrics == {"noise_low": 0, "noise_high": 1}
    batch = searching.batch(2)
    assert max(item.weights.max() for item in batch.items) <= 1 / batch.metrics["noise_low"] < 10
    assert fixed.batch(2).metrics == {"noise_low": 0.2, "noise_high": 0.3}


def test_validation_uses_the_whole_range_and_repeats(objective, text_file):
    first, clipped = (objective(text_file, validation_share=0.2, noise_range=r) for r in (None, (0.9, 1)))
    assert first.validation_loss() == first.validation_loss() == clipped.validation_loss()


def test_a_masked_canvas_stays_within_seq_len_when_the_context_is_longer(saved, tmp_path):
    rows = [{"prompt": "1" * 20, "completion": "2"}, {"prompt": "1", "completion": "2" * 25}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"data": tmp_path / "rows.jsonl", "seq_len": 32, "batch_size": 2, "validation_share": 0}
    made = Trainer(TrainOptions(model=saved / "masked", out=tmp_path / "run", **options)).objective
    examples = [item.example for item in made.batch(1).items]
    assert sorted(len(example.tokens) for example in examples) == [27, 32]
    assert all(made.family.canvas_end(e.prompt_length, len(e.tokens)) == len(e.tokens) for e in examples)

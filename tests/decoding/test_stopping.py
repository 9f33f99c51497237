import itertools

import pytest

FAMILIES = ["ar", "masked", "block"]


def reciting(scripted, family, tokens):
    """After a prompt of one token it writes `tokens` and then 9s, surest of the last ones."""
    return scripted(family, lambda p: {[*tokens, *[9] * 64][p - 1]: 3 + p / 10, 8: 0})


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_follows_a_stop_token_in_mid_block(scripted, family):
    model = reciting(scripted, family, [11, 12, 13, 14, 50, 15, 0, 16])
    for stops, kept in (([], 6), ([50], 4), ([50, 12], 1), ([11], 0)):
        [result] = model.generate([[1]], max_new_tokens=12, stop_token_ids=stops)
        assert (result.token_ids, result.finish_reason) == ([11, 12, 13, 14, 50, 15][:kept], "stop")
    assert model.generate([[1]], max_new_tokens=5)[0].finish_reason == "length"


@pytest.mark.parametrize("family", FAMILIES)
def test_min_new_tokens_bans_the_stop(scripted, family):
    model = reciting(scripted, family, [11, 0, 0, 0, 0])
    assert model.generate([[1]], max_new_tokens=8, min_new_tokens=3)[0].token_ids == [11, 8, 8]


@pytest.mark.parametrize("family", FAMILIES)
def test_finished_rows_cost_no_more_compute(scripted, family):
    model = scripted(family, lambda p: {0 if p == 2 else 9: 0})
    short, long = model.generate([[1], [1, 1, 1]], max_new_tokens=12)
    assert (short.finish_reason, long.finish_reason) == ("stop", "length")
    assert model.transformer.rows_run == [2, 2] + [1] * 10
    assert (short.forward_passes, long.forward_passes) == (2, 12)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("stop", ["at in t", " sat", "é", ["never", "barn", "the b"], "The"])
def test_stop_strings_and_streaming(scripted, tokenizer, family, stop):
    text = "The cat sat in the barn 🙂 café."
    model = reciting(scripted, family, [*tokenizer.encode([text])[0], 0])
    wanted = text[: min(text.index(s) for s in ([stop] if isinstance(stop, str) else stop) if s in text)]
    [result] = model.generate([[1]], max_new_tokens=40, stop=stop)
    assert (result.text, result.finish_reason) == (wanted, "stop")
    assert tokenizer.decode(result.token_ids).startswith(wanted)
    assert not wanted or not tokenizer.decode(result.token_ids[:-1]).startswith(wanted)

    updates = list(model.stream([[1]], max_new_tokens=40, stop=stop))
    assert all(b.text.startswith(a.text) for a, b in itertools.pairwise(updates))
    assert [u.completion for u in updates] == [None] * (result.forward_passes - 1) + [result]


def test_infilling_fills_the_whole_gap(scripted):
    [result] = reciting(scripted, "masked", [11, 0, 12]).generate([[1]], max_new_tokens=4, suffix=" barn")
    assert result.token_ids == [11, 8, 12, 9]

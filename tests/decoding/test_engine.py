import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusionlm import InputError
from diffusionlm.decoding import engine
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.families.base import Example, Noised
from diffusionlm.families.scoring import score

FAMILIES = ["ar", "masked", "block"]
PROMPTS = [[7], [3, 0, 5, 0, 9], list(range(20, 37))]  # the second holds end tokens


@pytest.fixture(scope="module")
def models(make_model):
    return {family: make_model(family) for family in FAMILIES}


def naive_decode(model, logits_of, prompt, length, each_pass, block_size, guidance=0.0, suffix=()):
    """Greedy decoding as the papers give it: the whole canvas at every pass, and no cache."""
    tokens, log_probs, mask = list(prompt), {}, model.family.mask_id
    start, limit = len(prompt), len(prompt) + length
    if model.family.name == "ar":
        for position in range(start, limit):
            log_probs[position], token = logits_of(model, tokens)[-1].log_softmax(-1).max(-1)
            tokens.append(int(token))
        return tokens[start:], [float(log_probs[p]) for p in range(start, limit)]
    origin = 0 if model.family.name == "block" else start
    tokens += [mask] * (length + (-limit % block_size if model.family.name == "block" else 0)) + list(suffix)
    while masks := [p for p in range(start, limit) if p not in log_probs]:
        masks = [p for p in masks if (p - origin) // block_size == (masks[0] - origin) // block_size]
        logits = logits_of(model, tokens)[:, :mask]
        if guidance:
            unprompted = logits_of(model, [mask] * start + tokens[start:])[:, :mask]
            logits = unprompted + (1 + guidance) * (logits - unprompted)
        logits = logits.roll(model.family.shift, 0)
        if suffix:
            logits[:, model.tokenizer.end_id] = -torch.inf
        confidence, best = logits.log_softmax(-1).max(-1)
        for position in sorted(masks, key=lambda p: -confidence[p])[:each_pass]:
            tokens[position], log_probs[position] = int(best[position]), float(confidence[position])
    return tokens[start:limit], [log_probs[p] for p in range(start, limit)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ar", {}),
        ("block", {"tokens_per_step": 1}),
        ("block", {"tokens_per_step": 3, "guidance": 1.5}),
        ("masked", {"tokens_per_step": 2}),
        ("masked", {"tokens_per_step": 2, "block_size": 5, "guidance": 0.5}),
        ("masked", {"tokens_per_step": 1, "suffix": " in the barn."}),
    ],
)
@pytest.mark.parametrize("cache", [True, False])
def test_equals_naive_decoding_on_transformers(models, canvas_logits, family, options, cache):
    """Prompt lengths include B - 1, B and B + 1, and the answers cover three blocks and more."""
    model, prompts = models[family], [*PROMPTS, [4, 5, 6], [4, 5, 6, 7]]
    results = model.generate(prompts, max_new_tokens=13, details=True, cache=cache, **options)
    block_size = 4 if family == "block" else options.get("block_size", 13)
    [suffix] = model.tokenizer.encode([options.get("suffix", "")])
    for prompt, result in zip(prompts, results, strict=True):
        tokens, log_probs = naive_decode(
            model,
            canvas_logits,
            prompt,
            13,
            options.get("tokens_per_step"),
            block_size,
            options.get("guidance"),
            suffix,
        )
        kept = tokens.index(0) if 0 in tokens else 13
        assert result.token_ids == tokens[:kept]
        assert result.log_probs == pytest.approx(log_probs[:kept], abs=2e-4)


def test_cached_decoding_gives_the_training_layouts_scores(models):
    model = models["block"]
    [result] = model.generate([[4, 5, 6, 7]], max_new_tokens=12, tokens_per_step=4, details=True, temperature=1)
    item = Noised(Example(np.array([4, 5, 6, 7, *result.token_ids]), 4), np.ones(12))
    assert score(model.transformer, model.family, [item]).log_probs().tolist() == pytest.approx(
        result.log_probs, abs=1e-4
    )
    assert result.forward_passes == 3  # no pass only fills the cache


QUOTAS = [{}, {"tokens_per_step": 3}, {"steps": 7}, {"steps": 4, "schedule": "cosine"}, {"steps": 40}]
QUOTAS += [{"threshold": 0.1}, {"factor": 2.5}, {"entropy_bound": 6.0}]


@given(
    family=st.sampled_from(FAMILIES),
    length=st.integers(1, 14),
    batch_size=st.integers(1, 4),
    draw=st.sampled_from([{}, {"temperature": 0.8}, {"top_k": 5}, {"top_p": 0.7}]),
    cache=st.booleans(),
    guidance=st.sampled_from([0.0, 1.0]),
    remasking=st.sampled_from(["low_confidence", "margin", "entropy", "left_to_right", "random"]),
    quota=st.sampled_from(QUOTAS),
    revision=st.sampled_from([None, None, "cap", "rescale", "confidence"]),
    blocks=st.booleans(),
)
def test_any_combination_is_independent_of_batch_mates_and_the_cache(
    models, family, length, batch_size, draw, cache, guidance, remasking, quota, revision, blocks
):
    model, options = models[family], {"max_new_tokens": length, "stop_token_ids": list(range(40)), **draw}
    if family != "ar":
        options |= {
            "guidance": guidance,
            "remasking": remasking,
            "block_size": 4 if blocks else None,
            **quota,
        }
        options |= {"revision": revision, "revision_rate": 0.5} if revision else {}
    together = model.generate(PROMPTS, batch_size=batch_size, cache=cache, **options)
    assert together == [model.generate([prompt], **options)[0] for prompt in PROMPTS]
    for result in together:
        assert model.family.mask_id not in result.token_ids
        assert (result.finish_reason == "length") == (len(result.token_ids) == length)
        assert revision or result.forward_passes <= length


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_of_very_different_lengths_and_a_growing_cache(make_model, family, monkeypatch):
    model, prompts = (
        make_model(family, context=256),
        [[5] * 3, list(range(1, 200)), [9], list(range(50, 140)), [8, 9]],
    )
    alone = [model.generate([p], max_new_tokens=20, temperature=1)[0] for p in prompts]
    monkeypatch.setattr(engine, "_FIRST_CAPACITY", 1)
    assert model.generate(prompts, max_new_tokens=20, temperature=1, batch_size=3) == alone


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_differ_and_seeds_repeat(models, family):
    def texts(prompts, **options):
        return [r.text for r in models[family].generate(prompts, max_new_tokens=8, temperature=1, **options)]

    samples = texts("The", num_samples=4)
    assert len(set(samples)) == 4
    assert texts(["The"] * 4) == samples == texts(["x", "The"], num_samples=4)[4:]
    assert texts("The", num_samples=4, seed=1) != samples


@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_of_prompt(models, family):
    model = copy.copy(models[family])
    model.tokenizer = copy.deepcopy(model.tokenizer)
    model.tokenizer.hf.chat_template = "{{ messages[0].content }} cat"
    [ids], message = model.encode("The cat"), [{"role": "user", "content": "The"}]
    wanted = model.generate("The cat", max_new_tokens=5)
    for prompts in (["The cat"], ids, [ids], torch.tensor([ids]), torch.tensor(ids), message, [message]):
        assert model.generate(prompts, max_new_tokens=5) == wanted
    assert model.generate("The", chat=True, max_new_tokens=5) == wanted
    assert model.generate(["", []], max_new_tokens=5) == model.generate([[0], [0]], max_new_tokens=5)
    assert model.generate([]) == []
    with pytest.raises(InputError, match="token ids"):
        model.generate([[10_000]])


@pytest.mark.parametrize("family", ["ar", "block"])
def test_output_runs_past_the_context_on_a_sliding_window(make_model, dense_logits, family):
    model, size = make_model(family, context=16), 4 if family == "block" else 1
    options = {"tokens_per_step": 4} if family == "block" else {}
    [result] = model.generate(
        [[1, 2, 3, 4]], max_new_tokens=60, min_new_tokens=60, temperature=1, details=True, **options
    )
    tokens = [1, 2, 3, 4, *result.token_ids]
    canvas = tokens[:60] + [model.family.mask_id] * 4 if family == "block" else tokens[:63]
    logits = dense_logits(model, canvas, lambda q, k: 0 <= q // size - k // size < 16 // size)[-1]
    logits[0] = -torch.inf
    assert result.log_probs[-1] == pytest.approx(logits.log_softmax(-1)[tokens[63]].item(), abs=2e-4)


def test_what_does_not_fit_is_refused_before_any_pass(scripted):
    model = scripted("masked", lambda position: {5: 0})
    with pytest.raises(InputError, match="prompt 2 leaves room for 4"):
        model.generate([[1], [1] * 60], max_new_tokens=5, batch_size=1)
    assert not model.transformer.rows_run
    with pytest.raises(InputError, match="prompt 1 has 65 tokens"):
        scripted("block", lambda position: {5: 0}).generate([[1] * 65])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forked_state_continues_or_diverges(models, family):
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "temperature": 1.0}
    decoder = models[family].engine(SamplingOptions(**options))
    state = decoder.start(PROMPTS)
    for _ in range(5):
        decoder.step(state)
    fork = decoder.fork(state, [2, 2, 0])
    rows = [*state.rows, *fork.rows]
    for unfinished in (fork, state):
        while unfinished.rows:
            decoder.step(unfinished)
    wanted = models[family].generate(PROMPTS, **options)
    assert [rows[i].completion for i in (0, 1, 2, 3, 5)] == [*wanted, wanted[2], wanted[0]]
    assert rows[4].completion != wanted[2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_give_nearly_the_same_scores(make_model, dtype):
    results = [
        make_model("block", dtype=d).generate(PROMPTS[2], max_new_tokens=3, tokens_per_step=4, details=True)[0]
        for d in (torch.float32, dtype)
    ]
    assert results[1].log_probs == pytest.approx(results[0].log_probs, abs=0.2)


@pytest.mark.parametrize("kind", ["prefix", "dual"])
def test_approximate_caches_reuse_the_keys_of_each_blocks_first_pass(models, dense_logits, kind):
    """The oracle lays the first pass's canvas beside the recomputed part, and lets that see the stale keys."""
    model, mask = models["masked"], models["masked"].family.mask_id
    options = {"max_new_tokens": 9, "min_new_tokens": 9, "block_size": 3, "remasking": "left_to_right", "details": True}
    [result] = model.generate([[4, 5]], approximate_cache=kind, **options)
    tokens = [4, 5, *result.token_ids]
    fresh = range(5, 8 if kind == "dual" else 11)
    canvas = tokens[:5] + [mask] * 6 + tokens[5:7] + [mask] * (len(fresh) - 2)
    logits = dense_logits(model, canvas, lambda q, k: k < 11 if q < 11 else k not in fresh, [*range(11), *fresh])[13]
    logits[0] = -torch.inf
    assert result.log_probs[5] == pytest.approx(logits.log_softmax(-1)[tokens[7]].item(), abs=2e-4)
    assert result.log_probs != pytest.approx(model.generate([[4, 5]], **options)[0].log_probs, abs=1e-3)

    options = {"max_new_tokens": 14, "block_size": 4, "approximate_cache": kind, "threshold": 0.1, "guidance": 0.5}
    assert model.generate(PROMPTS, batch_size=2, **options) == [model.generate([p], **options)[0] for p in PROMPTS]


@pytest.mark.parametrize("backend", ["portable", "reference"])
def test_the_fused_cpu_pass_equals_the_layers_under_other_backends(make_model, backend):
    model, options = make_model("block"), {"max_new_tokens": 12, "tokens_per_step": 2, "details": True}
    fused = model.generate(PROMPTS, **options)
    model.transformer.backend = backend
    for got, wanted in zip(fused, model.generate(PROMPTS, **options), strict=True):
        assert (got.token_ids, got.log_probs) == (wanted.token_ids, pytest.approx(wanted.log_probs, abs=1e-4))


def test_forks_of_forks_all_differ(models):
    decoder = models["ar"].engine(SamplingOptions(temperature=1.0))
    state = decoder.fork(decoder.fork(decoder.start([[7]]), [0, 0]), [0, 0, 1, 1])
    assert len({row.key for row in state.rows}) == 4


def test_a_model_that_was_diffusion_never_writes_its_mask(scripted, tokenizer):
    model = scripted("block", lambda position: {len(tokenizer): 9, 5: 0})
    model.convert("ar")
    assert model.generate([[1]], max_new_tokens=2)[0].token_ids == [5, 5]


@pytest.mark.parametrize(("family", "size"), [("masked", 13), ("block", 4), ("block", 1)])
def test_shifted_logits_equal_naive_decoding(make_model, canvas_logits, family, size):
    model, prompts = make_model(family, size, shift=True), [*PROMPTS, [4, 5, 6], [4, 5, 6, 7]]
    for prompt, result in zip(prompts, model.generate(prompts, max_new_tokens=13, details=True), strict=True):
        tokens, log_probs = naive_decode(model, canvas_logits, prompt, 13, 1, size)
        assert result.token_ids == tokens[: len(result.token_ids)]
        assert result.log_probs == pytest.approx(log_probs[: len(result.token_ids)], abs=1e-4)


@pytest.mark.parametrize(("family", "shift"), [("ar", None), ("block", None), ("block", True)])
@pytest.mark.parametrize("batch_size", [4, 16])
def test_a_shared_beginning_is_read_once_and_changes_nothing(make_model, family, shift, batch_size):
    model, common = make_model(family, shift=shift), list(range(20, 52))
    prompts = [common, [*common, 7, 8, 9], [5, 6], [*common[:19], 3], [*common, *range(60, 77)]]
    options = {"max_new_tokens": 7, "num_samples": 3, "details": True} | ({} if family == "ar" else {"guidance": 0.5})
    read, results = [], []
    model.transformer.register_forward_pre_hook(lambda _, inputs: read[-1].append(int((inputs[1] < 16).sum())))
    for size in (1, batch_size):
        read.append([])
        results.append(model.generate(prompts, batch_size=size, **options))
    for alone, together in zip(*results, strict=True):
        assert (together.token_ids, together.forward_passes) == (alone.token_ids, alone.forward_passes)
        assert together.log_probs == pytest.approx(alone.log_probs, abs=1e-4)
    assert sum(read[1]) < 0.7 * sum(read[0])


def test_tempered_ranking_judges_the_distribution_that_is_drawn_from(scripted):
    """Position 1 has the likelier best token, but position 2 has the wider lead over its second."""
    model = scripted("masked", lambda p: {5: 0.0, 6: -0.1} if p == 1 else {5: 0.0} | dict.fromkeys(range(6, 30), -2.0))
    options = {"max_new_tokens": 2, "temperature": 0.2, "details": True}
    assert model.generate([[9]], **options)[0].reveal_steps == [0, 1]
    assert model.generate([[9]], tempered_ranking=True, **options)[0].reveal_steps == [1, 0]


def test_a_step_keeps_the_order_of_rows_that_share_a_prompt(models):
    stepper = models["ar"].engine(SamplingOptions(num_samples=2, min_new_tokens=4))
    state = stepper.start([list(range(20, 40)), list(range(50, 69))])
    stepper.step(state)
    assert [row.index for row in state.rows] == [0, 1, 2, 3]

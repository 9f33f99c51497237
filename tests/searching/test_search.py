import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import diffusionlm
from diffusionlm import InputError, search
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.families.base import Example
from diffusionlm.searching.candidates import Quest
from diffusionlm.searching.plans import Plan
from diffusionlm.searching.writer import Writer, to_the_end

PROMPTS = ["The cat sat in the barn. The dog hid in the wood. The owl", "The fox"]
LAYOUTS = [("ar", None), ("block", None), ("block", True), ("masked", None)]


def vowels(prompt, text):
    return sum(map(text.count, "aeiou")) / 100


@pytest.fixture
def liner(make_model):
    """A random model that often ends a line."""

    def make(family, shift=None, context=128):
        model = make_model(family, context=context, shift=shift, dtype=torch.float64)
        [[newline]] = model.tokenizer.encode(["\n"])
        head, bias = model.transformer.head.forward, 4.5 * (torch.arange(len(model.transformer.table)) == newline)
        model.transformer.head.forward = lambda x: head(x) + bias
        return model

    return make


@pytest.fixture
def verifier(make_model, tmp_path):
    model = make_model("ar", context=128, seed=1)
    model.transformer.add_score_head("soft")
    model.transformer.score.weight.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    model.save(tmp_path / "verifier")
    return tmp_path / "verifier"


@pytest.mark.parametrize("family", ["ar", "masked", "block", "embedding"])
def test_parallel_methods_choose_among_plain_samples(make_model, family):
    model, options = make_model(family), {"max_new_tokens": 1, "temperature": 0.5}
    texts = [c.text for c in model.generate(PROMPTS[0], num_samples=24, **options)]

    def found(method, **more):
        return search(model, PROMPTS[0], search=method, budget=24, **options, **more)[0]

    def score(prompt, text):
        return 1 + sum(text.encode()) % 7

    answers = Counter(text.strip() for text in texts if text.strip())
    assert [text for text, _ in found("majority").candidates] == texts
    assert found("majority").text.strip() == answers.most_common(1)[0][0]
    assert found("best_of_n", verifier=score).text == max(texts, key=lambda text: score("", text))
    sums = {a: sum(score("", text) for text in texts if text.strip() == a) for a in answers}
    assert found("weighted", verifier=score).text.strip() == max(sums, key=sums.get)


def test_a_vote_is_on_the_tasks_answers(scripted, tokenizer):
    [[one], [two], *fillers] = tokenizer.encode(list("12abcdefgh"))
    model = scripted("ar", lambda p: {t: 0 for [t] in fillers} if p < 4 else {one: math.log(3), two: 0})
    [found] = search(model, [[5]], search="majority", budget=40, task="gsm8k", max_new_tokens=4)
    assert found.text.endswith("1") and len({text for text, _ in found.candidates}) > 30


@pytest.mark.parametrize(("family", "shift"), LAYOUTS)
@pytest.mark.parametrize("method", ["beam", "lookahead", "critique", "revise", "remask"])
def test_reused_keys_change_nothing_and_cost_less(liner, family, shift, method):
    model = liner(family, shift)
    options = {"search": method, "budget": 4, "verifier": vowels, "max_new_tokens": 14}
    options |= {"branching": 2} if method in ("beam", "lookahead") else {"chains": 2}
    options |= {"critique_prompt": "The", "retry_prompt": " cat"} if method == "critique" else {}
    if (family, method) == ("ar", "remask"):
        with pytest.raises(InputError, match="remask applies to"):
            search(model, PROMPTS, **options)
        return
    cached, plain = (search(model, PROMPTS, cache=cache, **options) for cache in (True, False))
    assert [f.candidates for f in cached] == [f.candidates for f in plain]
    assert len({*cached[0].candidates}) > 1
    assert family == "masked" or cached[0].spent.model_tokens < plain[0].spent.model_tokens / 2
    assert search(model, PROMPTS[1], batch_size=1, **options)[0].candidates == cached[1].candidates


@pytest.mark.parametrize("method", ["best_of_n", "beam", "lookahead", "critique", "revise", "remask"])
def test_what_is_reported_is_what_the_model_ran(liner, method):
    model, ran = liner("block"), Counter()

    def count(module, inputs):
        ran["passes"] += len(inputs[1])
        ran["tokens"] += int((inputs[1] < inputs[3].capacity - 1).sum())  # padding has the last slot

    model.transformer.register_forward_pre_hook(count)
    found = search(model, PROMPTS, search=method, budget=4, verifier=vowels, max_new_tokens=9)
    assert sum(f.spent.forward_passes for f in found) == ran["passes"] == sum(f.spent.generated_tokens for f in found)
    assert sum(f.spent.model_tokens for f in found) == ran["tokens"]
    weights = sum(p.numel() for p in model.transformer.parameters() if p.ndim == 2)
    assert sum(f.spent.flops for f in found) == 2 * weights * ran["tokens"]


@pytest.mark.parametrize("method", ["best_of_n", "beam"])
def test_ar_candidates_read_their_prefix_once(liner, method):
    model = liner("ar")
    [found] = search(model, PROMPTS[0], search=method, budget=8, verifier=vowels, max_new_tokens=12)
    assert found.spent.model_tokens == len(model.encode(PROMPTS[0])[0]) - 1 + found.spent.generated_tokens


@pytest.fixture
def coins(scripted, tokenizer):
    """Each line is a fair coin's a or b."""
    [[a], [b], [newline]] = tokenizer.encode(["a", "b", "\n"])
    return lambda family: scripted(family, lambda p: {newline: 0} if p % 2 else {a: 1e-3, b: 0})


@pytest.mark.parametrize(("family", "step"), [("ar", "line"), ("block", "line"), ("block", "block")])
def test_a_beam_finds_what_sampling_does_not(coins, family, step):
    options = {"budget": 16, "verifier": lambda prompt, text: text.count("b"), "max_new_tokens": 24}
    [beam] = search(coins(family), [[5] * 4], search="beam", step=step, choose="best", **options)
    [best] = search(coins(family), [[5] * 4], search="best_of_n", **options)
    assert beam.text.count("b") >= 11 > best.text.count("b")
    assert beam.spent.generated_tokens <= 1.5 * best.spent.generated_tokens


def test_lookahead_sees_past_a_tempting_step_and_pays_for_it(coins):
    def score(prompt, text):
        return text.startswith("a" if len(text) == 2 else "b")

    options = {"budget": 8, "branching": 8, "verifier": score, "max_new_tokens": 6, "choose": "best"}
    beam, ahead = (search(coins("ar"), [[5] * 4], search=method, **options)[0] for method in ("beam", "lookahead"))
    assert (beam.text[0], ahead.text[0]) == ("a", "b")
    assert ahead.spent.generated_tokens > beam.spent.generated_tokens


@pytest.mark.parametrize("method", ["weighted", "beam", "lookahead"])
def test_scores_are_the_reward_models_own(liner, verifier, method):
    model = liner("ar")
    [found] = search(model, PROMPTS[0], search=method, budget=8, verifier=verifier, max_new_tokens=10, temperature=0.7)
    judge = diffusionlm.load_verifier(verifier, dtype="float64")
    for text, score in found.candidates:
        # The scores that a completion would get with and without an end token after it.
        [prompt], [answer] = judge.model.encode(PROMPTS[0]), judge.model.tokenizer.encode_answers([text])
        ends = [Example(np.array(prompt + a), len(prompt)) for a in (answer, answer[:-1] or answer)]
        assert min(abs(score - steps[-1]) for steps in judge.chances(ends)) < 1e-5
    assert found.spent.verifier_tokens > 0 and any("\n" in text.strip() for text, _ in found.candidates)


def test_a_revision_follows_the_earlier_attempts(make_model):
    model, options = make_model("ar", context=128), {"max_new_tokens": 5, "temperature": 0}
    [found] = search(model, PROMPTS[1], search="revise", budget=4, attempts=2, choose="last", **options)
    [prompt], attempts = model.encode(PROMPTS[1]), []
    for _ in range(4):
        shown = [token for attempt in attempts[-2:] for token in (*attempt.token_ids, model.tokenizer.end_id)]
        attempts += model.generate([prompt + shown], **options)
    assert [text for text, _ in found.candidates] == [attempt.text for attempt in attempts]
    assert found.text == attempts[-1].text


@pytest.mark.parametrize("chat", [False, True])
def test_a_critique_comes_between_two_attempts(make_model, chat):
    model, options = make_model("ar", context=256), {"max_new_tokens": 4, "temperature": 0}
    model.tokenizer.ensure_chat_template()
    asks = {"critique_prompt": "Why?", "retry_prompt": "Again."}
    [found] = search(model, "The fox\n", search="critique", budget=2, chat=chat, **asks, **options)
    turns = ["The fox\n"]
    for ask in ["Why?", "Again.", None]:
        messages = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(turns)]
        text = turns[0] + "".join(turn + ("\n" if n % 2 else "\n\n") for n, turn in enumerate(turns[1:]))
        turns += [model.generate([messages if chat else text], **options)[0].text, ask]
    assert [text for text, _ in found.candidates] == [turns[1], turns[5]]


def test_a_chain_with_no_room_ends_and_says_so(make_model, caplog):
    [found] = search(make_model("ar"), PROMPTS[0], search="critique", budget=3, max_new_tokens=20)
    assert len(found.candidates) == 1 and "1 chains ended early" in caplog.text


@pytest.mark.parametrize(("family", "redone"), [("masked", {6}), ("block", {6, 8, 9, 10, 11})])
def test_remasking_redoes_the_doubtful_token_and_what_depends_on_it(scripted, family, redone):
    model = scripted(family, lambda p: dict.fromkeys(range(40, 100 if p == 6 else 44), 0))
    options = {"budget": 12, "remask_share": 0.1, "max_new_tokens": 8}
    [found] = search(model, [[5] * 4], search="remask", **options)
    texts = [text for text, _ in found.candidates]
    assert {4 + i for i in range(8) if len({text[i] for text in texts}) > 1} == redone


@pytest.mark.parametrize("chains", [1, 2, 3, 7])
def test_the_budget_is_split_into_chains(make_model, chains):
    model = make_model("block")
    [found] = search(model, PROMPTS[1], search="remask", budget=7, chains=chains, max_new_tokens=6)
    firsts = [c.text for c in model.generate(PROMPTS[1], num_samples=chains, temperature=1, max_new_tokens=6)]
    assert len(found.candidates) == 7 and [text for text, _ in found.candidates[:chains]] == firsts


@pytest.mark.parametrize(("family", "shift"), LAYOUTS[:3])
def test_writing_by_steps_is_writing_straight_through(make_model, family, shift):
    model = make_model(family, shift=shift, dtype=torch.float64)
    options = SamplingOptions(max_new_tokens=20, **({} if family == "ar" else {"remasking": "left_to_right"}))
    writer, quest = Writer(model, options), Quest(PROMPTS[0], model.encode(PROMPTS[0])[0])
    step, steps = writer.steps("block", 2), 1
    [candidate] = writer.begin([quest], 1, step)
    while not candidate.row.completion:
        [candidate], steps = writer.extend([candidate], step), steps + 1
    assert candidate.text == writer.begin([replace(quest)], 1, to_the_end)[0].text and steps > 1


def test_a_plan_takes_each_bands_best_and_then_cheapest():
    ease = np.linspace(0, 1, 120)
    right = np.array([ease < 0.33, ease > 0.33, ease > 0.66])
    plan = Plan.fit(8, ease.tolist(), ["hard", "dear", "cheap"], right, np.array([[5], [9], [1]]) + 0 * right)
    assert [plan.bands[plan.band(x)] for x in (0.1, 0.5, 0.9)] == ["hard", "dear", "cheap"]


def test_optimal_follows_its_plan_and_charges_for_its_probes(coins, tmp_path):
    bands = [{"search": "beam", "choose": "best"}, {"search": "best_of_n"}]
    (plan := tmp_path / "plan.json").write_text(json.dumps({"budget": 16, "edges": [50], "bands": bands}))

    def score(prompt, text):
        return text.count("b") + 100 * (len(prompt) > 4)

    options = {"search": "optimal", "verifier": score, "plan": plan, "max_new_tokens": 24}
    hard, easy = search(coins("ar"), [[5] * 4, [5] * 6], **options)
    assert hard.text == "b\n" * 12 != easy.text
    assert (len(easy.candidates), easy.spent.generated_tokens) == (16, 16 * 24)
    with pytest.raises(InputError, match="made for a budget of 16"):
        search(coins("ar"), "a", budget=8, **options)
    plan.write_text('{"budget": 16, "edges": [], "bands": [{"search": "revise"}]}')
    with pytest.raises(InputError, match="needs the reviser"):
        search(coins("ar"), "a", **options)
    plan.write_text('{"budget": 16, "edges": [], "bands": [{"search": "beam", "verifier": "x"}]}')
    with pytest.raises(InputError, match="a plan has"):
        search(coins("ar"), "a", **options)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("ar", {"search": "beam"}, "needs a verifier"),
        ("ar", {"search": "majority", "verifier": vowels}, "verifier cannot be used"),
        ("ar", {"search": "revise", "choose": "best"}, "needs a verifier"),
        ("ar", {"search": "majority", "temperature": 0}, "varied candidates"),
        ("ar", {"search": "majority", "num_samples": 2}, "num_samples cannot"),
        ("ar", {"search": "beam", "verifier": vowels, "step": "block"}, "only for the block family"),
        ("ar", {"search": "optimal", "verifier": vowels}, "needs a plan"),
        ("ar", {"search": "best_of_n", "verifier": lambda prompt, text: math.nan}, "not a score"),
        ("ar", {"search": "weighted", "verifier": lambda prompt, text: -1}, "cannot be negative"),
        ("ar", {"budget": 3}, "without search"),
        ("embedding", {"search": "revise"}, "takes majority"),
    ],
)
def test_refusals(make_model, family, options, message):
    with pytest.raises(InputError, match=message):
        search(make_model(family), "The", max_new_tokens=3, **options)

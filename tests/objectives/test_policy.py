import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.families.block import Block
from diffusionlm.families.masked import Masked
from diffusionlm.model.config import TransformerConfig
from diffusionlm.model.export import to_transformers
from diffusionlm.model.transformer import Transformer
from diffusionlm.objectives.answers import HIDDEN, Answer, Estimator
from diffusionlm.objectives.policy import length_rewards
from diffusionlm.objectives.preference import pairs_of
from diffusionlm.objectives.rollouts import Posed, Request, Sampler
from diffusionlm.objectives.stepwise import advantages_of
from diffusionlm.tasks.base import Problem
from diffusionlm.tasks.rewards import Rewards

FAMILIES = ["ar", "masked", "block"]
PROMPT, LENGTH, MASK, TEMPERATURE = [1, 2, 1], 3, 3, 0.8


def sampler_of(model, **options):
    return Sampler(model, SamplingOptions(**options), Rewards(None, []), torch.float64, lambda f, x: f(x), True)


def trajectories(model, each_pass, canvas=(MASK,) * LENGTH, steps=(HIDDEN,) * LENGTH, step=0):
    """Every way that random-order decoding can go, with its probability on transformers. Token 0 ends an answer."""
    masks = [i for i, token in enumerate(canvas) if token == MASK]
    if not masks or 0 in canvas[: masks[0]]:
        yield canvas, steps, 1.0
        return
    block = torch.arange(6) // 2 if model.family.name == "block" else torch.zeros(6)
    masks = [i for i in masks if block[3 + i] == block[3 + masks[0]]]
    sees = (block[None] <= block[:, None]).double().log()[None, None]
    logits = model.llama(torch.tensor([[*PROMPT, *canvas]]), attention_mask=sees).logits[0, 3 - model.family.shift :]
    p = (logits[:, :MASK] / TEMPERATURE).softmax(-1)
    choices = list(itertools.combinations(masks, min(each_pass, len(masks))))
    for chosen in choices:
        for tokens in itertools.product(range(MASK), repeat=len(chosen)):
            after, when, chance = list(canvas), list(steps), 1 / len(choices)
            for i, token in zip(chosen, tokens, strict=True):
                after[i], when[i], chance = token, step, chance * p[i, token]
            for *end, rest in trajectories(model, each_pass, tuple(after), tuple(when), step + 1):
                yield *end, chance * rest


@pytest.mark.parametrize("family", [Masked(MASK), Block(MASK, 2), Block(MASK, 2, shifted=True)])
@pytest.mark.parametrize("each_pass", [1, 2])
def test_the_gradient_of_replayed_steps_is_exact(make_model, size, family, each_pass):
    """On three tokens: the engine's trajectories have the enumerated chances, and over those chances the mean of
    reward x the gradient of the replayed log-probability is the gradient of the expected reward."""
    transformer = Transformer(TransformerConfig.of(size, 4, 16)).initialise(1).double()
    model = replace(make_model("ar"), transformer=transformer, family=family, stop_ids=[0])
    model.llama = to_transformers(transformer).requires_grad_()
    paths = {(canvas, steps): chance for canvas, steps, chance in trajectories(model, each_pass)}
    rewards = {
        path: math.sin(sum(3**i * t for i, t in enumerate(itertools.takewhile(bool, path[0])))) for path in paths
    }
    sum(chance * rewards[path] for path, chance in paths.items()).backward()

    options = {"tokens_per_step": each_pass, "remasking": "random", "temperature": TEMPERATURE, "batch_size": 512}
    count, sampler = 6000, sampler_of(model, max_new_tokens=LENGTH, **options)
    sampled = sampler([Request(Posed(Problem(""), PROMPT), key) for key in range(count)])
    paths_taken = [
        (tuple([*a.canvas, MASK, MASK][:LENGTH]), tuple([*a.steps, HIDDEN, HIDDEN][:LENGTH])) for a in sampled
    ]
    seen, recorded = Counter(paths_taken), dict(zip(paths_taken, sampled, strict=True))
    assert seen.keys() <= paths.keys()
    chi_squared = sum((seen[path] - count * p.item()) ** 2 / (count * p.item()) for path, p in paths.items())
    assert chi_squared < len(paths) + 4 * math.sqrt(2 * len(paths))

    answers = [recorded.get(path) or Answer(PROMPT, [], False, 0, *map(list, path)) for path in paths]
    scored = Estimator(family, "replay", temperature=TEMPERATURE)(transformer, answers)
    factors = torch.tensor([chance.item() * rewards[path] for path, chance in paths.items()], dtype=torch.float64)
    (factors * scored.sums(scored.log_probs)).sum().backward()
    for ours, theirs in (
        (transformer.head, model.llama.lm_head),
        (transformer.layers[0].out, model.llama.model.layers[0].self_attn.o_proj),
    ):
        assert theirs.weight.grad.abs().max() > 1e-3
        torch.testing.assert_close(ours.weight.grad, theirs.weight.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("family", ["masked", "block"])
@pytest.mark.parametrize("schedule", [{"tokens_per_step": 3}, {"threshold": 0.02}, {"steps": 5, "block_size": 4}])
def test_replay_gives_the_log_probabilities_that_decoding_saw(make_model, family, schedule):
    model = make_model(family, dtype=torch.float64)
    prompt, options = list(range(30, 40)), {"max_new_tokens": 11, "temperature": 1.0, "details": True, **schedule}
    engine = model.engine(SamplingOptions(**options))
    [*_, [row]] = engine.finish(iter([engine.canvas.new_row(0, prompt, 7)]))
    answers = sampler_of(model, **options)([Request(Posed(Problem(""), prompt), key) for key in (7, 8)])
    replayed, _ = Estimator(model.family, "replay").log_probs(model.transformer, answers)
    assert sorted(replayed) == pytest.approx(sorted(log_prob for _, log_prob in row.revealed.values()))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_dpo_starts_at_ln_2_with_a_gradient(objective_of, preferences_file, family, lora_rank):
    objective = objective_of(family, objective="dpo", data=preferences_file, batch_size=4, lora_rank=lora_rank)
    batch = objective.batch(1)
    (loss := objective(batch.items) / batch.count).backward()
    assert loss.item() == pytest.approx(math.log(2), abs=1e-6)
    assert any(p.grad.abs().max() > 1e-4 for p in objective.parameters() if p.requires_grad)


@pytest.mark.parametrize("family", ["masked", "block"])
def test_the_bound_of_an_answer_is_the_likelihood_bound_of_its_filled_canvas(make_model, family):
    model = make_model(family)
    if family == "masked":
        model.family = replace(model.family, answer_length=6, seq_len=64)
    [found] = Estimator(model.family, draws=600, end_id=0).log_probs(
        model.transformer, [Answer([5, 6], [7, 8, 9], True, 1)]
    )
    [wanted] = model.log_likelihood([[5, 6]], [[7, 8, 9, 0, 0, 0]], draws=600)
    assert (len(found), sum(found)) == (6, pytest.approx(wanted, rel=0.02))


@pytest.mark.parametrize(
    ("family", "estimator"), [("ar", None), *itertools.product(["masked", "block"], ["replay", "bound", "one_pass"])]
)
def test_ratios_start_at_one_and_equal_rewards_give_no_gradient(objective_of, pairs_file, family, estimator):
    options = {"objective": "grpo", "data": pairs_file, "max_new_tokens": 6, "round_steps": 2, "estimator": estimator}
    objective = objective_of(family, reward=lambda *_: 0.1, group_size=3, batch_size=6, **options)
    for step in (1, 2):  # the second is against the stored log-probabilities, and the weights have not moved
        items = objective.batch(step).items
        for part in (items[:1], items[1:]):
            scored = objective.estimator(objective.transformer, part)
            assert objective.log_ratios(scored, part).abs().max() <= 1e-4 * (step - 1)
            objective(part).backward()
    assert max(p.grad.abs().max() for p in objective.parameters()) < 1e-5


def test_skipping_groups_with_no_signal_changes_no_gradient(objective_of, pairs_file):
    def reward(problem, completion):
        return len(completion) * (len(problem.prompt) % 2)

    objective = objective_of(
        "ar", objective="grpo", data=pairs_file, reward=reward, kl_weight=0, batch_size=32, max_new_tokens=5
    )
    short = objective.batch(1)
    objective.teaches = lambda answer: True
    whole = objective.batch(1)
    assert 0 < len(short.items) == 32 * (1 - short.metrics["no_signal"]) < len(whole.items)
    weight = objective.transformer.head.weight
    torch.testing.assert_close(*(torch.autograd.grad(objective(b.items) / b.count, weight) for b in (short, whole)))


def test_the_sequence_ratio_and_kimi_follow_their_formulas(objective_of, pairs_file, reward, nudge):
    options = {"data": pairs_file, "reward": reward, "max_new_tokens": 5, "round_steps": 2, "batch_size": 8}
    grpo = objective_of("ar", objective="grpo", ratio="sequence", kl_weight=0, **options)
    kimi = objective_of("ar", objective="kimi", tau=0.4, **options)
    for objective in (grpo, kimi):
        assert objective.batch(1).restart == (objective is kimi)
        batch, model = objective.batch(2), objective.sampler.model
        pairs = [a.prompt for a in batch.items], [a.tokens for a in batch.items]
        old = np.array(model.log_likelihood(*pairs))
        nudge(model.transformer)
        d, r = model.log_likelihood(*pairs) - old, np.array([a.reward for a in batch.items])
        a = (r - r.mean()) / (r.std(ddof=1) + 1e-4)
        clipped = -np.minimum(np.exp(d) * a, np.exp(d).clip(0.8, 1.2) * a)
        wanted = clipped if objective is grpo else -(r - r.mean()) * d + 0.2 * d**2
        assert (objective(batch.items).item(), batch.restart) == (pytest.approx(wanted.sum(), abs=1e-4), False)


def test_the_length_reward_never_pays_a_wrong_answer():
    def group(*answers):
        return [Answer([1], [1] * length, True, 0, right=right) for length, right in answers]

    assert length_rewards(group((2, True), (2, False), (4, True), (10, False))).tolist() == [0.5, 0, 0.25, -0.5]
    assert not length_rewards(group((3, True), (3, False))).any()


def test_rpo_pairs_distinct_right_answers_with_wrong_ones():
    group = [Answer([1], [token], True, 0, reward=token % 2, right=bool(token % 2)) for token in (1, 2, 1, 4, 6, 3)]
    assert [(a.tokens, b.tokens) for a, b in pairs_of(group, 4)] == [([1], [2]), ([3], [4]), ([1], [6])]
    assert (len(pairs_of(group, 2)), pairs_of(group[3:5], 4)) == (2, [])


def test_gae_is_the_weighted_mean_of_n_step_advantages():
    rewards, values, decay = *np.random.default_rng(0).random((2, 5)), 0.7
    later = np.append(values, 0)
    for t, found in enumerate(advantages_of(rewards, values, decay)):
        n_step = [rewards[t : t + n].sum() + later[t + n] - values[t] for n in range(1, 6 - t)]
        weights = [(1 - decay) * decay**n for n in range(len(n_step) - 1)] + [decay ** (len(n_step) - 1)]
        assert found == pytest.approx(np.dot(weights, n_step))

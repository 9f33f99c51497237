import copy

import pytest
import torch

import diffusionlm
from diffusionlm import InputError
from diffusionlm.model.export import to_transformers
from diffusionlm.tasks import driving
from diffusionlm_kernels import recurrence

PROMPTS = [[5, 6, 7, 8, 9], [11], [3, 4, 5, 6, 7, 8, 9, 10]]
FAMILIES = [("ar", None), ("masked", False), ("masked", True), ("block", False), ("block", True)]
SMOOTH = [(family, shift, kind) for family, shift in FAMILIES for kind in ("hidden", "expected", "gumbel")]


@pytest.fixture(autouse=True)
def _share_small_weights(monkeypatch):
    """These models are too small to take the path that real ones do."""
    monkeypatch.setattr(recurrence, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(recurrence, "_MOST_ROWS", 9)


def last_state(model, kind, prompts=PROMPTS, seed=3, **options):
    thinker = model.thinker(None if model.family.name == "embedding" else kind, **options)
    return thinker.think(thinker.start(prompts, seed), 5).context.states()[0]


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.transformer.parameters()), materialize_grads=True)


@pytest.mark.parametrize(("family", "shift", "kind"), [*SMOOTH, ("embedding", None, "hidden")])
def test_gradients_match_finite_differences(make_model, check_slopes, family, shift, kind):
    model = make_model(family, dtype=torch.float64, shift=shift)
    options = {"ar": {}, "embedding": {"steps": 3}}.get(family, {"tokens_per_step": 2})
    options |= {} if kind == "hidden" else {"temperature": 0.7}
    check_slopes(lambda: last_state(model, kind, **options).sin().sum(), list(model.transformer.parameters()))


def test_gradients_reach_an_encoder_through_a_closed_loop(make_model, check_slopes):
    model, generator = make_model("ar", dtype=torch.float64), torch.Generator().manual_seed(0)
    encoder, head = (
        torch.randn(shape, generator=generator).double().div(8).requires_grad_() for shape in [(96, 32), (32, 2)]
    )

    def loss():
        thinker, pose = model.thinker("gumbel"), torch.tensor([[0.1, 0, 0.2], [0, -0.1, 0]], dtype=torch.float64)
        context = thinker.start(PROMPTS[:2], seed=0)
        for _ in range(2):
            state, context = thinker.think(context.append(driving.camera_views(pose) @ encoder), 2).context.states()
            pose = driving.drive(pose, state[:, 0] @ head)
        return driving.parking_loss(pose, torch.tensor([0, 3])).sum()

    check_slopes(loss, [encoder, head, *model.transformer.parameters()])


@pytest.mark.parametrize(("family", "shift"), FAMILIES)
@pytest.mark.parametrize("kind", ["straight_through", "hard_gumbel", "reinmax", "sampled"])
def test_a_one_hot_rollout_is_ordinary_decoding(make_model, family, shift, kind):
    model = make_model(family, shift=shift)
    model.stop_ids, step = [], {} if family == "ar" else {"tokens_per_step": 1 + (kind == "reinmax")}
    order = {"remasking": "left_to_right"} if step else {}
    decoded = model.generate(PROMPTS, max_new_tokens=7, details=True, **step, **order)
    thinker = model.thinker(kind, **step)
    thoughts = thinker.think(thinker.start(PROMPTS), 7)
    assert thoughts.tokens.tolist() == [out.token_ids for out in decoded]
    torch.testing.assert_close(thoughts.log_probs, torch.tensor([out.log_probs for out in decoded]))
    torch.testing.assert_close(thoughts.entropy, torch.distributions.Categorical(logits=thoughts.logits).entropy())
    assert torch.equal(thoughts.embeddings, thinker.embed(thoughts.tokens))


def test_a_rollout_through_the_chain_is_ordinary_sampling(make_model):
    model = make_model("embedding")
    thinker, model.stop_ids = model.thinker(steps=5), []
    thoughts = thinker.think(thinker.start(PROMPTS), 12)
    torch.testing.assert_close(thoughts.embeddings, torch.stack(model.generate_embeddings(PROMPTS, steps=5)))
    assert thoughts.tokens.tolist() == [out.token_ids for out in model.generate(PROMPTS, steps=5)]


def coconut(llama, prompt, answer, count):
    """With no cache: everything is read again for each thought."""
    embed = llama.get_input_embeddings()
    x = embed(torch.tensor([prompt]))
    for _ in range(count):
        x = torch.cat([x, llama.model(inputs_embeds=x, use_cache=False).last_hidden_state[:, -1:]], 1)
    logits = llama(inputs_embeds=torch.cat([x, embed(torch.tensor([answer]))], 1), use_cache=False).logits
    return logits[0, -len(answer) - 1 : -1].log_softmax(-1)[range(len(answer)), answer].sum()


@pytest.mark.parametrize("name", [None, "HuggingFaceTB/SmolLM2-135M"])
def test_cached_hidden_thoughts_equal_transformers_uncached(make_model, hub, name):
    model = diffusionlm.load(hub(name), dtype="float32") if name else make_model("ar")
    llama, answers = to_transformers(copy.deepcopy(model.transformer)), [[20, 21, 22], [23], [24, 25]]
    expected = torch.stack([coconut(llama, *pair, 2) for pair in zip(PROMPTS, answers, strict=True)])
    thinker = model.thinker()
    found = thinker.log_likelihood(thinker.think(thinker.start(PROMPTS), 2).context, answers)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    (found.sum() + expected.sum()).backward()
    for ours, theirs in [
        (model.transformer.layers[0].down, llama.model.layers[0].mlp.down_proj),
        (model.transformer.head, llama.lm_head),
    ]:
        assert (ours.weight.grad - theirs.weight.grad).norm() < 2e-3 * theirs.weight.grad.norm()


@pytest.mark.parametrize("family", ["ar", "masked", "block", "embedding"])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing_changes_no_gradient(make_model, family, autocast):
    model, found = make_model(family), []
    for model.transformer.gradient_checkpointing in (False, True):
        with torch.autocast("cpu", torch.bfloat16, autocast, cache_enabled=False):
            loss = last_state(model, "reinmax").float().sin().sum()
        found.append(gradients(model, loss))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("family", ["ar", "masked", "block", "embedding"])
def test_batch_mates_change_nothing(make_model, family):
    model, seeds = make_model(family, dtype=torch.float64), torch.tensor([7, 8, 9])
    alone = [last_state(model, "gumbel", [prompt], seeds[i : i + 1]) for i, prompt in enumerate(PROMPTS)]
    torch.testing.assert_close(last_state(model, "gumbel", seed=seeds), torch.cat(alone))
    assert not torch.allclose(last_state(model, "gumbel", seed=seeds + 1), torch.cat(alone))


def test_a_backward_pass_that_stops_at_the_input_leaves_nothing_behind(make_model):
    model, scene = make_model("ar"), torch.ones(2, 3, 32, requires_grad=True)
    expected, loss = (
        gradients(model, last_state(model, "hidden", scene).sum()),
        last_state(model, "hidden", scene).sum(),
    )
    torch.autograd.grad(loss, scene, retain_graph=True)
    torch.testing.assert_close(gradients(model, loss), expected)


@pytest.mark.parametrize("family", ["ar", "masked", "block", "embedding"])
def test_looking_at_the_states_or_sealing_changes_no_thought(make_model, family):
    thinker = make_model(family, dtype=torch.float64).thinker()
    context = thinker.start(PROMPTS)
    torch.testing.assert_close(*(thinker.think(c, 2).embeddings for c in (context, context.states()[1])))
    scene = torch.ones(3, 2, thinker.width)
    torch.testing.assert_close(*(thinker.think(c, 2).embeddings for c in (thinker.start(scene), context.sealed(scene))))


def test_one_hot_thoughts_are_drawn_from_the_model_at_any_temperature(make_model):
    thinker = make_model("ar").thinker("straight_through", temperature=5)
    with torch.no_grad():
        thoughts = thinker.think(thinker.start(torch.full((20_000, 1), 5), seed=0))
    expected = 20_000 * thoughts.logits[0, 0].softmax(-1)
    counts = thoughts.tokens[:, 0].bincount(minlength=len(expected))
    assert ((counts - expected) ** 2 / expected).sum() < len(expected) + 4 * (2 * len(expected)) ** 0.5


def test_the_reveal_order_is_random_within_blocks_and_ignores_the_weights(make_model):
    def order(seed):
        model, read = make_model("block", seed=seed), []
        extend = model.transformer.extend

        def spy(x, positions, visibility, past, outputs):
            read.append(positions[0, -outputs.tail :][outputs.index].item())
            return extend(x, positions, visibility, past, outputs)

        model.transformer.extend, thinker = spy, model.thinker("reinmax")
        thinker.think(thinker.start([[1, 2, 3, 4, 5]], seed=0), 11)
        return read

    assert order(0) == order(1) != sorted(order(0)) == list(range(5, 16))
    assert [position // 4 for position in order(0)] == [position // 4 for position in range(5, 16)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.thinker("soft"), "thoughts must be one of"),
        (lambda lm: lm.thinker("reinmax", temperature=0.5), "at least 1"),
        (lambda lm: lm.thinker(temperature=2), "no effect on hidden"),
        (lambda lm: lm.thinker(tokens_per_step=2), "the ar family"),
        (lambda lm: lm.thinker().start(["hi"]), "lm.encode"),
        (lambda lm: lm.thinker().log_likelihood(lm.thinker().start([[1]]), [[1] * 64]), "context is 64"),
        (lambda lm: lm.thinker().start([[1], []]), "a token or embedding in each"),
        (lambda lm: lm.thinker().start(torch.zeros(2, 3, 7)), r"\[rows, tokens, 32\]"),
        (lambda lm: lm.thinker().think(lm.thinker().start([[1]]), 64), "context is 64"),
        (lambda lm: lm.thinker().log_likelihood(lm.thinker().start([[1]]), []), "needs an answer"),
    ],
)
def test_bad_requests_are_refused(make_model, call, message):
    with pytest.raises(InputError, match=message):
        call(make_model("ar"))

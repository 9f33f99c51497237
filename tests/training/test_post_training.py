import shutil

import pytest
import torch
from safetensors.torch import load_file

import diffusionlm
from diffusionlm import InputError
from diffusionlm.families.likelihood import log_likelihoods
from diffusionlm.model.checkpoint import saved_steps
from diffusionlm.training.options import TrainOptions
from diffusionlm.training.trainer import Trainer

ROUNDS = {"max_new_tokens": 6, "group_size": 2, "round_steps": 3}
PAIRINGS = [
    *((name, family) for name in ("dpo", "rpo", "grpo") for family in ("ar", "masked", "block")),
    *(("kimi", "ar"), ("kimi", "block"), ("ppo", "ar"), ("prm", "ar"), ("prm", "block")),
]


@pytest.fixture
def options_of(saved, pairs_file, preferences_file, lenient_task):
    def options(objective, family):
        common = {"model": saved / family, "objective": objective, "data": pairs_file, "lr": 0.003, "eval_every": 2}
        own = {"nll": {}, "draft": {"max_new_tokens": 6, "draft_layers": 1}, "dpo": {"data": preferences_file}}
        return common | own.get(objective, ROUNDS | {"task": lenient_task})

    return options


def trained(run):
    folder = saved_steps(run)[-1]
    return {path.name: load_file(path) for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("objective", "family", "extra"),
    [
        *((*pairing, {}) for pairing in [*PAIRINGS, ("draft", "ar")]),
        *((name, "ar", {"lora_rank": 2}) for name in ("nll", "dpo", "rpo", "grpo", "kimi", "ppo", "prm")),
        ("nll", "embedding", {"lora_rank": 2}),
        ("grpo", "block", {"lora_rank": 2, "dtype": "bfloat16", "gradient_checkpointing": True}),
        ("ppo", "ar", {"ema": 0.5}),
    ],
)
def test_resuming_in_and_between_rounds_is_exact(run, metrics, stop_at, options_of, objective, family, extra):
    options = options_of(objective, family) | extra | {"steps": 7}
    straight = run("straight", **options)
    stop_at(3, lambda: run(save_every=3, resume=True, **options))
    stop_at(6, lambda: run(save_every=5, resume=True, **options))
    resumed = run(resume=True, **options)
    torch.testing.assert_close(trained(resumed), trained(straight), atol=0, rtol=0)
    assert metrics(resumed) == metrics(straight)
    assert any(line["grad_norm"] > 0 for line in metrics(straight))


@pytest.mark.parametrize(("objective", "family"), PAIRINGS)
def test_accumulation_changes_nothing(run, metrics, close, options_of, objective, family):
    one, three = (run(f"run{n}", accumulation=n, **options_of(objective, family) | {"steps": 3}) for n in (1, 3))
    assert metrics(three) == close(metrics(one))


@pytest.mark.parametrize(
    ("objective", "family", "extra"),
    [
        *((name, family, {}) for name in ("grpo", "rpo") for family in ("ar", "masked", "block")),
        ("grpo", "block", {"estimator": "one_pass"}),
        ("grpo", "masked", {"estimator": "replay", "schedule": "tokens_per_step=2"}),
        ("kimi", "ar", {"round_steps": 2}),
        ("ppo", "ar", {}),
    ],
)
def test_the_reward_rises(run, metrics, saved, pairs_file, reward, objective, family, extra):
    options = {"model": saved / family, "data": pairs_file, "reward": reward, "max_new_tokens": 4, "batch_size": 32}
    options |= {"round_steps": 3} if objective == "rpo" else {}
    lines = metrics(run(objective=objective, steps=19, lr=0.01, decay_share=0, **options | extra))
    assert lines[-1]["reward"] > 1.5 * lines[0]["reward"]
    assert {"length", "no_signal", "sample_best"} < lines[0].keys()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_trains_only_adapters_and_loads_merged(tmp_path, saved, pairs_file, dtype):
    diffusionlm.load(saved / "ar", dtype=dtype).save(tmp_path / "start")
    options = {
        "family": "block",
        "block_size": 4,
        "lora_rank": 4,
        "lora_alpha": 3,
        "steps": 4,
        "save_every": 2,
        "lr": 0.1,
    }
    trainer = Trainer(
        TrainOptions(model=tmp_path / "start", data=pairs_file, out=tmp_path / "run", dtype=dtype, **options)
    )
    trainer.run()
    first, last = (folder / "model.safetensors" for folder in saved_steps(tmp_path / "run"))
    assert first.samefile(last)
    frozen, start = load_file(last), load_file(tmp_path / "start/model.safetensors")
    torch.testing.assert_close(frozen["layers.1.down.weight"], start["layers.1.down.weight"], atol=0, rtol=0)

    merged, examples = diffusionlm.load(tmp_path / "run", dtype="float32"), trainer.objective.data.validation
    assert not torch.allclose(
        merged.transformer.layers[1].down.weight, start["layers.1.down.weight"].float(), atol=1e-3
    )
    through_peft = log_likelihoods(trainer.model.transformer.float(), merged.family, examples, 2, 0)
    assert log_likelihoods(merged.transformer, merged.family, examples, 2, 0) == pytest.approx(through_peft, rel=1e-5)
    (saved_steps(tmp_path / "run")[-1] / "adapter.safetensors").unlink()
    with pytest.raises(InputError, match=r"adapter\.safetensors is missing"):
        diffusionlm.load(tmp_path / "run")


def test_a_changed_reference_is_refused_on_resuming(run, tmp_path, saved, make_model, preferences_file):
    options = {"model": shutil.copytree(saved / "ar", tmp_path / "start"), "objective": "dpo", "data": preferences_file}
    run(steps=2, **options)
    shutil.rmtree(tmp_path / "start")
    make_model("ar", seed=1).save(tmp_path / "start")
    with pytest.raises(InputError, match="frozen model"):
        run(resume=True, **options)


def test_adapting_keeps_the_shift_and_complementary_masks_count_twice(run, saved, metrics):
    options = {"model": saved / "ar", "family": "block", "block_size": 4, "logit_shift": True}
    plain, both = run("plain", **options), run("both", complementary_masks=True, **options)
    assert diffusionlm.load(both).family.shifted
    assert metrics(both)[0]["loss"] == pytest.approx(metrics(plain)[0]["loss"], rel=0.4)
    assert metrics(both)[0]["loss"] != metrics(plain)[0]["loss"]


@pytest.mark.parametrize(
    ("objective", "family", "options", "reason"),
    [
        ("dpo", "embedding", {}, "no likelihood"),
        ("grpo", "embedding", {}, "no likelihood"),
        ("ppo", "block", {}, "left to right"),
        ("draft", "masked", {}, "causal model"),
        ("prm", "masked", {}, "labels outcome"),
        ("draft", "ar", {"lora_rank": 2}, "lora_rank cannot be used"),
        ("nll", "ar", {"model": "tiny", "lora_rank": 2}, "not a preset"),
        ("nll", "ar", {"beta": 0.5}, "beta cannot be used with the nll"),
        ("nll", "ar", {"logit_shift": True}, "logit_shift"),
        ("grpo", "ar", {"task": None}, "needs a task or a reward"),
        ("grpo", "ar", {"estimator": "bound"}, "estimator cannot be used with the ar"),
        ("grpo", "ar", {"group_size": 3}, "multiple of group_size"),
        ("grpo", "ar", {"group_size": 1}, "at least 2"),
        ("grpo", "ar", {"temperature": 0}, "above 0"),
        ("grpo", "ar", {"schedule": "top_k=3"}, "must score what it samples from"),
        ("grpo", "ar", {"schedule": "threshold=0.5"}, "threshold cannot be used"),
        ("grpo", "ar", {"max_new_tokens": 32}, "no row fits"),
        ("grpo", "ar", {"reward": lambda *_: float("nan")}, "not a number"),
        ("grpo", "ar", {"reward": "absent.py:f"}, "FILE.py:FUNCTION"),
        ("grpo", "block", {"draws": 3}, "no effect with estimator replay"),
        ("rpo", "ar", {"preference_weight": 0, "nll_weight": 0}, "no loss"),
    ],
)
def test_what_is_not_sound_is_refused_with_the_reason(run, options_of, objective, family, options, reason):
    with pytest.raises(InputError, match=reason):
        run(**options_of(objective, family) | options)


def test_a_round_with_nothing_to_learn_goes_on(run, metrics, saved, pairs_file):
    for objective, extra in (("rpo", {}), ("grpo", {"kl_weight": 0})):
        options = {"model": saved / "ar", "data": pairs_file, "reward": lambda *_: 1, **ROUNDS, **extra}
        lines = metrics(run(objective, objective=objective, **options))
        assert (lines[0]["no_signal"], {line["grad_norm"] for line in lines}) == (1, {0})

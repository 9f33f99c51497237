"""Losses and gradients against TRL's, on the same model and batch. Last run with TRL 1.21."""

import json

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer

from diffusionlm.model.adapters import frozen_copy
from diffusionlm.model.export import _tensors, to_transformers
from diffusionlm.objectives.answers import Answer


@pytest.fixture
def trl_trainer(tmp_path, saved):
    def build(trainer, config, transformer, rows, settings, **arguments):
        tokenizer = AutoTokenizer.from_pretrained(saved / "ar", pad_token="<|endoftext|>")
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
        built = trainer(
            model=llama(transformer),
            args=config(output_dir=tmp_path / "trl", **plain, **settings),
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            **arguments,
        )
        built.model.train()
        built.current_gradient_accumulation_steps = 1
        return built

    return build


def llama(transformer):
    return to_transformers(frozen_copy(transformer, torch.float32)).requires_grad_()


def assert_same(loss, transformer, their_loss, model):
    assert loss.item() == pytest.approx(their_loss.item(), abs=1e-5)
    (loss + their_loss).backward()
    gradients = frozen_copy(transformer, torch.float32)
    gradients.load_state_dict({name: p.grad for name, p in transformer.named_parameters()})
    ours, theirs = _tensors(gradients, "llama"), {name: p.grad for name, p in model.named_parameters()}
    assert min(x.abs().max() for x in theirs.values()) > 1e-4
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("nll_weight", [0, 0.7])
def test_dpo(objective_of, trl_trainer, nudge, tmp_path, nll_weight):
    """TRL's NLL term is a mean over tokens and ours over answers, so the chosen answers have one length."""
    rows = [
        {"prompt": "The cat", "chosen": " 12345", "rejected": " hid in the wood."},
        {"prompt": "The owl slept in the", "chosen": " 54321", "rejected": " fox"},
        {"prompt": "A", "chosen": " 00700", "rejected": " dog sat"},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    ours = objective_of(
        "ar", objective="dpo", data=tmp_path / "rows.json", batch_size=3, beta=0.3, nll_weight=nll_weight
    )
    reference = llama(ours.transformer)
    nudge(ours.transformer)
    settings = {"beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, nll_weight]}
    theirs = trl_trainer(trl.DPOTrainer, trl.DPOConfig, ours.transformer, rows, settings, ref_model=reference)
    their_loss = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset)))
    batch = ours.batch(1)
    assert_same(ours(batch.items) / batch.count, ours.transformer, their_loss, theirs.model)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {"loss_type": "dapo"}),
        ({"normalise": "sequence", "kl_weight": 0.3, "clip_high": 0.28}, {"loss_type": "grpo", "epsilon_high": 0.28}),
        ({"normalise": "constant", "scale_rewards": False}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ({"ratio": "geometric", "clip": 0.02}, {"importance_sampling_level": "sequence", "epsilon": 0.02}),
    ],
)
def test_grpo(objective_of, trl_trainer, nudge, pairs_file, options, settings):
    """TRL samples and works out its own advantages. The policy, the old policy and the reference all differ."""
    options = {"kl_weight": 0.05, "temperature": 0.8, "max_new_tokens": 9, "group_size": 4, "round_steps": 2} | options
    ours = objective_of("ar", objective="grpo", data=pairs_file, reward=lambda *_: 0, batch_size=8, **options)
    start = frozen_copy(ours.transformer, torch.float32)
    nudge(ours.transformer)
    rewards = [0.0, 1.0, 0.5, 3.0, 1.0, 1.0, 0.0, 1.0]
    settings |= {"temperature": 0.8, "max_completion_length": 9, "num_generations": 4, "num_iterations": 2}
    rows = [{"prompt": prompt} for prompt in ("The cat", "The owl slept in") for _ in range(4)]
    settings |= {"per_device_train_batch_size": 8, "use_bias_correction_kl": True}
    theirs = trl_trainer(
        trl.GRPOTrainer, trl.GRPOConfig, ours.transformer, rows, settings, reward_funcs=lambda **_: rewards
    )
    theirs.beta, theirs.ref_model = (
        options["kl_weight"],
        trl_trainer(trl.GRPOTrainer, trl.GRPOConfig, start, rows, settings, reward_funcs=lambda **_: rewards).model,
    )
    inputs = theirs._generate_and_score_completions(rows)
    inputs["completion_mask"][[1, 6], 4:] = 0  # a random model seldom stops by itself
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()

    def unpadded(part, i):
        return inputs[f"{part}_ids"][i][inputs[f"{part}_mask"][i] > 0].tolist()

    answers = [Answer(unpadded("prompt", i), unpadded("completion", i), False, i, reward=rewards[i]) for i in range(8)]
    batch = ours.batch_of(ours.prepare([], [answers[:4], answers[4:]]), first=False)
    nudge(ours.transformer, seed=1)
    theirs.model.load_state_dict(llama(ours.transformer).state_dict())
    loss = ours(batch.items) / batch.count
    assert 0 < ours.after_update()["clipped"] < 1
    assert_same(loss, ours.transformer, theirs.compute_loss(theirs.model, inputs), theirs.model)

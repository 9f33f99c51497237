import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import diffusionlm
from diffusionlm import InputError
from diffusionlm.families.base import Example
from diffusionlm.families.scoring import score

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def our_logits(model, tokens):
    example = Example(torch.tensor([*tokens, 0]).numpy(), 1)
    with torch.no_grad():
        scores = score(model.transformer, model.family, model.family.likelihood_noise(example, None, 1))
        return model.transformer.head(scores.hidden)


def save_llama(folder, tokenizer, shard="1GB", **settings):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=2,
        initializer_range=0.2,
        eos_token_id=[0, 5],
        **shape,
        **settings,
    )
    llama = LlamaForCausalLM(config)
    llama.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save(folder)
    return llama


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        {"head_dim": 16, "shard": "20KB"},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    ],
)
def test_logits_equal_transformers(tmp_path, tokenizer, settings):
    llama, tokens = save_llama(tmp_path, tokenizer, **settings), list(range(100, 170))
    model = diffusionlm.load(tmp_path, dtype="float32")
    torch.testing.assert_close(our_logits(model, tokens), llama(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=1e-4)
    assert model.stop_ids == [0, 5]


def test_smollm2_equals_transformers(hub):
    hub(name := "HuggingFaceTB/SmolLM2-135M")
    model, theirs = (
        diffusionlm.load(name, dtype="float32"),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    prompts = ["The capital of France is", "def fibonacci(n):\n"]
    for tokens, ours in zip(model.encode(prompts), model.generate(prompts, max_new_tokens=24), strict=True):
        wanted = theirs.generate(torch.tensor([tokens]), max_new_tokens=24, do_sample=False)
        assert ours.token_ids == wanted[0, len(tokens) :].tolist()
        torch.testing.assert_close(
            our_logits(model, wanted[0].tolist()), theirs(wanted).logits[0], atol=5e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type"),
        ({"intermediate_size": 48}, "mlp.gate_proj"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, tokenizer, setting, named):
    save_llama(tmp_path, tokenizer)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | setting))
    with pytest.raises(InputError, match=named):
        diffusionlm.load(tmp_path)


def test_a_missing_or_extra_tensor_is_named(tmp_path, tokenizer):
    save_llama(tmp_path, tokenizer)
    weights = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {"model.stray.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"unexpected.*model\.stray\.weight"):
        diffusionlm.load(tmp_path)
    del weights["model.layers.1.self_attn.k_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"missing.*layers\.1\.self_attn\.k_proj"):
        diffusionlm.load(tmp_path)


@pytest.mark.parametrize("family", ["masked", "block"])
def test_convert_keeps_the_weights_and_adds_a_mask(tmp_path, tokenizer, family):
    llama = save_llama(tmp_path / "llama", tokenizer)
    diffusionlm.convert(tmp_path / "llama", family=family, out=tmp_path / "new")
    model = diffusionlm.load(tmp_path / "new", dtype="float32")
    assert (model.family.name, model.family.mask_id) == (family, len(tokenizer))
    assert torch.equal(model.transformer.head.weight[:-1], llama.lm_head.weight)
    assert torch.equal(model.transformer.embedding[:-1], llama.model.embed_tokens.weight)
    with pytest.raises(InputError, match="already exists"):
        diffusionlm.convert(tmp_path / "llama", family=family, out=tmp_path / "new")
    with pytest.raises((OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(tmp_path / "new")

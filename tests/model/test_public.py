import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import diffusionlm
from diffusionlm import InputError
from diffusionlm.families.base import Example, Noised
from diffusionlm.families.scoring import score
from diffusionlm.model import layouts
from diffusionlm.model.tokenizer import Tokenizer
from diffusionlm.model.transformer import Transformer

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"factor": 2.0, "beta_fast": 4, "beta_slow": 0.5, "attention_factor": 1.3, **ORIGINAL}
REAL_CONFIGS = Path(__file__).parents[3] / "shared/data/checkpoint_configs"


def our_logits(model, tokens):
    example = Example(torch.tensor([*tokens, 0]).numpy(), 1)
    with torch.no_grad():
        scores = score(model.transformer, model.family, model.family.likelihood_noise(example, None, 1))
        return model.transformer.head(scores.hidden)


def random_model(kind, vocab_size, **settings):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        kind, vocab_size=vocab_size, num_hidden_layers=2, eos_token_id=[0, 5], **shape | settings
    )
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name, 0.2)
    return model


def save_llama(folder, tokenizer, shard="1GB", kind="llama", spare=0, **settings):
    llama = random_model(kind, len(tokenizer) + spare, **settings)
    llama.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save(folder)
    return llama


def edit(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        {"head_dim": 16, "shard": "20KB"},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, **ORIGINAL}},
        {"kind": "qwen3", "head_dim": 16, "rope_parameters": {"rope_type": "yarn", "rope_theta": 90.0, **YARN}},
        {"kind": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
        {"kind": "qwen2", "shard": "20KB"},
        {"kind": "qwen2", "hidden_size": 64, "intermediate_size": 48},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    ],
)
def test_logits_equal_transformers(tmp_path, tokenizer, settings):
    llama, tokens = save_llama(tmp_path, tokenizer, **settings), list(range(100, 170))
    model = diffusionlm.load(tmp_path, dtype="float32")
    torch.testing.assert_close(our_logits(model, tokens), llama(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=1e-4)
    assert model.stop_ids == [0, 5]
    [ours] = model.generate(tokens, max_new_tokens=8, details=True)  # the fused decoding pass
    wanted = llama(torch.tensor([tokens + ours.token_ids])).logits[0, len(tokens) - 1 : -1].log_softmax(-1).max(-1)
    assert (ours.token_ids, ours.log_probs) == (
        wanted.indices.tolist(),
        pytest.approx(wanted.values.tolist(), abs=1e-3),
    )

    model.export(tmp_path / "back")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert type(again) is type(llama)
    assert torch.equal(again(torch.tensor([tokens])).logits, llama(torch.tensor([tokens])).logits)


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
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 0.7}}, "mscale"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "truncate": False}}, "truncate"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"model_type": "sdar", "new_trick": 3}, "new_trick"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"intermediate_size": 48}, "mlp.gate_proj"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, tokenizer, setting, named):
    save_llama(tmp_path, tokenizer)
    edit(tmp_path / "config.json", setting)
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


LLADA_NAMES = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "model.layers": "model.transformer.blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.down_proj": "ff_out",
    "mlp.": "",
}
DECODERS = {"llada": "llama", "Dream": "qwen2", "sdar": "qwen3"}
CODE = {"auto_map": {"AutoConfig": "configuration.Config", "AutoModel": "modeling.Model"}}
BARE_CONFIGS = {
    "llada": {"model_type": "llada", "rope_theta": 5e5, "rms_norm_eps": 1e-5, "max_sequence_length": 99, **CODE},
    "Dream": {"model_type": "Dream", "rope_theta": 1e6, "rms_norm_eps": 1e-6, **CODE},
    "sdar": {"model_type": "sdar", "rope_theta": 1e6, "rms_norm_eps": 1e-6, "block_size": 4, **CODE},
}


def real(name):
    if not (REAL_CONFIGS / name).exists():
        pytest.skip("the publishers' config files are not here")
    return REAL_CONFIGS / name


def save_diffusion(folder, tokenizer, config):
    """`config`, shrunk, with the random weights of the transformers model that it is built on."""
    kind, vocabulary = config["model_type"], len(tokenizer) + 3
    extra = {"head_dim": 16} if kind == "sdar" else {}
    rope = {"rope_type": "default", "rope_theta": float(config["rope_theta"])}
    model = random_model(DECODERS[kind], vocabulary, rope_parameters=rope, rms_norm_eps=config["rms_norm_eps"], **extra)
    weights = model.state_dict()
    shape = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"num_hidden_layers": 2, **extra}
    if kind == "llada":
        shape = {"d_model": 32, "mlp_hidden_size": 40, "n_heads": 4, "n_kv_heads": 2, "n_layers": 2}
        shape["embedding_size"] = vocabulary
        for theirs, renamed in LLADA_NAMES.items():
            weights = {name.replace(theirs, renamed): x for name, x in weights.items()}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(folder)
    ids = {"vocab_size": vocabulary, "mask_token_id": vocabulary - 2, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config | shape | ids))
    return model


def check_masked_logits(model, theirs, block_size, shift):
    """Every position from the eighth is scored, and a few of them are shown."""
    tokens, hidden = np.arange(100, 120), np.arange(20) % 3 > 0
    hidden[:8] = False
    with torch.no_grad():
        ours = score(model.transformer, model.family, [Noised(Example(tokens, 8), hidden[8:] * 1.0)]).hidden
        block, wanted = torch.arange(20) // block_size, []
        for p in hidden.nonzero()[0]:
            shown = np.where(hidden & (block == block[p]).numpy(), model.family.mask_id, tokens)
            mask = (block[None] <= block[:, None]).float().log()[None, None]
            wanted.append(theirs(torch.tensor(shown)[None], attention_mask=mask).logits[0, p - shift])
        torch.testing.assert_close(model.transformer.head(ours), torch.stack(wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", [*BARE_CONFIGS, "LLaDA-8B-Instruct", "Dream-v0-Instruct-7B", "SDAR-4B-Chat", "SDAR-8B-Chat"]
)
def test_a_diffusion_layout_gives_transformers_logits_and_saves_back(tmp_path, tokenizer, name):
    config = BARE_CONFIGS.get(name) or json.loads((real(name) / "config.json").read_text())
    theirs, kind = save_diffusion(tmp_path / "in", tokenizer, config), config["model_type"]
    model = diffusionlm.load(tmp_path / "in", dtype="float32")
    check_masked_logits(model, theirs, 4 if kind == "sdar" else 20, int(kind == "Dream"))

    model.save(tmp_path / "ours")
    diffusionlm.export(tmp_path / "ours", out=tmp_path / "out")
    torch.testing.assert_close(*(load_file(tmp_path / f / "model.safetensors") for f in ("in", "out")), atol=0, rtol=0)
    before, after = (json.loads((tmp_path / f / "config.json").read_text()) for f in ("in", "out"))
    assert {name for name in before if before[name] != after[name]} <= {"torch_dtype"}
    assert diffusionlm.load(tmp_path / "out").family == model.family


@pytest.mark.parametrize("name", ["LLaDA-8B-Instruct", "Dream-v0-Instruct-7B", "SDAR-4B-Chat", "SDAR-8B-Chat"])
def test_every_real_tensor_name_maps(name):
    config, index = (json.loads((real(name) / f).read_text()) for f in ("config.json", "model.safetensors.index.json"))
    names = layouts.tensor_names(shape := layouts.read_config(config), config["model_type"])
    assert sorted(part for parts in names.values() for part in parts) == sorted(index["weight_map"])
    with torch.device("meta"):
        weights = Transformer(shape).state_dict()
    assert weights.keys() == names.keys()
    assert 2 * sum(x.numel() for x in weights.values()) == index["metadata"]["total_size"]


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_dllms_conversions_need_the_users_word(tmp_path, tokenizer, kind):
    tokenizer.hf.add_special_tokens({"extra_special_tokens": ["<|im_end|>"]})
    tokenizer.hf.add_tokens(["<|mask|>"])
    theirs = save_llama(tmp_path, Tokenizer(tokenizer.hf), kind=kind, head_dim=8, spare=2)
    edit(tmp_path / "config.json", {"model_type": f"a2d-{kind}", **CODE})
    for unsaid in ({}, {"family": "block"}):
        with pytest.raises(InputError, match="give family masked, or family block and block_size"):
            diffusionlm.load(tmp_path, **unsaid)
    check_masked_logits(diffusionlm.load(tmp_path, dtype="float32", family="masked"), theirs, 20, 0)
    check_masked_logits(
        model := diffusionlm.load(tmp_path, dtype="float32", family="block", block_size=5), theirs, 5, 0
    )
    mask, turn_end = tokenizer.hf.convert_tokens_to_ids(["<|mask|>", "<|im_end|>"])
    assert (model.family.mask_id, turn_end in model.stop_ids) == (mask, True)
    [ids] = model.encode("a <|mask|> b")
    assert (mask in ids, model.tokenizer.decode(ids)) == (False, "a <|mask|> b")


def test_dreams_tokenizer_class_is_read_without_its_code(tmp_path, tokenizer):
    save_diffusion(tmp_path, tokenizer, BARE_CONFIGS["Dream"])
    tokenizer.hf.backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    own = {"tokenizer_class": "DreamTokenizer", "auto_map": {"AutoTokenizer": ["tokenization.DreamTokenizer", None]}}
    edit(tmp_path / "tokenizer_config.json", own | {"chat_template": "{{ messages[0].content }}!"})
    model = diffusionlm.load(tmp_path)
    model.save(tmp_path / "ours")
    for opened in (model, diffusionlm.load(tmp_path / "ours")):
        assert opened.encode("The cat hid", chat=True) == tokenizer.encode(["The cat hid!"])


@pytest.mark.parametrize("family", ["ar", "masked", "block"])
def test_only_an_ar_export_opens_as_a_causal_model(saved, tmp_path, family):
    diffusionlm.export(saved / family, out=tmp_path)
    ours, back = (diffusionlm.load(folder, dtype="float32") for folder in (saved / family, tmp_path))
    assert back.generate("The cat", max_new_tokens=9) == ours.generate("The cat", max_new_tokens=9)
    if family != "ar":
        with pytest.raises(ValueError, match="a2d-llama"):
            AutoModelForCausalLM.from_pretrained(tmp_path)
        return
    [prompt] = ours.encode("The cat")
    wanted = AutoModelForCausalLM.from_pretrained(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=9)
    assert ours.generate(prompt, max_new_tokens=9)[0].token_ids == wanted[0, len(prompt) :].tolist()


def test_a_large_export_is_sharded(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusionlm.model.weights._SHARD_BYTES", 20_000)
    diffusionlm.export(saved / "ar", out=tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    ours = diffusionlm.load(saved / "ar", dtype="float32").transformer
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, ours.head.weight)


@pytest.mark.parametrize(("family", "shift"), [("embedding", None), ("block", True)])
def test_what_no_public_layout_holds_is_refused(make_model, tmp_path, family, shift):
    with pytest.raises(InputError, match="no public layout"):
        make_model(family, shift=shift).export(tmp_path / "out")
    assert not list(tmp_path.iterdir())

import copy
import json
import os
import random
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from hypothesis import settings

from diffusionlm import ModelSize
from diffusionlm.families.autoregressive import Autoregressive
from diffusionlm.families.embedding import Embedding
from diffusionlm.language_model import LanguageModel
from diffusionlm.model.config import LatentConfig, TransformerConfig
from diffusionlm.model.export import to_transformers
from diffusionlm.model.tokenizer import Tokenizer
from diffusionlm.model.transformer import Transformer
from diffusionlm.tasks.base import Task
from diffusionlm.tasks.registry import TASKS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# The suite checks equalities that hold on a CPU. TEST_GPU=1 puts the Triton tests on a device.
if not os.environ.get("TEST_GPU"):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

SIZE = ModelSize(layers=2, width=32, heads=4, mlp_width=48, key_heads=2)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)  # the hub's cache stays where it is
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def size():
    return SIZE


@pytest.fixture(scope="session")
def sentences():
    rng = random.Random(0)
    animals, acts, places = ["cat", "dog", "fox", "owl"], ["sat", "slept", "hid"], ["barn", "wood", "garden"]
    return [f"The {rng.choice(animals)} {rng.choice(acts)} in the {rng.choice(places)}." for _ in range(60)]


@pytest.fixture(scope="session")
def text_file(tmp_path_factory, sentences):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("\n<|endoftext|>\n".join(sentences))
    return path


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory, sentences):
    path = tmp_path_factory.mktemp("data") / "pairs.jsonl"
    rows = [{"prompt": s[: 4 + i % 7], "completion": s[4 + i % 7 :]} for i, s in enumerate(sentences)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def _tokenizer(sentences):
    return Tokenizer.train(sentences, 290)


@pytest.fixture
def tokenizer(_tokenizer):
    return copy.deepcopy(_tokenizer)


@pytest.fixture(scope="session")
def make_model(_tokenizer):
    """A small random model whose weights are large enough for the context to matter."""

    def make(family, block_size=4, context=64, dtype=torch.float32, seed=0, shift=None):
        latent = LatentConfig(16, self_conditioning=True, absorbing=True) if family == "embedding" else None
        config = replace(TransformerConfig.of(SIZE, len(_tokenizer), context), latent=latent)
        transformer = Transformer(config).initialise(seed)
        for weight in transformer.parameters():
            weight.data *= 2 if weight.ndim == 2 else 1
        tokenizer = copy.deepcopy(_tokenizer)
        model = LanguageModel(transformer.to(dtype), tokenizer, Autoregressive(), [tokenizer.end_id])
        if latent:
            for weight in (transformer.latent.bias, transformer.latent.absorbing):
                weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(seed))
            model.family = Embedding(answer_length=12, seq_len=context)
        model.convert(family, block_size if family == "block" else None, shift)
        return model

    return make


@pytest.fixture(scope="session")
def saved(make_model, tmp_path_factory):
    """A checkpoint folder for each family."""
    folder = tmp_path_factory.mktemp("saved")
    for family in ("ar", "masked", "block", "embedding"):
        make_model(family).save(folder / family)
    return folder


class Scripted(Transformer):
    """Returns `script(position)` as the logits that are read at each position, and counts its work."""

    def __init__(self, config, script):
        super().__init__(config)
        self.script, self.head, self.rows_run = script, torch.nn.Identity(), []

    def embed(self, tokens, thoughts=None):
        return tokens

    def forward(self, tokens, positions, visibility, cache, outputs):
        self.rows_run.append(len(tokens))
        wanted = positions[:, -outputs.tail :].flatten()[outputs.index]
        return torch.stack([self.script(position) for position in wanted.tolist()])


@pytest.fixture(scope="session")
def scripted(make_model):
    """`script(position)` gives {token: logit} for the token at a position; other tokens get `rest`."""

    def make(family, script, rest=-torch.inf, dtype=torch.float32, block_size=4):
        model = make_model(family, block_size)

        def logits(position):
            row = torch.full([model.transformer.config.vocab_size], rest, dtype=dtype)
            for token, logit in script(position + model.family.shift).items():
                row[token] = logit
            return row

        model.transformer = Scripted(model.transformer.config, logits)
        return model

    return make


@pytest.fixture(scope="session")
def dense_logits():
    """An oracle for our transformer: transformers' Llama under an additive mask."""

    def run(model, tokens, sees, positions=None):
        if not hasattr(model, "llama"):
            model.llama = to_transformers(model.transformer)
        n, dtype = len(tokens), model.transformer.norm.dtype
        mask = torch.tensor([[0 if sees(q, k) else -torch.inf for k in range(n)] for q in range(n)], dtype=dtype)
        positions = torch.tensor([list(positions or range(n))])
        with torch.no_grad():
            output = model.llama(torch.tensor([tokens]), attention_mask=mask[None, None], position_ids=positions)
        logits = output.logits[0]
        if model.family.mask_id is not None:
            logits[:, model.family.mask_id] = -torch.inf
        return logits

    return run


@pytest.fixture(scope="session")
def canvas_logits(dense_logits):
    """The oracle's logits for a whole canvas, with no cache, under the family's rule as the papers state it."""

    def run(model, tokens):
        size = getattr(model.family, "block_size", 1)
        rule = (lambda q, k: True) if model.family.name == "masked" else (lambda q, k: k // size <= q // size)
        return dense_logits(model, tokens, rule)

    return run


@pytest.fixture(scope="session")
def check_slopes():
    """Compare a float64 loss's gradient with central differences, along a random direction in each weight."""

    def check(loss, weights):
        generator, moved = torch.Generator().manual_seed(0), 0
        for weight, gradient in zip(weights, torch.autograd.grad(loss(), weights, allow_unused=True), strict=True):
            direction, start, ends = torch.randn(weight.shape, generator=generator).double(), weight.data, []
            for step in (1e-8, -1e-8):
                weight.data = start + step * direction
                with torch.no_grad():
                    ends.append(loss().item())
            weight.data = start
            slope = 0 if gradient is None else (gradient * direction).sum().item()
            assert slope == pytest.approx((ends[0] - ends[1]) / 2e-8, rel=1e-5, abs=2e-6)
            moved += abs(slope) > 1e-4
        assert moved > len(weights) / 2

    return check


@pytest.fixture(scope="session")
def hub():
    """A hub model's folder, or a skip when it is out of reach."""

    def fetch(name, weights=True):
        try:
            patterns = ["*.json", "*.txt", *(["model.safetensors"] if weights else [])]
            return snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
        except Exception as error:
            pytest.skip(f"{name} is out of reach: {error}")

    return fetch


@pytest.fixture(scope="session")
def preferences_file(tmp_path_factory, sentences):
    path = tmp_path_factory.mktemp("data") / "preferences.jsonl"
    rows = [{"prompt": s[:7], "chosen": s[7:], "rejected": s[:7:-1][:9]} for s in sentences[:20]]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def reward(tmp_path_factory):
    """A user's reward in a file, which a random model sometimes earns."""
    path = tmp_path_factory.mktemp("code") / "mine.py"
    path.write_text("def letters(problem, completion):\n    return sum(map(str.islower, completion)) / 10\n")
    return f"{path}:letters"


@pytest.fixture
def lenient_task(monkeypatch):
    """The gsm8k task, changed so that a random model is right about half the time."""
    monkeypatch.setitem(TASKS, "gsm8k", Task(str, lambda problem, text: len(text) % 2 == 0, lambda problem: None))
    return "gsm8k"


@pytest.fixture(scope="session")
def launch():
    """Run a command on two real CPU processes under `accelerate launch`, with one of the project's launch files."""

    def run(entry, options, config="cpu-2", succeeds=True):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        file = Path(__file__).parents[1] / f"train/accelerate/{config}.yaml"
        command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", file, "--num_processes", 2]
        command += ["--main_process_port", port, *entry, *(x for k, v in options.items() for x in (f"--{k}", v))]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment, timeout=240)
        assert (done.returncode == 0) == succeeds, done.stderr
        assert "2 x cpu" in done.stderr or "eval" in entry
        return done

    return run

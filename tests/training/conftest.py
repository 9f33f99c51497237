import json

import pytest
from safetensors.torch import load_file

import diffusionlm
from diffusionlm.model.checkpoint import saved_steps
from diffusionlm.training.trainer import Trainer


@pytest.fixture
def run(tmp_path, size, text_file):
    """Train briefly into `tmp_path / name`."""

    def train(name="run", **options):
        settings = {
            "model": size,
            "data": text_file,
            "seq_len": 32,
            "batch_size": 4,
            "steps": 4,
            "warmup_steps": 2,
        }
        return diffusionlm.train(out=tmp_path / name, **settings | {"dtype": "float32"} | options)

    return train


@pytest.fixture(scope="session")
def weights():
    return lambda folder: load_file(saved_steps(folder)[-1] / "model.safetensors")


@pytest.fixture(scope="session")
def metrics():
    """A run's metrics, without the timings."""

    def read(folder):
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [{k: v for k, v in line.items() if k != "tokens_per_second"} for line in lines]

    return read


@pytest.fixture
def stop_at(monkeypatch):
    """Run a function until the update after `step`, as a kill would."""

    def stopping(step, function):
        def update(self, at, real=Trainer.update):
            if at > step:
                raise KeyboardInterrupt
            return real(self, at)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "update", update)
            function()

    return stopping


@pytest.fixture(scope="session")
def close():
    """Metrics that match another run's, up to rounding in their numbers."""
    return lambda lines: [
        {k: v if isinstance(v, str) else pytest.approx(v, rel=2e-3, abs=1e-4) for k, v in line.items()}
        for line in lines
    ]

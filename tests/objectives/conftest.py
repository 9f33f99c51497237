import pytest
import torch

from diffusionlm.training.options import TrainOptions
from diffusionlm.training.trainer import Trainer


@pytest.fixture
def objective_of(tmp_path, saved):
    """An objective on a saved model, as a run would build it."""

    def build(family, **options):
        settings = {"model": saved / family, "out": tmp_path / "run", "dtype": "float32", "validation_share": 0}
        return Trainer(TrainOptions(**settings | options)).objective

    return build


@pytest.fixture(scope="session")
def nudge():
    """Move the weights away from the reference."""

    def move(transformer, seed=0):
        generator = torch.Generator().manual_seed(seed)
        for weight in transformer.parameters():
            weight.data += 0.01 * torch.randn(weight.shape, generator=generator)

    return move

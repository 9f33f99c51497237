import numpy as np
import pytest
import torch

from diffusionlm_kernels.visibility import Visibility


@pytest.fixture(scope="session")
def random_visibility():
    """Overlapping, empty and distant ranges, which neighbours may share so that some tiles are whole."""

    def make(seed, rows, queries, keys, ranges, device="cpu"):
        rng = np.random.default_rng(seed)
        run = rng.choice([1, 7, 200])
        starts = rng.integers(0, rng.choice([1, keys]), (rows, queries // run + 1, ranges))
        lengths = rng.integers(0, rng.choice([3, keys]) + 1, starts.shape) + (np.arange(ranges) == 0)
        bounds = np.stack([starts, np.minimum(starts + lengths, keys)], -1).repeat(run, 1)[:, :queries]
        return Visibility(bounds, torch.device(device))

    return make

"""Under TEST_GPU=1 the kernels run on a GPU. Otherwise they run in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from diffusionlm_kernels import reference
from diffusionlm_kernels.visibility import Visibility

triton = pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's bfloat16 products are wrong, so that type runs only on hardware.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]


@pytest.fixture
def kernel():
    if DEVICE.type == "cpu" and triton.__version__.startswith("3.6"):
        pytest.skip("this interpreter fails on a loop bound that is known only at run time")
    return pytest.importorskip("diffusionlm_kernels.gpu.triton_attention").attention


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("seed", "queries", "ranges", "range_rows", "shape"),
    [
        (0, 1, 1, 1, (1, 1, 1, 1, 32)),
        (1, 37, 3, 2, (2, 3, 1, 131, 40)),
        (2, 70, 2, 1, (2, 2, 2, 70, 64)),
        (3, 129, 1, 1, (1, 2, 1, 200, 128)),
        (4, 65, 3, 1, (1, 1, 1, 257, 96)),
    ],
)
def test_random_patterns_agree_with_float64(kernel, random_visibility, dtype, seed, queries, ranges, range_rows, shape):
    visibility = random_visibility(seed, range_rows, queries, shape[3], ranges, DEVICE)
    assert reference.disagreement(kernel, visibility, shape, dtype, True, seed) <= reference.TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_size", [1, 12, 100])
def test_block_training_agrees_with_float64(kernel, dtype, block_size):
    visibility = reference.block_training(150, block_size, DEVICE)
    assert reference.disagreement(kernel, visibility, (1, 2, 1, 300, 32), dtype, True) <= reference.TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [1, 16])
def test_a_long_cache_is_split_and_read_only_up_to_each_rows_length(kernel, dtype, queries):
    visibility = Visibility(np.array([[[[0, end]]] * queries for end in (3, 1000)]), DEVICE)

    def with_poison(q, k, v, visibility):
        for x in (k, v):
            x[0, :, 64:] = x[1, :, 1024:] = torch.nan
        return kernel(q, k, v, visibility)

    error = reference.disagreement(with_poison, visibility, (2, 6, 2, 1100, 48), dtype, False)
    assert error <= reference.TOLERANCES[dtype]


@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 99), (90, 227)])
def test_compiles_for_ampere_and_hopper_within_their_shared_memory(capability, kilobytes):
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), str(capability)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr
    kernels = [line.split() for line in done.stdout.splitlines()]
    assert len({name for name, _, _ in kernels}) == 4
    assert all(int(code) > 0 and int(shared) <= kilobytes * 1024 for _, code, shared in kernels), kernels

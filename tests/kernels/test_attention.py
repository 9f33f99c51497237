import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusionlm_kernels import attention as dispatch
from diffusionlm_kernels import portable, reference
from diffusionlm_kernels.attention import Job, attention
from diffusionlm_kernels.errors import BackendError
from diffusionlm_kernels.visibility import Visibility

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", torch.float32), ("cpu", torch.bfloat16), *(("portable", dtype) for dtype in reference.TOLERANCES)],
)
@given(
    seed=st.integers(0, 1000),
    queries=st.sampled_from([1, 2, 17, 31, 33, 128, 150]),
    keys=st.sampled_from([1, 5, 64, 131]),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1), (9, 9)]),
    size=st.sampled_from([2, 8, 24, 40, 128]),
    ranges=st.integers(1, 3),
    rows=st.sampled_from([(1, 1), (1, 2), (2, 2)]),
    gradients=st.booleans(),
)
def test_agrees_with_float64(
    random_visibility, backend, dtype, seed, queries, keys, heads, size, ranges, rows, gradients
):
    visibility, shape = random_visibility(seed, rows[0], queries, keys, ranges), (rows[1], *heads, keys, size)
    error = reference.disagreement(lambda *x: attention(*x, backend), visibility, shape, dtype, gradients, seed)
    assert error <= reference.TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "heads", "size"), [(1, (9, 3), 64), (4, (6, 2), 32), (11, (2, 2), 96)])
@pytest.mark.parametrize("keys", [1, 33, 200])
def test_few_queries_agree_with_float64(random_visibility, dtype, queries, heads, size, keys):
    visibility, shape = random_visibility(keys, 3, queries, keys, 1), (3, *heads, keys, size)
    error = reference.disagreement(lambda *x: attention(*x, "cpu"), visibility, shape, dtype, True)
    assert error <= reference.TOLERANCES[dtype]


def test_reference_is_causal_attention_for_causal_ranges():
    q, k, v = torch.randn(3, 2, 4, 9, 8, dtype=torch.float64)
    causal = Visibility(np.array([[[[0, i + 1]] for i in range(9)]]), CPU)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(reference.attention(q.transpose(1, 2), k, v, causal), wanted)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_keys_that_no_range_touches_are_never_read(backend):
    q, k, v = torch.randn(1, 128, 2, 8, requires_grad=True), *torch.randn(2, 1, 2, 1024, 8)
    k[:, :, 64:896] = v[:, :, 64:896] = torch.nan
    out = attention(q, k, v, Visibility(np.array([[[[0, 10], [900, 920]]] * 128]), CPU), backend)
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()


def test_large_scores_do_not_overflow():
    q, k, v = 300 * torch.randn(1, 200, 2, 8), *torch.randn(2, 1, 2, 200, 8)
    visibility = reference.block_training(100, 4, CPU)
    torch.testing.assert_close(
        attention(q, k, v, visibility), reference.attention(q, k, v, visibility), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("backend", "device", "dtype", "size", "reason"),
    [
        ("triton", "cpu", torch.float32, 64, "needs a cuda device"),
        ("cpu", "cpu", torch.float64, 64, "not torch.float64"),
        ("triton", "cuda", torch.float16, 256, "size 256"),
        ("flash", "cuda", torch.float32, 64, "not torch.float32"),
        ("fast", "cpu", torch.float32, 64, "must be one of"),
    ],
)
def test_a_backend_that_cannot_run_says_why(backend, device, dtype, size, reason):
    with pytest.raises(BackendError, match=reason):
        dispatch.resolve(backend, Job(torch.device(device), dtype, 4, 2, size, False))


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("triton", "choice"),
    [
        (portable.attention, "triton"),
        (lambda q, k, v, visibility: portable.attention(q * 1.1, k, v, visibility), "flex"),
        (lambda q, k, v, visibility: q * torch.nan + k.sum() + v.sum(), "flex"),
        (lambda *inputs: 1 / 0, "flex"),
    ],
)
def test_auto_picks_a_gpu_kernel_only_once_it_agrees(monkeypatch, caplog, triton, choice, gradients):
    """Stand-ins play the GPU kernels, and their inputs stay on the CPU."""
    monkeypatch.setattr(dispatch, "_load", lambda name, job: triton if name == "triton" else portable.attention)

    def on_cpu(function, visibility, *settings, real=reference.disagreement):
        return real(function, Visibility(visibility.ranges, CPU), *settings)

    monkeypatch.setattr(reference, "disagreement", on_cpu)
    caplog.set_level(logging.INFO, "diffusionlm_kernels")
    assert dispatch.resolve.__wrapped__("auto", Job(torch.device("cuda"), torch.float32, 2, 1, 8, gradients)) == choice
    assert f"the {choice} backend" in caplog.text
    assert ("Not using triton" in caplog.text) == (choice != "triton")

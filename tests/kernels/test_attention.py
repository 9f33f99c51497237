import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusionlm_kernels.attention import attention, attention_reference
from diffusionlm_kernels.visibility import Visibility

CPU = torch.device("cpu")


def random_visibility(rng, rows, queries, keys, ranges):
    """Overlapping, empty and distant ranges. The first is never empty."""
    starts = rng.integers(0, keys, (rows, queries, ranges))
    lengths = rng.integers(0, rng.choice([3, keys]) + 1, starts.shape) + (np.arange(ranges) == 0)
    return Visibility(np.stack([starts, np.minimum(starts + lengths, keys)], -1), CPU)


def outputs_and_gradients(function, inputs, visibility, dtype):
    inputs = [x.to(dtype).requires_grad_() for x in inputs]
    out = function(*inputs, visibility)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    with torch.no_grad():
        untracked = function(*inputs, visibility)
    return [x.double() for x in (out, untracked, *torch.autograd.grad(out, inputs, weights))]


@given(
    seed=st.integers(0, 1000),
    queries=st.sampled_from([1, 2, 17, 63, 64, 65, 150]),
    keys=st.sampled_from([1, 5, 64, 131]),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1), (2, 2)]),
    size=st.sampled_from([2, 8, 24, 64]),
    ranges=st.integers(1, 3),
    shared=st.booleans(),
    precision=st.sampled_from([(torch.float64, 1e-10), (torch.float32, 1e-4), (torch.bfloat16, 0.05)]),
)
def test_agrees_with_float64_reference(seed, queries, keys, heads, size, ranges, shared, precision):
    torch.manual_seed(seed)
    visibility = random_visibility(np.random.default_rng(seed), 1 if shared else 2, queries, keys, ranges)
    inputs = [torch.randn(2, queries, heads[0], size), *torch.randn(2, 2, heads[1], keys, size)]
    inputs = [x.bfloat16() for x in inputs]
    ours = outputs_and_gradients(attention, inputs, visibility, precision[0])
    for got, wanted in zip(
        ours, outputs_and_gradients(attention_reference, inputs, visibility, torch.float64), strict=True
    ):
        assert (got - wanted).abs().max() <= precision[1] * max(1, wanted.abs().max())


def test_reference_is_causal_attention_for_causal_ranges():
    q, k, v = torch.randn(3, 2, 4, 9, 8, dtype=torch.float64)
    causal = Visibility(np.array([[[[0, i + 1]] for i in range(9)]]), CPU)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(attention_reference(q.transpose(1, 2), k, v, causal), wanted)


@pytest.mark.parametrize("tracked", [False, True])
def test_keys_that_no_range_touches_are_never_read(tracked):
    q, k, v = torch.randn(1, 128, 2, 8, requires_grad=tracked), *torch.randn(2, 1, 2, 1024, 8)
    k[:, :, 64:896] = v[:, :, 64:896] = torch.nan
    visibility = Visibility(np.array([[[[0, 10], [900, 920]]] * 128]), CPU)
    assert attention(q, k, v, visibility).isfinite().all()

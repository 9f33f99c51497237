"""The FlexAttention and flash-attn adapters, as far as a CPU can run them."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.functional import scaled_dot_product_attention

from diffusionlm_kernels import reference
from diffusionlm_kernels.errors import BackendError
from diffusionlm_kernels.gpu import flex
from diffusionlm_kernels.gpu.tables import tile_lists
from diffusionlm_kernels.visibility import Visibility

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("by_key", [False, True])
def test_tile_lists_miss_nothing_and_call_no_partial_tile_whole(random_visibility, seed, by_key):
    visibility = random_visibility(seed, 2, 32, 70, 2)
    dense = reference.dense_mask(visibility, 80).repeat_interleave(3, 1).view(2, 6, 16, 5, 16)
    counts, others = tile_lists(visibility.on_device, 70, 3, 16, 16, by_key)
    listed = torch.zeros(others.shape, dtype=torch.bool).scatter(
        3, others.long(), torch.arange(others.shape[3]) < counts[..., None]
    )
    whole, partial = (listed.transpose(1, 3) if by_key else listed).unbind(2)
    assert (whole <= dense.all(4).all(2)).all()
    assert (dense.any(4).any(2) <= (whole ^ partial)).all()


def test_flexs_block_mask_is_the_one_that_torch_derives():
    visibility = reference.block_training(512, 16, CPU)
    ours = flex.block_mask(visibility.on_device, 1024)
    theirs = torch_flex.create_block_mask(ours.mask_mod, 1, None, 1024, 1024, device="cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_num_blocks", "q_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("seed", "range_rows"), [(0, 1), (1, 2)])
def test_flex_agrees_with_float64(random_visibility, monkeypatch, seed, range_rows):
    """Uncompiled, and without the check that keeps its backward pass off the CPU."""
    monkeypatch.setattr(flex, "_compiled", lambda: torch_flex.flex_attention)
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *inputs: None)
    visibility = random_visibility(seed, range_rows, 133, 150, 3)
    assert reference.disagreement(flex.attention, visibility, (2, 4, 2, 150, 32), torch.float32, True) < 1e-4


def one_sequence(q, k, v, causal):
    """flash-attn's conventions: [tokens, heads, size], and a causal mask aligned to the bottom right."""
    mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) if causal else None
    return scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, enable_gqa=True).transpose(0, 1)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    parts = q.split(cu_seqlens_q.diff().tolist()), *(x.split(cu_seqlens_k.diff().tolist()) for x in (k, v))
    return torch.cat([one_sequence(*sequence, causal) for sequence in zip(*parts, strict=True)])


def with_kvcache(q, k_cache, v_cache, *, cache_seqlens, cache_batch_idx, cache_leftpad, causal):
    tables = cache_batch_idx, cache_leftpad, cache_seqlens
    assert all(x.dtype == torch.int32 and x.is_contiguous() and x.shape == q.shape[:1] for x in tables)
    assert k_cache.stride(-1) == v_cache.stride(-1) == 1
    rows = zip(q, *tables, strict=True)
    return torch.stack([one_sequence(x, k_cache[i, a:b], v_cache[i, a:b], causal) for x, i, a, b in rows])


@pytest.fixture
def flash(monkeypatch):
    """The adapter, over a model of the two calls as flash-attn 2.8's interface and argument checks define them."""
    calls = SimpleNamespace(flash_attn_varlen_func=varlen, flash_attn_with_kvcache=with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn", calls)
    yield importlib.import_module("diffusionlm_kernels.gpu.flash").attention
    del sys.modules["diffusionlm_kernels.gpu.flash"]


def ranges(*rows):
    return Visibility(np.array([[[[0, 0], bounds] for bounds in row] for row in rows]), CPU)


PATTERNS = {
    "causal": (ranges([[0, i + 1] for i in range(9)]), True),
    "bidirectional": (ranges([[0, 9]] * 9), True),
    "packed causal": (ranges([[0 if i < 4 else 4, i + 1] for i in range(9)], [[0, i + 1] for i in range(9)]), True),
    "packed bidirectional": (ranges([[0, 2]] * 2 + [[2, 9]] * 7), True),
    "a block against its cache": (ranges([[0, 4]] * 4, [[1, 8]] * 4), False),
    "two blocks": (ranges([[0, 2]] * 2 + [[0, 4]] * 2, [[0, 6]] * 2 + [[2, 8]] * 2), False),
    "a draft": (ranges([[0, 3], [0, 4]], [[2, 7], [2, 8]]), False),
    "block-causal": (ranges([[0, i // 3 * 3 + 3] for i in range(9)]), False),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_flash_agrees_or_says_that_it_cannot(flash, name):
    visibility, trainable = PATTERNS[name]
    assert reference.disagreement(flash, visibility, (2, 4, 2, 9, 8), torch.float32, False) < 1e-5
    if trainable:
        assert reference.disagreement(flash, visibility, (2, 4, 2, 9, 8), torch.float32, True) < 1e-5
    else:
        with pytest.raises(BackendError, match="gradients only"):
            reference.disagreement(flash, visibility, (2, 4, 2, 9, 8), torch.float32, True)


def test_flash_refuses_block_training(flash):
    with pytest.raises(BackendError, match="two ranges"):
        reference.disagreement(flash, reference.block_training(8, 4, CPU), (1, 1, 1, 16, 8), torch.float32, True)

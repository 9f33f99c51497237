"""FlexAttention, with its block mask built from the key ranges and never from a dense mask."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from diffusionlm_kernels.gpu.tables import tile_lists
from diffusionlm_kernels.visibility import Visibility

_TILE = 128


def attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    mask = visibility.shared(("flex", k.shape[2]), lambda: block_mask(visibility.on_device, k.shape[2]))
    return _compiled()(q.transpose(1, 2), k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)


def block_mask(ranges: Tensor, keys: int) -> BlockMask:
    rows, queries = ranges.shape[:2]
    # Padded to whole tiles, since the kernel may ask about queries beyond the last.
    padded = torch.nn.functional.pad(ranges, (0, 0, 0, 0, 0, -queries % _TILE))
    bounds = [(pair[..., 0].contiguous(), pair[..., 1].contiguous()) for pair in padded.unbind(2)]

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        at = row % rows, query
        return functools.reduce(operator.or_, [(key >= start[at]) & (key < end[at]) for start, end in bounds])

    counts, others = tile_lists(ranges, keys, 1, _TILE, _TILE, by_key=False)
    lists = [x[:, None, :, kind].contiguous() for kind in (1, 0) for x in (counts, others)]
    return BlockMask.from_kv_blocks(lists[0], lists[1], lists[2], lists[3], _TILE, sees, (queries, keys))


@functools.cache
def _compiled() -> Callable[..., Any]:
    # Past its limit of recompilations, torch would silently run the dense version.
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(flex_attention))

"""Scoring many examples without gradients, in passes of a good size, reading what they begin with only once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from diffusionlm.families.base import Example, Family, Noised, common_length
from diffusionlm.families.schedule import Floats
from diffusionlm.families.scoring import Scores, can_share, score
from diffusionlm.families.streams import shared_end
from diffusionlm.model.transformer import Keys, Outputs, Transformer
from diffusionlm_kernels.visibility import Visibility

Item = TypeVar("Item")
_TOKENS_PER_PASS = 4096
_CPU_TOKENS_PER_PASS = 2048  # the most that are multiplied by packed weights
_LEAST_SAVED = 256  # tokens, for a stem to be worth a pass of its own


def in_passes(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Batches of a few thousand tokens."""
    batch: list[Item] = []
    tokens = 0
    for item in items:
        batch.append(item)
        tokens += size(item)
        if tokens >= _TOKENS_PER_PASS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


@torch.no_grad()
def measure_all(
    transformer: Transformer,
    family: Family,
    examples: Sequence[Example],
    noise: Callable[[int], Iterable[Noised]],
    measure: Callable[[Scores], Tensor],
) -> Iterator[tuple[int, Noised, Floats]]:
    """For each of `noise(i)`: i, that draw, and `measure` at its scored tokens. Examples come in any order."""
    most = _CPU_TOKENS_PER_PASS if transformer.device.type == "cpu" else 2 * _TOKENS_PER_PASS
    groups = _stems(family, examples, most) if can_share(transformer) else [(0, list(range(len(examples))))]
    for length, members in groups:
        stem = _read_stem(transformer, family, examples[members[0]].tokens[:length]) if length else []
        for batch in _passes(family, ((i, noised) for i in members for noised in noise(i)), length, most):
            values = measure(score(transformer, family, [noised for _, noised in batch], stem)).double().cpu().numpy()
            cuts = np.cumsum([np.count_nonzero(noised.weights) for _, noised in batch])[:-1]
            yield from ((i, noised, part) for (i, noised), part in zip(batch, np.split(values, cuts), strict=True))


def _stems(family: Family, examples: Sequence[Example], most: int) -> list[tuple[int, list[int]]]:
    """Groups of examples, each with the length of the beginning that they share, such as a few worked examples.

    In sorted order, a group takes the next prompt if no fewer tokens are then saved.
    """
    by_prompt = defaultdict[tuple[int, ...], list[int]](list)
    for i, example in enumerate(examples):
        by_prompt[tuple(example.tokens[: example.prompt_length].tolist())].append(i)
    runs: list[tuple[int, list[tuple[int, ...]]]] = []
    for prompt in sorted(by_prompt):
        own = next((p for p, token in enumerate(prompt) if token < 0), len(prompt) - family.shift)  # a thought
        length, prompts = runs[-1] if runs else (0, [])
        common = min(length, own, common_length(prompts[0], prompt)) if runs else 0
        if common and common * len(prompts) >= length * (len(prompts) - 1):
            prompts.append(prompt)
            runs[-1] = common, prompts
        else:
            runs.append((own, [prompt]))
    groups, rest = [], []
    for common, prompts in runs:
        length, members = (
            common if family.exact else family.clean_end(common),
            [i for p in prompts for i in by_prompt[p]],
        )
        if length * (len(prompts) - 1) >= _LEAST_SAVED or 2 * length >= most:
            groups.append((length, members))
        else:
            rest += members
    return [*groups, (0, rest)]


def _read_stem(transformer: Transformer, family: Family, tokens: np.ndarray) -> list[Keys]:
    device, positions = transformer.device, np.arange(len(tokens))
    ranges = np.stack([0 * positions, family.visible_end(positions, None)], 1)[None, :, None]
    x, places = transformer.embed(torch.from_numpy(tokens)[None].to(device)), torch.from_numpy(positions)[None]
    last = Outputs(1, torch.zeros(1, dtype=torch.long, device=device))
    return transformer.extend(x, places.to(device), Visibility(ranges, device), [], last)[1]


def _passes(
    family: Family, items: Iterable[tuple[int, Noised]], stem: int, most: int
) -> Iterator[list[tuple[int, Noised]]]:
    """Items of one prompt are neighbours, and are charged only for the tokens that they add to a pass."""
    batch: list[tuple[int, Noised]] = []
    tokens = 0
    for item in items:
        example, before = item[1].example, batch[-1][1].example if batch else None
        start, end = example.prompt_length, family.canvas_end(example.prompt_length, len(example.tokens))
        copy = max(0, family.clean_end(end - 1) - family.clean_end(start))
        size = whole = end - stem + copy
        if before and np.array_equal(before.tokens[: before.prompt_length], example.tokens[:start]):
            alike = before.answer_length == example.answer_length == 1  # a lone token is no part of the input
            size = 0 if alike else end - shared_end(family, start) + copy * (before is not example)
        if batch and tokens + size > most:
            yield batch
            batch, tokens, size = [], 0, whole
        batch.append(item)
        tokens += size
    if batch:
        yield batch

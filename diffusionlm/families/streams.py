"""Laying noised examples out for one pass, for every family.

Each example has a scored stream and, for block diffusion, a clean copy at the same positions. A scored query
sees the clean copy before `clean_end` and its own stream from there to `visible_end`. The clean copy stops
before the last block, which nothing reads, and the scored stream starts in the answer's first block.

What does not depend on the answer or the noise is there once: draws of one example share its clean copy, and
answers to one prompt share the prefix whose keys are final, and any scored stream that they have in common. Examples
of one shape that share nothing are stacked as rows. Otherwise all are packed into one row, with no padding.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diffusionlm.families.base import Family, Ints, Noised

_PREFIX, _CLEAN, _SCORED = range(3)


class Streams(NamedTuple):
    tokens: Ints
    """[rows, tokens]"""
    positions: Ints
    ranges: Ints
    """Both are the same for every row."""
    reads: Ints
    """For each scored token, where its logits are, counted along the flattened rows."""


class _Part(NamedTuple):
    kind: int
    owner: int
    """The first item that uses it."""
    tokens: Ints
    positions: Ints


def shared_end(family: Family, prompt_length: int) -> int:
    """Every answer to a prompt has the same keys before this position."""
    return prompt_length - 1 if family.exact else family.clean_end(prompt_length)


def lay_out_streams(family: Family, batch: Sequence[Noised], share: bool, stem: int = 0) -> Streams:
    """The first `stem` positions, which all have in common, are left out: their keys come before those of this pass."""
    prompts = [noised.example.tokens[: noised.example.prompt_length].tobytes() for noised in batch]
    uses, parts, found, table = Counter(prompts), list[_Part](), dict[object, int](), []

    def once(key: object, part: _Part) -> int:
        if found.setdefault((part.kind, key), len(parts)) == len(parts):
            parts.append(part)
        return found[part.kind, key]

    for i, (noised, prompt) in enumerate(zip(batch, prompts, strict=True)):
        tokens, start, sharing = noised.example.tokens, noised.example.prompt_length, share and uses[prompt] > 1
        shared = shared_end(family, start) if sharing else stem
        end, clean_end = family.canvas_end(start, len(tokens)), max(shared, family.clean_end(len(tokens) - 1))
        prefix = once(prompt if shared > stem else i, _Part(_PREFIX, i, tokens[stem:shared], np.arange(stem, shared)))
        copy = _Part(_CLEAN, i, tokens[shared:clean_end], np.arange(shared, clean_end))
        clean = once((prompt, tokens.tobytes()) if clean_end > shared else i, copy)
        own = _scored(family, noised, i, max(shared, family.clean_end(start)), end)
        scored = once((prompt, *(x.tobytes() for x in (copy.tokens, own.tokens, own.positions))) if sharing else i, own)
        table.append((prefix, clean, scored, shared, end))
    read_at = [parts[scored].positions for _, _, scored, _, _ in table]

    shapes = {(len(n.example.tokens), n.example.prompt_length, n.masked is None) for n in batch}
    stacked = len(parts) == 3 * len(batch) and len(shapes) == 1 and batch[0].masked is None
    order = list(range(len(parts))) if stacked else sorted(range(len(parts)), key=lambda n: parts[n].kind == _SCORED)
    parts, rows = [parts[n] for n in order], len(batch) if stacked else 1
    lengths = np.array([len(part.tokens) for part in parts])
    starts = (np.cumsum(lengths) - lengths)[np.argsort(order)]
    places = np.array(table)
    places[:, :3] = starts[places[:, :3]]
    places[:, 0] -= stem  # where position 0 would be

    width = lengths.sum() // rows
    positions = np.concatenate([part.positions for part in parts])
    kinds, owners = np.array([part[:2] for part in parts]).repeat(lengths, 0)[:width].T
    ranges = _ranges(family, positions[:width], kinds == _SCORED, places[owners], stem)
    reads = [_reads(family, *item) for item in zip(batch, read_at, places, strict=True)]
    tokens = np.concatenate([part.tokens for part in parts]).reshape(rows, width)
    return Streams(tokens, positions[None, :width], ranges[None], np.concatenate(reads))


def _scored(family: Family, noised: Noised, owner: int, start: int, end: int) -> _Part:
    tokens, prompt = noised.example.tokens, noised.example.prompt_length
    if family.exact:  # nothing is predicted from the last token
        return _Part(_SCORED, owner, tokens[start:-1], np.arange(start, end - 1))
    # Canvas beyond the example stays masked and unscored, as it is when decoding stops short of it.
    shown, positions = np.concatenate([tokens, np.full(end - len(tokens), family.mask_id)]), np.arange(start, end)
    shown[prompt : len(tokens)][noised.weights != 0 if noised.masked is None else noised.masked] = family.mask_id
    if noised.masked is not None:  # a block that took fewer steps has no part in this one
        wanted = np.zeros(end, bool)
        wanted[family.clean_end(prompt + noised.weights.nonzero()[0])] = True
        positions = positions[wanted[family.clean_end(positions)]]
    return _Part(_SCORED, owner, shown[positions], positions)


def _ranges(family: Family, positions: Ints, scored: np.ndarray, places: Ints, stem: int) -> Ints:
    """[tokens, up to 4, 2]: the keys of the stem, the shared prefix, the clean copy and the scored stream."""
    prefix, clean, _, shared, end = places.T
    visible, split = family.visible_end(positions, end), np.maximum(shared, family.clean_end(positions))
    own = np.arange(len(positions)) - positions
    bounds = [
        (0 * own - stem, 0 * own),
        (prefix + stem, prefix + np.minimum(shared, visible)),
        (clean, clean + np.maximum(0, np.where(scored, split, visible) - shared)),
        ((own + split) * scored, (own + visible) * scored),
    ]
    return stem + np.stack([np.stack(pair, 1) for pair in bounds if (pair[1] > pair[0]).any()], 1)


def _reads(family: Family, noised: Noised, positions: Ints, place: Ints) -> Ints:
    prefix, clean, scored, shared, _ = place
    where = noised.weights.nonzero()[0] + noised.example.prompt_length
    read = where - family.shift
    reads = scored + np.searchsorted(positions, read)
    if family.shift and not family.exact:  # a block's first token is read at the end of the clean block before it
        earlier = np.where(read < shared, prefix + read, clean + read - shared)
        reads = np.where(read < family.clean_end(where), earlier, reads)
    return reads

"""From rows on the host to the arrays that one pass needs."""

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from diffusionlm.decoding.canvas import Canvas
from diffusionlm.decoding.remasking import masks_left
from diffusionlm.decoding.row import Row

Array = TypeVar("Array")


class Inputs(NamedTuple, Generic[Array]):
    """The grid is [rows, positions of a block]. A cell of it is predicted if it is listed in `cells`."""

    tokens: Array
    """[sequences, width]. Guidance follows each row with a copy whose prompt is masked."""
    positions: Array
    ranges: Array
    wanted: Array
    """Each cell's hidden state, as `Outputs.index`; then, under guidance, each cell's unprompted state."""
    cells: Array
    """Indices into the flattened grid."""
    early: Array
    """For each cell, whether a stop token is still banned there."""
    masked: Array
    past_log_probs: Array
    keys: Array
    """Each row's random stream for this pass; for ar, each cell's."""
    scheduled: Array
    """Under the `steps` option, how many masks each row should have left."""


def lay_out(canvas: Canvas, rows: list[Row], capacity: int, static: bool) -> tuple[Inputs[np.ndarray], int]:
    """The inputs, and how many tokens at the end of each row are read, as `Outputs.tail`.

    Rows are padded on the left, so that their blocks line up, and padding writes to the cache's last slot.
    Only masks are predicted, unless `static`: then every cell is, and shapes do not depend on what is revealed.
    """
    family, options = canvas.family, canvas.options
    table = [(canvas.pass_end(r), r.cached, r.start, len(r.tokens), r.block.start, r.stop_from) for r in rows]
    end, cached, start, length, block, stop_from = np.array(table).T[..., None]
    width, grid = int((end - cached).max()), (len(rows), max(len(row.block) for row in rows))
    tokens, masked = np.zeros((len(rows), width), np.int64), np.zeros(grid, bool)
    past = np.full(grid, -math.inf, np.float32)
    for i, row in enumerate(rows):
        tokens[i, row.cached - end[i, 0] :] = row.tokens[row.cached : end[i, 0]]
        masked[i, : len(row.block)] = [position not in row.revealed for position in row.block]
        if options.revision is not None:
            past[i, : len(row.block)] = row.log_probs(row.block)

    positions = end + np.arange(-width, 0)
    ranges = np.empty((*positions.shape, 1, 2), np.int64)
    ranges[..., 0, 1] = family.visible_end(np.maximum(positions, cached), length)
    ranges[..., 0, 0] = np.maximum(0, ranges[..., 0, 1] - canvas.context)

    cells = np.arange(masked.size) if static else np.flatnonzero(masked)
    owner, offset = divmod(cells, grid[1])
    predicted = block[owner, 0] + offset
    from_end = np.maximum(1, end[owner, 0] - predicted + family.shift)
    tail, copies = width if static else int(from_end.max()), 2 if options.guidance else 1
    wanted = np.concatenate([(owner * copies + 1 + copy) * tail - from_end for copy in range(copies)])
    if options.guidance:
        tokens = np.stack([tokens, np.where(positions < start, family.mask_id or 0, tokens)], 1).reshape(-1, width)
    left = [masks_left(options.schedule, len(row.block), row.block_step + 1, row.block_steps) for row in rows]
    if family.exact:
        cell_rows, drawing = zip(owner.tolist(), predicted.tolist(), strict=True), options.draw_temperature
        keys = [rows[i].token_stream(p) if drawing else 0 for i, p in cell_rows]
    else:
        keys = [row.stream() for row in rows]
    return Inputs(
        tokens=tokens,
        positions=np.where(positions < cached, capacity - 1, positions).repeat(copies, 0),
        ranges=ranges.repeat(copies, 0),
        wanted=wanted,
        cells=cells,
        early=predicted < stop_from[owner, 0],
        masked=masked,
        past_log_probs=past,
        keys=np.array(keys),
        scheduled=np.array(left)[:, None],
    ), tail

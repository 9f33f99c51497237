"""The device's part of a pass: the model, the token draws and the remasking rules.

It never waits for the device, and its shapes are those of its inputs, so a GPU can replay it as a graph.
"""

from dataclasses import replace

import torch
from torch import Tensor

from diffusionlm.decoding.canvas import Canvas
from diffusionlm.decoding.draws import draw_tokens, substreams, tempered
from diffusionlm.decoding.layout import Inputs
from diffusionlm.decoding.remasking import Proposal, Remasking
from diffusionlm.model.cache import KVCache
from diffusionlm.model.transformer import Outputs, Transformer
from diffusionlm_kernels.visibility import Visibility

KEEP, REMASK = -1, -2


class Denoiser:
    def __init__(self, transformer: Transformer, canvas: Canvas) -> None:
        self.transformer, self.canvas = transformer, canvas
        self.remasking = Remasking(canvas.options)
        self.thoughts: Tensor | None = None
        """Those of the next pass's rows, as `Transformer.embed` takes them."""

    def __call__(self, inputs: Inputs[Tensor], visibility: Visibility, tail: int, cache: KVCache) -> Tensor:
        """[2, *grid] in float64: each position's new token, or KEEP or REMASK; and its log-probability if needed."""
        options, revising = self.canvas.options, self.remasking.revision is not None
        logits, block = self._logits(inputs, visibility, tail, cache), inputs.masked.shape[1]
        causal = self.canvas.family.exact

        def streams() -> Tensor:
            return (
                substreams(inputs.keys, 1)[:, 0] if causal else substreams(inputs.keys, block).flatten()[inputs.cells]
            )

        tokens = draw_tokens(logits, options, streams)
        proposal = Proposal(
            logits, tokens, inputs.cells, inputs.masked, inputs.past_log_probs, inputs.keys, inputs.scheduled
        )
        ranked = not causal and (block > 1 or revising)  # one position, or a draft, needs no ranking
        judged = replace(proposal, logits=tempered(logits, options)) if options.tempered_ranking else proposal
        reveal, remask = self.remasking.choose(judged) if ranked else (inputs.masked, None)
        changes = proposal.spread(tokens).double().masked_fill_(~reveal, KEEP)
        if remask is not None:
            changes.masked_fill_(remask, REMASK)
        log_probs = proposal.spread(proposal.drawn_log_probs).double() if revising or options.details else 0 * changes
        return torch.stack([changes, log_probs])

    def _logits(self, inputs: Inputs[Tensor], visibility: Visibility, tail: int, cache: KVCache) -> Tensor:
        transformer, canvas = self.transformer, self.canvas
        embeddings = transformer.embed(inputs.tokens, self.thoughts)
        hidden = transformer(embeddings, inputs.positions, visibility, cache, Outputs(tail, inputs.wanted))
        if canvas.options.guidance:  # the head is linear, so guiding the states guides the logits
            prompted, unprompted = hidden.chunk(2)
            hidden = torch.lerp(unprompted, prompted, 1 + canvas.options.guidance)
        logits = transformer.head(hidden).to(torch.promote_types(hidden.dtype, torch.float32))
        if canvas.family.mask_id is not None:
            logits[:, canvas.family.mask_id].fill_(-torch.inf)
        if canvas.options.min_new_tokens or canvas.suffix:
            for token in canvas.stop_ids:
                logits[:, token].masked_fill_(inputs.early, -torch.inf)
        return logits

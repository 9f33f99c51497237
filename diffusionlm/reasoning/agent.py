"""The studies' model: it reads a chain link by link, thinks after each, and then acts.

The transformer's vocabulary is the thought symbols alone. The start, the links and the scene come in as prefix
embeddings and the action leaves by its own head, so no weight ties a symbol to an answer.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusionlm.families.autoregressive import Autoregressive
from diffusionlm.families.base import Family
from diffusionlm.families.block import Block
from diffusionlm.families.embedding import Embedding
from diffusionlm.families.masked import Masked
from diffusionlm.model.config import LatentConfig, ModelSize, TransformerConfig
from diffusionlm.model.transformer import Transformer
from diffusionlm.reasoning.arms import Arm
from diffusionlm.reasoning.simulators import Simulator
from diffusionlm.tasks.chain import BLANK, POINTS, Chains
from diffusionlm.thoughts.context import Context
from diffusionlm.thoughts.options import ThinkingOptions
from diffusionlm.thoughts.thinker import Thinker, Thoughts

_WIDTH, _MLP_WIDTH, _LATENT_WIDTH, _CONTEXT = 64, 128, 32, 128
_INPUT_SCALE = 0.5

Edit = Callable[[int, Tensor], Tensor]
"""From a step and its thoughts [rows, slots, width] to the thoughts that are passed on."""


@dataclass(frozen=True)
class Stage:
    """After one more link. Chains end together, so a short one begins late."""

    context: Context
    """What an action can see."""
    begun: int
    """How many rows, from the first, have begun."""
    thoughts: Thoughts | None


@dataclass
class Episode:
    """Decisions in a closed loop."""

    states: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    actions: list[Tensor] = field(default_factory=list)


class Agent(nn.Module):
    def __init__(self, arm: Arm, simulator: Simulator, sealed: bool, seed: int) -> None:
        super().__init__()
        self.arm, self.simulator, self.sealed = arm, simulator, sealed
        masks = arm.family in ("masked", "block")
        self.slots = 2 if masks else 1
        """Tokens in a thought. With one, masked denoising would have nothing to order."""
        self.family: Family = {
            "ar": Autoregressive(),
            "masked": Masked(arm.symbols),
            "block": Block(arm.symbols, block_size=self.slots + 1),  # a thought and the next link
            "embedding": Embedding(loss="diffuseq"),
        }[arm.family]
        latent = LatentConfig(_LATENT_WIDTH, False, False) if arm.family == "embedding" else None
        # Open attention gets a second layer, since the first one's keys hold nothing that was computed.
        size = ModelSize(layers=1 if sealed else 2, width=_WIDTH, heads=1, mlp_width=_MLP_WIDTH)
        config = TransformerConfig.of(size, arm.symbols + masks, _CONTEXT)
        self.transformer = Transformer(replace(config, tied_head=bool(latent), latent=latent)).initialise(seed)
        generator, width = torch.Generator().manual_seed(seed + 2**32), (latent or size).width

        def drawn(*shape: int, scale: float = _INPUT_SCALE) -> nn.Parameter:
            return nn.Parameter(scale * torch.randn(shape, generator=generator))

        if not latent:
            self.transformer.embedding = drawn(config.vocab_size, width)
        self.starts, self.links, self.pause = (drawn(rows, width) for rows in (POINTS, BLANK + 1, 1))
        views, features = simulator.observe(simulator.start(np.random.default_rng(0), 1)).shape[1:]
        inner = _MLP_WIDTH if views > 1 else width
        self.eyes = drawn(views * features, inner, scale=_INPUT_SCALE / math.sqrt(features))
        self.lens = drawn(inner, width, scale=1 / math.sqrt(inner)) if views > 1 else None
        """Pixels get a hidden layer before they become a prefix embedding."""
        self.action = drawn(simulator.action_size, _WIDTH, scale=1 / math.sqrt(_WIDTH))
        self.halt = nn.Parameter(torch.zeros(_WIDTH + 1))

    def think(
        self,
        chains: Chains,
        options: ThinkingOptions,
        seed: int | None = None,
        given: list[Tensor] | None = None,
        edit: Edit | None = None,
        limit: int | None = None,
    ) -> Iterator[Stage]:
        """`given` holds each stage's tokens. With a `limit`, every row begins at once and reads blanks up to it."""
        thinker, (rows, longest) = Thinker(self.transformer, self.family, options), chains.links.shape
        delays = np.zeros(rows, np.int64) if limit else longest - chains.lengths
        indices = F.pad(torch.from_numpy(aligned(chains.links, delays)), (0, (limit or longest) - longest), value=BLANK)
        links = F.embedding(indices, self.links).unbind(1)
        thought = starts = F.embedding(torch.from_numpy(chains.points[:, :1].repeat(self.slots, 1)), self.starts)
        context = thinker.start(thought, seed)
        slots = 0 if self.arm.thoughts == "none" else self.slots
        if not self.sealed and delays.any():
            context = replace(context, padding=delays * (slots + 1))
        for step, link in enumerate(links):
            begun, thoughts = int((delays <= step).sum()), None
            if self.sealed:
                streams, context = context.split_streams(1)
                reading = context.sealed(torch.cat([thought[:begun], link[:begun, None]], 1))
                reading = replace(reading, streams=None if streams is None else streams[:begun, 0])
            else:
                reading = context = context.append(torch.cat([link[:begun, None], starts[begun:, :1]]))
            if self.arm.thoughts == "pause":
                thought = _merged(self.pause.expand(begun, 1, -1), starts)
            elif slots:
                thoughts = thinker.think(reading, slots, given[step][: reading.rows] if given else None)
                thought = _merged(thoughts.embeddings[:begun], starts)
                context = context if self.sealed else thoughts.context.drop(slots)
            if edit and slots:
                thought = edit(step, thought)
            context = context.sealed(thought) if self.sealed else context.append(thought[:, :slots])
            yield Stage(context, begun, thoughts)

    def act(self, context: Context, state: Tensor, explore: Callable[[int, Tensor], Tensor] | None = None) -> Episode:
        """`explore` turns a decision's output into the action that is taken. No gradient then enters the simulator."""
        episode = Episode([state])
        for decision in range(self.simulator.decisions):
            scene = self.simulator.observe(state).flatten(1) @ self.eyes
            scene = scene if self.lens is None else F.silu(scene) @ self.lens
            hidden, seen = context.append(scene[:, None]).states()
            context = context if self.sealed else seen
            episode.outputs.append(output := F.linear(hidden[:, 0], self.action))
            episode.actions.append(action := explore(decision, output.detach()) if explore else output)
            episode.states.append(state := self.simulator.step(state, action))
        return episode

    def halting_logits(self, stages: list[Stage]) -> Tensor:
        """[rows, stages], from the state that wrote each thought."""
        states = torch.stack([stage.thoughts.states[:, -1] for stage in stages if stage.thoughts], 1)
        return states @ self.halt[1:] + self.halt[0]


def aligned(columns: np.ndarray, delays: np.ndarray) -> np.ndarray:
    """Each row moved to the right by its delay."""
    return np.take_along_axis(columns, np.maximum(0, np.arange(columns.shape[1]) - delays[:, None]), 1)


def _merged(begun: Tensor, starts: Tensor) -> Tensor:
    return begun if len(begun) == len(starts) else torch.cat([begun.to(starts.dtype), starts[len(begun) :]])

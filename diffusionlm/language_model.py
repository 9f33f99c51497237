"""The front door: a transformer with its tokenizer and family."""

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from diffusionlm.decoding.canvas import Canvas
from diffusionlm.decoding.engine import Engine
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.decoding.rounding import ChainEngine
from diffusionlm.decoding.row import Completion
from diffusionlm.decoding.speculation import SpeculativeEngine
from diffusionlm.errors import InputError
from diffusionlm.families.base import Example, Family, with_likelihood
from diffusionlm.families.block import Block
from diffusionlm.families.diffusion import MaskingFamily
from diffusionlm.families.embedding import Embedding
from diffusionlm.families.likelihood import log_likelihoods
from diffusionlm.families.registry import FAMILIES
from diffusionlm.files import atomic, is_occupied
from diffusionlm.model.checkpoint import Checkpoint, read_settings
from diffusionlm.model.drafter import Drafter, read_drafter
from diffusionlm.model.export import write_public
from diffusionlm.model.tokenizer import Messages, Tokenizer
from diffusionlm.model.transformer import Transformer
from diffusionlm.options import check_choice, keywords_of
from diffusionlm.thoughts.musing import Muser, ThinkingEngine
from diffusionlm.thoughts.options import ThinkingOptions
from diffusionlm.thoughts.thinker import Thinker

Prompt = str | Sequence[int] | Messages
Prompts = Prompt | Sequence[Prompt]


@dataclass(frozen=True)
class Update:
    """A completion after one more pass."""

    index: int
    """Its place among the results of `generate`."""
    text: str
    """The text that is now certain. Each update's text extends the last one's."""
    canvas: list[int | None]
    """The answer's tokens up to the end of the current block, with None for a mask."""
    completion: Completion | None
    """Set in the last update."""


@dataclass
class LanguageModel:
    transformer: Transformer
    tokenizer: Tokenizer
    family: Family
    stop_ids: list[int]
    origin: dict[str, Any] | None = None
    """The settings files of the public model that it began as."""
    _drafters: dict[Path, Drafter] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def default_seq_len(self) -> int:
        """Whole blocks, up to the context or 1,024 tokens."""
        block = self.family.block_size if isinstance(self.family, Block) else 1
        return max(1, min(self.transformer.config.context, 1024) // block) * block

    @keywords_of(SamplingOptions)
    def generate(self, prompts: Prompts, options: SamplingOptions) -> list[Completion]:
        """Complete one prompt or several. Results are in order, with a prompt's samples side by side."""
        return list(self.completions(prompts, options))

    @keywords_of(SamplingOptions)
    def stream(self, prompts: Prompts, options: SamplingOptions) -> Iterator[Update]:
        """As `generate`, with an update for each row after each pass."""
        return self.updates(prompts, options)

    def updates(self, prompts: Prompts, options: SamplingOptions) -> Iterator[Update]:
        """`stream`, for options that are already an object."""
        # Without details, the embedding family rounds only its last pass, and there would be nothing to show.
        engine = self.engine(replace(options, details=True) if isinstance(self.family, Embedding) else options)
        for rows in engine.run(self.encode(prompts, chat=options.chat)):
            for row in rows:
                canvas = [row.tokens[p] if p in row.revealed else None for p in range(row.start, row.block.stop)]
                yield Update(row.index, engine.canvas.settled_text(row), canvas, row.completion)

    def completions(self, prompts: Prompts, options: SamplingOptions) -> Iterator[Completion]:
        """The results of `generate`, each as soon as it and all before it are finished."""
        if options.mbr:
            from diffusionlm.overlap import consensus

            count, temperature = options.num_samples * options.mbr, options.draw_temperature
            drawn = self.completions(prompts, replace(options, mbr=None, num_samples=count, temperature=temperature))
            while candidates := list(itertools.islice(drawn, options.mbr)):
                chosen = candidates[consensus([candidate.text for candidate in candidates])]
                yield replace(chosen, forward_passes=sum(candidate.forward_passes for candidate in candidates))
            return
        finished: dict[int, Completion] = {}
        following = 0
        for rows in self.engine(options).run(self.encode(prompts, chat=options.chat)):
            finished.update((row.index, row.completion) for row in rows if row.completion)
            while following in finished:
                yield finished.pop(following)
                following += 1

    def engine(self, options: SamplingOptions) -> Engine | ChainEngine:
        if options.mbr:
            raise InputError("mbr chooses among finished completions, so it cannot be streamed or stepped")
        canvas = Canvas(self.family, self.tokenizer, self.stop_ids, self.transformer.config.context, options)
        if self.transformer.config.thinking:
            return ThinkingEngine(self.transformer, canvas)
        if options.hard_thoughts:
            raise InputError("hard_thoughts applies to a model that was trained with the rollout objective")
        if isinstance(self.family, Embedding):
            if self.transformer.backend == "flash":
                raise InputError("flash attention cannot express the two ranges of the embedding family; use auto")
            return ChainEngine(self.transformer, self.family, canvas)
        if options.draft is not None:
            drafter = None if options.draft == "context" else self._drafter(options.draft)
            return SpeculativeEngine(self.transformer, canvas, drafter)
        return Engine(self.transformer, canvas)

    @keywords_of(SamplingOptions)
    def generate_embeddings(self, prompts: Prompts, options: SamplingOptions) -> list[torch.Tensor]:
        """For the embedding family: each whole canvas as [positions, width], with gradients through every step."""
        engine = self.engine(options)
        if not isinstance(engine, ChainEngine):
            raise InputError(f"only the embedding family samples embeddings, and this model is {self.family.name}")
        if options.clamp:
            raise InputError("clamp would cut the gradient at every step")
        return [z for _, chain in engine.chains(self.encode(prompts, chat=options.chat)) for z in chain.run()]

    def thinker(
        self,
        thoughts: str | None = None,
        *,
        temperature: float | None = None,
        hard: bool = False,
        tokens_per_step: int = 1,
        steps: int = 4,
    ) -> Thinker:
        """For rollouts with gradients, by `ThinkingOptions`. A model that thinks has its own kind as the default."""
        if (own := self.transformer.config.thinking) and thoughts in (None, own.thoughts):
            thoughts, temperature = own.thoughts, own.temperature if temperature is None else temperature
        options = ThinkingOptions(
            thoughts or "hidden", 1.0 if temperature is None else temperature, hard, tokens_per_step, steps
        )
        options.check_family(self.family.name)
        return Thinker(self.transformer, self.family, options)

    @property
    def muser(self) -> Muser:
        return Muser(self.transformer, self.family, self.tokenizer)

    def log_likelihood(
        self,
        prompts: Prompts,
        continuations: str | Sequence[str | Sequence[int]],
        *,
        draws: int = 32,
        seed: int = 0,
    ) -> list[float]:
        """log p(continuation | prompt) in nats, with no end token added.

        Exact for ar. For diffusion, an estimate of a lower bound, from `draws` draws of noise.
        """
        encoded = self.encode(prompts)
        answers = [
            self.tokenizer.encode([c])[0] if isinstance(c, str) else self._checked(c) for c in listed(continuations)
        ]
        if len(answers) != len(encoded):
            raise InputError(f"there are {len(encoded)} prompts but {len(answers)} continuations")
        if draws < 1:
            raise InputError(f"draws must be at least 1, not {draws}")
        examples = {
            i: Example(np.array(p + a), len(p)) for i, (p, a) in enumerate(zip(encoded, answers, strict=True)) if a
        }
        self.check_context(examples)
        result = np.zeros(len(encoded))
        scored = self.muser.with_thoughts([*examples.values()])
        estimates = log_likelihoods(self.transformer, with_likelihood(self.family), scored, draws, seed)
        result[list(examples)] = estimates.mean(1)
        return result.tolist()

    def check_context(self, examples: Mapping[int, Example]) -> None:
        context = self.transformer.config.context
        for i, example in examples.items():
            if (length := len(example.tokens) + self.thinking_room) > context:
                raise InputError(f"pair {i + 1} has {length} tokens; the model's context is {context}")

    @property
    def thinking_room(self) -> int:
        """The positions that thoughts can take between a prompt and its answer."""
        thinking = self.transformer.config.thinking
        return thinking.count + 1 if thinking else 0

    def encode(self, prompts: Prompts, *, chat: bool = False) -> list[list[int]]:
        """The token ids that each prompt is given to the model as."""
        given = [as_chat(p) if chat else p for p in listed(prompts)]
        written = {i: p for i, p in enumerate(given) if isinstance(p, str) or (p and isinstance(p[0], Mapping))}
        encoded = dict(zip(written, self.tokenizer.encode_prompts(list(written.values())), strict=True))
        return [encoded.get(i) or self._checked(p) or [self.tokenizer.start_id] for i, p in enumerate(given)]

    def prompt_text(self, prompt: Prompt) -> str:
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(self.encode([prompt])[0])

    def convert(self, family: str, block_size: int | None = None, logit_shift: bool | None = None) -> None:
        """Become a starting point for another family. The weights stay, and a mask token is added if needed."""
        check_family(family, block_size, logit_shift)
        if family != self.family.name:
            if self.transformer.config.thinking:
                raise InputError(f"a model that thinks does so as {self.family.name}, and cannot become {family}")
            if "embedding" in (family, self.family.name):
                raise InputError(f"{self.family.name} cannot become {family}: embedding has its own input and output")
            if logit_shift is None and isinstance(self.family, MaskingFamily):
                logit_shift = self.family.shifted
            mask_id = self.family.mask_id if family == "ar" else self._mask_id()
            self.family = FAMILIES[family](mask_id)
        if block_size and isinstance(self.family, Block):
            self.family = replace(self.family, block_size=block_size)
        if logit_shift is not None and isinstance(self.family, MaskingFamily):
            self.family = replace(self.family, shifted=logit_shift)

    def save(self, folder: str | Path) -> None:
        with _new_folder(folder) as scratch:
            self.checkpoint().write(scratch)

    def export(self, folder: str | Path) -> None:
        """Save in a public layout: the one that the model came in, or transformers' for ar, or dllm's."""
        with _new_folder(folder) as scratch:
            write_public(scratch, self.checkpoint())

    def checkpoint(self) -> Checkpoint:
        family = {"name": self.family.name, **asdict(self.family)}
        return Checkpoint(self.transformer, self.tokenizer, family, self.stop_ids, self.origin)

    @staticmethod
    def of(checkpoint: Checkpoint) -> "LanguageModel":
        settings = dict(checkpoint.family)
        check_choice("the checkpoint's family", name := settings.pop("name"), FAMILIES)
        family = FAMILIES[name](**settings)
        return LanguageModel(
            checkpoint.transformer, checkpoint.tokenizer, family, checkpoint.stop_ids, checkpoint.origin
        )

    def _drafter(self, source: str | Path) -> Drafter:
        folder = read_settings(source)[0].resolve()
        if folder not in self._drafters:
            self._drafters[folder] = read_drafter(source, self.transformer)
            self._drafters[folder].freeze(self.transformer.norm.dtype)
        return self._drafters[folder]

    def _mask_id(self) -> int:
        for token in (self.family.mask_id, self.tokenizer.hf.mask_token_id):
            if token is not None:
                return token
        self.transformer.add_token(len(self.tokenizer))
        return len(self.tokenizer)

    def _checked(self, ids: Any) -> list[int]:
        size = len(self.tokenizer)
        if not all(isinstance(i, numbers.Integral) and 0 <= int(i) < size and i != self.family.mask_id for i in ids):
            raise InputError(f"token ids must be whole numbers from 0 to {size - 1}, and not the mask token")
        return [int(i) for i in ids]


def as_chat(prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def check_family(family: str, block_size: int | None, logit_shift: bool | None) -> None:
    check_choice("family", family, FAMILIES)
    if logit_shift is not None and family not in ("masked", "block"):
        raise InputError(f"logit_shift applies to the masked and block families, not {family}")
    if block_size is not None and family != "block":
        raise InputError(f"block_size applies to the block family, not {family}")
    if block_size is not None and block_size < 1:
        raise InputError(f"block_size must be at least 1, not {block_size}")


def check_free(folder: Path) -> None:
    if is_occupied(folder):
        raise InputError(f"{folder} already exists; choose another out")


def _new_folder(folder: str | Path) -> AbstractContextManager[Path]:
    folder = Path(folder).expanduser().absolute()
    check_free(folder)
    return atomic(folder)


def listed(items: Any) -> list[Any]:
    """Several prompts, from one or several. Arrays and tensors become lists."""
    if isinstance(items, str | Mapping):
        return [items if isinstance(items, str) else [items]]
    items = [x.tolist() if hasattr(x, "tolist") else x for x in items]
    return [items] if items and isinstance(items[0], int | Mapping) else items

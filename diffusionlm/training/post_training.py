"""From options to an objective that learns from preferences or rewards."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from diffusionlm.data.preferences import read_preferences
from diffusionlm.data.problems import read_problems
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.families.base import with_likelihood
from diffusionlm.language_model import LanguageModel
from diffusionlm.model.adapters import frozen_copy, without_adapters
from diffusionlm.model.weights import fingerprint
from diffusionlm.objectives.answers import Answer, Estimator
from diffusionlm.objectives.base import Objective
from diffusionlm.objectives.policy import Grpo, Kimi
from diffusionlm.objectives.preference import Dpo, Rpo
from diffusionlm.objectives.revising import Revise
from diffusionlm.objectives.rollouts import Posed, Sampler
from diffusionlm.objectives.rounds import Group, Parts, Reference
from diffusionlm.objectives.stepwise import Ppo, Prm
from diffusionlm.options import changed
from diffusionlm.tasks.registry import TASKS
from diffusionlm.tasks.rewards import Rewards, find_reward
from diffusionlm.training.run_folder import Digest
from diffusionlm.training.setup import Setup, digest_of
from diffusionlm.training.starting import pretrained
from diffusionlm.verifier import Verifier, load_verifier

_BY_ROUNDS: dict[str, Callable[[Parts, Sampler], Objective]] = {
    "rpo": Rpo,
    "kimi": Kimi,
    "grpo": Grpo,
    "revise": Revise,
}
_UNSCORED = ("revision", "guidance", "approximate_cache", "suffix", "top_k", "top_p")


def preferences(setup: Setup) -> tuple[Objective, Digest]:
    options, model, seq_len = setup.options, setup.model, setup.seq_len

    def read(source: Source) -> list[Group]:
        prompts, *sides = zip(*read_preferences(source), strict=True)
        encoded = zip(setup.encode(prompts), *map(model.tokenizer.encode_answers, sides), strict=True)
        pairs = [[Answer(prompt, tokens, stopped=True, key=0) for tokens in answers] for prompt, *answers in encoded]
        limit = options.answer_length or seq_len
        sizes = [max(a.size if len(a.tokens) <= limit else seq_len + 1 for a in pair) for pair in pairs]
        return setup.fitting(pairs, sizes, source)

    source, held_out = setup.sources
    pairs, held = read(source), read(held_out) if held_out else []
    setup.settle_canvas(options.answer_length, max(len(answer.tokens) for pair in pairs for answer in pair))
    reference, identity = _reference(setup)
    estimator = Estimator(with_likelihood(model.family), draws=1 if model.family.exact else options.draws or 8)
    parts = Parts(model.transformer, estimator, reference, setup.listed(pairs, held), options, setup.spread)
    return Dpo(parts), digest_of([[(a.prompt, a.tokens) for a in pair] for pair in pairs + held], identity)


def rounds(setup: Setup) -> tuple[Objective, Digest]:
    options, model, name = setup.options, setup.model, setup.options.objective_name
    writer, identity = _frozen_start(setup) if name == "prm" else (model, "")
    rewards, (source, held_out) = _rewards(setup), setup.sources

    def read(source: Source) -> list[Posed]:
        problems = list(read_problems(source, rewards.task))
        return list(map(Posed, problems, setup.encode([problem.prompt for problem in problems])))

    posed, held = read(source), read(held_out) if held_out else []
    length = replace(setup, model=writer).new_tokens([p.prompt for p in posed])
    posed = setup.fitting(posed, [len(p.prompt) + length for p in posed], source)
    held = setup.fitting(held, [len(p.prompt) + length for p in held], held_out) if held_out else []
    setup.settle_canvas(None, length)
    writer.transformer.config = replace(writer.transformer.config, context=model.transformer.config.context)

    sampling, on_policy = replace(options.sampling(1), max_new_tokens=length), name in ("grpo", "kimi", "ppo")
    estimator = _estimator(setup, on_policy, sampling.draw_temperature)
    if on_policy and (unscored := changed(sampling, _UNSCORED)):
        raise InputError(f"schedule cannot set {unscored[0]} for {name}, which must score what it samples from")
    if estimator.kind == "replay" and sampling.remasking is None:
        sampling = replace(sampling, remasking="random")  # then replay is exact
    writer.engine(sampling)  # refuses options that do not suit the family
    sampler = Sampler(writer, sampling, rewards, setup.dtype, setup.spread, estimator.kind == "replay")

    reference = None
    if name in ("grpo", "ppo") and options.kl_weight:
        reference, identity = _reference(setup)
    parts = Parts(model.transformer, estimator, reference, setup.listed(posed, held), options, setup.spread)
    objective: Objective
    if name == "prm":
        objective = Prm(parts, sampler, Verifier(model))
    elif name == "ppo":
        verifier = _verifier(setup)
        objective = Ppo(parts, sampler, verifier)
        identity += fingerprint(verifier.model.transformer) if verifier else ""
    else:
        objective = _BY_ROUNDS[name](parts, sampler)
    return objective, digest_of([(p.prompt, p.problem.answer) for p in posed + held], identity)


def _rewards(setup: Setup) -> Rewards:
    options = setup.options
    task = options.task or setup.sources[0].task
    if not (task or options.reward):
        wanted = "a task" if options.objective in ("prm", "revise") else "a task or a reward"
        raise InputError(f"{options.objective} needs {wanted} to judge answers by; the tasks are {', '.join(TASKS)}")
    weights = options.reward_weights or [1.0] * len(options.rewards)
    return Rewards(TASKS[task] if task else None, list(zip(map(find_reward, options.rewards), weights, strict=True)))


def _estimator(setup: Setup, on_policy: bool, temperature: float) -> Estimator:
    """A policy is scored at the temperature that sampled."""
    options, family = setup.options, with_likelihood(setup.model.family)
    kind = options.estimator or ("replay" if on_policy and family.name == "block" else "bound")
    if options.draws and kind != "bound":
        raise InputError(f"draws has no effect with estimator {kind}")
    draws = options.draws or (2 if kind == "bound" and not family.exact else 1)
    return Estimator(family, kind, draws, temperature if on_policy else 1.0, setup.model.tokenizer.end_id)


def _frozen_start(setup: Setup) -> tuple[LanguageModel, str]:
    """The starting model, and a hash of it, since a run that resumes reads it from `model` again."""
    same = setup.resumed is None and setup.options.objective != "prm" and not setup.model.transformer.norm.is_meta
    start = setup.model if same else pretrained(setup.options, torch.float32)
    copy = frozen_copy(start.transformer, setup.dtype, only_layers=True).to(setup.device)
    copy.backend = setup.options.attention
    return replace(start, transformer=copy), fingerprint(start.transformer)


def _reference(setup: Setup) -> tuple[Reference, str]:
    if setup.options.lora_rank:
        return partial(without_adapters, setup.model.transformer), ""
    start, identity = _frozen_start(setup)
    return lambda: contextlib.nullcontext(start.transformer), identity


def _verifier(setup: Setup) -> Verifier | None:
    if setup.options.verifier is None:
        return None
    verifier = load_verifier(setup.options.verifier, dtype="float32", device=setup.device)
    if verifier.model.tokenizer.hf.get_vocab() != setup.model.tokenizer.hf.get_vocab():
        raise InputError("the verifier reads the policy's tokens, so both need the same tokenizer")
    return verifier

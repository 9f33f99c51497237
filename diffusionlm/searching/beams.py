"""Beam search on a verifier's scores, and its form that looks ahead (Snell et al.)."""

import math
from collections.abc import Sequence
from dataclasses import replace

from diffusionlm.errors import InputError
from diffusionlm.searching.candidates import Candidate, Quest
from diffusionlm.searching.judge import Judge
from diffusionlm.searching.options import SearchOptions
from diffusionlm.searching.writer import Writer


def beam(writer: Writer, judge: Judge, quests: Sequence[Quest], options: SearchOptions) -> None:
    """Score N prefixes, keep the best N / M, and extend each by M steps, until those kept are finished.

    A finished candidate keeps its place in the beam for as long as its score earns it.
    """
    if options.step == "block" and writer.model.family.name != "block":
        raise InputError(f"a step can be a block only for the block family, not {writer.model.family.name}")
    if not judge.scores_steps:
        raise InputError(f"{options.search} scores unfinished solutions, and this verifier learnt only outcomes")
    step, width = writer.steps(options.step), math.ceil(options.budget / options.branching)
    kept: dict[Quest, list[Candidate]] = {quest: [] for quest in quests}
    candidates = writer.begin(quests, options.budget, step)
    while candidates:
        judge.score(candidates)
        if options.search == "lookahead":
            _look_ahead(writer, judge, candidates, options)
        for candidate in candidates:
            kept[candidate.quest].append(candidate)
            if candidate.row.completion:
                candidate.quest.finished.append(candidate)
                candidate.row.parked = None
        parents = []
        for quest, pool in kept.items():
            best = sorted(pool, key=lambda c: -c.rank)[:width]
            kept[quest] = [c for c in best if c.row.completion]
            parents += [c for n in range(options.budget) if not (c := best[n % len(best)]).row.completion]
        candidates = writer.extend(parents, step)


def _look_ahead(writer: Writer, judge: Judge, candidates: list[Candidate], options: SearchOptions) -> None:
    """Give each prefix the score that it has after some greedy steps, which are charged for and discarded."""
    greedy = Writer(writer.model, replace(writer.options, temperature=0))
    unfinished = [c for c in candidates if not c.row.completion]
    distinct = {(c.quest, c.text): c for c in unfinished}
    futures = greedy.extend([*distinct.values()], greedy.steps(options.step, options.lookahead_steps))
    judge.score(futures)
    scores = {key: future.score for key, future in zip(distinct, futures, strict=True)}
    for candidate in unfinished:
        candidate.score = scores[candidate.quest, candidate.text]

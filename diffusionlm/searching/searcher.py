"""Running a search over prompts."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from diffusionlm.decoding.draws import stream_key
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.errors import InputError
from diffusionlm.language_model import LanguageModel, Prompt, Prompts, as_chat, listed
from diffusionlm.loading import load
from diffusionlm.options import keywords_of
from diffusionlm.searching.beams import beam
from diffusionlm.searching.candidates import Found, Quest
from diffusionlm.searching.judge import Judge
from diffusionlm.searching.options import SearchOptions
from diffusionlm.searching.plans import Plan, Strategy, probes, strategies
from diffusionlm.searching.revisions import revise_in_chains
from diffusionlm.searching.writer import Writer
from diffusionlm.tasks.answers import marked_answer, response
from diffusionlm.tasks.base import Problem, Task
from diffusionlm.tasks.registry import TASKS
from diffusionlm.verifier import load_verifier

log = logging.getLogger(__name__)

Trial = tuple[float, list[bool], list[int]]
"""A validation problem's ease and, for each strategy, whether it was solved and for how many FLOPs."""
_BATCHES_HELD = 4  # candidates that wait hold their keys, so only this many batches of them exist at a time


@keywords_of(SearchOptions)
def search(model: LanguageModel, prompts: Prompts, options: SearchOptions) -> list[Found]:
    """The chosen answer to each prompt, with the fields of `SearchOptions` as keywords."""
    options.check_task()
    return list(Searcher(model, options).results(prompts))


class Searcher:
    def __init__(self, model: LanguageModel, options: SearchOptions, task: Task | None = None) -> None:
        if options.search is None:
            raise InputError("search must name a method, as in search='majority'")
        self.model, self.options, self.task = model, options, task or TASKS.get(options.task or "")
        dtype, device, verifier = model.transformer.norm.dtype, model.transformer.device, options.verifier
        if isinstance(verifier, str | Path):
            self.judge: Judge | None = Judge(model, load_verifier(verifier, dtype=dtype, device=device))
        else:
            self.judge = Judge(model, verifier) if verifier else None
        self.reviser = load(options.reviser, dtype=dtype, device=device) if options.reviser else model
        if self.reviser is not model and self.reviser.tokenizer.hf.get_vocab() != model.tokenizer.hf.get_vocab():
            raise InputError("the reviser reads the model's tokens, so both need the same tokenizer")
        self.plan: Plan | None = None
        if options.plan and Path(options.plan).expanduser().exists():
            self.plan = Plan.read(Path(options.plan).expanduser(), options.budget)
            if not options.reviser and any(band["search"] == "revise" for band in self.plan.bands):
                raise InputError(f"{options.plan} revises some answers, so it needs the reviser that it was made with")
        self._cut = 0

    def results(self, prompts: Prompts) -> Iterator[Found]:
        """In order, as they are found. A result depends on its prompt and the seed, and on no other prompt."""
        if self.options.search == "optimal" and self.plan is None:
            raise InputError("optimal needs a plan; make one with eval --search optimal --plan FILE")
        for quests in self._groups(prompts):
            distinct = {tuple(quest.tokens): quest for quest in quests}
            found = dict(zip(distinct, self._answer([*distinct.values()]), strict=True))
            yield from (found[tuple(quest.tokens)] for quest in quests)
        if self.judge and self.judge.too_long:
            log.warning("%d candidates were beyond the verifier's context, and scored 0", self.judge.too_long)
            self.judge.too_long = 0
        if self._cut:
            log.warning("%d chains ended early, since the context had no room for a revision", self._cut)
            self._cut = 0

    @property
    def strategies(self) -> list[Strategy]:
        assert self.judge is not None
        budget, stepwise = self.options.budget, self.judge.scores_steps
        return strategies(self.model.family.name, budget - probes(budget), self.reviser is not self.model, stepwise)

    def try_strategies(self, problems: Sequence[Problem]) -> list[Trial]:
        assert self.task is not None
        ease, found = [], [list[Found]() for _ in self.strategies]
        for quests in self._groups([problem.prompt for problem in problems]):
            ease += self._probe(quests)
            for strategy, results in zip(self.strategies, found, strict=True):
                results += self._run([quest.copy() for quest in quests], self._options_of(strategy))
        return [
            (own, [self.task.is_right(problem, f.text) for f in tried], [f.spent.flops for f in tried])
            for problem, own, *tried in zip(problems, ease, *found, strict=True)
        ]

    def fit(self, trials: Sequence[Trial]) -> Plan:
        ease, right, flops = zip(*trials, strict=True)
        self.plan = Plan.fit(self.options.budget, ease, self.strategies, np.array(right).T, np.array(flops).T)
        return self.plan

    def _groups(self, prompts: Prompts) -> Iterator[list[Quest]]:
        given: list[Prompt] = [as_chat(prompt) if self.options.chat else prompt for prompt in listed(prompts)]
        encoded = self.model.encode(given)
        self._writer(self.options).canvas.check(encoded)
        if self.judge:
            self.judge.check([*map(Quest, given, encoded)])
        at_once = self.options.chains if self.options.is_chained else self.options.budget
        size = max(1, _BATCHES_HELD * self.options.batch_size // at_once)
        for start in range(0, len(given), size):
            yield [*map(Quest, given[start : start + size], encoded[start : start + size])]

    def _answer(self, quests: list[Quest]) -> list[Found]:
        if self.plan is None:
            return self._run(quests, self.options)
        bands, found = [*map(self.plan.band, self._probe(quests))], dict[Quest, Found]()
        for number, strategy in enumerate(self.plan.bands):
            if members := [quest for quest, band in zip(quests, bands, strict=True) if band == number]:
                found |= zip(members, self._run(members, self._options_of(strategy)), strict=True)
        return [found[quest] for quest in quests]

    def _probe(self, quests: list[Quest]) -> list[float]:
        seed = stream_key(self.options.seed, "probe") % 2**32
        self._run(
            quests, self._options_of({"search": "best_of_n", "budget": probes(self.options.budget), "seed": seed})
        )
        return [statistics.fmean(candidate.rank for candidate in quest.finished) for quest in quests]

    def _options_of(self, strategy: Strategy) -> SearchOptions:
        options = self.options
        shared: Strategy = {"verifier": options.verifier, "budget": options.budget - probes(options.budget)}
        if strategy["search"] == "majority":
            del shared["verifier"]
        return SearchOptions(**options.sampling | shared | strategy)

    def _writer(self, options: SearchOptions) -> Writer:
        return Writer(self.reviser if options.search == "revise" else self.model, SamplingOptions(**options.sampling))

    def _run(self, quests: list[Quest], options: SearchOptions) -> list[Found]:
        writer = self._writer(options)
        if options.is_parallel:
            for candidate in writer.begin(quests, options.budget):
                candidate.quest.finished.append(candidate)
        elif options.search in ("beam", "lookahead"):
            assert self.judge is not None
            beam(writer, self.judge, quests, options)
        else:
            self._cut += revise_in_chains(writer, quests, options)
        if self.judge:
            self.judge.score([candidate for quest in quests for candidate in quest.finished if candidate.score is None])
        return [quest.choose(options.choice, self.task.extract if self.task else _any_answer) for quest in quests]


def _any_answer(text: str) -> str | None:
    return marked_answer(text := response(text)) or text.strip() or None

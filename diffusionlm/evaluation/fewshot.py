"""Worked examples before a problem. Every problem gets the same ones, so they are read once."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from diffusionlm.data.problems import unseen_problems
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.language_model import Prompt, as_chat
from diffusionlm.tasks.base import Problem, Task


@dataclass(frozen=True)
class Examples:
    """In a chat they are earlier turns. As text, a prompt that does not end its line is labelled as a question."""

    worked: list[tuple[Prompt, str]]
    chat: bool

    @staticmethod
    def read(task: Task, source: Source, tested: Sequence[Problem], options: EvalOptions) -> "Examples":
        """The first rows that are not among those tested."""
        if not options.num_fewshot:
            return Examples([], options.chat)
        if not options.fewshot_data and source.files:
            raise InputError(f"num_fewshot needs fewshot_data, since {source.name} has no train split")
        pool = Source(options.fewshot_data, options) if options.fewshot_data else source.at("train")
        chosen = unseen_problems(pool, task, tested, options.num_fewshot)
        if len(chosen) < options.num_fewshot:
            raise InputError(f"{pool.name} has {len(chosen)} rows that are not also tested, fewer than num_fewshot")
        prompts = [problem.prompt for problem in (*chosen, *tested)]
        if any(prompt and isinstance(prompt[0], int) for prompt in prompts):
            raise InputError("num_fewshot needs prompts as text or messages, not token ids")
        chat = options.chat or any(prompt and isinstance(prompt[0], Mapping) for prompt in prompts)
        return Examples([(problem.prompt, _solution(problem)) for problem in chosen], chat)

    def before(self, problem: Problem) -> Prompt:
        if not self.worked:
            return problem.prompt
        if self.chat:
            turns = [[*as_chat(prompt), {"role": "assistant", "content": text}] for prompt, text in self.worked]
            every = [*itertools.chain(*turns), *as_chat(problem.prompt)]
            system = [turn for turn in as_chat(problem.prompt) if turn["role"] == "system"]
            return [*system, *(turn for turn in every if turn["role"] != "system")]
        shown = [_asked(prompt) + " " * (not str(prompt).endswith("\n")) + text for prompt, text in self.worked]
        return "\n\n".join([*shown, _asked(problem.prompt)])

    @property
    def stop(self) -> list[str]:
        """What begins the next example."""
        if self.chat or not self.worked:
            return []
        if not str(self.worked[0][0]).endswith("\n"):
            return ["\nQuestion:"]
        return [] if any("\n\n" in text for _, text in self.worked) else ["\n\n"]


def _asked(prompt: Prompt) -> str:
    return str(prompt) if str(prompt).endswith("\n") else f"Question: {prompt}\nAnswer:"


def _solution(problem: Problem) -> str:
    given = (problem.row.get(name) for name in ("completion", "solution"))
    if not (text := next((x for x in given if isinstance(x, str) and x.strip()), problem.answer)):
        raise InputError(f"{problem.place}: an example needs a completion, solution or answer")
    return text.rstrip()

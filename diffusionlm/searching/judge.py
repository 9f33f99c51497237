"""Scoring candidates. Each distinct text is scored once, and lines that have a score are not scored again."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from diffusionlm.errors import InputError
from diffusionlm.families.base import Example
from diffusionlm.language_model import LanguageModel
from diffusionlm.searching.candidates import Candidate, Quest
from diffusionlm.verifier import Verifier


class Judge:
    def __init__(self, model: LanguageModel, verifier: Verifier | Callable[[str, str], float]) -> None:
        self.model, self.verifier = model, verifier
        self.too_long = 0
        """Candidates beyond the verifier's context, which score 0."""

    @property
    def scores_steps(self) -> bool:
        return not isinstance(self.verifier, Verifier) or self.verifier.labels != "outcome"

    def check(self, quests: Sequence[Quest]) -> None:
        if isinstance(self.verifier, Verifier):
            context = self.verifier.model.transformer.config.context
            if (longest := max(map(len, self._prompts(self.verifier, quests).values()), default=0)) >= context:
                raise InputError(f"a prompt has {longest} tokens, and the verifier's context is {context}")

    def score(self, candidates: Sequence[Candidate]) -> None:
        new = {(c.quest, c.text, c.stopped): c for c in candidates if (c.text, c.stopped) not in c.quest.verdicts}
        if isinstance(self.verifier, Verifier):
            self._by_model(self.verifier, [*new.values()])
        else:
            for quest, text, stopped in new:
                if not math.isfinite(value := float(self.verifier(self.model.prompt_text(quest.prompt), text))):
                    raise InputError(f"the verifier gave {value}, not a score")
                quest.verdicts[text, stopped] = [], value
        for candidate in candidates:
            candidate.known, candidate.score = candidate.quest.verdicts[candidate.text, candidate.stopped]

    @torch.inference_mode()
    def _by_model(self, verifier: Verifier, candidates: list[Candidate]) -> None:
        """The lines that are known go into the prompt, which siblings then share."""
        tokenizer, transformer = verifier.model.tokenizer, verifier.model.transformer
        prompts, asked, read = self._prompts(verifier, [c.quest for c in candidates]), [], set()
        flops = transformer.flops_per_token
        for c, answer in zip(candidates, tokenizer.encode_answers([c.text for c in candidates]), strict=True):
            answer, prompt = answer if c.stopped else answer[:-1] or answer, prompts[c.quest]
            if len(prompt) + len(answer) > transformer.config.context:
                self.too_long += 1
                c.quest.verdicts[c.text, c.stopped] = [], 0.0
                continue
            lines = tokenizer.line_ends(answer) if verifier.labels != "outcome" else []
            known = c.known[: sum(end < len(answer) - 1 for end in lines)]
            start = len(prompt) + (lines[len(known) - 1] + 1 if known else 0)
            asked.append((c, known, len(lines), Example(np.array(prompt + answer), start)))
            shared = c.quest, *answer[: start - len(prompt)]
            tokens = len(prompt) + len(answer) - (start - 1) * (shared in read)
            read.add(shared)
            c.quest.spent.verifier_tokens += tokens
            c.quest.spent.flops += tokens * flops
        for (c, known, count, _), found in zip(asked, verifier.chances([entry[3] for entry in asked]), strict=True):
            steps = [*known, *found]
            # A step can end in mid-line, where the verifier has never been asked.
            judged = steps if c.row.completion else steps[:count] or steps
            c.quest.verdicts[c.text, c.stopped] = steps[:count], verifier.overall(judged)

    def _prompts(self, verifier: Verifier, quests: Sequence[Quest]) -> dict[Quest, list[int]]:
        """Token ids go by way of their text, since the verifier may have another tokenizer."""
        distinct = list(dict.fromkeys(quests))
        given = [q.prompt if q.prompt != q.tokens else self.model.prompt_text(q.tokens) for q in distinct]
        return dict(zip(distinct, verifier.model.encode(given), strict=True))

"""Our models in lm-evaluation-harness, which splits contexts from continuations and cuts text into windows."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from diffusionlm.errors import InputError
from diffusionlm.evaluation.completing import Output, complete, fitted, note_truncated
from diffusionlm.evaluation.results import Results
from diffusionlm.families.base import Example, with_likelihood
from diffusionlm.families.likelihood import likelihoods_and_greediness, log_likelihoods
from diffusionlm.language_model import LanguageModel
from diffusionlm.searching.options import SearchOptions

Pair = tuple[list[int], list[int]]
_PAIRS_IN_A_CHUNK = 512
_WINDOWS_IN_A_CHUNK = 16
_DEFAULT_LENGTH = 256


class HarnessModel(TemplateLM):
    """For `lm_eval.simple_evaluate`. Sampling options that are set here replace those of a task."""

    def __init__(
        self,
        model: LanguageModel,
        options: SearchOptions | None = None,
        *,
        draws: int = 8,
        seq_len: int | None = None,
        truncate: bool = False,
        results: Results | None = None,
    ) -> None:
        super().__init__()
        self.model, self.options, self.results = model, options or SearchOptions(), results or Results()
        self.draws, self.truncate, self.tokenizer = draws, truncate, model.tokenizer.hf
        self.outputs: list[Output] = []
        """What has been generated, with its cost."""
        context = model.transformer.config.context
        if (seq_len or context) > context:
            raise InputError(f"seq_len ({seq_len}) is beyond the model's context of {context}")
        self._window = (seq_len or context) + model.family.exact  # ar does not read the last token

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        return self.model.tokenizer.start_id

    @property
    def tokenizer_name(self) -> str:
        return self.model.tokenizer.fingerprint()

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokenizer = self.model.tokenizer
        encode = tokenizer.encode if add_special_tokens is False or not string else tokenizer.encode_prompts
        return encode([string])[0]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.model.tokenizer.render(chat_history, continued=not add_generation_prompt)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        model, family = self.model, with_likelihood(self.model.family)
        room = model.transformer.config.context + family.exact - model.thinking_room
        pairs = [(context or [self.prefix_token_id], answer) for _, context, answer in requests]
        over = [len(context) + len(answer) for context, answer in pairs if len(context) + len(answer) > room]
        if over and (not self.truncate or any(len(answer) >= room for _, answer in pairs)):
            raise InputError(
                f"{len(over)} requests have up to {max(over)} tokens, more than the model's context of "
                f"{model.transformer.config.context}; use fewer examples, or truncate"
            )
        note_truncated(len(over), self.results)
        pairs = [(context[len(answer) - room :], answer) for context, answer in pairs]

        @torch.inference_mode()
        def work(part: list[Pair]) -> list[tuple[float, bool]]:
            examples = model.muser.with_thoughts([*map(_example, part)])
            return likelihoods_and_greediness(model.transformer, family, examples, self.draws, self.options.seed)

        order = sorted((i for i, pair in enumerate(pairs) if pair[1]), key=pairs.__getitem__)  # alike, side by side
        found = dict(
            zip(order, self.results.map("pair", [pairs[i] for i in order], work, _PAIRS_IN_A_CHUNK), strict=True)
        )
        return [(found[i][0], found[i][1]) if i in found else (0.0, True) for i in range(len(pairs))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        model, family = self.model, with_likelihood(self.model.family)
        windows = [
            (i, make_disjoint_window(window))
            for i, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self._window - 1, context_len=1
            )
        ]

        @torch.inference_mode()
        def work(part: list[Pair]) -> list[float]:
            found = log_likelihoods(model.transformer, family, [*map(_example, part)], self.draws, self.options.seed)
            return found.mean(1).tolist()

        totals = [0.0] * len(requests)
        values = self.results.map("window", [pair for _, pair in windows], work, _WINDOWS_IN_A_CHUNK)
        for (i, _), value in zip(windows, values, strict=True):
            totals[i] += value
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        groups, texts, own = defaultdict[str, list[int]](list), dict[int, str](), self.options
        for i, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(i)
        for settings, members in groups.items():
            asked = normalize_gen_kwargs(json.loads(settings), _DEFAULT_LENGTH)
            changes = {"stop": [*own.stop_strings, *filter(None, asked["until"])], "chat": False}
            if asked["do_sample"]:
                drawing = {"temperature": 1.0} | {
                    name: asked[name] for name in ("temperature", "top_k", "top_p") if asked.get(name)
                }
                changes |= {name: value for name, value in drawing.items() if getattr(own, name) is None and value > 0}
            options, contexts = own.searching(changes), [requests[i].args[0] for i in members]
            prompts, length = fitted(self.model, contexts, options, asked["max_gen_toks"], self.truncate, self.results)
            outputs = complete(self.model, prompts, replace(options, max_new_tokens=length), self.results)
            self.outputs += [samples[0] for samples in outputs]
            texts |= {i: samples[0]["text"] for i, samples in zip(members, outputs, strict=True)}
        return [texts[i] for i in range(len(requests))]


def _example(pair: Pair) -> Example:
    return Example(np.array(pair[0] + pair[1]), len(pair[0]))

"""The quality of samples: perplexity under a judge, which repetition flatters, with measures of repetition."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from diffusionlm.data.prompts import read_questions
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.evaluation.completing import complete
from diffusionlm.evaluation.metric import Metric, perplexity_of, ratio
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.evaluation.results import Results
from diffusionlm.language_model import LanguageModel, Prompt
from diffusionlm.loading import load
from diffusionlm.model.checkpoint import is_ours
from diffusionlm.model.export import to_transformers
from diffusionlm.model.tokenizer import Tokenizer


def generation(model: LanguageModel, source: Source | None, options: EvalOptions, results: Results) -> list[Metric]:
    prompts: list[Prompt] = [""] * (options.limit or 64)
    if source:
        prompts = [question.prompt for question in itertools.islice(read_questions(source), options.limit)]
    judge = Judge(options.judge, model.transformer.device)
    sampling = options.searching({"temperature": 1.0 if options.temperature is None else options.temperature})
    for prompt, samples in zip(prompts, complete(model, prompts, sampling, results), strict=True):
        results.rows += [{"prompt": model.prompt_text(prompt), "completion": output["text"]} for output in samples]
    return judge.metrics(*([row[name] for row in results.rows] for name in ("prompt", "completion")))


class Judge:
    def __init__(self, name: str | Path, device: torch.device) -> None:
        if is_ours(Path(name)):
            ours = load(name, dtype="float32", device=device)
            if not ours.family.exact:
                raise InputError(f"judge: {name} is a {ours.family.name} model, and a judge must be autoregressive")
            self.model, self.tokenizer = to_transformers(ours.transformer), ours.tokenizer
            return
        from transformers import AutoModelForCausalLM

        try:
            self.model = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            ).to(device)
        except (OSError, ValueError) as error:
            raise InputError(f"judge: cannot load {name}: {str(error).splitlines()[0]}") from error
        self.tokenizer = Tokenizer.load(name)

    def metrics(self, prompts: Sequence[str], texts: Sequence[str]) -> list[Metric]:
        """All in the judge's tokens, so that models with different tokenizers can be compared."""
        pairs = [
            (p, t)
            for p, t in zip(self.tokenizer.encode_prompts(prompts), self.tokenizer.encode(texts), strict=True)
            if t
        ]
        if not pairs:
            raise InputError("every sample is empty, so there is nothing to judge; set min_new_tokens")
        samples = [tokens for _, tokens in pairs]
        scores = [self._log_likelihood(*pair) for pair in pairs]
        return [
            Metric(
                "generation",
                "generative_perplexity",
                *perplexity_of(scores, [*map(len, samples)]),
                len(pairs),
            ),
            Metric("generation", "entropy", *ratio([*map(token_entropy, samples)], 1), len(pairs)),
            Metric("generation", "repetition", *ratio([*map(repetition, samples)], 1), len(pairs)),
            Metric("generation", "empty", *ratio([not text for text in texts], 1), len(texts)),
        ]

    @torch.no_grad()
    def _log_likelihood(self, prompt: list[int], sample: list[int]) -> float:
        """Text beyond the judge's context is scored in windows that overlap by half."""
        tokens, context = prompt + sample, getattr(self.model.config, "max_position_embeddings", 1024)
        total, start = 0.0, len(prompt)
        while start < len(tokens):
            end = min(len(tokens), max(context, start + context // 2))
            window = torch.tensor(tokens[max(0, end - context) : end], device=self.model.device)
            log_probs = self.model(window[None, :-1], use_cache=False).logits[0, start - end :].log_softmax(-1)
            total += log_probs.gather(1, window[start - end :, None]).sum().item()
            start = end
        return total


def token_entropy(tokens: Sequence[int]) -> float:
    """The entropy, in nats, of one sample's own token frequencies."""
    return sum(count * math.log(len(tokens) / count) for count in Counter(tokens).values()) / len(tokens)


def repetition(tokens: Sequence[int]) -> float:
    """The share of a sample's 4-grams that it has used before."""
    grams = [tuple(tokens[i : i + 4]) for i in range(len(tokens) - 3)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0

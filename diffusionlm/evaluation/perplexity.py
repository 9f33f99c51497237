"""Perplexity of held-out data."""

import numpy as np
import torch

from diffusionlm.data.corpus import tokenise
from diffusionlm.data.examples import examples_of
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.evaluation.metric import Metric, perplexity_of
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.evaluation.results import Results
from diffusionlm.families.base import with_likelihood
from diffusionlm.families.likelihood import log_likelihoods
from diffusionlm.language_model import LanguageModel

_TOKENS_IN_A_CHUNK = 2**16


@torch.inference_mode()
def perplexity(model: LanguageModel, source: Source, options: EvalOptions, results: Results) -> Metric:
    """Every family scores the same tokens in the same windows. The error covers both windows and noise."""
    family = with_likelihood(model.family)
    seq_len, context = options.seq_len or model.default_seq_len, model.transformer.config.context
    if seq_len > context:
        raise InputError(f"seq_len ({seq_len}) is beyond the model's context of {context}")
    seq_len = min(seq_len, context - model.thinking_room)
    corpus = tokenise(source, model.tokenizer, seq_len, options.limit)
    examples = examples_of(corpus, seq_len)
    count = min(len(examples), options.limit or len(examples))

    def work(indices: list[int]) -> list[tuple[int, list[float]]]:
        batch = [examples.example(i) for i in indices]
        if corpus.pairs is not None:  # plain text has no prompt to think about
            batch = model.muser.with_thoughts(batch)
        found = log_likelihoods(model.transformer, family, batch, options.draws, options.seed).tolist()
        return [(example.answer_length, draws) for example, draws in zip(batch, found, strict=True)]

    scored = results.map(corpus.summary.digest, range(count), work, max(1, _TOKENS_IN_A_CHUNK // seq_len))
    tokens, estimates = [length for length, _ in scored], np.array([draws for _, draws in scored])
    results.rows += [{"tokens": n, "log_likelihood": x} for n, x in zip(tokens, estimates.mean(1), strict=True)]
    value, stderr = perplexity_of(estimates.mean(1) if count > 1 else estimates[0], tokens)
    name = "perplexity" if model.family.exact else "perplexity_upper_bound"
    return Metric("perplexity", name, value, stderr, sum(tokens))

"""Perplexity of held-out data."""

import numpy as np

from diffusionlm.data.corpus import tokenise
from diffusionlm.data.examples import examples_of
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.evaluation.metric import Metric, perplexity_of
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.families.base import with_likelihood
from diffusionlm.families.likelihood import log_likelihoods
from diffusionlm.language_model import LanguageModel

_EXAMPLES_HELD = 1024


def perplexity(model: LanguageModel, source: Source, options: EvalOptions) -> Metric:
    """Every family scores the same tokens in the same windows. The error covers both windows and noise."""
    family = with_likelihood(model.family)
    seq_len, context = options.seq_len or model.default_seq_len, model.transformer.config.context
    if seq_len > context:
        raise InputError(f"seq_len ({seq_len}) is beyond the model's context of {context}")
    seq_len = min(seq_len, context - model.thinking_room)
    corpus = tokenise(source, model.tokenizer, seq_len, options.limit)
    examples = examples_of(corpus, seq_len)
    count = min(len(examples), options.limit or len(examples))
    parts, tokens = [], []
    for start in range(0, count, _EXAMPLES_HELD):
        batch = [examples.example(i) for i in range(start, min(start + _EXAMPLES_HELD, count))]
        if corpus.pairs is not None:  # plain text has no prompt to think about
            batch = model.muser.with_thoughts(batch)
        parts.append(log_likelihoods(model.transformer, family, batch, options.draws, options.seed))
        tokens += [example.answer_length for example in batch]
    estimates = np.concatenate(parts)
    value, stderr = perplexity_of(estimates.mean(1) if count > 1 else estimates[0], tokens)
    name = "perplexity" if model.family.exact else "perplexity_upper_bound"
    return Metric("perplexity", name, value, stderr, sum(tokens))

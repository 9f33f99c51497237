"""How far texts overlap. BLEU and chrF are sacrebleu's, with its defaults, from 0 to 100."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.helpers import extract_all_word_ngrams

References = Sequence[Sequence[str]]
"""One or more for each text."""

_BLEU = BLEU(force=True)  # text that is already tokenised, as DiffuSeq's files are, needs no warning


def bleu(texts: Sequence[str], references: References) -> float:
    return _BLEU.corpus_score(texts, list(itertools.zip_longest(*references))).score


def chrf(texts: Sequence[str], references: References) -> float:
    return CHRF().corpus_score(texts, list(itertools.zip_longest(*references))).score


def pairwise_bleu(texts: Sequence[str]) -> NDArray[np.float64]:
    """[i, j] is the sentence BLEU of text i against text j. N-grams are counted once for each distinct text."""
    distinct = {text: i for i, text in enumerate(dict.fromkeys(texts))}
    grams = [extract_all_word_ngrams(_BLEU.tokenizer(text.rstrip()), 1, 4) for text in distinct]
    scores = np.zeros((len(grams), len(grams)))
    for i, j in itertools.combinations_with_replacement(range(len(grams)), 2):
        matches, (first, second) = [0] * 4, (grams[i][0], grams[j][0])
        for gram in first.keys() & second.keys():
            matches[len(gram) - 1] += min(first[gram], second[gram])
        for a, b in ((i, j), (j, i)):
            totals = [max(0, grams[a][1] - n) for n in range(4)]
            scores[a, b] = BLEU.compute_bleu(matches, totals, grams[a][1], grams[b][1], "exp", None, True).score
    index = [distinct[text] for text in texts]
    return scores[np.ix_(index, index)]


def consensus(texts: Sequence[str]) -> int:
    """Minimum Bayes risk: the text with the highest BLEU against the others. Ties go to the commonest, then first."""
    scores = pairwise_bleu(texts)
    agreement = (scores.sum(1) - scores.diagonal()).round(6)
    return max(range(len(texts)), key=lambda i: (agreement[i], texts.count(texts[i])))


def rouge_l(text: str, reference: str) -> float:
    """The F-measure of the longest common subsequence of lower-case words, from 0 to 1."""
    first, second = (re.findall(r"[^\W_]+", x.lower()) for x in (text, reference))
    lengths = [0] * (len(second) + 1)
    for word in first:
        before = lengths.copy()
        for j, other in enumerate(second):
            lengths[j + 1] = before[j] + 1 if word == other else max(before[j + 1], lengths[j])
    return 2 * lengths[-1] / max(1, len(first) + len(second))


def distinct_share(texts: Sequence[str], n: int) -> float:
    """Distinct n-grams of words, over all the n-grams in the texts."""
    grams = [tuple(words[i : i + n]) for words in map(str.split, texts) for i in range(len(words) - n + 1)]
    return len(set(grams)) / max(1, len(grams))

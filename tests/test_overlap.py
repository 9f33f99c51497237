import itertools
import random

import pytest
import sacrebleu

from diffusionlm import overlap


def test_pairwise_bleu_is_sacrebleus_sentence_bleu():
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["a", "b", "c.", "D,"], k=rng.randrange(9))) for _ in range(14)]
    texts += [texts[3], ""]
    wanted = [[sacrebleu.sentence_bleu(a, [b]).score for b in texts] for a in texts]
    assert overlap.pairwise_bleu(texts).tolist() == [pytest.approx(row) for row in wanted]


def test_consensus_is_the_text_that_the_others_agree_with():
    assert overlap.consensus(["x y z w", "a cat sat down", "a cat sat here", "the cat sat here", "q"]) == 2
    assert overlap.consensus(["12", "", ""]) == 1


def test_items_may_have_different_numbers_of_references():
    texts, references = ["a b c d e", "f g h i j"], [["x y", "a b c d e"], ["f g h i j"]]
    assert (overlap.bleu(texts, references), overlap.chrf(texts, references)) == pytest.approx((100, 100))


def test_rouge_l_matches_enumeration():
    rng = random.Random(0)
    for _ in range(40):
        first, second = (rng.choices("abc", k=rng.randrange(1, 7)) for _ in range(2))
        subsequences = [{c for n in range(7) for c in itertools.combinations(x, n)} for x in (first, second)]
        common = max(map(len, subsequences[0] & subsequences[1]))
        wanted = 2 * common / (len(first) + len(second))
        assert overlap.rouge_l(" ".join(first).upper() + "!", " ".join(second)) == pytest.approx(wanted)
    assert overlap.rouge_l("", "") == 0


def test_distinct_share():
    assert overlap.distinct_share(["a b a", "a b"], 1) == 2 / 5
    assert overlap.distinct_share(["a b a", "a b"], 2) == 2 / 3

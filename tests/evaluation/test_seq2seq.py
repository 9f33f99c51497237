import json

import pytest
import sacrebleu
import tokenizers

import diffusionlm
from diffusionlm import InputError
from diffusionlm.data.options import SourceOptions
from diffusionlm.data.source import Source
from diffusionlm.evaluation.options import EvalOptions
from diffusionlm.evaluation.results import Results
from diffusionlm.evaluation.seq2seq import seq2seq, text_metrics


def scores(model, path, rows, **options):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = diffusionlm.evaluate(model=model, task="seq2seq", data=path, dtype="float32", **options)
    return {m.metric: m.value for m in found if m.metric != "sentences_per_second"}


@pytest.mark.parametrize("family", ["ar", "masked", "block", "embedding"])
def test_any_of_several_references_counts_as_a_list_or_as_repeated_rows(saved, tmp_path, family):
    options, sources = {"max_new_tokens": 8, "min_new_tokens": 8}, ["The cat", "The owl hid"]
    outputs = diffusionlm.load(saved / family, dtype="float32").generate(sources, **options)
    listed = [{"src": s, "trg": ["something else", out.text]} for s, out in zip(sources, outputs, strict=True)]
    repeated = [{"src": row["src"], "trg": text} for row in listed for text in row["trg"]]
    found = scores(saved / family, tmp_path / "a.jsonl", listed, **options)
    assert (found["exact_match"], found["chrf"]) == (1, 100)
    assert scores(saved / family, tmp_path / "b.jsonl", repeated, **options) == found
    assert scores(saved / family, tmp_path / "c.jsonl", repeated[::2], **options)["exact_match"] == 0


def test_metrics_with_two_samples_of_each_source():
    texts = ["a cat sat on the mat", "a cat sat on a rug", "the dog ran off", "the dog ran off"]
    references = ["a cat sat on the mat", "the dog ran away"]
    found = {m.metric: m.value for m in text_metrics(texts, [[r] for r in references], 2)}
    repeated = [[r for r in references for _ in range(2)]]
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, repeated).score)
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, repeated).score)
    assert found["self_bleu"] == pytest.approx((sacrebleu.sentence_bleu(texts[0], texts[1:2]).score + 100) / 2)
    assert (found["exact_match"], found["distinct_1"]) == (1 / 4, 10 / 20)
    assert found["rouge_l"] == pytest.approx((1 + 4 / 6 + 3 / 4 + 3 / 4) / 4)


def test_a_row_that_cannot_be_scored_is_named(saved, tmp_path):
    good = {"src": "The cat", "trg": "sat"}
    for bad, message in [
        ({"src": "The owl"}, "row 3 has no reference"),
        ({"src": "The owl " * 99, "trg": "hid"}, "prompt 3 has"),
    ]:
        with pytest.raises(InputError, match=message):
            scores(saved / "embedding", tmp_path / "rows.jsonl", [good, good, bad])


def test_references_are_written_as_a_lossy_tokenizer_writes_them(scripted, tmp_path, caplog):
    model = scripted("ar", lambda position: {answer[position - 1]: 0.0})
    model.tokenizer.hf.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    answer = [*model.tokenizer.encode(["The Cat"])[0], model.tokenizer.end_id]
    (path := tmp_path / "rows.jsonl").write_text('{"trg": "The Cat"}')
    found = seq2seq(model, Source(path, SourceOptions()), EvalOptions(model="", task="seq2seq", data=path), Results())
    assert {m.metric: m.value for m in found}["exact_match"] == 1
    assert "as it writes them" in caplog.text

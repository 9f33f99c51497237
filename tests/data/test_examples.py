import json

import numpy as np
import pytest

from diffusionlm import InputError
from diffusionlm.data import source
from diffusionlm.data.corpus import tokenise
from diffusionlm.data.examples import TrainingData, Windows, examples_of, shuffled
from diffusionlm.data.options import SourceOptions
from diffusionlm.data.source import Source


def corpus_of(path, tokenizer, content=None, seq_len=16):
    if content is not None:
        path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    return tokenise(Source(path, SourceOptions()), tokenizer, seq_len)


def test_documents_are_joined_by_single_end_tokens(text_file, tokenizer, sentences):
    corpus = corpus_of(text_file, tokenizer)
    assert isinstance(corpus.tokens, np.memmap)
    assert tokenizer.decode(corpus.tokens.tolist()) == "".join(s + "<|endoftext|>" for s in sentences)


def test_a_stream_read_in_pieces_has_the_tokens_of_the_whole(tmp_path, tokenizer, sentences, monkeypatch):
    monkeypatch.setattr(source, "_PIECE", 50)
    text = "\n\n".join(sentences)
    assert corpus_of(tmp_path / "a.txt", tokenizer, text).tokens.tolist() == [*tokenizer.encode([text])[0], 0]


def test_a_corpus_is_tokenised_once_and_again_when_it_changes(tmp_path, tokenizer):
    first = corpus_of(tmp_path / "a.txt", tokenizer, "The cat")
    assert corpus_of(tmp_path / "a.txt", tokenizer).tokens.filename == first.tokens.filename
    assert tokenizer.decode(corpus_of(tmp_path / "a.txt", tokenizer, "The dog!").tokens[:-1].tolist()) == "The dog!"


def test_a_prompt_has_the_same_ids_in_training_and_generation(tmp_path, make_model):
    model = make_model("ar")
    rows = [{"prompt": "The ", "completion": "cat"}, {"prompt": "Answer: ", "completion": "yes<|endoftext|>"}]
    examples = examples_of(corpus_of(tmp_path / "a.jsonl", model.tokenizer, rows), 16)
    assert model.encode("The cat")[0][:2] != model.encode("The ")[0]  # joined, they would differ
    for index, row in enumerate(rows):
        example = examples.example(index)
        assert [example.tokens[: example.prompt_length].tolist()] == model.encode(row["prompt"])
        assert np.flatnonzero(example.tokens == 0).tolist() == [len(example.tokens) - 1]


def test_what_is_cut_or_skipped_is_counted(tmp_path, tokenizer, caplog):
    rows = [{"prompt": "1" * p, "completion": "2" * c} for p, c in [(4, 11), (4, 12), (16, 1), (4, 0), (30, 1)]]
    examples = examples_of(corpus_of(tmp_path / "a.jsonl", tokenizer, rows), 16)
    assert [examples.example(i).tokens[-1] == tokenizer.end_id for i in range(len(examples))] == [True, False]
    for report in ("skipped 1 rows with nothing", "skipped 2 rows whose prompts", "cut 1 of 2 answers"):
        assert report in caplog.text
    with pytest.raises(InputError, match="raise seq_len"):
        corpus_of(tmp_path / "a.jsonl", tokenizer, seq_len=4)


def test_empty_and_mixed_data_are_refused(tmp_path, tokenizer):
    with pytest.raises(InputError, match="no text"):
        corpus_of(tmp_path / "a.txt", tokenizer, "\n<|endoftext|>\n")
    with pytest.raises(InputError, match="mixes"):
        corpus_of(tmp_path / "a.jsonl", tokenizer, [{"text": "a"}, {"prompt": "a", "completion": "b"}])


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_shuffled_is_a_permutation(size):
    assert sorted(shuffled(i, size, 0) for i in range(size)) == list(range(size))


@pytest.mark.parametrize("length", [1, 6, 7, 8, 30])
def test_evaluation_windows_score_every_token_once(length):
    windows = Windows(np.arange(length), 8)
    examples = [windows.example(i) for i in range(len(windows))]
    assert np.concatenate([e.tokens[e.prompt_length :] for e in examples]).tolist() == list(range(length))
    assert {len(e.tokens) for e in examples} == {min(8, length + 1)}


def test_each_epoch_covers_the_training_tokens_in_a_new_order():
    held, train = Windows(np.arange(140), 8).split(4)
    data = TrainingData(train, [], batch_size=16, seed=0)
    epochs = [np.concatenate([example.tokens[1:] for example in data.batch(step)]).tolist() for step in (1, 2)]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(len(held.tokens), 140))

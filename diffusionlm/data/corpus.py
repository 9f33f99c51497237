"""Tokenising a source once, into files that are memory-mapped from then on."""

import hashlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from diffusionlm.data.options import SourceOptions
from diffusionlm.data.records import Pair, Record, Text
from diffusionlm.data.source import Source
from diffusionlm.errors import InputError
from diffusionlm.files import atomic
from diffusionlm.model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CACHE_VERSION = 2
_BATCH_CHARACTERS = 2**20
_BPE_CHARACTERS = 2**25


@dataclass
class Summary:
    tokens: int = 0
    pairs: int = 0
    empty: int = 0
    """Rows with no text, completion or assistant's turn."""
    too_long: int = 0
    """Pairs whose prompt leaves no room for an answer."""
    conversations: bool = False
    digest: str = ""


class Corpus:
    """Documents, or prompts with their answers, end to end. Each closes with one end token."""

    def __init__(self, name: str, folder: Path, dtype: type[np.unsignedinteger[Any]]) -> None:
        self.name = name
        self.summary = Summary(**json.loads((folder / "summary.json").read_text()))
        self.tokens = np.memmap(folder / "tokens", dtype, "r")
        self.pairs = np.memmap(folder / "pairs", np.int64, "r").reshape(-1, 3) if self.summary.pairs else None
        """The start, prompt length and answer length of each pair. None for documents."""


def tokenise(source: Source, tokenizer: Tokenizer, seq_len: int, limit: int | None = None) -> Corpus:
    """With `limit`, stop once there are that many windows or pairs.

    A tokenizer that has no chat template gets a plain one if the rows are conversations.
    """
    dtype = np.uint16 if len(tokenizer) <= 2**16 else np.uint32
    first = next(filter(None, source.records(tokenizer.hf.eos_token)), None)
    key = [
        source.identity(),
        tokenizer.fingerprint(),
        limit,
        seq_len if limit or isinstance(first, Pair) else None,
    ]
    folder = cached(source.options, key, lambda to: _write(to, source, tokenizer, dtype, seq_len, limit))
    corpus = Corpus(source.name, folder, dtype)
    if corpus.summary.conversations:
        tokenizer.ensure_chat_template()
    if corpus.summary.empty:
        log.warning("%s: skipped %d rows with nothing to learn from", source.name, corpus.summary.empty)
    if corpus.summary.too_long:
        log.warning(
            "%s: skipped %d rows whose prompts fill all %d tokens of seq_len",
            source.name,
            corpus.summary.too_long,
            seq_len,
        )
    return corpus


def train_tokenizer(sources: Sequence[Source], vocab_size: int) -> Tokenizer:
    """A BPE learnt from the start of each source."""

    def texts() -> Iterator[str]:
        for source in sources:
            count = max(1, _BPE_CHARACTERS // _BATCH_CHARACTERS // len(sources))
            for batch in itertools.islice(_batches(source.records()), count):
                for record in batch:
                    yield from _texts(record)

    key = [*(source.identity() for source in sources), vocab_size]
    return Tokenizer.load(cached(sources[0].options, key, lambda to: Tokenizer.train(texts(), vocab_size).save(to)))


def cached(options: SourceOptions, key: list[Any], build: Callable[[Path], None]) -> Path:
    """The folder for `key`. The first process to arrive builds it while the others wait."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "diffusionlm"
    folder = (
        Path(options.cache_dir or home).expanduser()
        / hashlib.sha256(repr([_CACHE_VERSION, key]).encode()).hexdigest()[:32]
    )
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as scratch:
                scratch.mkdir()
                build(scratch)
    return folder


def _texts(record: Record) -> list[str]:
    if not isinstance(record, Pair):
        return [record.text] if record else []
    prompt = record.prompt
    return [*([prompt] if isinstance(prompt, str) else (m["content"] for m in prompt)), record.completion]


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    characters = 0
    for record in records:
        batch.append(record)
        characters += 1 + sum(map(len, _texts(record)))
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _write(folder: Path, source: Source, tokenizer: Tokenizer, dtype: Any, seq_len: int, limit: int | None) -> None:
    log.info("Tokenising %s", source.name)
    summary, digest, kinds = Summary(), hashlib.sha256(), set()
    with (folder / "tokens").open("wb") as tokens_file, (folder / "pairs").open("wb") as pairs_file:
        for batch in _batches(source.records(tokenizer.hf.eos_token)):
            summary.empty += batch.count(None)
            kinds |= {type(record) for record in batch if record}
            if len(kinds) > 1:
                raise InputError(f"{source.name} mixes plain text with prompts and completions; train on one kind")
            if any(isinstance(record, Pair) and not isinstance(record.prompt, str) for record in batch):
                summary.conversations = True
                tokenizer.ensure_chat_template()
            pieces = _encode_texts(tokenizer, [record for record in batch if isinstance(record, Text)])
            index = []
            summary.tokens += sum(map(len, pieces))
            for prompt, answer in _encode_pairs(tokenizer, [record for record in batch if isinstance(record, Pair)]):
                if len(prompt) >= seq_len:
                    summary.too_long += 1
                    continue
                pieces += [prompt, answer]
                index.append((summary.tokens, len(prompt), len(answer)))
                summary.tokens += len(prompt) + len(answer)
            summary.pairs += len(index)
            flat = np.fromiter(itertools.chain.from_iterable(pieces), dtype)
            for file, array in ((tokens_file, flat), (pairs_file, np.array(index, np.int64))):
                file.write(array.tobytes())
                digest.update(array.tobytes())
            if limit and (summary.pairs or summary.tokens // seq_len) >= limit:
                break
    if not summary.tokens:
        reason = f"every prompt fills all {seq_len} tokens; raise seq_len" if summary.too_long else "it has no text"
        raise InputError(f"{source.name} cannot be used: {reason}")
    summary.digest = digest.hexdigest()
    (folder / "summary.json").write_text(json.dumps(asdict(summary)))


def _encode_texts(tokenizer: Tokenizer, texts: list[Text]) -> list[list[int]]:
    pieces = tokenizer.encode([text.text for text in texts])
    for text, ids in zip(texts, pieces, strict=True):
        if text.opens and ids[:1] != tokenizer.opening:
            ids[:0] = tokenizer.opening
        if text.closes and ids[-1:] != [tokenizer.end_id]:
            ids.append(tokenizer.end_id)
    return pieces


def _encode_pairs(tokenizer: Tokenizer, pairs: list[Pair]) -> Iterator[tuple[list[int], list[int]]]:
    """Prompt and answer are tokenised apart, so the prompt has the ids that it will have in generation."""
    prompts = tokenizer.encode_prompts([pair.prompt for pair in pairs])
    return zip(prompts, tokenizer.encode_answers([pair.completion for pair in pairs]), strict=True)

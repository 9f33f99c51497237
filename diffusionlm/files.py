"""Reading text as people save it, and writing so that a crash leaves the old version or the new."""

import gzip
import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from diffusionlm.errors import InputError

_SAMPLE = 2**22  # bytes that the encoding is judged by
# What editors and spreadsheets write. More candidates would turn more short files into the wrong letters.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1251", "cp932", "gb18030"]


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file, gzipped or not, with no byte-order mark and with every line end as a newline."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else io.FileIO(path) as raw:
            data = io.BufferedReader(raw, _SAMPLE)  # peeked at, since a pipe can be read only once
            guess = chardet.detect(data.peek(), max_bytes=_SAMPLE, include_encodings=_ENCODINGS)["encoding"]
            yield io.TextIOWrapper(data, "utf-8" if guess in (None, "ascii") else guess)  # more may follow the sample
    except UnicodeError as error:
        raise InputError(f"{path} is not readable as text ({error}); save it as UTF-8") from error
    except (OSError, EOFError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        try:
            return json.load(file)
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is damaged: {error}") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file or folder written there becomes `path` once all of it is on disk."""
    scratch = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(scratch)
    try:
        yield scratch
        for file in scratch.iterdir() if scratch.is_dir() else [scratch]:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        scratch.replace(path)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_occupied(path: Path, ignoring: tuple[str, ...] = ()) -> bool:
    """Whether writing a folder at `path` would overwrite something."""
    return path.is_file() or (path.is_dir() and any(item.name not in ignoring for item in path.iterdir()))


def printable(text: str) -> str:
    """Text that is safe to show: control characters, which could drive a terminal, are spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)

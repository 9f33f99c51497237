"""Reading text as people save it, and writing so that a crash leaves the old version or the new."""

import gzip
import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
from filelock import FileLock, Timeout

from diffusionlm.errors import InputError

_SAMPLE = 2**22  # bytes that the encoding is judged by
# What editors and spreadsheets write, commonest first. More would turn more short files into the wrong letters.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1251", "cp932", "gb18030", "utf_16_le", "utf_16_be"]


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file, gzipped or not, with no byte-order mark and with every line end as a newline."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else io.FileIO(path) as raw:
            data = io.BufferedReader(raw, _SAMPLE)  # peeked at, since a pipe can be read only once
            sample = data.peek()
            if len(sample) == _SAMPLE or not path.is_file():  # more may follow, so end on a whole character
                end = len(sample.rstrip(bytes(range(0x30, 0x100))))
                sample = sample[: end - end % 2 or None]
            # The library reads a few spots, which would miss the rare lines that tell encodings apart.
            telling = sample if 0 in sample else b"".join(x for x in sample.splitlines(True) if not x.isascii())
            matches = charset_normalizer.from_bytes(
                telling, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
            )
            encoding = min(matches, key=_unlikelihood).encoding if matches else "utf_8"
            _check_not_damaged(path, sample, encoding)
            yield io.TextIOWrapper(data, "utf_8_sig" if encoding == "utf_8" else encoding)
    except UnicodeError as error:
        raise InputError(f"{path} is not readable as text ({error}); save it as UTF-8") from error
    except (OSError, EOFError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _unlikelihood(match: charset_normalizer.CharsetMatch) -> tuple[bool, float]:
    """Valid Unicode is taken at its word. The library's own choice reads some formulae in UTF-8 as Chinese."""
    rank = min(_ENCODINGS.index(name) for name in match.could_be_from_charset if name in _ENCODINGS)
    return rank > 1 or "\0" in str(match), match.chaos - match.coherence / 10 + rank / 50


def _check_not_damaged(path: Path, sample: bytes, encoding: str) -> None:
    """One stray byte must not turn every other accent of a UTF-8 file into two wrong letters."""
    if not encoding.startswith("utf_16") and "\ufffd" in (text := sample.decode(errors="replace")):
        stray = text.count("\ufffd") - sample.count("\ufffd".encode())
        if stray and len(text) - len(text.encode("ascii", "ignore")) >= 4 * stray and encoding != "utf_8":
            line = text.count("\n", 0, text.index("\ufffd")) + 1
            raise InputError(f"{path}, line {line}: a byte is not UTF-8, as the rest of the file is; mend or remove it")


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
        if os.name == "posix":  # the new name must be on disk before an older version is deleted
            os.fsync(folder := os.open(path.parent, os.O_RDONLY))
            os.close(folder)
    finally:
        remove(scratch)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n")


def locked(folder: Path) -> AbstractContextManager[Any]:
    """Keep other processes out of a folder of results, or refuse if one is in it."""
    try:
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"another process is working in {folder}") from error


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

"""A data source: a file, a folder of files, a generated task, or a Hugging Face data set."""

import re
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from diffusionlm.data.options import SourceOptions
from diffusionlm.data.records import Record, Text, find_columns, records_of
from diffusionlm.data.rows import ROW_FORMATS, TEXT_FORMATS, IsHeader, Row, file_format, make_row, read_rows
from diffusionlm.errors import InputError
from diffusionlm.files import open_text
from diffusionlm.model.checkpoint import SETTINGS
from diffusionlm.model.tokenizer import END_OF_TEXT
from diffusionlm.tasks.registry import GENERATORS, generated_rows

_PIECE = 2**16  # characters of a text file that are read at a time
_LAST_WORD_GAP = re.compile(r"(?s).*\w(?= \w)")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)


class Source:
    """`name` is a path, or a data set with an optional split: `roneneldan/TinyStories:validation`, `sudoku:test`."""

    def __init__(self, name: str | Path, options: SourceOptions, split: str = "train") -> None:
        self.name, self.options = str(name), options
        path = Path(name).expanduser()
        self.files = _data_files(path) if path.exists() else []
        self._hub_id, _, named_split = self.name.partition(":")
        self._split = named_split or split
        self.task = self._hub_id if not self.files and self._hub_id in GENERATORS else None
        """The name of a generated data set."""
        self._generated = generated_rows(self.task, named_split, split) if self.task else []
        is_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self._hub_id)
        if not self.files and (not is_id or file_format(path) in TEXT_FORMATS + ROW_FORMATS):
            raise InputError(f"{name}: no such file or folder")

    def at(self, split: str) -> "Source":
        """Another split of a generated or hub data set, with the same settings."""
        settings = [
            part for part in self.name.partition(":")[2].split(",") if "=" in part and not part.startswith("rows=")
        ]
        return Source(f"{self._hub_id}:{','.join([split, *settings * bool(self.task)])}", self.options)

    def identity(self) -> list[Any]:
        """Changes whenever the records might."""
        options = self.options
        columns = [options.text_column, options.prompt_column, options.completion_column]
        if self.task:
            return [*columns, zlib.crc32(repr(self._generated).encode())]
        if not self.files:
            version = None if options.streaming else self._dataset._fingerprint
            return [*columns, self._hub_id, options.subset, self._split, version]
        if not self.files[0].is_file():
            raise InputError(f"{self.name} is a pipe, and a corpus is read more than once; save it to a file")
        stats = [(path.resolve(), path.stat()) for path in self.files]
        return [*columns, *((str(path), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats)]

    def entries(self, is_header: IsHeader) -> Iterator[Row | Path]:
        """Every row, and the path of each file that is plain text."""
        if not self.files:
            for number, value in enumerate(self._generated if self.task else self._dataset, 1):
                yield make_row(f"{self.name}, row {number}", value)
        for path in self.files:
            yield from read_rows(path, is_header) if file_format(path) in ROW_FORMATS else [path]

    def records(self, end_token: str = END_OF_TEXT) -> Iterator[Record]:
        for entry in self.entries(lambda names: find_columns(names, self.options) is not None):
            yield from (_documents(entry, end_token) if isinstance(entry, Path) else records_of(entry, self.options))

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        try:
            return datasets.load_dataset(
                self._hub_id, self.options.subset, split=self._split, streaming=self.options.streaming
            )
        except Exception as error:  # the hub's failures share no base class
            reason = str(error).splitlines()[0]
            raise InputError(f"{self.name} is not a file or folder, and the hub did not supply it: {reason}") from error


def _data_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    models = [marker.parent for name in ("run.json", SETTINGS) for marker in path.rglob(name)]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and file_format(file) in TEXT_FORMATS + ROW_FORMATS
        and not _NOT_DATA.fullmatch(file.name)
        and not any(file.is_relative_to(model) for model in models)
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise InputError(f"{path} holds no data files ({' '.join(TEXT_FORMATS + ROW_FORMATS)})")
    return files


def _documents(path: Path, end_token: str) -> Iterator[Text]:
    """Split at end tokens, dropping the line breaks around them. A long document is cut between two words."""
    separator = re.compile(f"{re.escape(END_OF_TEXT)}|{re.escape(end_token)}")
    pending, opens = "", True
    with open_text(path) as file:
        while True:
            piece = file.read(_PIECE)
            if "\0" in piece:
                raise InputError(f"{path} is not a text file; data files end in {' '.join(TEXT_FORMATS + ROW_FORMATS)}")
            *finished, pending = separator.split(pending + (piece or END_OF_TEXT))
            for text in finished:
                if text.strip() or not opens:
                    yield Text(text.strip("\n") if opens else text.rstrip("\n"), opens)
                opens = True
            if not piece:
                return
            if len(pending) > _PIECE:
                gap = _LAST_WORD_GAP.match(pending)
                cut = gap.end() if gap else len(pending) - len(END_OF_TEXT + end_token)
                yield Text(pending[:cut].lstrip("\n") if opens else pending[:cut], opens, closes=False)
                pending, opens = pending[cut:], False

"""Rows from JSON Lines, JSON, CSV and Parquet files, with values as they were typed."""

import csv
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.files import open_text

Row = tuple[str, dict[str, Any]]
"""Where the row is, for messages, and its values under normalised column names."""
IsHeader = Callable[[list[str]], bool]

TEXT_FORMATS = (".txt", ".text", ".md", ".raw", ".tokens")
ROW_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
COLUMN_HINT = "name one with text_column, or two with prompt_column and completion_column"
_DELIMITERS = ",;\t|"
_HEADER_LINES = 20  # a title and blank rows may stand above the header


def file_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def column_name(name: object) -> str:
    return "_".join(str(name).lower().split())


def make_row(place: str, value: Any) -> Row:
    if isinstance(value, str):
        return place, {"text": value}
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected an object with named fields, not {type(value).__name__}")
    return place, {column_name(name): item for name, item in value.items()}


def read_rows(path: Path, is_header: IsHeader) -> Iterator[Row]:
    """`is_header` says whether a list of column names is one that the caller can use."""
    kind = file_format(path)
    if kind in (".csv", ".tsv"):
        return _table_rows(path, is_header)
    return _parquet_rows(path) if kind == ".parquet" else _json_rows(path, is_header)


def _json_rows(path: Path, is_header: IsHeader) -> Iterator[Row]:
    """One value a line, read lazily; or one value over many lines, held in memory. An array gives its items."""
    decoder = json.JSONDecoder(parse_float=str, strict=False)  # 1.50 stays as typed

    def rows(value: Any, line: int) -> Iterator[Row]:
        if (
            isinstance(value, dict)
            and isinstance(value.get("data"), list)
            and not is_header([*map(column_name, value)])
        ):
            value = value["data"]
        if not isinstance(value, list):
            yield make_row(f"{path}, line {line}", value)
            return
        for number, item in enumerate(value, 1):
            yield make_row(f"{path}, item {number}", item)

    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                value = decoder.decode(line)
            except json.JSONDecodeError as error:
                if file_format(path) != ".json" and line.strip() != "[":
                    raise InputError(f"{path}, line {number}: not valid JSON: {error.msg}") from error
                try:
                    value = decoder.decode(line + file.read())
                except json.JSONDecodeError as whole:
                    where = f"{path}, line {number + whole.lineno - 1}"
                    raise InputError(f"{where}: not valid JSON: {whole.msg}") from whole
            yield from rows(value, number)


def read_bare_table(path: Path, is_row: IsHeader) -> Iterator[tuple[str, list[str]]]:
    """The cells of a table that needs no header, after any title or header that it has all the same."""
    with open_text(path) as file:
        lines = list(file)
    for start in range(min(_HEADER_LINES, len(lines))):
        for delimiter in _DELIMITERS:
            if is_row(first := next(csv.reader(lines[start:], delimiter=delimiter))):
                above = [cells for cells in csv.reader(lines[:start], delimiter=delimiter) if sum(map(bool, cells)) > 2]
                if len(above) > 1 or (above and not any("question" in cell.lower() for cell in above[0][:1])):
                    start = 0  # those are damaged rows, not a title
                return _cells(path, lines[start:], start, delimiter, spaced=first[-1].startswith(" "))
    return _cells(path, lines, 0, ",", spaced=False)


def _table_rows(path: Path, is_header: IsHeader) -> Iterator[Row]:
    with open_text(path) as file:
        head = list(itertools.islice(file, _HEADER_LINES))
        skipped, delimiter, names = _find_header(path, head, is_header)
        spaced = f"{delimiter} " in head[skipped - 1]  # typed by hand as `a, b`; otherwise a space is data
        for place, values in _cells(path, itertools.chain(head[skipped:], file), skipped, delimiter, spaced):
            if any(values[len(names) :]):
                raise InputError(
                    f"{place}: {len(values)} fields under {len(names)} columns; quote values that hold {delimiter!r}"
                )
            yield place, dict(itertools.zip_longest(names, values[: len(names)]))


def _cells(
    path: Path, lines: Iterable[str], skipped: int, delimiter: str, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not blank, with its place."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            values = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{place}: a quotation mark is misplaced or never closed ({error})") from error
        if values is None:
            return
        if any(value.strip() for value in values):
            yield place, values


def _find_header(path: Path, head: list[str], is_header: IsHeader) -> tuple[int, str, list[str]]:
    """The lines up to and including the header, the delimiter that makes sense of it, and the column names."""
    for number, line in enumerate(head, 1):
        for delimiter in "\t,;|" if file_format(path) == ".tsv" else _DELIMITERS:
            names = [
                column_name(name) for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if is_header(names):
                if repeated := {name for name in names if name and names.count(name) > 1}:
                    raise InputError(f"{path}, line {number}: the column {min(repeated)} appears twice")
                return number, delimiter, names
    first = next((line.strip()[:80] for line in head if line.strip()), "")
    raise InputError(f"{path}: no header has a usable column in a file that starts {first!r}; {COLUMN_HINT}")


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        for number, value in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield make_row(f"{path}, row {number}", value)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error

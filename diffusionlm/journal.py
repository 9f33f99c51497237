"""A file of JSON Lines that is only ever added to, so that finished work outlives a crash."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from diffusionlm.errors import InputError


class Journal:
    def __init__(self, path: Path) -> None:
        self.path, self.records = path, list[Any]()
        *lines, self._unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
        for number, line in enumerate([*lines, self._unfinished], 1):
            try:
                self.records += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                if number <= len(lines):
                    raise InputError(f"{path}, line {number} is damaged; delete it to run that again") from error
                os.truncate(path, path.stat().st_size - len(line))  # a write was cut short
                self._unfinished = b""

    def extend(self, records: Iterable[Any]) -> None:
        self.records += (records := list(records))
        with self.path.open("a") as file:
            file.write("\n" * bool(self._unfinished) + "".join(json.dumps(record) + "\n" for record in records))
        self._unfinished = b""

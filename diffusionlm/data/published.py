"""MMLU's and AGIEval's files as their publishers give them, turned into the rows that the harness has from the hub."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from diffusionlm.data.records import as_text
from diffusionlm.data.rows import ROW_FORMATS, file_format, read_bare_table, read_rows
from diffusionlm.errors import InputError

Splits = dict[str, list[dict[str, Any]]]
_LETTERS = "ABCDEFG"
_CHINESE = re.compile(r"agieval_(gaokao_(?!english)|jec_|logiqa_zh)")
# AGIEval's zero-shot prompts, with and without choices.
_ENGLISH_FORMS = (
    "Q: {question} Answer Choices: {options}\nA: Among A through {last}, the answer is",
    "Q: {question}\nA: The answer is",
)
_CHINESE_FORMS = (
    "问题\uff1a{question} 选项\uff1a{options}\n答案\uff1a从A到{last}, 我们应选择",
    "问题\uff1a{question}\n答案\uff1a",
)


def published_rows(path: Path, tasks: Sequence[str]) -> dict[str, Splits]:
    """The splits of each of these tasks that has a file in `path`. A file's name says which it is."""
    if not all(task.startswith(("mmlu_", "agieval_")) for task in tasks):
        raise InputError("among the harness's tasks, data applies to mmlu and agieval; the others load their own")
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    found: dict[str, Splits] = {}
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        task, split = _named(file)
        if task in tasks and file.is_file() and file_format(file) in ROW_FORMATS:
            if split in found.setdefault(task, {}):
                raise InputError(f"{path} has two files for the {split} split of {task}; one is {file}")
            found[task][split] = _read(file, task)
            examples = file.parent.parent / "dev" / re.sub(r"(?i)_test(?=\.)", "_dev", file.name)
            if task.startswith("mmlu_") and examples.exists() and not examples.is_relative_to(path):
                found[task]["dev"] = _read(examples, task)
    found = {task: splits for task, splits in found.items() if "test" in splits}
    if not found:
        like = "anatomy_test.csv" if tasks[0].startswith("mmlu_") else "sat-math.jsonl"
        raise InputError(f"{path} has no file of this task under its publisher's name, such as {like}")
    return {task: {"dev": []} | splits if task.startswith("mmlu_") else splits for task, splits in found.items()}


def _named(file: Path) -> tuple[str, str]:
    name = re.sub(r"[- ]", "_", file.name.lower().partition(".")[0])
    subject, _, split = name.rpartition("_")
    return (f"mmlu_{subject}", split) if split in ("test", "dev") else (f"agieval_{name}", "test")


def _read(file: Path, task: str) -> list[dict[str, Any]]:
    if not (rows := list(_mmlu(file) if task.startswith("mmlu_") else _agieval(file, task))):
        raise InputError(f"{file} holds no questions")
    return rows


def _mmlu(file: Path) -> Iterator[dict[str, Any]]:
    def is_question(cells: list[str]) -> bool:
        return len(cells) >= 6 and cells[5].strip().upper() in [*"ABCD"] and not any(cells[6:])

    for place, cells in read_bare_table(file, is_question):
        if not is_question(cells):
            raise InputError(f"{place}: expected a question, four choices, and the letter of the answer")
        yield {"question": cells[0], "choices": cells[1:5], "answer": _LETTERS.index(cells[5].strip().upper())}


def _agieval(file: Path, task: str) -> Iterator[dict[str, Any]]:
    with_choices, without = _CHINESE_FORMS if _CHINESE.match(task) else _ENGLISH_FORMS
    for place, row in read_rows(file, lambda names: "question" in names):
        passage, question = (as_text(row.get(name) or "", place) for name in ("passage", "question"))
        if not question:
            raise InputError(f"{place}: it has no question")
        if task in ("agieval_math", "agieval_gaokao_mathcloze"):
            if row.get("answer") is None:
                raise InputError(f"{place}: it has no answer")
            yield {"query": passage + without.format(question=question), "answer": as_text(row["answer"], place)}
            continue
        options, label = row.get("options"), row.get("label") or ""
        letters = re.findall(r"[^\s,]", "".join(map(str, label)) if isinstance(label, list) else str(label).upper())
        if (
            not isinstance(options, list)
            or not letters
            or not {*letters} <= {*_LETTERS[: len(options)]}
            or len(options) > len(_LETTERS)
        ):
            raise InputError(f"{place}: it needs a list of options, and a label with the letters of the right ones")
        choices = [as_text(option, place) for option in options]
        query = with_choices.format(question=question, options=" ".join(choices), last=_LETTERS[len(choices) - 1])
        yield {"query": passage + query, "choices": choices, "gold": [*map(_LETTERS.index, letters)]}

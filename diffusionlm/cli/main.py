"""The command line. Nothing here imports torch, so help and bad options answer at once."""

import io
import logging
import os
import sys
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml
from docstring_parser import parse_from_object

from diffusionlm.cli.options import ChatOptions, ConvertOptions, DemoOptions, ExportOptions, SampleOptions
from diffusionlm.data.rows import column_name
from diffusionlm.decoding.options import QUOTAS, SamplingOptions
from diffusionlm.errors import InputError
from diffusionlm.evaluation.options import BenchOptions, EvalOptions
from diffusionlm.files import open_text, printable
from diffusionlm.reasoning.options import StudyOptions
from diffusionlm.training.options import TrainOptions
from diffusionlm_kernels.errors import BackendError

# Each command's options, its positional argument, and whether it has results to print as JSON.
_COMMANDS: dict[str, tuple[type, str | None, bool]] = {
    "demo": (DemoOptions, None, True),
    "train": (TrainOptions, None, False),
    "sample": (SampleOptions, "model", True),
    "chat": (ChatOptions, "model", False),
    "eval": (EvalOptions, "model", True),
    "bench": (BenchOptions, "model", True),
    "study": (StudyOptions, "name", True),
    "convert": (ConvertOptions, "source", False),
    "export": (ExportOptions, "source", False),
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    try:
        if not arguments or arguments[0] not in _COMMANDS:
            _overview(arguments)
        name = arguments[0]
        options, as_json = parse(name, arguments[1:])
        _set_up_output()
        from diffusionlm.cli.commands import COMMANDS

        COMMANDS[name](options, as_json)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the reader has left, as `head` does
    except (InputError, BackendError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def parse(command: str, arguments: Sequence[str]) -> tuple[Any, bool]:
    """A command's options, with the command line over the recipe, and whether to print JSON."""
    options, positional, _ = _COMMANDS[command]
    parser = _parser(command)
    parsed = parser.parse_args(list(arguments))
    if parsed.config:
        recipe = _recipe(Path(parsed.config), parser)
        if issubclass(options, SamplingOptions) and any(parsed.get(name) is not None for name in QUOTAS):
            for name in (*QUOTAS, "schedule"):  # these exclude each other, so one replaces them all
                recipe.pop(name, None)
        parsed = parser.parse_args(list(arguments), namespace=recipe)
    values = {f.name: parsed[f.name] for f in fields(options) if parsed.get(f.name) is not None}
    if missing := [f.name for f in fields(options) if f.default is MISSING and f.name not in values]:
        raise InputError(f"{command} needs {', '.join(n.upper() if n == positional else f'--{n}' for n in missing)}")
    return options(**values), parsed.get("json", False)


def _recipe(path: Path, parser: jsonargparse.ArgumentParser) -> jsonargparse.Namespace:
    with open_text(path) as file:
        text = file.read()
    try:
        # Values are read as text and typed by the parser, as on the command line, so `no` and `007` stay.
        settings = yaml.load(text, yaml.BaseLoader) or {}
        if not isinstance(settings, dict):
            raise InputError("expected lines of `option: value`")
        unset = {str(name) for name, value in (yaml.safe_load(text) or {}).items() if value is None}
        settings = {column_name(k.replace("-", " ")): v for k, v in settings.items() if k not in unset}
        lists = {action.dest for action in parser._actions if action.nargs == "+"}
        return parser.parse_object({k: [v] if k in lists and isinstance(v, str) else v for k, v in settings.items()})
    except (InputError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from error


class _Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(" ".join(message.split()))


def _parser(command: str) -> _Parser:
    """An argument for each field. Flags take no value, lists take several, and text stays as it was typed."""
    options, positional, has_results = _COMMANDS[command]
    usage = f"%(prog)s {positional.upper() + ' ' if positional else ''}[options]"
    parser = _Parser(prog=f"diffusionlm {command}", description=options.__doc__, usage=usage, allow_abbrev=False)
    parser.add_argument("--config", type=str, metavar="RECIPE", help="A YAML file of these options.")
    if has_results:
        parser.add_argument("--json", action="store_true", help="Print only JSON Lines on standard output.")
    by_name = {f.name: f for f in fields(options)}
    for documented in (p for owner in options.__mro__[:-1] for p in parse_from_object(owner).params):
        if (field := by_name.pop(documented.arg_name, None)) is None:
            continue  # a class nearer the command has described it
        members = typing.get_args(field.type) if isinstance(field.type, types.UnionType) else (field.type,)
        lists = [typing.get_args(m) for m in members if typing.get_origin(m) in (Sequence, tuple)]
        settings: dict[str, Any] = {"type": str if str in members else field.type}
        if bool in members:
            settings = {"action": jsonargparse.ActionYesNo} | ({"default": None} if field.default is None else {})
        elif lists:
            item = str if str in typing.get_args(lists[0][0]) else lists[0][0]
            settings = {"type": item, "nargs": len(lists[0]) if len(lists[0]) > 1 else "+"}
        elif field.name == positional:
            settings |= {"nargs": "?", "metavar": field.name.upper()}
        elif any(typing.get_origin(m) is Callable for m in members) and str not in members:
            continue  # only Python can pass a function
        if field.default not in (MISSING, None, ()):
            settings["default"] = list(field.default) if lists else field.default
        name = field.name if field.name == positional else f"--{field.name}"
        parser.add_argument(name, help=documented.description, **settings)
    return parser


def _overview(arguments: Sequence[str]) -> NoReturn:
    lines = [f"  {name:9}{str(options.__doc__).split('.')[0]}" for name, (options, *_) in _COMMANDS.items()]
    text = "\n".join(["usage: diffusionlm COMMAND [options]", "", *lines, "", "Each command has its own --help."])
    if arguments and arguments[0] not in ("-h", "--help"):
        raise InputError(f"{arguments[0]} is not a command\n{text}")
    print(text)
    sys.exit(0)


class _StderrHandler(logging.Handler):
    """Looks the stream up each time, so that messages go above a progress bar that has redirected it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


def _set_up_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what the terminal cannot encode
    for log in map(logging.getLogger, ("diffusionlm", "diffusionlm_kernels")):
        log.handlers = [_StderrHandler()]
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

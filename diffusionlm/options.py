"""Checks shared by the option classes, which live beside their components and never import torch."""

import functools
import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from diffusionlm.errors import InputError

P = ParamSpec("P")
Options = TypeVar("Options")
Owner = TypeVar("Owner")
Subject = TypeVar("Subject")
Result = TypeVar("Result")


def check_range(options: object, names: str, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Require each named option that is set, or each of its items, to be in [low, high]; (low, high] if `above`."""
    for name in names.split():
        setting = getattr(options, name)
        for value in setting if isinstance(setting, list | tuple) else [] if setting is None else [setting]:
            if not (low <= value <= high and math.isfinite(value)) or (above and value == low):
                limit = f" and at most {high:g}" if high < math.inf else ""
                raise InputError(f"{name} must be {'above' if above else 'at least'} {low:g}{limit}, not {value}")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def changed(options: Any, names: Collection[str]) -> list[str]:
    """Those of the named options that do not have their default values."""
    values = {f: getattr(options, f.name) for f in fields(options) if f.name in names}
    return [f.name for f, value in values.items() if (tuple(value) if isinstance(value, list) else value) != f.default]


def as_json(value: Any) -> Any:
    """A function is recorded by its name."""

    def describe(x: Any) -> Any:
        if is_dataclass(x) and not isinstance(x, type):
            return asdict(x)
        return getattr(x, "__qualname__", type(x).__qualname__) if callable(x) else str(x)

    return json.loads(json.dumps(value, default=describe))


def record_of(options: Any) -> dict[str, Any]:
    return {field.name: as_json(getattr(options, field.name)) for field in fields(options)}


def differences(before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str] = ()) -> str:
    return "; ".join(f"{k} was {before[k]}, now {v}" for k, v in now.items() if k not in free and before.get(k, v) != v)


def called_with(
    options: Callable[P, Options],
) -> Callable[[Callable[[Options], Result]], Callable[P, Result]]:
    """Let a function of `options` take that class's fields as its own, type-checked, keywords."""

    def decorate(function: Callable[[Options], Result]) -> Callable[P, Result]:
        return functools.wraps(function)(lambda *args, **kwargs: function(options(*args, **kwargs)))

    return decorate


def keywords_of(
    options: Callable[P, Options],
) -> Callable[[Callable[[Owner, Subject, Options], Result]], Callable[Concatenate[Owner, Subject, P], Result]]:
    """As `called_with`, for a method `(self, prompts, options)`."""

    def decorate(
        method: Callable[[Owner, Subject, Options], Result],
    ) -> Callable[Concatenate[Owner, Subject, P], Result]:
        @functools.wraps(method)
        def call(self: Owner, prompts: Subject, *args: P.args, **kwargs: P.kwargs) -> Result:
            return method(self, prompts, options(*args, **kwargs))

        return call

    return decorate

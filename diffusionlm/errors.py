"""The error for anything that the user can put right."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A bad option, file or checkpoint. The command line prints the message without a traceback."""


@contextmanager
def at(place: object) -> Iterator[None]:
    """Say which file, row or checkpoint an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error

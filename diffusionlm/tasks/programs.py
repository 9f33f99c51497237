"""HumanEval, and running a generated program in a process of its own.

The limits stop runaway programs. They are no defence against a hostile one, which can do whatever the user can.
"""

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import loky

from diffusionlm.errors import InputError
from diffusionlm.tasks.base import Problem, Task

_PASSED = 117  # a program that leaves early, even with 0, has not passed its tests
_LARGEST_FILE = 2**26
_RUNNER = f"""
import os, resource, signal, sys
seconds, memory = map(int, sys.argv[1:])
for limit, value in ("AS", memory), ("FSIZE", {_LARGEST_FILE}), ("CORE", 0):
    resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (value, value))
signal.alarm(seconds + 1)  # in case the parent is killed
leave = os._exit
exec(compile(sys.stdin.buffer.read(), "program", "exec"), {{"__name__": "program"}})
leave({_PASSED})
"""
_FENCED = re.compile(r"```[\w+-]*[ \t]*\n(.*?)(?:```|\Z)", re.DOTALL)
_STOP = ("\nclass", "\ndef", "\n#", "\nif", "\nprint")


@dataclass(frozen=True)
class Sandbox:
    seconds: float
    megabytes: int

    def __post_init__(self) -> None:
        if not self.passes("pass"):
            raise InputError(f"Python does not start here within {self.seconds:g} s and {self.megabytes} MB")

    def passes(self, program: str) -> bool:
        """Whether it runs to its end, in an empty folder and with none of the user's environment variables."""
        command = [sys.executable, "-I", "-c", _RUNNER, str(math.ceil(self.seconds)), str(self.megabytes << 20)]
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                env={"HOME": folder, "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            ) as process,
        ):
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(program.encode(errors="replace"), self.seconds)
                return process.returncode == _PASSED
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # and whatever it has started


def side_by_side(check: Callable[[Any], bool], items: Iterable[Any]) -> list[bool]:
    """One program to a core, counting a container's quota, since the limit on time is by the clock."""
    with ThreadPoolExecutor(loky.cpu_count()) as pool:
        return list(pool.map(check, items))


def human_eval(sandbox: Sandbox) -> Task:
    """The prompt, stop strings and length are those of lm-evaluation-harness."""

    def passes(problem: Problem, code: str) -> bool:
        row = problem.row
        # A whole function replaces the prompt's, whose body is only its docstring.
        return sandbox.passes(f"{row['prompt']}{code}\n{row['test']}\ncheck({row['entry_point']})\n")

    return Task(_code, passes, lambda problem: None, _pose, ("entry_point",), _STOP, new_tokens=1024, runs_code=True)


def _code(text: str) -> str | None:
    """The first fenced block that defines something, or else the first; or the text, up to a closing fence."""
    text = text.split("</think>", 1)[-1]
    if re.match(r"\n*(  |\t)", text) and text.partition("```")[0].strip():  # the function's body
        return text.partition("```")[0]
    blocks = _FENCED.findall(text)
    return next((block for block in blocks if "def " in block), blocks[0] if blocks else text) or None


def _pose(row: dict[str, Any]) -> list[dict[str, Any]]:
    if missing := [name for name in ("prompt", "test", "entry_point") if not isinstance(row.get(name), str)]:
        raise InputError(f"it has no {' or '.join(missing)}")
    return [row | {"answer": row.get("canonical_solution")}]

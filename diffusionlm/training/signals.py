"""Putting off SIGTERM and Ctrl-C until a run has been saved."""

import os
import signal
import threading
from types import FrameType
from typing import NoReturn


class Signals:
    """Alone, a process leaves at a second Ctrl-C. A launcher's workers may get one signal twice, so they do not."""

    def __init__(self, alone: bool) -> None:
        self.alone, self.received = alone, 0

    def __enter__(self) -> "Signals":
        caught = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._earlier = {number: signal.signal(number, self._note) for number in caught}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def leave(self) -> NoReturn:
        raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.alone and self.received == number == signal.SIGINT:
            self.leave()
        self.received = number
        if self.alone:  # not through logging, which the signal may have interrupted
            os.write(2, b"Saving after this update. Ctrl-C again leaves without that\n")

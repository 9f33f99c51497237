"""The processes that a study's runs take place in."""

import os
import threading
import time
from concurrent.futures import Executor

import loky
import torch

from diffusionlm_kernels.hardware import keep_freed_memory


def workers(count: int) -> Executor:
    """Unlike the standard library's, loky's do not run the user's script again."""
    patient = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e12"}  # it takes the memory that training keeps for a leak
    return loky.ProcessPoolExecutor(count, initializer=_start, initargs=(os.getpid(),), env=patient)


def _start(parent: int) -> None:
    """One thread, so that a result does not depend on the number of cores; and never outlive the study."""

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    torch.set_num_threads(1)
    keep_freed_memory()

"""Which worker and rank this process is."""

import multiprocessing
import os

from ..backends import imported_torch

MAIN_PROCESS = -1


def is_main_process() -> bool:
    return multiprocessing.current_process().name == "MainProcess"


def worker_id() -> int | None:
    """A DataLoader worker's id, `MAIN_PROCESS`, or `None` in any other child process."""
    if is_main_process():
        return MAIN_PROCESS
    torch = imported_torch()
    return None if torch is None else torch.worker_id()


def process_rank() -> int | None:
    torch = imported_torch()
    rank = None if torch is None else torch.rank()
    stated = os.environ.get("RANK", "")
    return int(stated) if rank is None and stated.isdecimal() else rank

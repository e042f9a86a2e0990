"""Which worker and rank this process is, and the seed of its stream."""

import multiprocessing
import os

from ..backends import imported_torch
from .murmur import INTEGERS, derive_key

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


def stream_seed(seed: int, epoch: int, worker: int | None, rank: int) -> int:
    if worker is None:
        raise ValueError(
            f"A seeded collator is running in the child process {multiprocessing.current_process().name!r}, which is "
            "not a PyTorch DataLoader worker. Without worker information, all such processes draw the same masks. "
            'Pass rng="example", which works in any process, or use a DataLoader, or leave seed out.'
        )
    if epoch == 0:  # Epoch 0 keeps the seeds that existing runs have.
        return seed if worker == MAIN_PROCESS else seed + worker
    low, high = derive_key(INTEGERS, int(seed), epoch, max(worker, 0), rank)
    return int(high >> 1 << 32 | low)

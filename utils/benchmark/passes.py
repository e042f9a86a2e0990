"""The time and the peak memory of forward and backward passes, on a CUDA device if there is one."""

import contextlib
import dataclasses
import importlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import collatekit
from collatekit.backends import Array

Batches = list[dict[str, Any]]


@dataclasses.dataclass
class Pass:
    """One pass over some batches."""

    model: Any
    batches: Batches
    unpads: bool = False

    def __post_init__(self) -> None:
        device = self.model.device
        self.batches = [
            {name: value.to(device) if hasattr(value, "to") else value for name, value in batch.items()}
            for batch in self.batches
        ]

    @contextlib.contextmanager
    def ready(self) -> Iterator[Callable[[], None]]:
        """The trial of `unpad` runs once in a whole training, so it is not timed."""
        with collatekit.unpad(self.model) if self.unpads else contextlib.nullcontext():
            self._run([{"input_ids": self.batches[0]["input_ids"][:1, :8]}], backward=False)
            yield lambda: self._run(self.batches)

    def _run(self, batches: Batches, backward: bool = True) -> None:
        for batch in batches:
            output = self.model(**batch | {"use_cache": False})
            if backward:
                output.loss.backward()
                self.model.zero_grad()


def _torch() -> Any:
    return importlib.import_module("torch")


def on_gpu() -> bool:
    return bool(_torch().cuda.is_available())


def _now() -> float:
    if not on_gpu():
        return time.process_time()
    _torch().cuda.synchronize()
    return time.perf_counter()


def seconds(works: Sequence[Pass], rounds: int = 3) -> Array:
    """The best round of each. They take turns, since the speed of a machine changes."""

    def once(work: Pass) -> float:
        with work.ready() as run:
            start = _now()
            run()
            return _now() - start

    return np.asarray(np.min([[once(work) for work in works] for _ in range(rounds)], 0))


def peak_bytes(work: Pass) -> int:
    """The most that the tensors of a step hold at one time, beyond the weights and the batches."""
    torch = _torch()
    if on_gpu():
        with work.ready() as run:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run()
        return int(torch.cuda.max_memory_allocated() - before)
    largest = max(work.batches, key=lambda batch: batch["input_ids"].numel())
    with (
        dataclasses.replace(work, batches=[largest]).ready() as run,
        torch.profiler.profile(profile_memory=True) as seen,
    ):
        run()
    events = (event for event in seen.profiler.kineto_results.events() if event.name() == "[memory]")
    return int(max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda at: at.start_ns()))))

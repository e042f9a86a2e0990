"""The time and the peak memory of forward and backward passes, on a CUDA device if there is one."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from collatekit.backends import Array

Batches = list[dict[str, Any]]
Setting = Callable[[Any], contextlib.AbstractContextManager[object]]  # changes a model for a while, as `unpad` does


@dataclasses.dataclass
class Pass:
    """One pass over some batches."""

    model: Any
    batches: Batches
    setting: Setting = contextlib.nullcontext

    def __post_init__(self) -> None:
        device = self.model.device
        self.batches = [
            {name: value.to(device) if hasattr(value, "to") else value for name, value in batch.items()}
            for batch in self.batches
        ]

    @contextlib.contextmanager
    def ready(self) -> Iterator[Callable[[], None]]:
        """What runs once in a whole training is not timed: the trial of `unpad`, and a GPU's choice of kernels."""
        with self.setting(self.model):
            self._run(self.batches if on_gpu() else [_beginning(self.batches[0])])
            yield lambda: self._run(self.batches)

    def _run(self, batches: Batches) -> None:
        for batch in batches:
            self.model(**batch | {"use_cache": False}).loss.backward()
            self.model.zero_grad()

    def losses(self) -> list[float]:
        """The loss of each batch, without dropout."""
        with self.setting(self.model), torch.no_grad():
            losses = [float(self.model.eval()(**batch | {"use_cache": False}).loss) for batch in self.batches]
        self.model.train()
        return losses


def _beginning(batch: dict[str, Any]) -> dict[str, Any]:
    """A CPU needs no warming up, so a cheap batch will do."""
    if "cu_seq_lens_q" in batch:
        return batch
    return {name: value[:, :128] if np.ndim(value) == 2 else value for name, value in batch.items()}


def on_gpu() -> bool:
    return bool(torch.cuda.is_available())


def _now() -> float:
    if not on_gpu():
        return time.process_time()
    torch.cuda.synchronize()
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

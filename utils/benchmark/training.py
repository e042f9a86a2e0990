"""Training steps on a CPU: `unpad` beside padded batches, beside the best without it, and beside the floor."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

import collatekit

from . import counts
from .passes import Pass, peak_bytes, seconds
from .training_data import Draw, Example, Kind, padded
from .training_figures import Comparison, Cost


def _small_llama(is_shrunk: bool) -> Any:
    """Its head has a fifth of the weights that tokens are multiplied by."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1 if is_shrunk else 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, num_attention_heads=4, **sizes))


def _pretrained(is_shrunk: bool) -> Any:
    options = {"num_hidden_layers": 1} if is_shrunk else {}
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", **options)


class Job(NamedTuple):
    title: str
    kind: Kind
    batches: int
    build: Callable[[bool], Any] = _small_llama
    shrink: int = 2  # The lengths are divided by this.


_JOBS = [
    Job("Chats", Draw.chats, 6),
    Job("Preference pairs", Draw.pairs, 6),
    Job("8 completions of one prompt", Draw.completions, 1),
    Job("An agent trace", Draw.agent_trace, 1, shrink=4),
    Job("Short chats", Draw.short_rows, 6),
    Job("Short chats, on SmolLM2-135M", Draw.short_rows, 1, _pretrained),
    Job("Rows without padding", Draw.full_rows, 1),
]


class _RepeatedPass(Pass):
    """Its model stays as it is between rounds, so it is not warmed up for each."""

    @contextlib.contextmanager
    def ready(self) -> Iterator[Callable[[], None]]:
        yield lambda: self._run(self.batches)


def _alone(example: Example) -> dict[str, Any]:
    """One example without padding, with the head only on its answer."""
    labels = [-100, *example.answer]
    return {"input_ids": torch.tensor([example.ids]), "labels": torch.tensor([labels]), "logits_to_keep": len(labels)}


def _loss_and_matrix_work(work: Pass) -> tuple[float, int]:
    """The loss is summed over all scored tokens."""
    total = 0.0
    with counts.Counter() as counter:
        for batch in work.batches:
            loss = work.model(**batch, use_cache=False).loss
            loss.backward()
            total += loss.item() * int((batch["labels"] != -100).sum())
    work.model.zero_grad()
    return total, counter.counts["flops"]


def _compare(job: Job, is_shrunk: bool) -> Comparison:
    model, draw = job.build(is_shrunk).train(), Draw(shrink=32 if is_shrunk else job.shrink)
    batches = [job.kind(draw) for _ in range(1 if is_shrunk else job.batches)]
    unpadded = copy.deepcopy(model)
    collatekit.unpad(unpadded)
    unpadded(**padded(batches[0]), use_cache=False).loss.backward()  # The trial runs once in a whole training.
    unpadded.zero_grad()
    ways = [
        _RepeatedPass(model, list(map(padded, batches))),
        _RepeatedPass(model, [_alone(example) for batch in batches for example in batch]),
        _RepeatedPass(unpadded, list(map(padded, batches))),
    ]
    losses, flops = zip(*map(_loss_and_matrix_work, ways), strict=True)
    if not math.isclose(min(losses), max(losses), rel_tol=1e-5):
        raise SystemExit(f"{job.title}: the losses differ, so the times mean nothing. {losses}")
    times = seconds(ways, rounds=1 if is_shrunk else 2)
    floor = sum(counts.floor(model, batch) for batch in batches)
    plain, alone, ours = (
        Cost(float(time), peak_bytes(way), work / floor) for way, time, work in zip(ways, times, flops, strict=True)
    )
    return Comparison(job.title, padded=plain, best=min(plain, alone), unpadded=ours)


def measure(is_shrunk: bool) -> list[Comparison]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return [_compare(job, is_shrunk) for job in _JOBS]

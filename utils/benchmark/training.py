"""Training steps on a CPU: `unpad` beside padded batches, beside the best without it, and beside the floor."""

import math
from typing import Any

import torch
import transformers

import collatekit

from . import counts
from .passes import Pass, seconds
from .tables import table
from .training_data import Draw, Example, Kind, padded

_SHRINK = 2
# Each kind of work, with its number of batches.
WORKS: dict[str, tuple[Kind, int]] = {
    "Chats": (Draw.chats, 6),
    "Pairs": (Draw.pairs, 6),
    "Completions": (Draw.completions, 1),
    "Agent trace": (Draw.agent_trace, 1),
    "Short rows": (Draw.short_rows, 6),
    "No padding": (Draw.full_rows, 1),
}


def _build() -> Any:
    """A Llama whose head has a fifth of the weights that tokens are multiplied by."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 2048}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, **sizes)).train()


def _alone(example: Example) -> dict[str, Any]:
    """The best on a CPU without us: no padding, and the head only on the answer."""
    labels = [-100, *example.answer]
    return {"input_ids": torch.tensor([example.ids]), "labels": torch.tensor([labels]), "logits_to_keep": len(labels)}


def _summed_loss(work: Pass) -> float:
    targets = [int((batch["labels"] != -100).sum()) for batch in work.batches]
    return sum(loss * count for loss, count in zip(work.losses(), targets, strict=True))


def _column(model: Any, kind: Kind, count: int) -> list[str]:
    draw = Draw(_SHRINK)
    batches = [kind(draw) for _ in range(count)]
    ours = Pass(model, list(map(padded, batches)), collatekit.unpad)
    plain = Pass(model, ours.batches)
    alone = Pass(model, [_alone(example) for batch in batches for example in batch])
    if not math.isclose(_summed_loss(ours), _summed_loss(alone), rel_tol=1e-5):
        raise SystemExit(f"{kind.__name__}: the losses differ, so the times mean nothing.")
    our_time, plain_time, time_alone = seconds([ours, plain, alone])
    floor = sum(counts.floor(counts.build(), batch) for batch in batches)
    work = [sum(counts.count_step(batch, unpads)["flops"] for batch in batches) / floor for unpads in (False, True)]
    return [f"{ratio:.2f}" for ratio in (plain_time / our_time, min(plain_time, time_alone) / our_time, *work)]


def report() -> str:
    model = _build()
    titles = [
        "A small Llama on a CPU, against padded",
        "The same, against the best",
        "Work over the floor, padded",
        "The same, with `unpad`",
    ]
    columns = [_column(model, kind, count) for kind, count in WORKS.values()]
    return table(["Times as fast with `unpad`", *WORKS], list(zip(titles, *columns, strict=True)))

"""Packing on one model, against each example alone: the logits, the loss and the gradients in training mode."""

import importlib
import random
import types
from typing import Any

# The window is longer than the trial's rows, and some examples are longer than the window.
WINDOW = 20
LENGTHS = [WINDOW + 7, 2, 11, 5, WINDOW + 3]
TOLERANCE = 2e-4
Rows = list[dict[str, list[int]]]


def judge(kind: str, model: Any) -> tuple[str, str]:
    """The outcome, and the form or the reason."""
    torch, collatekit = importlib.import_module("torch"), importlib.import_module("collatekit")
    tokenizer = types.SimpleNamespace(pad_token_id=0, all_special_ids=range(10))
    objective = type("Objective", (collatekit.Collator,), {"predicts_next": kind == "causal"})

    before = {key: value.clone() for key, value in model.train().state_dict().items()}
    collator = objective(tokenizer, model=model, pad_to_multiple_of=7)
    after = model.state_dict()
    if before.keys() != after.keys() or not all(map(torch.equal, before.values(), after.values())):
        return "wrong", "the trial changed the model"
    if collator.attention == "refused":
        refusal = collator.attention.facts.refusal
        return "not built" if "cannot run" in refusal else "refused", refusal.partition(": ")[2][:90]

    draw, longest = random.Random(0), collator.attention.facts.longest
    lengths = [min(length, longest or length) for length in LENGTHS]
    rows = [{"input_ids": (ids := [draw.randrange(10, 100) for _ in range(n)]), "labels": ids} for n in lengths]
    shift = int(bool(collator.attention.facts.shifts_labels))
    singles = [{name: torch.tensor([values]) for name, values in row.items()} for row in rows]
    try:
        alone = _results(model, singles, [[length] for length in lengths], shift)
    except Exception as error:
        return "not built", f"it does not train: {error!s:.100}"
    packed = [_joined(rows[:3]), _joined(rows[3:])]
    for given in (packed, rows):
        collator.padding_free = given is rows
        try:
            batch = collator(given)
        except ValueError as error:
            return "limited", f"{error!s:.110}"
        real = [sum(lengths)] if len(batch["input_ids"]) == 1 else [len(row["input_ids"]) for row in packed]
        try:
            found = _results(model, [batch], [real], shift)
        except Exception as error:
            return "raises", f"{collator.attention}: {error!s:.150}"
        for name, expected in alone.items():
            if not (distance := _distance(found[name], expected)) < TOLERANCE:
                again = _results(model, singles, [[length] for length in lengths], shift)[name]
                if _distance(again, expected) > TOLERANCE / 10:
                    return "not built", "it draws random numbers in training mode"
                return "wrong", f"{collator.attention}: {name} off by {distance:.1e}"
    return "limited" if longest else "exact", str(collator.attention)


def _joined(rows: Rows) -> dict[str, list[int]]:
    columns = {name: [token for row in rows for token in row[name]] for name in rows[0]}
    return columns | {"seq_lengths": [len(row["input_ids"]) for row in rows]}


def _results(model: Any, batches: list[Any], lengths: list[list[int]], shift: int) -> dict[str, Any]:
    """The loss is the sum over all targets, by the model's own loss."""
    torch = importlib.import_module("torch")
    model.zero_grad()
    logits, loss = [], 0
    for batch, real in zip(batches, lengths, strict=True):
        output = model(**batch)
        logits += [row[:length].detach() for row, length in zip(output.logits, real, strict=True)]
        loss = loss + output.loss * (batch["labels"][:, shift:] != -100).sum()
    torch.autograd.backward(loss)
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    return {
        "logits": torch.cat(logits),
        "loss": torch.detach(loss),
        "gradients": torch.cat([g.flatten() for g in gradients]),
    }


def _distance(found: Any, expected: Any) -> float:
    return float((found - expected).norm() / expected.norm())

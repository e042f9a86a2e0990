"""`python -m utils.sweep [MODEL_TYPE ...]` fails if a packed batch is silently wrong, or a trial changes a model."""

import collections
import importlib
import random
import sys
import types
import warnings
from typing import Any

from .tiny import WINDOW, architectures, tiny_model

TARGET = 125
LENGTHS = [3 * WINDOW + 1, 1, 2 * WINDOW + 3, 5, 4 * WINDOW]
TOLERANCE = 1e-4


def judge(kind: str, name: str) -> tuple[str, str]:
    """The outcome, and the form or the reason."""
    torch, collatekit = importlib.import_module("torch"), importlib.import_module("collatekit")
    draw = random.Random(0)
    rows = [[draw.randrange(10, 100) for _ in range(length)] for length in LENGTHS]
    try:
        model = tiny_model(kind, name)
        before = {key: value.clone() for key, value in model.state_dict().items()}
        tokenizer = types.SimpleNamespace(pad_token_id=0, all_special_ids=range(10))
        collator = collatekit.Collator(tokenizer, model=model, pad_to_multiple_of=7)
        after = model.state_dict()
        if before.keys() != after.keys() or not all(map(torch.equal, before.values(), after.values())):
            return "wrong", "the trial changed the model"
        with torch.no_grad():
            alone = torch.cat([model(input_ids=torch.tensor([row])).logits[0] for row in rows])
    except Exception as error:
        return "not built", f"{type(error).__name__}: {' '.join(str(error).split()):.150}"
    if collator.attention == "refused":
        return "refused", ""
    packed = [
        {"input_ids": [token for row in group for token in row], "seq_lengths": list(map(len, group))}
        for group in (rows[:3], rows[3:])
    ]
    for given in (packed, rows):
        collator.padding_free = given is rows
        try:
            batch = collator(given)
        except ValueError:
            return "refused", "rows this wide"
        try:
            with torch.no_grad():
                distance = _error(model(**batch).logits, alone, packed if len(batch["input_ids"]) > 1 else None)
        except Exception as raised:
            return "raises", f"{collator.attention}: {raised!s:.150}"
        if not distance < TOLERANCE:
            return "wrong", f"{collator.attention}: off by {distance:.1e}"
    return "exact", str(collator.attention)


def _error(logits: Any, alone: Any, packed: list[dict[str, Any]] | None) -> float:
    lengths = [len(alone)] if packed is None else [len(row["input_ids"]) for row in packed]
    found = importlib.import_module("torch").cat([row[:length] for row, length in zip(logits, lengths, strict=True)])
    return float((found - alone).abs().max() / alone.abs().max())


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    importlib.import_module("transformers").logging.set_verbosity(50)
    outcomes: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
    for kind, name in architectures():
        if not names or name in names:
            outcome, detail = judge(kind, name)
            outcomes[outcome].append((name, detail))
            print(f"{outcome:<10}{kind:<8}{name:<32}{detail}", flush=True)
    print({outcome: len(found) for outcome, found in outcomes.items()})
    print("Forms:", dict(collections.Counter(form for _, form in outcomes["exact"])))
    print("Refused:", ", ".join(sorted({name for name, _ in outcomes["refused"]})))
    if outcomes["wrong"] or (not names and len(outcomes["exact"]) < TARGET):
        raise SystemExit(f"The target is none silently wrong, and at least {TARGET} exact.")


if __name__ == "__main__":
    main(sys.argv[1:])

"""`python -m utils.sweep.unpadding [MODEL_TYPE ...]` fails if `unpad` changes a loss or a gradient of some model."""

import collections
import contextlib
import importlib
import random
import sys
import unittest.mock
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from utils.releases import CURRENT

from .tiny import architectures, tiny_model

# The first three examples begin with the same tokens. Packed, the examples fill two rows of 84.
_LENGTHS, _PREFIX = (51, 33, 30, 1, 9, 44), 20
TOLERANCE = 2e-4
LEAST_SHARE = 0.9
WHOLE_HEAD = "its head computes all cells"

Batch = Mapping[str, Any]


def judge_unpadding(model: Any) -> tuple[str, str]:
    """The outcome and its details. The outcome is the model's mode, or else "wrong", "raises" or "does not run".

    The model is tried in training mode, so it must have no dropout.
    """
    collatekit = importlib.import_module("collatekit")
    model.train()
    examples = _examples()
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    batches = {side: _padded(examples, pad_id, side) for side in ("right", "left")}
    try:
        expected = {side: _results(model, [batch]) for side, batch in batches.items()}
        if _distance(_results(model, [batches["right"]]), expected["right"]) > TOLERANCE:
            return "does not run", "two plain calls differ"
        expected["packed"] = _results(model, [_padded([example], pad_id, "right") for example in examples])
    except Exception as error:
        return "does not run", f"{type(error).__name__}: {' '.join(str(error).split()):.150}"
    labelled = _with_labels(batches["right"])
    with contextlib.suppress(Exception):  # It has no loss of its own.
        expected["labels"] = _step(model, labelled)[0]
    if importlib.import_module("collatekit.models").runner_for(model).takes("position_ids"):
        batches["packed"] = _packed(examples, _first_position(model, examples[-1]))

    notes = []
    with collatekit.unpad(model) as handle, warnings.catch_warnings(record=True, action="always") as caught:
        for name, batch in batches.items():
            given, computed = handle.tokens_given, handle.tokens_computed
            try:
                distance = _distance(_results(model, [batch]), expected[name])
            except Exception as error:
                if name == "packed" and handle.mode == "unchanged" and "These rows are packed" in str(error):
                    continue
                return "raises", f"{handle.mode}, {name}: {type(error).__name__}: {error!s:.150}"
            if not distance < TOLERANCE:
                return "wrong", f"{handle.mode}, {name}: off by {distance:.1e}"
            if name != "packed" and handle.tokens_computed - computed == handle.tokens_given - given:
                notes.append(f"runs plain for padding on the {name}")
        for logits in (2**26, 2000) if "labels" in expected else ():
            try:
                with unittest.mock.patch("collatekit.unpadding.scored_head._MOST_LOGITS", logits):
                    found, is_scored = _step(model, labelled)
            except Exception as error:
                return "raises", f"{handle.mode}, labels: {type(error).__name__}: {error!s:.150}"
            if not (distance := _distance(found, expected["labels"])) < TOLERANCE:
                return "wrong", f"{handle.mode}, labels: off by {distance:.1e}"
        if "labels" not in expected or not is_scored:
            notes.append(WHOLE_HEAD + repr(handle).partition("all logits")[2].removesuffix(".>"))
    if handle.mode == "unchanged":
        reasons = (str(warning.message).partition("because ")[2] for warning in caught)
        return "unchanged", next(filter(None, reasons), "").partition(". To compute")[0]
    return str(handle.mode), "; ".join(notes)


def _examples() -> list[list[int]]:
    draw = random.Random(0)
    examples = [[draw.randrange(10, 100) for _ in range(length)] for length in _LENGTHS]
    return [examples[0][:_PREFIX] + example[_PREFIX:] for example in examples[:3]] + examples[3:]


def _padded(examples: Sequence[list[int]], pad_id: int, side: str) -> Batch:
    torch = importlib.import_module("torch")
    pad: Callable[..., Any] = torch.nn.utils.rnn.pad_sequence
    ids = [torch.tensor(example) for example in examples]
    return {
        "input_ids": pad(ids, True, pad_id, side),
        "attention_mask": pad([torch.ones_like(row) for row in ids], True, 0, side),
    }


def _with_labels(batch: Batch) -> Batch:
    """Two of three tokens are scored."""
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    labels[:, ::3] = -100
    return {**batch, "labels": labels}


def _step(model: Any, batch: Batch) -> tuple[list[Any], bool]:
    """The model's own loss with its gradient, and whether the logits are of the kind that is computed on first use."""
    output = model(**batch)
    return [output.loss.detach(), _gradient(model, output.loss)], type(output.logits) is not type(output.loss)


def _gradient(model: Any, loss: Any) -> Any:
    torch = importlib.import_module("torch")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, weights, materialize_grads=True)])


def _first_position(model: Any, example: list[int]) -> int:
    """Where the model starts to count when it is given no positions."""
    torch = importlib.import_module("torch")
    ids = torch.tensor([example])
    for start in range(4):
        with contextlib.suppress(Exception), torch.no_grad():
            found = model(input_ids=ids, position_ids=torch.arange(len(example))[None] + start).logits
            if torch.equal(found, model(input_ids=ids).logits):
                return start
    return 0


def _packed(examples: Sequence[list[int]], first_position: int) -> Batch:
    torch = importlib.import_module("torch")
    positions = [first_position + place for example in examples for place in range(len(example))]
    ids = [token for example in examples for token in example]
    return {"input_ids": torch.tensor(ids).view(2, -1), "position_ids": torch.tensor(positions).view(2, -1)}


def _results(model: Any, batches: Sequence[Batch]) -> list[Any]:
    """The logits at real tokens, a loss over them, and the gradient of all weights."""
    torch = importlib.import_module("torch")

    def real_logits() -> Iterator[Any]:
        for batch in batches:
            logits = model(**batch).logits
            yield logits[batch["attention_mask"] == 1] if "attention_mask" in batch else logits.flatten(0, 1)

    logits = torch.cat(list(real_logits()))
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1])
    return [logits.detach(), loss.detach(), _gradient(model, loss)]


def _distance(found: Sequence[Any], expected: Sequence[Any]) -> float:
    pairs = zip(found, expected, strict=True)
    return max(float(((ours - theirs).norm() / theirs.norm()).nan_to_num(1.0)) for ours, theirs in pairs)


def main(names: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity(50)
    outcomes, scored_heads = [], 0
    for kind, name in architectures():
        if names and name not in names:
            continue
        try:
            model = tiny_model(kind, name)
        except Exception as error:
            outcome, detail = "does not run", f"{type(error).__name__}: {' '.join(str(error).split()):.150}"
        else:
            outcome, detail = judge_unpadding(model)
        outcomes.append(outcome)
        scored_heads += outcome in ("shared", "packed", "grouped") and WHOLE_HEAD not in detail
        print(f"{outcome:<14}{kind:<8}{name:<32}{detail}", flush=True)
    counts = collections.Counter(outcomes)
    tried = len(outcomes) - counts["does not run"]
    share = sum(counts[mode] for mode in ("shared", "packed", "grouped")) / max(tried, 1)
    print(f"unpad: {dict(counts)}. {share:.0%} of {tried} architectures are in a mode other than 'unchanged'.")
    print(f"The head runs only on scored tokens in {scored_heads} of those.")
    if {"wrong", "raises"} & set(outcomes):
        raise SystemExit("Some architectures are wrong or raise under unpad.")
    if share < LEAST_SHARE and not names and transformers.__version__ == CURRENT:
        raise SystemExit(f"At least {LEAST_SHARE:.0%} of this release's architectures have to be unpadded.")


if __name__ == "__main__":
    main(sys.argv[1:])

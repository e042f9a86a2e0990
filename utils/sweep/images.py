"""`python -m utils.sweep.images [MODEL_TYPE ...]` fails if `unpad` or packing changes a result of a model with images.

Most image processors need torchvision, so `make sweep` runs this on the release of torch that has it.
"""

import collections
import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .tiny_images import EVERY, Batch, Inputs, architectures, tiny_image_model
from .unpadding import TOLERANCE


def judge_images(model: Any) -> tuple[str, str]:
    """The outcome and its details. The outcome is the mode, or else "plain", "wrong", "raises" or "does not run"."""
    try:
        inputs = Inputs(model)
        batches = {side: inputs.padded(side=side) for side in ("right", "left")}
        expected = {name: _results(model, [batch]) for name, batch in batches.items()}
        alone = _results(model, [inputs.padded([example]) for example in EVERY])
        if _distance(_results(model, [batches["right"]]), expected["right"]) > TOLERANCE:
            return "does not run", "two plain calls differ"
        if _distance(_results(model, [inputs.padded(first_image=5)]), expected["right"]) < 10 * TOLERANCE:
            return "does not run", "its images change nothing"
        ids = batches["right"]["input_ids"]
        is_ignored = (batches["right"]["attention_mask"] == 0) | (ids >= 100) | (ids % 3 == 0)
        batches["labels"] = batches["right"] | {"labels": ids.masked_fill(is_ignored, -100)}
        expected["labels"] = _results(model, [batches["labels"]])
    except Exception as error:
        return "does not run", _summary(error)

    # HunYuan, for one, numbers the images through the whole batch. Packed rows then have to equal the padded batch.
    needs_batch = _distance(alone, expected["right"]) > TOLERANCE
    notes, mode = ["its plain batch differs from its examples alone"] * needs_batch, "plain"
    expected |= dict.fromkeys(("packed without unpad", "packed"), expected["right"] if needs_batch else alone)
    for case in ("packed without unpad", "right", "left", "labels", "packed"):
        handle = None if case == "packed without unpad" else importlib.import_module("collatekit").unpad(model)
        try:
            distance = _distance(_results(model, [batches.get(case) or inputs.packed()]), expected[case])
        except Exception as error:
            is_refusal = isinstance(error, ValueError) and "packed" in str(error)
            if case not in batches and (is_refusal or inputs.has_one_image_in_a_row):
                notes.append(f"refuses {case}")
                continue
            return "raises", f"{case}: {_summary(error)}"
        if not distance < TOLERANCE:
            return "wrong", f"{case}: off by {distance:.1e}"
        if handle is not None and case == "right":
            if handle.tokens_computed == handle.tokens_given:
                notes.append(repr(handle).partition("because ")[2].removesuffix(".>"))
            else:
                shares = handle.tokens_computed < batches[case]["attention_mask"].sum()
                mode = "packed" if handle.mode == "shared" and not shares else str(handle.mode)
    return mode, "; ".join(notes)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def _results(model: Any, batches: Sequence[Batch]) -> list[Any]:
    """The logits or the model's own loss, the gradient and, apart from that, the gradient outside the text model."""
    torch, outputs = importlib.import_module("torch"), [model(**batch) for batch in batches]
    if "labels" in batches[0]:
        found = loss = outputs[0].loss
    else:
        found = torch.cat([_real(output.logits, batch) for output, batch in zip(outputs, batches, strict=True)])
        loss = torch.nn.functional.cross_entropy(found, torch.arange(len(found)) % found.shape[1])
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    of_text = (any(word in name for word in ("language_", "text_", "lm_")) for name in weights)
    of_images = [one for one, is_of_text in zip(gradients, of_text, strict=True) if not is_of_text]
    return [found.detach(), *(torch.cat([one.flatten() for one in some]) for some in (gradients, of_images))]


def _real(logits: Any, batch: Batch) -> Any:
    """GIT puts the tokens of an image before those of the batch."""
    logits, mask = logits[:, -batch["input_ids"].shape[1] :], batch.get("attention_mask")
    return logits[mask == 1] if getattr(mask, "ndim", 0) == 2 else logits.flatten(0, 1)


def _distance(found: Sequence[Any], expected: Sequence[Any]) -> float:
    pairs = zip(found, expected, strict=True)
    return max(float(((one - other).norm() / other.norm().clamp(min=1e-30)).nan_to_num(1.0)) for one, other in pairs)


def main(names: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    importlib.import_module("transformers").logging.set_verbosity(50)
    outcomes = []
    for name in names or architectures():
        try:
            model = tiny_image_model(name)
        except Exception as error:
            outcome, detail = "does not run", _summary(error)
        else:
            outcome, detail = judge_images(model)
        outcomes.append(outcome)
        print(f"{outcome:<14}{name:<28}{detail}", flush=True)
    print(f"With images: {dict(collections.Counter(outcomes))}")
    if {"wrong", "raises"} & set(outcomes):
        raise SystemExit("Some architectures are wrong or raise with images.")


if __name__ == "__main__":
    main(sys.argv[1:])

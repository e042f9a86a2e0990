"""Watches the calls of torch's loss functions, which take many wrong inputs without an error."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..rows.conventions import IGNORED_LABEL

_DIFFERENCES = (torch.sub, Tensor.sub, Tensor.__sub__, functional.mse_loss, functional.l1_loss)
_SQUASHING = (torch.sigmoid, Tensor.sigmoid, functional.sigmoid, torch.softmax, Tensor.softmax, functional.softmax)
_RESHAPING = (torch.reshape, Tensor.reshape, Tensor.view)
_TAKING_LOGITS = (functional.cross_entropy, functional.binary_cross_entropy_with_logits)


class Misuse(NamedTuple):
    cause: str
    fix: str
    is_of_a_label: bool = False  # Otherwise it is a fault of the loss, and all rows have it.


class LossWatch(torch.overrides.TorchFunctionMode):
    def __init__(self, labels: object) -> None:
        super().__init__()
        self.misuse: Misuse | None = None
        self._labels = torch.as_tensor(labels).tolist() if len(getattr(labels, "shape", ())) == 1 else []
        self._cosines: object = None
        self._probabilities: object = None
        self._reshaped: object = None  # a tensor whose last two sizes were swapped, and not its values

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        if self.misuse is None and len(args) > 1 and torch.is_tensor(args[0]) and torch.is_tensor(args[1]):
            self.misuse = self._misuse_of_outputs(function, *args[:2]) or self._misuse_of_labels(function, *args[:2])
        result = function(*args, **kwargs or {})
        self._cosines = result if function is torch.cosine_similarity else self._cosines
        self._probabilities = result if function in _SQUASHING else self._probabilities
        if function in _RESHAPING and torch.is_tensor(result) and result.ndim == args[0].ndim == 3:
            is_swapped = result.shape[:0:-1] == args[0].shape[1:] != result.shape[1:] and 1 not in result.shape[1:]
            self._reshaped = result if is_swapped else self._reshaped
        return result

    def _misuse_of_outputs(self, function: object, outputs: Tensor, targets: Tensor) -> Misuse | None:
        if function in _TAKING_LOGITS and self._are_probabilities(outputs):
            return Misuse(
                "The loss gets probabilities, but it takes logits", "Remove the softmax or sigmoid before it."
            )
        if function is functional.cross_entropy and outputs is self._reshaped:
            return Misuse("A reshape has mixed the logits of different tokens", "Use transpose(1, 2) in its place.")
        if function is functional.nll_loss and (outputs > 0).any():
            return Misuse("nll_loss gets values that are no log-probabilities", "Pass the logits to cross_entropy.")
        if function is functional.cross_entropy and outputs.shape[1:2] == (1,):
            fix = "Raise num_labels. For in-batch negatives, raise the batch size: accumulated batches do not count."
            return Misuse("The loss chooses among one class, so it is always 0", fix)
        if function in _DIFFERENCES and len(self._labels) > 1:
            flat, column = sorted((outputs, targets), key=Tensor.dim)
            has_shapes = (flat.shape, column.shape) == ((len(self._labels),), (len(self._labels), 1))
            if has_shapes and flat.tolist() == self._labels != column.flatten().tolist():
                return Misuse("The loss compares each output with all rows' labels", "Call squeeze(-1) on the outputs.")
        return None

    def _are_probabilities(self, outputs: Tensor) -> bool:
        """They may have been sliced or reshaped since they were made."""
        made = self._probabilities
        if not torch.is_tensor(made) or not outputs.numel() or outputs.min() < 0:
            return False
        return bool(
            torch.isin(outputs.flatten()[:64].float(), made.flatten().float()).all() and outputs.max() > outputs.min()
        )

    def _misuse_of_labels(self, function: object, outputs: Tensor, targets: Tensor) -> Misuse | None:
        is_cosine = function is functional.mse_loss and outputs is self._cosines
        if is_cosine or function is functional.binary_cross_entropy_with_logits:
            lowest, kind = (-1, "cosine") if is_cosine else (0, "probability")
            if len(wrong := targets[((targets < lowest) & (targets != IGNORED_LABEL)) | (targets > 1)]):
                cause = f"The loss compares a {kind} with the label {wrong[0].item():g}"
                return Misuse(cause, "Scale the labels to the range from 0 to 1.", True)
        is_soft = function is functional.cross_entropy and targets.shape == outputs.shape and targets.ndim > 1
        if is_soft and (most := targets.sum(1).max().item()) > 1.1:
            cause = f"The loss takes a row's labels for probabilities of one choice, but they add up to {most:g}"
            return Misuse(cause, 'Divide them by their sum, or set problem_type="multi_label_classification".', True)
        return None

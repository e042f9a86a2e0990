"""Putting what the body has computed back into the cells of the batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import device
from .model_call import CACHES, ModelCall
from .plans import RunPlan
from .spread import joined

Shape = tuple[int, ...]
Make = Callable[[str, Sequence[Tensor]], Tensor]

_PADDING_WAS_READ = (
    "The loss depends on the hidden states at padding, which collatekit.unpad does not compute, so this step is wrong. "
    "Leave padding out of the loss, or call .remove() on the handle that unpad returned. To leave it out, give it the "
    "label -100 (after padding on the left, also the first token), or multiply by the attention mask."
)
_CHECKS_THAT_WAIT = 3


class PaddingGuard:
    """Makes a backward pass raise if the loss has read padding. Only the first checks wait for the device."""

    def __init__(self) -> None:
        self._checks = 0

    def watch(self, cells: Tensor, padding: Tensor) -> None:
        """`cells` has one row for each cell of the batch, and `padding` lists those that were not computed."""

        def check(gradient: Tensor | None) -> None:
            if gradient is not None:
                largest = gradient.detach().index_select(0, padding).flatten(1).abs_().amax(1)
                self._checks += 1
                # When float16 overflows, the gradient at padding is NaN, though nothing has read it.
                is_unread = ((largest == 0) | ~largest.isfinite()).all()
                device.require(is_unread, _PADDING_WAS_READ, may_wait=self._checks <= _CHECKS_THAT_WAIT)

        cells.register_hook(check)


class Restorer:
    """Turns the outputs of a plan's parts into the output that the plain call would give.

    Args:
        guard: Watches the gradient at padding.
        is_trained: Whether a backward pass may follow, even if only through the head.
    """

    def __init__(
        self, call: ModelCall, plan: RunPlan, guard: PaddingGuard | None = None, is_trained: bool = False
    ) -> None:
        self._call, self._plan, self._guard, self._is_trained = call, plan, guard, is_trained
        sources = np.full(call.size, plan.size)  # Padding reads one more row, after those that were computed.
        sources[call.cells.values] = plan.places
        padding = np.flatnonzero(~call.present)
        self._sources, self._padding = call.upload.add(sources), call.upload.add(padding) if len(padding) else None
        # A router's loss leaves out only what the attention mask hides, so it must not be shown the filler.
        hides_filler = call.filler is not None and "attention_mask" not in call.arguments
        self._tokens = call.upload.add(plan.places) if hides_filler else None

    def restore(self, body: nn.Module, outputs: Sequence[Any]) -> Any:
        return map_cells(body, outputs, [part.shape for part in self._plan.parts], self._call.shape, self._gather)

    def _gather(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        if self._tokens is not None and "router" in name and parts[0].ndim == 2:
            return joined(parts).index_select(0, self._tokens.on(parts[0].device))
        if self._padding is None:
            computed = joined(parts)
        else:
            computed = torch.cat([*parts, _blank_like(parts[0])])
            if "hidden_state" in name and self._is_trained and not computed.requires_grad:
                computed.requires_grad_()  # These layers are frozen, but what reads their padding may not be.
        cells = computed.index_select(0, self._sources.on(computed.device))
        if cells.grad_fn is not None:
            # Compiled layers look up the attentions of the plan in the backward pass.
            cells.grad_fn.metadata["plan"] = self._plan  # type: ignore[index]
            if self._guard is not None and self._padding is not None:
                self._guard.watch(cells, self._padding.on(cells.device))
        return cells


def _blank_like(cells: Tensor) -> Tensor:
    """What padding holds. It is no token's, and it is not zero, where a loss such as x² would have no gradient."""
    counting = torch.arange(1, math.prod(cells.shape[1:]) + 1, dtype=torch.float32, device=cells.device)
    return (3 * counting.sin_()).to(cells.dtype).view(1, *cells.shape[1:])


def map_cells(body: nn.Module, outputs: Sequence[Any], shapes: Sequence[Shape], shape: Shape, make: Make) -> Any:
    """An output of the body for a batch of this `shape`.

    For each tensor in the `outputs`, `make` gets its name and its values with one row for each cell. It returns the
    rows for the new cells.
    """
    first = outputs[0]
    names = [name for name in first if name != "pooler_output" and name not in CACHES]
    fields = {name: _field(name, [output[name] for output in outputs], shapes, shape, make) for name in names}
    if "pooler_output" in first:
        fields["pooler_output"] = _pooled(body, fields["last_hidden_state"])
    return output_of(type(first), fields)


def _field(name: str, values: Sequence[Any], shapes: Sequence[Shape], shape: Shape, make: Make) -> Any:
    if values[0] is None:
        return None
    if isinstance(values[0], (tuple, list)):
        return type(values[0])(_field(name, layer, shapes, shape, make) for layer in zip(*values, strict=True))
    pairs = list(zip(values, shapes, strict=True))
    if all(isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == own for value, own in pairs):
        return make(name, [value.flatten(0, 1) for value in values]).unflatten(0, shape)
    # Routers give their logits for the flattened batch.
    if "router" in name and all(value.ndim == 2 and len(value) == math.prod(own) for value, own in pairs):
        return make(name, values)
    raise TypeError(f"its output {name!r} does not have one entry for each token")


def _pooled(body: Any, hidden_states: Tensor) -> Any:
    if hasattr(body, "pooler_activation"):  # ALBERT's pooler is a bare linear layer.
        return body.pooler_activation(body.pooler(hidden_states[:, 0]))
    return body.pooler(hidden_states)


def output_of(kind: Any, fields: dict[str, object]) -> Any:
    """The class orders its own fields. Others, which transformers records through hooks, come after them."""
    output = kind(**{name: value for name, value in fields.items() if name in kind.__dataclass_fields__})
    for name, value in fields.items():
        output[name] = value
    return output

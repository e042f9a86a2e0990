"""Putting what the body has computed back into the cells of the batch."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .model_call import CACHES, Output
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


def _refuse_read_padding(padding: Tensor, checks: Iterator[int], gradient: Tensor | None) -> None:
    """The `gradient` has one row for each cell of the batch. Only the first checks wait for the device."""
    if gradient is None:
        return
    largest = gradient.detach().index_select(0, padding).flatten(1).abs_().amax(1)
    # When float16 overflows, the gradient at padding is NaN, though nothing has read it.
    is_unread = ((largest == 0) | ~largest.isfinite()).all()
    if next(checks) >= _CHECKS_THAT_WAIT and is_unread.device.type in ("cpu", "cuda"):
        torch._assert_async(is_unread, _PADDING_WAS_READ[:250])  # CUDA takes no longer message, and stops the process.
    elif not is_unread:
        raise RuntimeError(_PADDING_WAS_READ)


class Restorer:
    """Turns the outputs of a plan's parts into the output that the plain call would give.

    Args:
        checks: With this counter, a backward pass raises if the loss has read padding.
        is_trained: Whether a backward pass may follow, even if only through the head.
    """

    def __init__(self, plan: RunPlan, checks: Iterator[int] | None = None, is_trained: bool = False) -> None:
        self._plan, self._checks, self._is_trained, call = plan, checks, is_trained, plan.call
        sources = np.full(call.size, plan.size)  # Padding reads one more row, after those that were computed.
        sources[call.cells.values] = plan.places
        padding = np.flatnonzero(~call.present)
        self._sources, self._padding = call.upload.add(sources), call.upload.add(padding) if len(padding) else None
        # A router's loss leaves out only what the attention mask hides, so it must not be shown the filler.
        hides_filler = call.filler is not None and "attention_mask" not in call.arguments
        self._tokens = call.upload.add(plan.places) if hides_filler else None

    def restore(self) -> Output:
        plan = self._plan
        return map_cells(
            plan.call.module, plan.outputs, [part.shape for part in plan.parts], plan.call.shape, self._gather
        )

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
            cells.grad_fn.metadata["attentions"] = self._plan.attentions  # type: ignore[index]
            if self._checks is not None and self._padding is not None:
                cells.register_hook(
                    functools.partial(_refuse_read_padding, self._padding.on(cells.device), self._checks)
                )
        return cells


def _blank_like(cells: Tensor) -> Tensor:
    """What padding holds. It is no token's, and it is not zero, where a loss such as x² would have no gradient."""
    counting = torch.arange(1, math.prod(cells.shape[1:]) + 1, dtype=torch.float32, device=cells.device)
    return (3 * counting.sin_()).to(cells.dtype).view(1, *cells.shape[1:])


def map_cells(body: nn.Module, outputs: Sequence[Output], shapes: Sequence[Shape], shape: Shape, make: Make) -> Output:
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


def _pooled(body: Any, hidden_states: Tensor) -> object:
    if hasattr(body, "pooler_activation"):  # ALBERT's pooler is a bare linear layer.
        return body.pooler_activation(body.pooler(hidden_states[:, 0]))
    return body.pooler(hidden_states)


def output_of(kind: type[Output], fields: dict[str, object]) -> Output:
    """The class orders its own fields. Others, which transformers records through hooks, come after them."""
    output = kind(**{name: value for name, value in fields.items() if name in kind.__dataclass_fields__})
    for name, value in fields.items():
        output[name] = value
    return output

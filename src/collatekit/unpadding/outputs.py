"""Putting what the body has computed back into the cells of the batch."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from ..backends import Array, Tensor
from .call import CACHES, Call
from .patch import Module

_NO_CACHE = (
    "This call returned no cache, because collatekit.unpad took it for a training step. Pass use_cache=True to get one."
)
_PADDING_WAS_READ = (
    "The loss depends on the hidden states at padding, which collatekit.unpad does not compute, so this step is wrong. "
    "Leave padding out of the loss: give it the label -100 (after padding on the left, also the first token), or "
    "multiply by the attention mask. If the loss has to read padding, as in ColBERT's query expansion, call .remove() "
    "on the handle that unpad returned."
)


class Restorer:
    """Turns the outputs of one or more calls of the body into the output that the plain call would give.

    Args:
        call: The plain call.
        places: For each token of its examples, where it is among the cells of the calls that were made.
        shapes: The rows and the width of each of those calls.
        is_trained: Whether a backward pass may follow, even if only through the head.
    """

    def __init__(self, call: Call, places: Array, shapes: Sequence[tuple[int, ...]], is_trained: bool) -> None:
        self._call, self._shapes, self._is_trained = call, shapes, is_trained
        # Padding shows the states of real tokens. Zeros could hide a loss that reads them, since x² has no slope at 0.
        sources = np.resize(places, call.size)
        sources[call.cells.values] = places
        self._sources = torch.as_tensor(sources, device=call.device)
        self._padding = torch.as_tensor(np.flatnonzero(~call.present), device=call.device)

    def restore(self, body: Module, outputs: Sequence[Any]) -> Any:
        first = outputs[0]
        names = [name for name in first if name != "pooler_output" and name not in CACHES]
        fields = {name: self._field(name, [output[name] for output in outputs]) for name in names}
        if "pooler_output" in first:
            fields["pooler_output"] = _pooled(body, fields["last_hidden_state"])
        return _output_of(type(first), fields)

    def _field(self, name: str, values: Sequence[Any]) -> Any:
        if values[0] is None:
            return None
        if isinstance(values[0], (tuple, list)):
            return type(values[0])(self._field(name, layer) for layer in zip(*values, strict=True))
        pairs = list(zip(values, self._shapes, strict=True))
        if all(torch.is_tensor(value) and value.ndim > 2 and value.shape[:2] == shape for value, shape in pairs):
            parts = [value.flatten(0, 1) for value in values]
            if name == "last_hidden_state" and self._is_trained and not parts[0].requires_grad and len(self._padding):
                parts[0] = parts[0].detach().requires_grad_()  # The body is frozen, but the head may read padding.
            return self._gather(parts).unflatten(0, self._call.shape)
        # Routers give their logits for the flattened batch.
        if "router" in name and all(value.ndim == 2 and len(value) == np.prod(shape) for value, shape in pairs):
            return self._gather(values)
        raise TypeError(f"its output {name!r} does not have one entry for each token")

    def _gather(self, parts: Sequence[Tensor]) -> Tensor:
        computed = parts[0] if len(parts) == 1 else torch.cat(list(parts))
        cells = computed.index_select(0, self._sources.to(computed.device))
        if cells.requires_grad and len(padding := self._padding):
            cells.register_hook(lambda gradient: _refuse_gradient_at(padding, gradient))
        return cells


def _refuse_gradient_at(padding: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        # When float16 overflows, the gradient at padding is NaN, though nothing has read it.
        largest = gradient.detach().index_select(0, padding.to(gradient.device)).flatten(1).abs_().amax(1)
        if (largest.isfinite() & (largest != 0)).any():
            raise RuntimeError(_PADDING_WAS_READ)


def _pooled(body: Module, hidden_states: Tensor) -> Tensor:
    if hasattr(body, "pooler_activation"):  # ALBERT's pooler is a bare linear layer.
        return body.pooler_activation(body.pooler(hidden_states[:, 0]))
    return body.pooler(hidden_states)


def _output_of(kind: Any, fields: dict[str, object]) -> Any:
    """The class orders its own fields. Others, which transformers records through hooks, come after them."""
    output = kind(**{name: value for name, value in fields.items() if name in kind.__dataclass_fields__})
    for name, value in fields.items():
        output[name] = value
    return output


class MissingCache:
    """Takes the place of the cache that `config.use_cache` asks for, so that nobody decodes with `None`."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_CACHE)

    def __getitem__(self, layer: object) -> NoReturn:
        self.refuse()

    def __repr__(self) -> str:
        return f"<{_NO_CACHE}>"

    def refuse(self) -> NoReturn:
        raise ValueError(_NO_CACHE)


def with_missing_cache(output: Any) -> Any:
    names = [name for name in CACHES if name in output.__dataclass_fields__]
    return _output_of(type(output), dict(output) | dict.fromkeys(names[:1], MissingCache()))

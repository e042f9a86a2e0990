"""Whether the result of a module depends on what the body returns at padding.

A twin of the module runs twice on a stand-in body. The two runs differ only in the hidden states at padding.
"""

import copy
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array
from ..models.facts import has_language_head, pad_id_of
from ..models.twin import quiet_twin
from .body_call import BodyCall
from .callers import Caller
from .model_call import Output
from .patch import Patch, has_foreign_forward
from .stand_in import StandInBody, small_batch

# "by token" means that the result has an entry for each cell, and that only the entries of the padding change.
Reading = Literal["never", "by token", "always", "unknown"]

# A program that passes another text in each call would get a trial in each.
_MOST_TRIALS = 32


def how_padding_is_read(caller: Caller, call: BodyCall, sample: Output) -> Reading:
    """`sample` is the body's output for one token."""
    module, outer, args, kwargs = caller.patch.module, caller.call, caller.args, caller.kwargs
    inventory = caller.patch.inventory(call.module)
    # The twin would not run a hook. It would run a `forward` that somebody has assigned, which may count its calls.
    if inventory.unknown_hook() is not None or any(map(has_foreign_forward, (module, *inventory.modules))):
        return "unknown"
    is_small = has_language_head(module) and bool(outer.size) and not outer.unknown_arguments - call.media.keys()
    if is_small:  # The logits of the real batch would take long.
        question: Hashable = _outline(outer.options), outer.label_name, tuple(outer.for_the_head)
    else:
        question = _outline((args, kwargs)), _settings([module, *inventory.modules]), _kind_of_padding(call)
    key = "padding", question, inventory.setting(module), id(vars(module).get("forward")), tuple(sample)
    if key not in inventory.findings and len(inventory.findings) < _MOST_TRIALS:
        if is_small:
            args, kwargs = (), small_batch(outer)
        inventory.findings[key] = _try(module, call.patch, args, kwargs, sample)
    reading: Reading = inventory.findings.get(key, "unknown")
    return reading


def _outline(value: object) -> Hashable:
    """The arguments of a call, without their data."""
    if isinstance(value, Mapping):
        return tuple((name, _outline(item)) for name, item in value.items())
    if isinstance(value, (tuple, list)):
        return frozenset(map(_outline, value))
    return value if isinstance(value, bool) or (isinstance(value, str) and len(value) < 20) else str(type(value))


def _settings(modules: Sequence[nn.Module]) -> Hashable:
    """Attributes such as the mode of a pooling layer."""
    values = (value for module in modules for value in vars(module).values())
    return tuple(_outline(value) for value in values if isinstance(value, (bool, str, tuple)))


def _kind_of_padding(call: BodyCall) -> Hashable:
    """Heads pool the first cell of a row, the last one, or the last one whose id is not the pad id."""
    padding = ~call.present.reshape(call.shape)
    has_ids = "input_ids" in call.arguments
    has_pad_ids = has_ids and bool((call.array("input_ids")[~call.present] == pad_id_of(call.config)).all())
    return bool(padding[:, 0].any()), bool(padding[:, -1].any()), has_pad_ids


def _try(
    module: nn.Module, patch: Patch, args: Sequence[object], kwargs: Mapping[str, object], sample: Output
) -> Reading:
    with quiet_twin(module) as twin:
        body = StandInBody(twin.of(patch.module), patch, sample, (1, 1))

        def result(padding_seed: int) -> object:
            body.restart(padding_seed)
            return twin.module.forward(*_copied(args), **_copied(kwargs))

        try:
            first = result(1)
            reading = _compare(first, result(2), body.paddings)
            if reading == "always" and _compare(first, result(1), body.paddings) != "never":
                return "unknown"  # Its result is random.
        except Exception:  # A model may raise anything.
            return "unknown"
        return "never" if reading == "by token" and _marks_its_padding(first, body.paddings) else reading


def _copied(value: Any) -> Any:
    """sentence-transformers writes its results into its input."""
    if isinstance(value, MutableMapping):
        copied = copy.copy(value)
        copied.update({name: _copied(item) for name, item in value.items()})
        return copied
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return value.clone() if isinstance(value, Tensor) else value


def _leaves(value: object) -> Iterator[Tensor | str]:
    """It raises for a value that cannot be compared."""
    if isinstance(value, (Mapping, tuple, list)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif dataclasses.is_dataclass(value):
        yield from _leaves(vars(value))
    elif value is not None:
        yield value if isinstance(value, (Tensor, str)) else torch.as_tensor(value)


def _compare(first: object, second: object, paddings: Sequence[Array]) -> Reading:
    pairs = list(zip(_leaves(first), _leaves(second), strict=True))
    if not pairs or not any(padding.any() for padding in paddings):
        return "unknown"
    reading: Reading = "never"
    for one, other in pairs:
        if isinstance(one, str) or isinstance(other, str) or one.shape != other.shape:
            if not isinstance(one, str) or one != other:
                return "always"
        elif (differs := (one != other) & ~(one.isnan() & other.isnan())).any():
            if not any(_is_only_at(padding, differs) for padding in paddings):
                return "always"
            reading = "by token"
    return reading


def _is_only_at(padding: Array, differs: Tensor) -> bool:
    has_cells = differs.shape[:2] == padding.shape or differs.shape[:1] == (padding.size,)
    return has_cells and not differs.reshape(padding.size, -1).any(1).numpy(force=True)[~padding.reshape(-1)].any()


def _marks_its_padding(result: object, paddings: Sequence[Array]) -> bool:
    """sentence-transformers returns the states of all cells, but beside its pooled result and the attention mask.

    ColBERT has no pooled result, and its callers do read the states at padding.
    """
    if not isinstance(result, Mapping) or not isinstance(mask := result.get("attention_mask"), Tensor):
        return False
    floats = (value for value in result.values() if isinstance(value, Tensor) and value.is_floating_point())
    is_pooled = any(value.ndim < 3 and len(value) == len(mask) and value is not mask for value in floats)
    return is_pooled and any(np.array_equal(mask.numpy(force=True) == 0, padding) for padding in paddings)

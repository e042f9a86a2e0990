"""Running a twin of the body on short examples, in the middle of a real call."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends import Array
from ..models.facts import text_config
from ..models.runner import ModelRunner
from ..models.twin import Twin
from .block_mask import BlockMask
from .inventory import is_spread
from .model_call import ModelCall
from .patch import Patch
from .plans import without_cache


class Inputs(NamedTuple):
    """Which inputs a call has. A model may treat them differently, so each combination has its own trial."""

    tokens: str
    has_token_types: bool


class BodyRunner(ModelRunner):
    """Takes `input_ids`, and gives the body their embeddings instead if the real call has `inputs_embeds`."""

    def __init__(self, twin: Twin, patch: Patch, inputs: Inputs, options: Mapping[str, object]) -> None:
        super().__init__(twin.module)
        self._inputs, self._options, self._configs = inputs, options, twin.configs
        self.forward = functools.partial(twin.of(patch), **without_cache(patch.module, patch.plain))
        self.originals = dict(zip(twin.modules, twin.originals, strict=True))
        self.is_sharded = any(map(is_spread, twin.module.parameters()))

    def shorten_scaling_period(self, size: int) -> None:
        """Ministral 3 scales its queries once in each long period. Some releases count that by the place in the row."""
        rope = getattr(text_config(self.config), "rope_parameters", None) or {}
        if rope.get("llama_4_scaling_beta"):
            rope["original_max_position_embeddings"] = size

    def call_with(self, batch: Mapping[str, object]) -> ModelCall:
        arguments = self._moved(batch)
        if self._inputs.tokens == "inputs_embeds" and "input_ids" in arguments:
            arguments["inputs_embeds"] = self.embeddings(arguments.pop("input_ids"))
        return ModelCall({**arguments, **self._options})

    def plain(self, batch: Mapping[str, object]) -> Any:
        return self.forward(**self.call_with(batch).arguments)

    def _call(self, inputs: Mapping[str, object]) -> Any:
        return self.plain(inputs)

    def _moved(self, value: object) -> Any:
        return value if isinstance(value, BlockMask) else super()._moved(value)


def token_errors(found: Any, expected: Any, present: Array) -> Array:
    """The relative error of each real token and of each pooled row, in the output where it is largest."""
    if set(found) != set(expected):
        raise TypeError(f"its outputs {list(expected)} cannot all be moved")
    errors = []
    for name in expected:
        for ours, theirs in zip(*(_leaves(output[name]) for output in (found, expected)), strict=True):
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
                raise TypeError(f"its output {name!r} cannot be moved")
            if name == "pooler_output":
                errors.append(present * row_errors(ours, theirs, len(present))[:, None] * present[:, :1])
            else:
                errors.append(row_errors(ours, theirs, present.size).reshape(present.shape))
    return np.asarray(np.max(errors, 0)[present])


def row_errors(found: Any, expected: Any, rows: int) -> Array:
    found, expected = (torch.as_tensor(value).float().reshape(rows, -1) for value in (found, expected))
    errors: Array = ((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)).numpy(force=True)
    return errors


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in _leaves(item)]
    return [] if value is None else [value]

"""A mixer is a module that mixes tokens without the block mask, such as linear attention or eager attention.

The row is spread into whole examples before it, and gathered after it. All other modules see each shared token once.
A mixer finds the layout on the block mask among its arguments. So it also finds it in the backward pass, when gradient
checkpointing runs its layer again.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array
from ..layout.shared import SharedLayout
from .block_attention import BlockAttention
from .block_mask import BlockMask
from .device import Upload
from .handle import UnpadHandle
from .mixer_linears import LinearsOfCall, NewTokens, new_tokens, run_linear
from .patch import Patch
from .spread import Spread

Arguments = dict[int | str, Any]  # by position or by name

# Copying tokens costs time too. So linear layers skip the shared ones only if at most this share is distinct.
# The examples of the trial stay below it.
_MOST_DISTINCT = 0.85

_live_masks = weakref.WeakValueDictionary[int, "MaskWithMixers"]()


class Mixer(NamedTuple):
    """How a mixer is called, as the trial found it."""

    squares: Mapping[str | None, torch.dtype]  # For each kind of mask that it takes as a square, the dtype.
    edges: tuple[str, ...] = ()  # The keywords by which it keeps examples apart in one row, if it has such a kernel.
    linears: tuple[nn.Module, ...] = ()  # The linear layers inside it that take one vector for each cell.
    share: float = 0.0  # of the weights of the body, without its embeddings


class MaskWithMixers(BlockMask):
    kind: str | None  # of the layers that it is for
    mixers: "MixersOfRow"


class MixersOfRow:
    """Runs the mixers on the examples of one row."""

    def __init__(
        self, mixers: Mapping[nn.Module, Mixer], layout: SharedLayout, groups: list[Array], upload: Upload
    ) -> None:
        self.mixers, self.width, self._examples, self._upload = mixers, layout.width, layout.examples, upload
        self._make_spread = lambda in_one_row: Spread(layout, None if in_one_row else groups, upload)
        self._spreads: dict[bool, Spread] = {}
        self._new_tokens: dict[Spread, list[NewTokens]] = {}
        self._shares_much = layout.shares and layout.width <= _MOST_DISTINCT * layout.examples.total
        self._edges: dict[torch.device, dict[str, object]] = {}
        # What the mixers compute beyond the row, counted in tokens of the whole body.
        self.further_tokens = sum(one.share * (self._spread(one).size - self.width) for one in mixers.values())

    @functools.cached_property
    def modules(self) -> set[nn.Module]:
        return set(_modules_of(self.mixers))

    def mask(self, attention: BlockAttention, on: torch.device, kind: str | None) -> MaskWithMixers:
        mask = MaskWithMixers(attention, on)
        _live_masks[id(mask)] = mask
        mask.kind, mask.mixers = kind, self
        return mask

    def _spread(self, mixer: Mixer) -> Spread:
        if (in_one_row := bool(mixer.edges)) not in self._spreads:
            spread = self._spreads[in_one_row] = self._make_spread(in_one_row)
            self._new_tokens[spread] = new_tokens(spread.places, self.width, self._upload) if self._shares_much else []
            if in_one_row:
                numbers = self._examples.spread(np.arange(len(self._examples)))[None]
                self._edge_indices = self._upload.add(np.append(0, self._examples.ends)), self._upload.add(numbers)
        return self._spreads[in_one_row]

    def run(self, mixer: Mixer, forward: Callable[..., object], arguments: Arguments) -> object:
        spread, masks = self._spread(mixer), masks_among(arguments)
        masks[0].attention.uses += 1
        edges = {name: self._edges_on(masks[0].device)[name] for name in mixer.edges}
        by_group = zip(*(self._for_groups(value, mixer, spread) for value in arguments.values()), strict=True)
        outputs, linears = [], LinearsOfCall(mixer.linears, self._new_tokens[spread])
        for number, values in enumerate(by_group):
            with linears.in_group(number):
                outputs.append(call(forward, dict(zip(arguments, values, strict=True)) | edges))
        return _gathered(outputs, spread)

    def _for_groups(self, value: Any, mixer: Mixer, spread: Spread) -> Sequence[object]:
        if isinstance(value, MaskWithMixers):
            if value.kind in mixer.squares:
                return value.attention.squares(spread, mixer.squares[value.kind], value.device)
            return [None] * len(spread.shapes)  # Padding is on the right, where a causal mixer does not see it.
        if type(value) in (tuple, list) and value:
            return list(map(type(value), zip(*(self._for_groups(item, mixer, spread) for item in value), strict=True)))
        if (axis := token_axis(value, self.width)) is not None:
            return spread.of(value.squeeze(axis - 1), axis - 1)
        return [value] * len(spread.shapes)

    def _edges_on(self, on: torch.device) -> dict[str, object]:
        """All layers get the same tensors, because kernels keep what they have read from them."""
        if on not in self._edges:
            edges, numbers = (indices.on(on).to(torch.int32) for indices in self._edge_indices)
            self._edges[on] = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), edges) | {"seq_idx": numbers}
        return self._edges[on]


def token_axis(value: object, width: int) -> int | None:
    """The axis on which a tensor of the row has its tokens. It follows the axis of the batch, which has one row."""
    shape = value.shape if isinstance(value, Tensor) and not isinstance(value, BlockMask) else ()
    return next((axis for axis in range(1, len(shape)) if shape[axis - 1 : axis + 1] == (1, width)), None)


def _gathered(outputs: Sequence[Any], spread: Spread) -> object:
    first = outputs[0]
    if type(first) in (tuple, list):
        return type(first)(_gathered(items, spread) for items in zip(*outputs, strict=True))
    if not isinstance(first, Tensor):
        return first
    # Attention weights have no place in the row. The trial shows whether the model can do without them.
    is_by_token = all(one.shape == shape + first.shape[2:] for one, shape in zip(outputs, spread.shapes, strict=True))
    return spread.gather(outputs)[None] if is_by_token else None


def masks_among(arguments: Arguments) -> list[MaskWithMixers]:
    return [value for value in arguments.values() if isinstance(value, MaskWithMixers)]


def arguments_of(args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def call(forward: Callable[..., object], arguments: Arguments) -> object:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return forward(*args, **{key: value for key, value in arguments.items() if isinstance(key, str)})


def run_module(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: object) -> object:
    """Give the module whole examples if the call is on a row, and it is one of that row's mixers."""
    if isinstance(module, nn.Linear):
        return run_linear(module, forward, *args, **kwargs)
    arguments = arguments_of(args, kwargs)
    for mask in masks_among(arguments):
        if module in mask.mixers.mixers:
            return mask.mixers.run(mask.mixers.mixers[module], forward, arguments)
    return forward(*args, **kwargs)


class MixerPatch(Patch):
    """Any call without a block mask passes through, also inside a compiled graph."""

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return run_module(self.module, self.plain, *args, **kwargs)

    def remove(self) -> None:
        """A mask lives on while gradient checkpointing may run its layer again. Until then, this patch stays."""
        masks = (mask for mask in list(_live_masks.values()) if self._module() in mask.mixers.modules)
        if (mask := next(masks, None)) is None:
            super().remove()
        else:
            weakref.finalize(mask, self.remove).atexit = False


def _modules_of(mixers: Mapping[nn.Module, Mixer]) -> list[nn.Module]:
    return [*mixers, *(linear for mixer in mixers.values() for linear in mixer.linears)]


def patch_mixers(mixers: Mapping[nn.Module, Mixer], handle: UnpadHandle) -> None:
    for module in _modules_of(mixers):
        if not any(isinstance(vars(module).get(slot), MixerPatch) for slot in ("forward", "_old_forward")):
            MixerPatch(module, handle)

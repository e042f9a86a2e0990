"""What the trial has found out about a body."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from .handle import Mode
from .mixers import Mixer
from .model_call import Output
from .positions import DefaultPositions


class CacheKind(NamedTuple):
    """What the cache of the plain call looks like."""

    field: str  # of the body's output
    type: type
    attributes: frozenset[str]


class Verdict(NamedTuple):
    mode: Mode
    reason: str = ""  # Why the mode is "unchanged".
    causal: bool = False
    positions: DefaultPositions | None = None
    moves_left_padding: bool = False
    cache: CacheKind | None = None  # `None` if it cannot be computed later.
    sample: Output = None  # The body's output for one token.

    # How one row tells the model where its examples are.
    kinds: tuple[str | None, ...] = ()  # There is a block mask for each of these kinds of layer. `None` stands for all.
    uses: int | None = None  # how many times the layers use the masks in a call
    is_by_table: bool = False  # whether all of them do so through sdpa in transformers' table of attention functions
    in_groups: bool = False  # whether an accelerator lacked the kernel for variable lengths
    mixers: Mapping[nn.Module, Mixer] | None = None  # the modules that get whole examples

    @property
    def is_in_one_row(self) -> bool:
        return self.mode in ("shared", "packed")

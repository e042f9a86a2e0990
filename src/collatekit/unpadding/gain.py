"""Whether a new layout is faster than the plain call. The figures for CUDA come from data sheets, and not from runs."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from ..layout.shared import SharedLayout
from ..models.facts import text_config
from . import device
from .body_call import BodyCall
from .model_call import NoGain

# A new layout has its own cost, so it has to leave at most this share of the work.
WORTHWHILE = 0.95
# On a CPU, one call of attention for each example costs more than the padding of rows this narrow.
_NARROW_ROW = 16
# Python needs at least this many seconds to launch the kernels of one layer. A GPU that is done sooner only waits.
_LAUNCH_TIME = 2e-4


class _Gpu(NamedTuple):
    flops: float  # in a second, for matrices of 16 bits
    attention_cost: float  # of the kernel for variable lengths, against the one that plain sdpa takes


@functools.cache
def _gpu(on: torch.device) -> _Gpu | None:
    if on.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(on)
    # From Hopper on, plain sdpa may take cuDNN's kernel, which is faster than FlashAttention 2.
    return (
        _Gpu(card.multi_processor_count * 4e12, 1.7) if card.major >= 9 else _Gpu(card.multi_processor_count * 1e12, 1)
    )


def is_narrow(call: BodyCall) -> bool:
    return call.shape[1] <= _NARROW_ROW and not device.is_accelerator(call.device)


def check_shape(call: BodyCall) -> None:
    """Raise if no batch of this shape gains."""
    if not _must_gain(call):
        return
    if is_narrow(call):
        raise NoGain(f"rows of up to {_NARROW_ROW} tokens run faster on a CPU as they are")
    if (gpu := _gpu(call.device)) is not None:
        seconds = call.size * _work_of_token(call.config) / gpu.flops * (8 if call.is_precise() else 1)
        if seconds < _LAUNCH_TIME:
            raise NoGain("the batch is so small that the GPU waits for Python, and fewer tokens would not help")


def check_row(call: BodyCall, layout: SharedLayout, work_of_mixers: int = 0) -> None:
    """Raise unless this row costs less than the batch."""
    if not _must_gain(call):
        return
    plain, ours = float(call.size), float(layout.width + work_of_mixers)
    if (gpu := _gpu(call.device)) is not None:
        # The work of attention for one query and one key, in tokens. With a mask, the plain call skips no key.
        pair = 4 * _hidden_size(call.config) / _work_of_token(call.config)
        keys, queries = layout.examples.lengths.astype(np.float64), layout.added.lengths
        plain += pair * call.size * call.shape[1] / (2 if call.present.all() else 1)
        ours += pair * gpu.attention_cost * float(queries @ (keys - queries / 2))
    check_saving(plain, ours)


def check_saving(plain: float, ours: float) -> None:
    if ours > WORTHWHILE * plain:
        raise NoGain("there was too little to gain")


def _must_gain(call: BodyCall) -> bool:
    """Packed rows cannot run plain, and compiled layers would need further graphs for the plain call."""
    return not (call.is_compiled and call.history.has_laid_out) and not call.is_packed


def _hidden_size(config: object) -> int:
    return int(getattr(text_config(config), "hidden_size", 4096))


def _work_of_token(config: object) -> int:
    """The operations of one layer, whose weights are about 12 squares of its width."""
    return 24 * _hidden_size(config) ** 2

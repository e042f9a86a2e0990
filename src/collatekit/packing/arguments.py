"""Checks of the arguments that both the dataset and the sampler take."""

import contextlib
import numbers
import reprlib

import numpy as np

from ..backends import Array, to_numpy
from ..rows.values import first_fraction


def check_seed(seed: object) -> int:
    if isinstance(seed, numbers.Integral) and -(2**63) <= int(seed) < 2**64:
        return int(seed)
    raise ValueError(f"seed={seed!r} is not a whole number of at most 64 bits. Pass seed=0.")


def read_lengths(lengths: object) -> Array:
    """The lengths as an array of signed integers, in memory of its own."""
    fix = 'Pass one whole number for each example, such as [len(ids) for ids in dataset["input_ids"]].'
    if not hasattr(lengths, "shape"):
        # Slicing a dataset's column is hundreds of times as fast as reading its items one by one.
        with contextlib.suppress(TypeError, KeyError):
            lengths = lengths[:]  # type: ignore[index]
    try:
        array = to_numpy(lengths)
    except (ValueError, TypeError):
        array = None
    if array is None or array.ndim != 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"lengths={reprlib.repr(lengths)} is not a sequence of numbers. {fix}")
    wrong = array < 0
    if (fraction := first_fraction(array)) is not None:
        wrong[fraction] = True
    if wrong.any():
        raise ValueError(
            f"lengths[{wrong.argmax()}] is {array[wrong.argmax()]}, which is not a number of tokens. {fix}"
        )
    return array.astype(np.int32 if array.max(initial=0) < np.int64(2**31) else np.int64)

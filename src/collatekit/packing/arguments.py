"""Checking what the dataset and the sampler both take."""

import contextlib
import numbers
import reprlib

import numpy as np

from ..backends import Array, to_numpy


def check_seed(seed: object) -> int:
    if isinstance(seed, numbers.Integral) and -(2**63) <= int(seed) < 2**64:
        return int(seed)
    raise ValueError(f"seed={seed!r} is not a whole number of at most 64 bits. Pass seed=0.")


def read_lengths(lengths: object) -> Array:
    fix = 'Pass one whole number for each example, such as [len(ids) for ids in dataset["input_ids"]].'
    if not hasattr(lengths, "shape"):
        # A dataset's column gives one slice hundreds of times as fast as its items.
        with contextlib.suppress(TypeError, KeyError):
            lengths = lengths[:]  # type: ignore[index]
    try:
        array = to_numpy(lengths)
    except (ValueError, TypeError):
        array = None
    if array is None or array.ndim != 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"lengths={reprlib.repr(lengths)} is not a sequence of numbers. {fix}")
    wrong = array < 0
    if array.dtype.kind == "f":
        wrong |= ~np.isfinite(array) | (array != np.rint(array))
    if wrong.any():
        raise ValueError(f"lengths[{wrong.argmax()}] is {array[wrong.argmax()]}, which is no length. {fix}")
    return array

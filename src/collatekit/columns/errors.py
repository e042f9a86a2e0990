"""Errors that name the column, the row, the value and the fix, and warnings that are given once."""

import numbers
import reprlib
import warnings
import weakref

MAX_BATCH_BYTES = 16 * 2**30

_warned: dict[int, set[str]] = {}


class UnevenColumnsError(ValueError, AssertionError):
    """Also an `AssertionError`, which is what upstream raises for columns of different sizes."""


def bad_value(column: str, row: int, value: object, problem: str, fix: str) -> ValueError:
    return ValueError(f"Column {column!r}, row {row}: {reprlib.repr(value)} {problem}. {fix}")


def bad_length(column: str, row: int, length: int, problem: str, fix: str) -> ValueError:
    return ValueError(f"Column {column!r}, row {row}: length {length}, {problem}. {fix}")


def not_a_sequence(column: str, row: int, value: object) -> ValueError:
    return bad_value(column, row, value, "is not a sequence", "Give every row a list, or filter such rows out.")


def check_size(column: str, shape: tuple[int, ...], size: int) -> None:
    """Refuse a batch of `size` bytes before it is allocated."""
    if size > MAX_BATCH_BYTES:
        raise ValueError(
            f"Column {column!r} would have the shape {shape} and the batch {size:,} bytes, over the limit of "
            f"{MAX_BATCH_BYTES:,} bytes. Lower max_length, pad_to_multiple_of or the batch size."
        )


def check_count(name: str, value: object, least: int = 1) -> int:
    if (type(value) is int or isinstance(value, numbers.Integral)) and int(value) >= least:
        return int(value)
    raise ValueError(f"{name}={value!r} is not valid. Pass a whole number of at least {least}.")


def check_probability(name: str, value: object) -> float:
    if (type(value) is float or isinstance(value, numbers.Real)) and 0 <= float(value) <= 1:
        return float(value)
    raise ValueError(f"{name}={value!r} is not a probability. Pass a number between 0 and 1.")


def warn_once(owner: object, message: str) -> None:
    """Warn once for each owner, without changing it, so that its pickle stays the same.

    With no owner, Python's warning filter decides.
    """
    if owner is not None:
        if id(owner) not in _warned:
            _warned[id(owner)] = set()
            weakref.finalize(owner, _warned.pop, id(owner), None)
        if message in _warned[id(owner)]:
            return
        _warned[id(owner)].add(message)
    warnings.warn(message, stacklevel=2)

"""Errors that name the column, the row, the value and the fix, and the one way to warn."""

import math
import numbers
import reprlib
import warnings
import weakref
from typing import TypeVar

from .backends import to_numpy
from .guesses import users_frame
from .rehearsal import is_rehearsal

TRAINER_DROPS_IT = "If you use Trainer, pass remove_unused_columns=False, or it drops the column."
FOR_PACKED_ROWS = (
    "Give packed rows to DataCollatorForCausalLM or DataCollatorForLanguageModeling, with model=model. "
    "For other collators, do not pack."
)

_Setting = TypeVar("_Setting")


class CollatekitWarning(UserWarning):
    """The category of collatekit's warnings. Each names a cost, such as lost speed, or dropping that you asked for.

    Example:
        >>> import warnings
        >>> from collatekit import CollatekitWarning, pack
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     warnings.simplefilter("ignore", CollatekitWarning)
        ...     rows = pack({"input_ids": [[5, 6, 7]]}, max_length=2, overflow="truncate")
        >>> caught
        []
    """


class UnevenColumnsError(ValueError, AssertionError):
    """Also an `AssertionError`, which programs catch for columns of different sizes."""


class MissingColumnError(ValueError, KeyError):
    """Also a `KeyError`, since it comes from a mapping."""

    __str__ = ValueError.__str__


def bad_value(column: str, row: int, value: object, problem: str, fix: str) -> ValueError:
    return ValueError(f"Column {column!r}, row {row}: {reprlib.repr(value)} {problem}. {fix}")


def bad_length(column: str, row: int, length: int, problem: str, fix: str) -> ValueError:
    return ValueError(f"Column {column!r}, row {row}: its length is {length}, {problem}. {fix}")


def uneven(column: str, lengths: list[int], fix: str) -> ValueError:
    row = next(index for index, length in enumerate(lengths) if length != lengths[0])
    return bad_length(column, row, lengths[row], f"but row 0 has {lengths[0]}", fix)


def not_a_sequence(column: str, row: int, value: object) -> ValueError:
    return bad_value(column, row, value, "is not a sequence", "Give every row a list, or filter such rows out.")


def plain_number(value: _Setting) -> _Setting:
    """A setting that was computed, such as `lengths.max()`, as Python's own number."""
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        return to_numpy(value).item()  # type: ignore[no-any-return]
    return value


def check_count(name: str, value: object, least: int = 1) -> int:
    number = value if type(value) is int else plain_number(value)
    if (isinstance(number, int) or (isinstance(number, float) and number.is_integer())) and number >= least:
        return int(number)
    raise ValueError(f"{name}={value!r} is not valid. Pass a whole number of at least {least}.")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not valid. Pass {' or '.join(map(repr, choices))}.")


def check_probability(name: str, value: object) -> float:
    number = value if type(value) is float else plain_number(value)
    if isinstance(number, (float, numbers.Real)) and 0 <= float(number) <= 1:
        return float(number)
    raise ValueError(f"{name}={value!r} is not a probability. Pass a number between 0 and 1.")


def warn(message: str, category: type[Warning] = CollatekitWarning) -> None:
    """Warn of a cost, at the user's line. A result that is known to be wrong needs an error instead."""
    if not is_rehearsal():
        frame = users_frame()
        module, registry = frame.f_globals.get("__name__"), frame.f_globals.setdefault("__warningregistry__", {})
        warnings.warn_explicit(
            message, category, frame.f_code.co_filename, frame.f_lineno, module or "<string>", registry
        )


# The kinds of warning that were given, by the id of a living owner or by the user's line. No pickle holds them.
_warned: dict[int | str, set[str]] = {}


def warn_once(owner: object, message: str, kind: str | None = None) -> None:
    """Warn once for each owner or, with `owner=None`, for each line of the user's program.

    Messages that differ, as in their numbers, count as one if they have the same `kind`.
    """
    key = id(owner) if owner is not None else f"{(frame := users_frame()).f_code.co_filename}:{frame.f_lineno}"
    if is_rehearsal() or (kind or message) in _warned.get(key, ()):
        return
    if owner is not None and key not in _warned:
        weakref.finalize(owner, _warned.pop, key, None)
    _warned.setdefault(key, set()).add(kind or message)
    warn(message)


def how_to_batch(name: str) -> str:
    """For a column whose rows differ in shape."""
    if name == "seq_lengths":  # Padding or removing it would join the examples.
        return FOR_PACKED_ROWS
    return (
        f"Say what to pad it with, as in pad_values={{{name!r}: 0}}, or remove the column. If it holds images or "
        f"their patches, pass concat_columns=[{name!r}] to the padding or causal collator, which joins them."
    )


def unknown_filler(name: str, lengths: list[int]) -> ValueError:
    return uneven(name, lengths, how_to_batch(name))


def nothing_to_pack(column: str) -> ValueError:
    return ValueError(f"Column {column!r} is empty in every row, so there is nothing to pack. Filter such rows out.")

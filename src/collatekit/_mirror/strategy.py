"""The strategy of `pad`, which its routes need."""

from enum import Enum
from typing import NoReturn


class Choice(str, Enum):  # noqa: UP042 - a StrEnum would print differently from upstream's
    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ValueError(f"{value!r} is no {cls.__name__}. Use one of {[member.value for member in cls]}.")


class PaddingStrategy(Choice):
    __module__ = "collatekit.tokenization_utils_base.enums"  # as pickles name it

    LONGEST = "longest"
    MAX_LENGTH = "max_length"
    DO_NOT_PAD = "do_not_pad"

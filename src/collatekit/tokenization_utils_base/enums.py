"""String enums, so that their members equal those of transformers' own."""

from enum import Enum
from typing import NoReturn


class _Choice(str, Enum):  # noqa: UP042 - a StrEnum would print differently from upstream's
    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ValueError(f"{value!r} is no {cls.__name__}. Use one of {[member.value for member in cls]}.")


class PaddingStrategy(_Choice):
    LONGEST = "longest"
    MAX_LENGTH = "max_length"
    DO_NOT_PAD = "do_not_pad"


class TruncationStrategy(_Choice):
    DO_NOT_TRUNCATE = "do_not_truncate"
    LONGEST_FIRST = "longest_first"
    ONLY_FIRST = "only_first"
    ONLY_SECOND = "only_second"


class TensorType(_Choice):
    PYTORCH = "pt"
    TENSORFLOW = "tf"
    NUMPY = "np"
    JAX = "jax"
    MLX = "mlx"

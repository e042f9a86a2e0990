"""String enums, so that their members equal those of transformers' own."""

from .._mirror.padding.request import PaddingStrategy, StringEnum

__all__ = ["PaddingStrategy", "TensorType", "TruncationStrategy"]  # Stored pickles name all three at this path.


class TruncationStrategy(StringEnum):
    """The values of the argument `truncation`. Each member equals its string.

    For a pair of texts, `LONGEST_FIRST` shortens the longer one, and `ONLY_FIRST` and `ONLY_SECOND` shorten the one
    that they name. `DO_NOT_TRUNCATE` keeps all tokens.

    Example:
        >>> from collatekit import TruncationStrategy
        >>> TruncationStrategy("only_second")
        <TruncationStrategy.ONLY_SECOND: 'only_second'>
    """

    DO_NOT_TRUNCATE = "do_not_truncate"
    LONGEST_FIRST = "longest_first"
    ONLY_FIRST = "only_first"
    ONLY_SECOND = "only_second"


class TensorType(StringEnum):
    """The values of the argument `return_tensors`. Each member equals its string.

    Example:
        >>> from collatekit import TensorType
        >>> [member.value for member in TensorType]
        ['pt', 'tf', 'np', 'jax', 'mlx']
    """

    PYTORCH = "pt"
    TENSORFLOW = "tf"
    NUMPY = "np"
    JAX = "jax"
    MLX = "mlx"

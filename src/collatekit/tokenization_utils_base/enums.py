"""String enums, so that their members equal those of transformers' own."""

from .._mirror.strategy import Choice, PaddingStrategy

__all__ = ["PaddingStrategy", "TensorType", "TruncationStrategy"]


class TruncationStrategy(Choice):
    DO_NOT_TRUNCATE = "do_not_truncate"
    LONGEST_FIRST = "longest_first"
    ONLY_FIRST = "only_first"
    ONLY_SECOND = "only_second"


class TensorType(Choice):
    PYTORCH = "pt"
    TENSORFLOW = "tf"
    NUMPY = "np"
    JAX = "jax"
    MLX = "mlx"

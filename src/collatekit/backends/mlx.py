"""Conversion only: MLX is for `BatchEncoding` and `pad`."""

import mlx.core as mx
import numpy as np

from .interface import Array, Backend


class MlxBackend(Backend[mx.array]):
    name = "mlx"
    tensor_types = (mx.array,)
    from_numpy = staticmethod(mx.array)

    def to_numpy(self, tensor: mx.array) -> Array:
        return np.asarray(tensor.astype(mx.float32) if tensor.dtype == mx.bfloat16 else tensor)


BACKEND = MlxBackend()

"""Attention masks that say for each token which others it sees."""

import numpy as np

from ..backends import Backend, Tensor
from ..errors import bad_value
from ..rows.stacking import fitted
from ..rows.values import first_leaf, to_numbers
from .padded import Layout, PackedLayout, check_size


def padded_squares(masks: list[object], layout: Layout, backend: Backend) -> Tensor:
    """Each as wide as its row or as the batch. Padding sees only itself, since a token that sees nothing gives NaN."""
    fix = "Give a row of n ids a mask of the shape (n, n). Such rows cannot be truncated or packed."
    arrays = [to_numbers("attention_mask", index, mask) for index, mask in enumerate(masks)]
    first, width = arrays[0], layout.width
    check_size("attention_mask", (len(arrays), width, width), len(arrays) * width * width * first.itemsize)
    additive = any(array.dtype.kind == "f" and array.min(initial=0) < 0 for array in arrays)
    additive = additive or (first.dtype.kind == "f" and not any(array.any() for array in arrays))
    hidden = min(array.min(initial=-65504.0) for array in arrays) if additive else 0  # what every dtype holds
    padded = np.full((len(arrays), *first.shape[:-2], width, width), hidden, first.dtype)
    padded[..., np.arange(width), np.arange(width)] = not additive
    for index, array in enumerate(arrays):
        fitting = [(*first.shape[:-2], size, size) for size in (*layout.lengths[index : index + 1], width)]
        if isinstance(layout, PackedLayout) or array.shape not in fitting:
            raise bad_value("attention_mask", index, array.shape, "is its shape, which does not fit the ids", fix)
        own = slice(width - array.shape[-1], None) if layout.left else slice(array.shape[-1])
        padded[index, ..., own, own] = array
    from_python = type(first_leaf(masks)) is float
    return backend.default_floats(padded) if from_python else fitted("attention_mask", padded, backend)

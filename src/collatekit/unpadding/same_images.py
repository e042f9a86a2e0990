"""Which placeholders stand for the same image. Their ids are equal for all images.

Equal features would not do. A projector that starts at zero gives them to all images, and their gradients differ.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..backends import Array
from ..rows.ragged import Ragged, Rows


def keys_with_images(ids: Ragged, placeholders: Iterable[int], media: Iterable[object]) -> Array:
    """For each token of the examples, its id. A placeholder gets a negative number for its pixels instead."""
    is_placeholder = np.isin(ids.values, list(placeholders))
    follows_one = np.append(False, is_placeholder[:-1]) & (ids.positions() > 0)
    starts = is_placeholder & ~follows_one
    # A run is a stretch of placeholders: an image, or a tile or a line of one.
    runs = Rows(np.bincount(starts.cumsum()[is_placeholder] - 1))
    examples = ids.spread(np.arange(len(ids)))[starts]
    if not (values := list(media)):
        return ids.values
    if not len(runs):  # Nothing shows where the images go.
        return np.arange(len(ids.values))
    kinds = [_kinds_of_runs(value, runs, examples, len(ids)) for value in values]
    keys = ids.values.copy()
    keys[is_placeholder] = -1 - runs.spread(np.unique(np.stack(kinds, 1), axis=0, return_inverse=True)[1].ravel())
    return keys


def _kinds_of_runs(value: object, runs: Rows, examples: Array, count: int) -> Array:
    """Runs get the same number if their parts of this input are equal."""
    is_data = isinstance(value, Tensor) and value.ndim > 0 and not value.requires_grad
    if not isinstance(value, Tensor) or not is_data or (parts := _parts(len(value), runs, examples, count)) is None:
        return np.arange(len(runs))
    kinds: dict[tuple[int, int], int] = {}
    alike: dict[tuple[int, float], list[tuple[int, int]]] = {}
    for start, end in dict.fromkeys(parts):
        part = value[start:end]
        candidates = alike.setdefault((end - start, float(part.flatten()[::61].double().sum())), [])
        same = next((other for other in candidates if torch.equal(value[slice(*other)], part)), None)
        kinds[start, end] = len(kinds) if same is None else kinds[same]
        candidates += [(start, end)] * (same is None)
    return np.array([kinds[part] for part in parts])


def _parts(size: int, runs: Rows, examples: Array, count: int) -> list[tuple[int, int]] | None:
    """Where each run is on an input's first axis. That counts patches, images, examples, or examples with images."""
    with_images = np.unique(examples, return_inverse=True)[1]
    by_tokens = runs.starts, runs.ends, runs.total
    by_number = [(np.arange(len(runs)), len(runs)), (examples, count), (with_images, with_images.max() + 1)]
    if not (runs.ends * size % runs.total).any():
        starts, ends, total = by_tokens
        return list(zip((starts * size // total).tolist(), (ends * size // total).tolist(), strict=True))
    numbers = next((numbers for numbers, total in by_number if total == size), None)
    return None if numbers is None else [(number, number + 1) for number in numbers.tolist()]

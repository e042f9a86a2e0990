"""Which placeholders stand for the same image. Their ids are equal for all images.

Equal features would not do. A projector that starts at zero gives them to all images, and their gradients differ.
"""

from collections.abc import Iterable, Sequence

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
    kinds = [kind for value in values for kind in _kinds_of_runs(value, runs, examples, len(ids))]
    keys = ids.values.copy()
    keys[is_placeholder] = -1 - runs.spread(np.unique(np.stack(kinds, 1), axis=0, return_inverse=True)[1].ravel())
    return keys


def _kinds_of_runs(value: object, runs: Rows, examples: Array, count: int) -> list[Array]:
    """An input's first axis counts patches, images, examples, or examples with images.

    Several of these can fit its size by chance. So two runs are the same only if they are equal in each that fits.
    """
    if not isinstance(value, Tensor) or not value.ndim or value.requires_grad:
        return [np.arange(len(runs))]
    size, with_images = len(value), np.unique(examples, return_inverse=True)[1]
    counted = [(np.arange(len(runs)), len(runs)), (examples, count), (with_images, with_images.max() + 1)]
    edges = [(numbers, numbers + 1) for numbers, total in counted if total == size]
    if not (runs.ends * size % runs.total).any():
        edges.append((runs.starts * size // runs.total, runs.ends * size // runs.total))
    readings = {tuple(zip(starts.tolist(), ends.tolist(), strict=True)) for starts, ends in edges}
    return [_kinds_of_parts(value, parts) for parts in readings] or [np.arange(len(runs))]


def _kinds_of_parts(value: Tensor, parts: Sequence[tuple[int, int]]) -> Array:
    """Equal slices get the same number. A sum over some entries tells most of them apart."""
    kinds: dict[tuple[int, int], int] = {}
    alike: dict[tuple[int, float], list[tuple[int, int]]] = {}
    for start, end in dict.fromkeys(parts):
        part = value[start:end]
        candidates = alike.setdefault((end - start, float(part.flatten()[::61].float().sum())), [])
        same = next((other for other in candidates if torch.equal(value[slice(*other)], part)), None)
        kinds[start, end] = len(kinds) if same is None else kinds[same]
        candidates += [(start, end)] * (same is None)
    return np.array([kinds[part] for part in parts])

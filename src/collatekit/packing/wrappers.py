"""Looking through the wrappers that torch and accelerate put around a dataset."""

from collections.abc import Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

_Dataset = TypeVar("_Dataset")

SPLIT_BEFORE_PACKING = "Split the examples first, and make one PackedDataset from each part."


class Found(NamedTuple, Generic[_Dataset]):
    dataset: _Dataset
    in_subset: bool  # only some of its rows are used, as after `random_split`


def find_datasets(outer: object, kind: type[_Dataset]) -> list[Found[_Dataset]]:
    """Each dataset of this class, once: `outer` itself, or those inside `Subset`, `ConcatDataset` and the like."""
    found: dict[int, Found[_Dataset]] = {}
    for dataset, in_subset in _unwrap(outer, False):
        if isinstance(dataset, kind) and (in_subset or id(dataset) not in found):
            found[id(dataset)] = Found(dataset, in_subset)
    return list(found.values())


def _unwrap(outer: object, in_subset: bool) -> Iterator[tuple[object, bool]]:
    yield outer, in_subset
    attributes = getattr(outer, "__dict__", {})
    inner = attributes.get("datasets", [attributes["dataset"]] if "dataset" in attributes else [])
    if isinstance(inner, (list, tuple, Mapping)):
        for dataset in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _unwrap(dataset, in_subset or "indices" in attributes)

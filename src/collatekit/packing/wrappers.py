"""Looking through the wrappers that torch and accelerate put around a dataset."""

import traceback
from collections.abc import Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

_Dataset = TypeVar("_Dataset")

SPLIT_BEFORE_PACKING = (
    "Each epoch puts other examples in a row, so rows that are held out do not hold out their examples. Split the "
    "examples first, and make one PackedDataset from each part."
)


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


def is_second_loader_starting(dataset: object) -> bool:
    """Whether the caller is an accelerate loader that starts while another one is in the middle of this dataset.

    Such a loader calls `dataset.set_epoch` with its own count of passes. Nothing but the call stack tells that call
    from one that the user or the trainer makes.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "__iter__" and frame.f_globals.get("__name__") == "accelerate.data_loader":
            starting = frame.f_locals["self"]
            if not hasattr(starting, "gradient_state"):  # a sampler, or a wrapper of a dataset
                continue
            running = [loader for loader in starting.gradient_state.dataloader_references if loader is not None]
            others = [loader for loader in running if loader is not starting and not loader.end_of_dataloader]
            return any(inner is dataset for loader in others for inner, _ in _unwrap(loader.dataset, False))
    return False

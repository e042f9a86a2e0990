"""What our first two collators took over from upstream's, and keep for the programs that use them."""

from typing import TYPE_CHECKING, Any, cast

from ..backends import Backend, Framework
from ..collators.base import Collator
from ..columns.table import Features
from .calls import Batched, OneAlgorithm
from .overrides import stock

if TYPE_CHECKING:
    from collatekit import BatchEncoding


@stock
class CallsByFramework(OneAlgorithm):
    """For a collator of the core: calls go through `torch_call` and its siblings, which a subclass may override."""

    return_tensors: Framework

    def __call__(self, features: Features, return_tensors: Framework | None = None) -> "BatchEncoding[Any]":  # type: ignore[override]
        return cast("BatchEncoding[Any]", super().__call__(features, return_tensors))

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        return cast(Collator, self)._collate(features, backend)

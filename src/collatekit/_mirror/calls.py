"""What all collators share: dispatch by framework, reading their input and handing over their output."""

from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

import numpy as np

from ..backends import METHOD_PREFIXES, NUMPY, Backend, collator_framework, get_backend
from ..rows.table import Features, Table
from ..tokenizer_protocol import CanPad
from .padding.unpadded_columns import to_tensor
from .subclassing.options import HasAddedOptions
from .subclassing.overrides import is_stock, stock

InputDataClass = Any
DataCollator = Callable[[list[InputDataClass]], dict[str, Any]]

Batched = MutableMapping[str, Any]  # A dict or a `BatchEncoding`, whichever upstream returns.
_Batch = TypeVar("_Batch", bound=Batched)


@stock
class DataCollatorMixin:
    """A base class for collators that have one method for each framework.

    A call goes to `torch_call`, `tf_call`, `numpy_call` or `jax_call`, as the attribute `return_tensors` says.

    Example:
        >>> from collatekit import DataCollatorMixin
        >>> class Counter(DataCollatorMixin):
        ...     return_tensors = "np"
        ...     def numpy_call(self, features):
        ...         return {"rows": len(features)}
        >>> Counter()([{"input_ids": [5]}, {"input_ids": [6]}])
        {'rows': 2}
    """

    return_tensors: str

    def __call__(self, features: Features, return_tensors: str | None = None) -> Any:
        """Make a batch.

        Args:
            features: A list of rows, or a mapping of columns.
            return_tensors: The framework for this call. The default is the collator's own.
        """
        name = collator_framework(self.return_tensors if return_tensors is None else return_tensors)
        return getattr(self, METHOD_PREFIXES[name] + "_call")(features)

    def jax_call(self, features: Features) -> Batched:
        """Call `numpy_call` on `features`, and convert its arrays to JAX."""
        backend = get_backend("jax")
        batch: Batched = self.numpy_call(features)  # type: ignore[attr-defined]
        for name, value in batch.items():
            if isinstance(value, np.ndarray):
                batch[name] = to_tensor(name, value, backend)
        return batch


@stock
class AnyFrameworkCollator(DataCollatorMixin, HasAddedOptions):
    """A collator whose one method, `_collatekit_batch`, serves every framework. Its name avoids those of subclasses."""

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        raise NotImplementedError

    def torch_call(self, examples: Features) -> Batched:
        """Make a batch of torch tensors from the rows in `examples`."""
        return self._collatekit_batch(examples, get_backend("pt"))

    def tf_call(self, examples: Features) -> Batched:
        """Make a batch of TensorFlow tensors from the rows in `examples`."""
        return self._collatekit_batch(examples, get_backend("tf"))

    def numpy_call(self, examples: Features) -> Batched:
        """Make a batch of NumPy arrays from the rows in `examples`."""
        return self._collatekit_batch(examples, NUMPY)

    def jax_call(self, features: Features) -> Batched:
        """Make a batch of JAX arrays from the rows in `features`."""
        if not is_stock(self, "numpy_call"):
            return super().jax_call(features)
        return self._collatekit_batch(features, get_backend("jax"))


def main_input(tokenizer: CanPad) -> str:
    """The name of the column that the tokenizer pads, such as `input_ids` or `input_features`."""
    names = getattr(tokenizer, "model_input_names", None)
    return str(names[0]) if isinstance(names, (list, tuple)) and names else "input_ids"


def on_device_of_rows(batch: _Batch, table: Table, backend: Backend) -> _Batch:
    """Put the ids and labels on the device of the rows, as happens where upstream stacks the rows' own tensors."""
    if backend.name == "pt" and backend.owns(first := table["input_ids"][0]):
        for name in ("input_ids", "labels"):
            if isinstance(batch[name], np.ndarray):
                batch[name] = backend.beside(batch[name], first)
    return batch

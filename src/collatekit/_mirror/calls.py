"""What all collators share: dispatch by framework, reading their input and handing over their output."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import NUMPY, Backend, backend_name, get_backend
from ..columns.container import convert_arrays
from ..columns.table import Table, read_features, unwrap_single_texts
from .overrides import is_stock, stock
from .unpadded_columns import to_tensor

InputDataClass = Any
DataCollator = Callable[[list[InputDataClass]], dict[str, Any]]

METHOD_PREFIXES = {"pt": "torch", "tf": "tf", "np": "numpy", "jax": "jax"}


def collator_framework(return_tensors: object) -> str:
    name = backend_name(return_tensors)
    if name not in METHOD_PREFIXES:
        raise ValueError(f'This collator has no return_tensors={name!r}. Use "pt", "tf", "np" or "jax".')
    return name


class DataCollatorMixin:
    """Sends a call to `torch_call`, `tf_call`, `numpy_call` or `jax_call`, by `return_tensors`."""

    return_tensors: str

    def __call__(self, features: Any, return_tensors: str | None = None) -> Any:
        name = collator_framework(self.return_tensors if return_tensors is None else return_tensors)
        return getattr(self, METHOD_PREFIXES[name] + "_call")(features)

    def jax_call(self, features: Any) -> Any:
        """What `numpy_call` gives, as JAX arrays."""
        backend = get_backend("jax")
        batch = self.numpy_call(features)  # type: ignore[attr-defined]
        for name, value in batch.items():
            if isinstance(value, np.ndarray):
                batch[name] = to_tensor(name, value, backend)
        return batch


@stock
class OneAlgorithm(DataCollatorMixin):
    """A collator that is written once, in `_collate`."""

    def _collate(self, features: Any, backend: Backend) -> Any:
        raise NotImplementedError

    def torch_call(self, examples: Any) -> Any:
        return self._collate(examples, get_backend("pt"))

    def tf_call(self, examples: Any) -> Any:
        return self._collate(examples, get_backend("tf"))

    def numpy_call(self, examples: Any) -> Any:
        return self._collate(examples, NUMPY)

    def jax_call(self, features: Any) -> Any:
        if not is_stock(self, "numpy_call"):
            return super().jax_call(features)
        return self._collate(features, get_backend("jax"))


def main_input(tokenizer: Any) -> str:
    return next(iter(getattr(tokenizer, "model_input_names", ())), "input_ids")


def read_batch(features: Any, collator: object, main: str = "input_ids") -> Table:
    table = read_features(features, collator, main)
    if main == "input_ids" and main in table:
        unwrap_single_texts(table)
    return table


def deliver(batch: Any, backend: Backend, table: Table) -> Any:
    """The batch in the backend's tensors. One example that came without a batch axis leaves without one."""
    if table.single:
        for name, value in batch.items():
            batch[name] = value[0, ...] if isinstance(value, np.ndarray) else value[0]
    return convert_arrays(batch, backend)

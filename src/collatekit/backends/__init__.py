"""One module per framework, imported only when that framework is asked for or its tensors turn up."""

import contextlib
import functools
import importlib
import random
import sys
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, get_args, overload

import numpy as np

from .interface import Array, ArrayOps, Backend, Container, Native, Ops, Stream, Tensor, Words
from .numpy import NUMPY_OPS

if TYPE_CHECKING:
    from collatekit import BatchEncoding

    from .tensorflow import TensorFlowBackend
    from .torch import TorchBackend

__all__ = ["NUMPY_OPS", "Array", "ArrayOps", "Backend", "Native", "Ops", "Stream", "Tensor", "Words"]

Framework = Literal["pt", "tf", "np", "jax"]  # those that collators serve

# Each framework's package, module here and extra share one name.
_FRAMEWORKS = {"pt": "torch", "tf": "tensorflow", "np": "numpy", "jax": "jax", "mlx": "mlx"}
_NAMES_BY_PACKAGE = {package: name for name, package in _FRAMEWORKS.items()} | {"jaxlib": "jax"}
METHOD_PREFIXES = {"pt": "torch", "tf": "tf", "np": "numpy", "jax": "jax"}  # as in `torch_call`
_loaded: dict[str, Backend] = {}
_containers: list[Container] = []
_Batch = TypeVar("_Batch", bound=MutableMapping[str, Any])


def collator_framework(return_tensors: object, among: Collection[str] = get_args(Framework)) -> str:
    """The plain name of a framework, from a string or a member of anybody's `TensorType`."""
    name = getattr(return_tensors, "value", return_tensors)
    if not isinstance(name, str) or name not in among:
        raise ValueError(f'return_tensors={return_tensors!r} does not work here. Use "pt", "tf", "np" or "jax".')
    return name


@overload
def get_backend(return_tensors: Literal["tf"]) -> "TensorFlowBackend": ...
@overload
def get_backend(return_tensors: object) -> Backend: ...
def get_backend(return_tensors: object) -> Backend:
    if type(return_tensors) is str and return_tensors in _loaded:
        return _loaded[return_tensors]
    name = collator_framework(return_tensors, _FRAMEWORKS)
    if name not in _loaded:
        package = _FRAMEWORKS[name]
        try:
            backend: Backend = importlib.import_module(f"{__name__}.{package}").BACKEND
        except ModuleNotFoundError as error:
            if (error.name or package).partition(".")[0] != package:
                raise
            raise ImportError(
                f"return_tensors={name!r} needs {package}, which is not installed. Install the extra "
                f'collatekit[{package}], or use return_tensors="np".'
            ) from error
        for container in _containers:
            backend.register_container(container)
        _loaded[name] = backend
    return _loaded[name]


NUMPY = get_backend("np")


def imported_torch() -> "TorchBackend | None":
    """torch's backend, if the program has imported torch already."""
    return cast("TorchBackend", get_backend("pt")) if sys.modules.get("torch") is not None else None


def use_container(container: Container) -> None:
    """Name the class of all batches. The package does that as it is imported, so that the core need not import it.

    Each framework learns on its first use to look inside that class.
    """
    _containers.append(container)


def new_batch(columns: Mapping[str, object]) -> "BatchEncoding":
    return cast("BatchEncoding", _containers[-1](columns))


def convert_arrays(batch: _Batch, backend: Backend) -> _Batch:
    """Hand the arrays of a batch to the backend, in place."""
    columns, convert = getattr(batch, "data", batch), backend.from_numpy
    for name, value in columns.items():
        if isinstance(value, np.ndarray):
            columns[name] = convert(value)
    return batch


@functools.lru_cache(maxsize=256)
def _backend_of_class(kind: type) -> Backend | None:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((get_backend(_NAMES_BY_PACKAGE[name]) for name in packages if name in _NAMES_BY_PACKAGE), None)


def backend_of(value: object) -> Backend | None:
    """The backend whose array or tensor this is."""
    kind: type = type(value)
    backend = _backend_of_class(kind)
    return backend if backend is not None and backend.owns(value) else None


def to_numpy(x: object) -> Array:
    """Any framework's tensor, or nested sequences, as an array that may share its memory."""
    if type(x) is np.ndarray:
        return x
    kind: type = type(x)
    backend = _backend_of_class(kind)
    return backend.to_numpy(x) if backend is not None and backend.owns(x) else np.asarray(x)


def refuse_unregistered(container: object) -> None:
    """For when JAX takes a container for an array. Registering it sooner would change what programs do with it."""
    if "jax" not in _loaded and sys.modules.get("jax") is not None:
        get_backend("jax")  # so that the next batch is known
        raise ValueError(  # JAX would put its own message in the place of a TypeError
            f"JAX does not know {type(container).__name__} until a batch has been made for it. "
            'Make the batch with return_tensors="jax", or pass dict(batch).'
        )


@contextlib.contextmanager
def preserving_generators() -> Iterator[None]:
    """Afterwards, the global generators of Python, NumPy and torch are as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.preserving_generators() if (torch := imported_torch()) else contextlib.nullcontext():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

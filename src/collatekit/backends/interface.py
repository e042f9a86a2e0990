"""What a framework has to offer: conversion (`Backend`), random numbers (`Stream`) and arithmetic (`Ops`)."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, Self, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Container = Callable[[Mapping[str, object]], Mapping[str, object]]  # the class of batches


class Arithmetic(Protocol):
    """The operators that the hash uses. Python's integers have them, and so do all tensors."""

    def __add__(self, other: Self | int, /) -> Self: ...
    def __sub__(self, other: Self | int, /) -> Self: ...
    def __mul__(self, other: Self | int, /) -> Self: ...
    def __mod__(self, other: Self | int, /) -> Self: ...
    def __and__(self, other: Self | int, /) -> Self: ...
    def __or__(self, other: Self | int, /) -> Self: ...
    def __xor__(self, other: Self | int, /) -> Self: ...


class Tensor(Arithmetic, Protocol):
    """An array of any framework, NumPy included. Code outside a backend may use only these members."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> object: ...
    def __getitem__(self, index: int | slice, /) -> Self: ...
    def __invert__(self) -> Self: ...
    def __lt__(self, other: Self | int, /) -> Self: ...
    def __ge__(self, other: Self | int, /) -> Self: ...
    # Tensors compare cell by cell, although `object` promises one bool.
    def __eq__(self, other: Self | int, /) -> Self: ...  # type: ignore[override]
    def __ne__(self, other: Self | int, /) -> Self: ...  # type: ignore[override]


Words = TypeVar("Words", bound=Arithmetic)

# The tensors of one framework. A plain `Backend` is one whose framework is known only when the program runs.
if TYPE_CHECKING:
    import typing_extensions

    Native = typing_extensions.TypeVar("Native", bound=Tensor, default=Tensor)
else:
    Native = TypeVar("Native")  # `typing` has no defaults before Python 3.13.

WORD_MASK = 0xFFFFFFFF
NEEDS_SHARING = (
    "These rows come from a PackedDataset with group_by, so they are wider than its max_length unless the model "
    "computes each shared prefix only once."
)


class Stream(ABC):
    """Draws from one of the framework's generators or, given `None`, from its global one."""

    generator_type: ClassVar[type]

    def __init__(self, generator: object) -> None:
        self.generator = generator

    @staticmethod
    @abstractmethod
    def new_generator(seed: int) -> object: ...

    # Each framework has its own kind of generator and of state, and gets back only what it made.
    @staticmethod
    @abstractmethod
    def save(generator: Any, /) -> object:
        """The generator's state, as values that pickle to the same bytes in every run."""

    @staticmethod
    @abstractmethod
    def load(state: Any, /) -> object: ...

    @abstractmethod
    def checkpoint(self) -> Callable[[], object] | None:
        """A function that puts the generator back to where it is now, if the framework allows that."""

    @abstractmethod
    def bernoulli(self, like: Array, probability: float) -> Array:
        """One coin for each cell of `like`."""

    def bernoulli_among(self, allowed: Array, probability: float) -> Array:
        return self.bernoulli(allowed, probability) & allowed

    @abstractmethod
    def integers(self, like: Array, high: int) -> Array:
        """One integer below `high` for each cell of `like`."""

    @abstractmethod
    def below(self, high: int) -> int: ...

    @abstractmethod
    def permutation(self, size: int) -> Array: ...


class Ops(ABC, Generic[Words]):
    """Arithmetic on 32-bit words. By default they are held in wider signed integers, such as Python's own."""

    shift_left: Callable[[Words, Words], Words] = staticmethod(operator.ilshift)  # It may overwrite the words.
    shift_right: Callable[[Words, Words], Words] = staticmethod(operator.rshift)

    @abstractmethod
    def word(self, value: int | Words, like: Words | None = None) -> Words:
        """The low 32 bits of an integer or tensor, in a form that combines with the words in `like`."""

    def words(self, *values: int) -> tuple[Words, ...]:
        return tuple(map(self.word, values))

    def wrap(self, words: Words) -> Words:
        return words & WORD_MASK


class ArrayOps(Ops[Native]):
    """The few operations that the masking kernel needs. None may read a value, so that all of them can be traced."""

    where: Callable[..., Native]

    @abstractmethod
    def token_ids(self, ids: Native) -> Native:
        """The ids in a signed type that holds any id and the label -100."""

    @abstractmethod
    def cast_like(self, values: int | Native, like: Native) -> Native: ...

    @abstractmethod
    def row_cumsum(self, words: Native) -> Native: ...

    @abstractmethod
    def row_sum(self, words: Native) -> Native:
        """The sum over the last axis, which is kept with size 1."""


class Backend(ABC, Generic[Native]):
    name: ClassVar[str]
    tensor_types: ClassVar[tuple[type, ...]]
    stream: ClassVar[type[Stream]]
    ops: ArrayOps[Native]
    holds_text: ClassVar[bool] = False
    narrows_integers: ClassVar[bool] = False  # whether it may have `integer_limits`
    default_float: ClassVar[type] = np.float32

    def owns(self, value: object) -> TypeGuard[Native]:
        return isinstance(value, self.tensor_types)

    def to_numpy(self, tensor: Native, /) -> Array:
        array = np.asarray(tensor)
        return array.astype(np.float32) if array.dtype.name == "bfloat16" else array

    @abstractmethod
    def from_numpy(self, array: Array) -> Native: ...

    def on_host(self, array: Array, /) -> Array | Native:
        """As `from_numpy`, but never on another default device. The array itself where that makes no difference."""
        return array

    def default_floats(self, array: Array) -> Array | Native:
        """Floats in the dtype that the framework gives to Python's: as a tensor if NumPy lacks that dtype."""
        return array.astype(self.default_float, copy=False)

    def floats(self, array: Array, dtype: str) -> Native:
        """The array as a tensor for a model of this dtype."""
        return self.from_numpy(array)

    def integer_limits(self) -> tuple[int, int] | None:
        """The range of integers that survive `from_numpy`, if it narrows them."""
        return None

    def stack(self, rows: Sequence[Native]) -> Native | None:
        """The framework's own equally shaped rows as one tensor, with their dtype and device. Otherwise `None`."""
        return None

    def is_unsigned(self, tensor: Native) -> bool:
        return "uint" in str(tensor.dtype)

    def concatenate(self, rows: Sequence[Native]) -> tuple[Array, list[int]] | None:
        """The values and lengths of rows of one dtype, if there is a quicker way than converting each."""
        return None

    def overwrite(self, tensor: Native, array: Array) -> Native:
        """`tensor` with new values: the same object where tensors can change."""
        return self.beside(array, tensor)

    def beside(self, array: Array, tensor: Native) -> Native:
        """The array as a tensor on the device of another."""
        return self.from_numpy(array)

    def register_container(self, container: Container) -> None:
        return None

    def only_for_unpad(self, ids: Native, with_sharing: bool = False) -> Native:
        """The ids, marked so that a model refuses them unless it is unpadded and, if asked, shares prefixes."""
        return ids

    def move(self, tensor: Native, device: object, non_blocking: bool, dtype: object) -> Native:
        return tensor

"""What a framework has to offer: conversion (`Backend`), random numbers (`Stream`) and arithmetic (`Ops`)."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensor = Any  # of whichever framework, none of which has to be installed
Words = TypeVar("Words", int, Array)  # The hash is checked for these two. Tensors have the same operators.
Container = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]  # the class of batches

WORD_MASK = 0xFFFFFFFF
NEEDS_SHARING = (
    "These rows come from a PackedDataset with group_by, so they are wider than its max_length unless the model "
    "computes each shared prefix only once."
)


class Stream(ABC):
    """Draws from one of the framework's generators or, given `None`, from its global one."""

    generator_type: ClassVar[type]

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    @staticmethod
    @abstractmethod
    def new_generator(seed: int) -> object: ...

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
    def bernoulli(self, like: Tensor, probability: float) -> Tensor:
        """One coin for each cell of `like`."""

    def bernoulli_among(self, allowed: Tensor, probability: float) -> Tensor:
        return self.bernoulli(allowed, probability) & allowed

    @abstractmethod
    def integers(self, like: Tensor, high: int) -> Tensor:
        """One integer below `high` for each cell of `like`."""

    @abstractmethod
    def below(self, high: int) -> int: ...

    @abstractmethod
    def permutation(self, size: int) -> Array: ...


class Ops(Generic[Words]):
    """Arithmetic on 32-bit words, here held in wider signed integers such as Python's own."""

    shift_left: Callable[[Words, Words], Words] = staticmethod(operator.ilshift)  # It may overwrite the words.
    shift_right: Callable[[Words, Words], Words] = staticmethod(operator.rshift)

    def word(self, value: int | Tensor, like: Words | None = None) -> Tensor:
        """The low 32 bits of an integer or tensor, in a form that combines with the words in `like`."""
        return value & WORD_MASK

    def words(self, *values: int) -> tuple[Words, ...]:
        return tuple(map(self.word, values))

    def wrap(self, words: Words) -> Words:
        return words & WORD_MASK


class ArrayOps(Ops[Tensor]):
    """The few operations that the masking kernel needs. None may read a value, so that all of them can be traced.

    The defaults are NumPy's, and serve any array that has its methods and its uint32.
    """

    where: Callable[..., Tensor] = staticmethod(np.where)
    as_array: Callable[..., Tensor] = staticmethod(np.asarray)
    wide_integer: type = np.int64

    def wrap(self, words: Tensor) -> Tensor:
        return words

    def token_ids(self, ids: Tensor) -> Tensor:
        """The ids in a signed type that holds any id and the label -100."""
        return ids if ids.dtype == np.int32 else self.as_array(ids, self.wide_integer)

    def cast_like(self, values: int | Tensor, like: Tensor) -> Tensor:
        return self.as_array(values, like.dtype)

    def row_cumsum(self, words: Tensor) -> Tensor:
        return words.cumsum(-1, dtype=np.uint32)

    def row_sum(self, words: Tensor) -> Tensor:
        """The sum over the last axis, which is kept with size 1."""
        return words.sum(-1, dtype=np.uint32, keepdims=True)


class Backend(ABC):
    name: ClassVar[str]
    tensor_types: ClassVar[tuple[type, ...]]
    stream: ClassVar[type[Stream]]
    ops: ClassVar[ArrayOps]
    holds_text: ClassVar[bool] = False
    narrows_integers: ClassVar[bool] = False  # whether it may have `integer_limits`
    default_float: ClassVar[type] = np.float32

    def owns(self, value: object) -> bool:
        return isinstance(value, self.tensor_types)

    def to_numpy(self, tensor: Tensor, /) -> Array:
        array = np.asarray(tensor)
        return array.astype(np.float32) if array.dtype.name == "bfloat16" else array

    @abstractmethod
    def from_numpy(self, array: Array) -> Tensor: ...

    def on_host(self, array: Array, /) -> Array | Tensor:
        """As `from_numpy`, but never on another default device. The array itself where that makes no difference."""
        return array

    def default_floats(self, array: Array) -> Array | Tensor:
        """Floats in the dtype that the framework gives to Python's: as a tensor if NumPy lacks that dtype."""
        return array.astype(self.default_float, copy=False)

    def floats(self, array: Array, dtype: str) -> Tensor:
        """The array as a tensor for a model of this dtype."""
        return self.from_numpy(array)

    def integer_limits(self) -> tuple[int, int] | None:
        """The range of integers that survive `from_numpy`, if it narrows them."""
        return None

    def stack(self, rows: Sequence[Tensor]) -> Tensor | None:
        """The framework's own equally shaped rows as one tensor, with their dtype and device. Otherwise `None`."""
        return None

    def is_unsigned(self, tensor: Tensor) -> bool:
        return "uint" in str(tensor.dtype)

    def concatenate(self, rows: Sequence[Tensor]) -> tuple[Array, list[int]] | None:
        """The values and lengths of rows of one dtype, if there is a quicker way than converting each."""
        return None

    def overwrite(self, tensor: Tensor, array: Array) -> Tensor:
        """`tensor` with new values: the same object where tensors can change."""
        return self.beside(array, tensor)

    def beside(self, array: Array, tensor: Tensor) -> Tensor:
        """The array as a tensor on the device of another."""
        return self.from_numpy(array)

    def register_container(self, container: Container) -> None:
        return None

    def only_for_unpad(self, ids: Tensor, with_sharing: bool = False) -> Tensor:
        """The ids, marked so that a model refuses them unless it is unpadded and, if asked, shares prefixes."""
        return ids

    def move(self, tensor: Tensor, device: object, non_blocking: bool, dtype: object) -> Tensor:
        return tensor

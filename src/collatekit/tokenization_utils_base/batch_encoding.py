import copy
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast, overload

from .._mirror.padding.unpadded_columns import to_tensor
from ..backends import backend_of, get_backend, refuse_unregistered, use_container
from ..errors import warn
from ..layout.forms import mend_boundaries
from ..models.facts import is_instance
from ..pickles import Values
from .alignment import Alignment
from .enums import TensorType

if TYPE_CHECKING:
    import typing_extensions
    from tokenizers import Encoding

    _Value = typing_extensions.TypeVar("_Value", default=Any)

    # `Trainer` takes any mapping from a collator, but its annotation asks for a dict.
    class _Columns(dict[str, _Value]):
        data: dict[str, _Value]

else:
    _Value = TypeVar("_Value")
    _Columns = UserDict


class BatchEncoding(Alignment, _Columns[_Value], Generic[_Value]):
    """The mapping of column names to values that tokenizers and collators return.

    A column can also be read as an attribute. The output of a fast tokenizer can also map between tokens, words and
    characters.

    Args:
        data: The columns by name.
        encoding: The `tokenizers.Encoding` of each row, if a fast tokenizer made the batch.
        tensor_type: Convert the columns to this framework: "pt", "tf", "np", "jax" or "mlx".
        prepend_batch_axis: Add a first axis of size 1 during that conversion.
        n_sequences: 1 if each row is one text, and 2 if it is a pair.

    Example:
        >>> from collatekit import BatchEncoding
        >>> batch = BatchEncoding({"input_ids": [[5, 6], [7, 8]]}, tensor_type="np")
        >>> batch.input_ids.shape
        (2, 2)
    """

    def __init__(
        self,
        data: Mapping[str, Any] | None = None,
        encoding: "Encoding | Sequence[Encoding] | None" = None,
        tensor_type: str | TensorType | None = None,
        prepend_batch_axis: bool = False,
        n_sequences: int | None = None,
    ) -> None:
        if type(self) is BatchEncoding and type(data) is dict:
            self.data = data.copy()  # UserDict would set the items one by one
            if "cu_seq_lens_q" in data:
                mend_boundaries(self.data)
        else:
            _Columns.__init__(self, {} if data is None else data)
        self._encodings = [encoding] if hasattr(encoding, "n_sequences") else encoding
        self._n_sequences = self._encoded_sequences() if n_sequences is None and self._encodings else n_sequences
        self.convert_to_tensors(tensor_type=tensor_type, prepend_batch_axis=prepend_batch_axis)

    def _encoded_sequences(self) -> int | None:
        return self._encodings[0].n_sequences if self._encodings else None

    @property
    def n_sequences(self) -> int | None:
        """1 if each row is one text, 2 if it is a pair, and `None` if that is unknown."""
        return self._n_sequences

    @property
    def is_fast(self) -> bool:
        """Whether a fast tokenizer made this batch, so that lookups such as `word_ids` work."""
        return self._encodings is not None

    @property
    def encodings(self) -> "Sequence[Encoding] | None":
        """The `tokenizers.Encoding` of each row, if a fast tokenizer made this batch."""
        return self._encodings

    @overload
    def __getitem__(self, item: str) -> _Value: ...
    @overload
    def __getitem__(self, item: int) -> "Encoding": ...
    @overload
    def __getitem__(self, item: slice) -> "list[Encoding] | dict[str, _Value]": ...
    def __getitem__(self, item: str | int | slice) -> object:
        """A column by name. An index or slice gives `Encoding`s; without those, a slice cuts every column."""
        if isinstance(item, str):
            return self.data[item]
        if self._encodings is not None:
            return self._encodings[item]
        if isinstance(item, slice):
            return {name: None if value is None else cast(Any, value)[item] for name, value in self.data.items()}
        raise KeyError(f"The index {item!r} works only on a fast tokenizer's output. Use a column name or a slice.")

    def __getattr__(self, item: str) -> _Value:
        columns: dict[str, _Value] = self.__dict__.get("data", {})
        if item not in columns:
            if item == "__jax_array__":
                refuse_unregistered(self)
            raise AttributeError(f"{type(self).__name__} has no attribute or column {item!r}")
        return columns[item]

    def __getstate__(self) -> dict[str, object]:
        state: dict[str, object] = {"data": self.data, "encodings": self._encodings}
        if self._n_sequences != self._encoded_sequences():
            state["n_sequences"] = self._n_sequences  # Upstream ignores this key.
        return state

    def __setstate__(self, state: Values) -> None:
        self.data = state.get("data", {})
        self._encodings = state.get("encodings")
        self._n_sequences = state.get("n_sequences", self._encoded_sequences())

    def convert_to_tensors(self, tensor_type: str | TensorType | None = None, prepend_batch_axis: bool = False) -> Self:
        """Convert all columns in place, and return the batch. If one column fails, none is changed.

        Args:
            tensor_type: The framework: "pt", "tf", "np", "jax" or "mlx". With `None`, nothing happens.
            prepend_batch_axis: Add a first axis of size 1 to each column.
        """
        if tensor_type is not None:
            backend = get_backend(tensor_type)
            converted = {
                name: to_tensor(name, [value] if prepend_batch_axis and value is not None else value, backend)
                for name, value in self.data.items()
            }
            self.update(converted)
        return self

    def to(self, device: object, *, non_blocking: bool = False, keep_none: bool = False, dtype: object = None) -> Self:
        """Move the torch tensors to a device in place, also those inside dicts and lists. Return the batch.

        Args:
            device: A `torch.device`, its name, or the number of a GPU.
            non_blocking: Copy asynchronously where torch can.
            keep_none: Keep the entries that are `None`. By default they are removed.
            dtype: Also cast the floating-point tensors to this dtype.

        Example:
            >>> from collatekit import BatchEncoding
            >>> BatchEncoding({"input_ids": [[5, 6]], "labels": None}, tensor_type="pt").to("cpu")
            {'input_ids': tensor([[5, 6]])}
        """
        if not (isinstance(device, (str, int)) or is_instance(device, "torch", "device")):
            warn(
                f"BatchEncoding.to got {device!r}, which is not a device, and changed nothing. "
                "To cast floating tensors, call .to(device, dtype=...).",
            )
            return self

        def moved(value: Any, within: tuple[int, ...]) -> object:
            """`within` are the containers on the way here, since one may hold itself."""
            if (backend := backend_of(value)) is not None:
                return backend.move(value, device, non_blocking, dtype)
            if id(value) in within:
                return value
            inner = (*within, id(value))
            if value is self or (isinstance(value, BatchEncoding) and type(value).to is BatchEncoding.to):
                value.data = {
                    key: moved(item, inner) for key, item in value.data.items() if keep_none or item is not None
                }
                return value
            if len(within) == 1 and callable(getattr(value, "to", None)):  # Upstream calls no nested `.to`.
                return value.to(device=device, non_blocking=non_blocking)
            return _rebuilt(value, lambda item: moved(item, inner))

        moved(self, ())
        return self


def _rebuilt(value: object, change: Callable[[object], object]) -> object:
    """A container of the same type with its items changed, or the value itself if none of them changes."""
    if isinstance(value, (dict, UserDict)):
        changed = {key: new for key, item in value.items() if (new := change(item)) is not item}
        if changed:
            value = copy.copy(value)
            for key, item in changed.items():
                value[key] = item
    elif type(value) is list or type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        if set(map(type, value)) <= {int, float, str}:
            return value
        items = [change(item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    return value


use_container(BatchEncoding)

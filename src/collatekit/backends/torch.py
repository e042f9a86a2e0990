import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .interface import NEEDS_SHARING, WORD_MASK, Array, ArrayOps, Backend, Stream

TorchTensor: TypeAlias = Tensor  # for annotations in code that must not import torch

_CPU, _META = torch.device("cpu"), torch.device("meta")
_has_mode = torch.overrides.has_torch_function_unary


class IdsForUnpad(Tensor):
    """The ids of packed rows that only `unpad` keeps apart. It takes this mark off, so no embedding may meet it."""

    refusal = (
        "The examples in this packed batch stay apart only under collatekit.unpad, because the model was unpadded when "
        "the collator tried it. This model is not unpadded, or an adapter such as prompt tuning reads the ids before "
        "it. Call collatekit.unpad(model), or build the collator again with model=model."
    )

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function in (torch.nn.functional.embedding, torch.embedding):
            raise ValueError(cls.refusal)
        result = Tensor.__torch_function__(function, (), args, kwargs)
        # What is computed from the ids, such as token types or positions, may go into an embedding.
        return result.as_subclass(cls) if function in _KEEP_THE_IDS and isinstance(result, Tensor) else result

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _marked, (self.as_subclass(Tensor), isinstance(self, IdsForSharing))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


class IdsForSharing(IdsForUnpad):
    """The ids of rows that fit their `max_length` only if `unpad` computes each shared prefix once."""

    refusal = (
        f"{NEEDS_SHARING} This model is not unpadded, or an adapter or its head reads the ids before unpad does. "
        "Call collatekit.unpad(trainer) or collatekit.unpad(model), or leave out group_by."
    )


_MOVES = ("to", "cpu", "cuda", "pin_memory", "clone", "detach", "contiguous", "long", "int")
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze", "__getitem__", "masked_fill")
_KEEP_THE_IDS = {torch.cat, torch.stack, *(getattr(Tensor, name) for name in _MOVES + _RESHAPES)}


def _marked(ids: Tensor, with_sharing: bool = False) -> Tensor:
    return ids.as_subclass(IdsForSharing if with_sharing else IdsForUnpad)


class TorchStream(Stream):
    generator: torch.Generator | None
    generator_type = torch.Generator

    def __init__(self, generator: torch.Generator | None) -> None:
        super().__init__(generator)
        device = generator.device if generator is not None else torch.get_default_device() if _has_mode(0) else _CPU
        self._device = _CPU if device in (_CPU, _META) else device  # "meta" has no values to draw

    @staticmethod
    def new_generator(seed: int) -> torch.Generator:
        return torch.Generator().manual_seed(seed)

    @staticmethod
    def save(generator: torch.Generator) -> bytes:
        return generator.get_state().numpy().tobytes()

    @staticmethod
    def load(state: bytes) -> torch.Generator:
        return torch.Generator().set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def checkpoint(self) -> Callable[[], object] | None:
        generator = torch.default_generator if self.generator is None else self.generator
        return functools.partial(generator.set_state, generator.get_state())

    def bernoulli(self, like: Array, probability: float) -> Array:
        if self._device is not _CPU or torch.get_default_dtype() is not torch.float32:
            chances = torch.full(like.shape, probability, device=self._device)
            return torch.bernoulli(chances, generator=self.generator).bool().numpy(force=True)
        # The same bits, sooner. The parity tests guard this.
        uniform = np.empty(like.shape, np.float32)
        torch.from_numpy(uniform).uniform_(generator=self.generator)
        return uniform < np.float32(probability)

    def integers(self, like: Array, high: int) -> Array:
        return torch.randint(high, like.shape, generator=self.generator, device=self._device).numpy(force=True)

    def below(self, high: int) -> int:
        return int(torch.randint(high, (), generator=self.generator, device=self._device).item())

    def permutation(self, size: int) -> Array:
        return np.asarray(torch.randperm(size, generator=self.generator, device=self._device).numpy(force=True))


class TorchOps(ArrayOps[Tensor]):
    """torch has next to no uint32 arithmetic, so words live in int64."""

    where: Callable[..., Tensor] = torch.where  # A built-in function does not become a method.

    def word(self, value: int | Tensor, like: Tensor | None = None) -> Tensor:
        if isinstance(value, int):  # Python's integer stands in for a tensor, since it combines with one on any device.
            return value & WORD_MASK  # type: ignore[return-value]
        return torch.as_tensor(value, device=None if like is None else like.device).long() & WORD_MASK

    def token_ids(self, ids: Tensor) -> Tensor:
        return ids.long()

    def cast_like(self, values: int | Tensor, like: Tensor) -> Tensor:
        return torch.as_tensor(values, dtype=like.dtype, device=like.device)

    def row_cumsum(self, words: Tensor) -> Tensor:
        return words.cumsum(-1)

    def row_sum(self, words: Tensor) -> Tensor:
        return words.sum(-1, keepdim=True) & WORD_MASK


class TorchBackend(Backend[Tensor]):
    name = "pt"
    tensor_types = (Tensor,)
    stream = TorchStream
    ops = TorchOps()
    on_host = staticmethod(torch.from_numpy)
    only_for_unpad = staticmethod(_marked)

    def to_numpy(self, tensor: Tensor) -> Array:
        array: Array = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)
        return array

    def from_numpy(self, array: Array) -> Tensor:
        # A default device is a mode of torch's functions, and `from_numpy`, which is faster, ignores it.
        return torch.as_tensor(array) if _has_mode(0) or type(array) is not np.ndarray else torch.from_numpy(array)

    def default_floats(self, array: Array) -> Array | Tensor:
        dtype = torch.get_default_dtype()
        return array.astype(np.float32, copy=False) if dtype is torch.float32 else torch.as_tensor(array, dtype=dtype)

    def floats(self, array: Array, dtype: str) -> Tensor:
        return torch.as_tensor(array, dtype=getattr(torch, dtype))

    def stack(self, rows: Sequence[Tensor]) -> Tensor | None:
        try:
            return torch.stack(tuple(rows))
        except (TypeError, RuntimeError):
            return None

    def concatenate(self, rows: Sequence[Tensor]) -> tuple[Array, list[int]] | None:
        try:
            joined = torch.cat(tuple(rows))
        except RuntimeError:
            return None
        if joined.ndim != 1:
            return None
        lengths = list(map(Tensor.numel, rows))
        # An empty row is often a float tensor, which would make floats of the others.
        return (self.to_numpy(joined), lengths) if all(lengths) else None

    def overwrite(self, tensor: Tensor, array: Array) -> Tensor:
        return tensor.copy_(torch.from_numpy(array))

    def beside(self, array: Array, tensor: Tensor) -> Tensor:
        return torch.from_numpy(array).to(tensor.device)

    def preserving_generators(self) -> AbstractContextManager[object]:
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        return torch.random.fork_rng(devices)

    def move(self, tensor: Tensor, device: Any, non_blocking: bool, dtype: Any) -> Tensor:
        cast = {"dtype": dtype} if dtype is not None and tensor.is_floating_point() else {}
        return tensor.to(device=device, non_blocking=non_blocking, **cast)

    def worker_id(self) -> int | None:
        worker = torch.utils.data.get_worker_info()
        return None if worker is None else int(worker.id)

    def rank(self) -> int | None:
        distributed = torch.distributed
        return int(distributed.get_rank()) if distributed.is_available() and distributed.is_initialized() else None


BACKEND = TorchBackend()

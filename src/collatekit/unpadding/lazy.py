"""Computing an output on first use, as long as the model is still what it was in the call."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..backends import Array
from ..models.hooks import is_harmless
from .compiling import never_compiled

_SAMPLE = 1024


class Snapshot:
    """Remembers enough of some weights to tell whether they have changed, and the modes that a call ran in.

    Fused optimizers and writes to `.data` leave a tensor's version as it is, so a sample of the values is kept too.
    """

    def __init__(self, weights: Callable[[], Iterable[Tensor]], setting: Callable[[], Hashable], kind: str) -> None:
        self._weights, self._setting = weights, setting
        self._before = self._state()
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._has_gradients, self._is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def _state(self) -> tuple[Hashable, list[Tensor]]:
        weights = [weight for weight in self._weights() if not weight.is_meta]
        versions = tuple(0 if weight.is_inference() else weight._version for weight in weights)
        samples: dict[object, list[Tensor]] = {}
        with torch.no_grad():
            for weight in weights:
                if weight.is_floating_point() and weight.is_contiguous():  # Nobody trains quantized weights.
                    middle = max(weight.numel() - _SAMPLE, 0) // 2
                    sample = weight.view(-1)[middle : middle + _SAMPLE]
                    samples.setdefault((weight.device, weight.dtype), []).append(sample)
            return (versions, self._setting()), list(map(torch.cat, samples.values()))

    def require_no_change(self, output: str, fix: str) -> None:
        (facts, samples), (old_facts, old_samples) = self._state(), self._before
        pairs = zip(samples, old_samples, strict=False)
        if facts != old_facts or not all(_is_same(now, before) for now, before in pairs):
            raise RuntimeError(
                f"collatekit.unpad computes the {output} only on first use, but the model's weights or adapters have "
                f"changed since the call. {fix}"
            )

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        return torch.autocast(*self._autocast)

    @contextlib.contextmanager
    def as_in_the_call(self) -> Iterator[None]:
        with torch.inference_mode(self._is_inference), torch.set_grad_enabled(self._has_gradients), self.autocast():
            yield


def _is_same(one: Tensor, other: Tensor) -> bool:
    is_alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
    return is_alike and torch.equal(one.nan_to_num(), other.nan_to_num())


class LazyTensor(Tensor):
    """A tensor whose values are computed when an operation first needs them.

    It is lazy below autograd, so DDP and FSDP2 see an ordinary output. DDP clones it and accelerate casts it, and
    those copies are lazy too.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _compute: Callable[[], Tensor]
    _on_watch: Callable[[], None]  # It is called if the user asks for this tensor's gradient.
    _shared: list[Tensor]  # Empty until they are computed. A detached tensor shares this list.

    @staticmethod
    def __new__(
        cls: "type[LazyTensor]",
        compute: Callable[[], Tensor],
        on_watch: Callable[[], None],
        shape: Sequence[int],
        like: Tensor,
    ) -> "LazyTensor":
        lazy: LazyTensor = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        lazy._compute, lazy._on_watch, lazy._shared = compute, on_watch, []
        return lazy

    def retain_grad(self) -> None:
        self._on_watch()
        super().retain_grad()

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> object:
        if not is_harmless(hook):
            self._on_watch()
        return super().register_hook(hook)

    @never_compiled
    def _computed(self) -> Tensor:
        if not self._shared:
            self._shared.append(self._compute().contiguous())
        return self._shared[0]

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, operator: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:  # type: ignore[override]
        source, kwargs, aten = args[0], kwargs or {}, torch.ops.aten
        if isinstance(source, cls) and operator is aten.detach.default:
            alias = cls(source._compute, source._on_watch, source.shape, source)
            alias._shared = source._shared
            return alias
        if isinstance(source, cls) and not source._shared and operator in (aten.clone.default, aten._to_copy.default):
            like, compute = (
                operator(torch.empty(0, 0, 0, dtype=source.dtype, device=source.device), **kwargs),
                source._compute,
            )
            return cls(lambda: compute().to(like), source._on_watch, source.shape, like)
        args, kwargs = tree_map_only(cls, cls._computed, (args, kwargs))
        return operator(*args, **kwargs)

    # These read a tensor's memory without an operator.

    def _plain(self) -> Tensor:
        return self._computed().detach().requires_grad_(self.requires_grad)

    def numpy(self, *, force: bool = False) -> Array:
        return self._plain().numpy(force=force)

    def tolist(self) -> list[object]:
        return self._computed().tolist()

    def data_ptr(self) -> int:
        return self._computed().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._computed().untyped_storage()

    def __dlpack__(self, **options: Any) -> object:
        return self._plain().__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._plain().__reduce_ex__(protocol)

"""An attention mask that knows the examples of a row, and is never built as a square."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .block_attention import BlockAttention
from .compiling import never_compiled

# Questions about the shape and the dtype. Properties arrive as `__get__` and `__set__`.
_QUESTIONS = {"__get__", "__set__", "__len__", "dim", "size", "numel", "is_floating_point", "is_complex"}
# Gradient checkpointing and device maps call these, and they change no entry.
_COPIES = {"detach", "contiguous", "clone", "requires_grad_"}


class BlockMask(Tensor):
    """It looks like a boolean mask of shape (1, 1, width, width), which transformers hands to the attention as it is.

    When it reaches `scaled_dot_product_attention`, its `BlockAttention` runs instead. It has no entries, so a model
    that tries to compute with it gets an error, and never a wrong result.
    """

    attention: BlockAttention

    def __new__(cls, attention: BlockAttention, device: torch.device) -> Self:
        shape = (1, 1, attention.layout.width, attention.layout.width)
        mask: Self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        mask.attention = attention
        return mask

    def use(self, *parts: Tensor) -> BlockAttention:
        """Count that a layer attends with this mask, with these queries, keys and values."""
        if any(part.ndim != 4 or part.shape[0] != 1 or part.shape[2] != self.attention.layout.width for part in parts):
            raise _not_a_square("attention over other tokens than those of the row")
        self.attention.uses += 1
        return self.attention

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BlockMask({len(self.attention.layout.examples)} examples in {self.attention.layout.width} tokens)"

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        name, kwargs = function.__name__, kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name == "scaled_dot_product_attention":
                return _attend(*args, **kwargs)
            if name in _COPIES or (name in ("to", "__getitem__") and _changes_nothing(name, args, kwargs)):
                return args[0]
            if name in _QUESTIONS:
                return function(*args, **kwargs)
        raise _not_a_square(name)

    @classmethod
    def __torch_dispatch__(cls, function: object, types: object, args: object = (), kwargs: object = None) -> object:  # type: ignore[override]
        raise _not_a_square(str(function))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: BlockMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return attn_mask.use(query, key, value)(query, key, value, dropout_p, scale)


def _changes_nothing(method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call such as `mask[:, :, :, :width]` or `mask.to(device)` keeps the shape and the dtype."""
    mask, *rest = args
    if method == "to":
        return isinstance(mask, BlockMask) and torch.ones(0, dtype=torch.bool).to(*rest, **kwargs).dtype == torch.bool
    parts = rest[0] if isinstance(rest[0], tuple) else rest
    are_slices = all(part is Ellipsis or isinstance(part, slice) for part in parts)
    return are_slices and torch.empty(mask.shape, device="meta")[rest[0]].shape == mask.shape


def _not_a_square(operation: str) -> TypeError:
    return TypeError(
        f"The model uses its attention mask for {operation}, but the mask of collatekit.unpad works only in "
        "scaled_dot_product_attention. Call .remove() on the handle that unpad returned."
    )

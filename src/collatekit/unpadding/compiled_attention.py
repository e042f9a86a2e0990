"""Block attention inside compiled layers.

A block mask would break the graph of each layer, and its lengths would make a new graph for each batch. So compiled
layers get a ticket instead: an ordinary tensor that holds the number of a `BlockAttention`. One operator looks that
up when the graph runs. Its backward pass computes the attention again, as an operator cannot keep a graph.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .block_attention import BlockAttention

_TICKET = torch.complex128  # No real mask has this dtype.
_attentions = weakref.WeakValueDictionary[int, BlockAttention]()
_numbers = itertools.count()


def ticket(attention: BlockAttention) -> Tensor:
    """It has the four axes of a mask, and stays on the CPU. The caller keeps the attention alive."""
    _attentions[number := next(_numbers)] = attention
    return torch.full((1, 1, 1, 1), number, dtype=_TICKET, device="cpu").expand(1, 1, 1, attention.layout.width)


def is_ticket(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == _TICKET


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, scale: float | None) -> Tensor:
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    seed = torch.randint(2**62, (), device="cpu") if dropout else None
    output: Tensor = _forward(query.to(dtype), key.to(dtype), value.to(dtype), mask, seed, dropout, scale)
    return output


@contextlib.contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """Both passes have to drop the same scores."""
    with torch.random.fork_rng([device] * (device.type != "cpu"), enabled=seed is not None):
        if seed is not None:
            generators = getattr(getattr(torch, device.type), "default_generators", None)
            (generators[device.index] if generators else torch.default_generator).manual_seed(int(seed))
        yield


def _look_up(mask: Tensor) -> BlockAttention:
    return _attentions[int(mask[0, 0, 0, 0].real)]


@torch.library.custom_op("collatekit::block_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, seed: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    attention = _look_up(mask)
    attention.uses += 1
    with _seeded(seed, query.device):
        return _tokens_first_in_memory(attention(query, key, value, dropout, scale))


@torch.library.custom_op("collatekit::block_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seed: Tensor | None,
    dropout: float,
    scale: float | None,
) -> list[Tensor]:
    # torch switches autograd off inside an operator.
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
        _seeded(seed, query.device),
    ):
        query, key, value = (part.detach().requires_grad_() for part in (query, key, value))
        output = _look_up(mask)(query, key, value, dropout, scale)
        return list(map(_tokens_first_in_memory, torch.autograd.grad(output, (query, key, value), gradient)))


def _tokens_first_in_memory(part: Tensor) -> Tensor:
    """The compiler relies on the strides that `_like` gives."""
    like = _like(part, part.shape[-1])
    return part if part.stride() == like.stride() else like.copy_(part)


def _like(part: Tensor, size: int) -> Tensor:
    return part.new_empty(1, part.shape[2], part.shape[1], size).transpose(1, 2)


def _save(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


_forward.register_fake(lambda query, key, value, *_: _like(query, value.shape[-1]))
_backward.register_fake(lambda _, *inputs: [_like(part, part.shape[-1]) for part in inputs[:3]])
_forward.register_autograd(
    lambda ctx, gradient: (*_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None, None),
    setup_context=_save,
)

"""Our entries in transformers' table of attention functions. A call without one of our masks passes through them.

Given any mask, transformers repeats grouped keys and values, and each copy of a shared prefix would then be several
times too large. FlashAttention takes no mask at all. So the block mask is recognised here, before either happens.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from . import compiled_attention
from .block_mask import BlockMask
from .compiling import never_compiled

Attend = Callable[..., tuple[Tensor, Tensor | None]]
_MARK = "_takes_block_mask"
_BEYOND_SDPA = ("softcap", "position_bias", "head_mask", "s_aux")


def _table() -> Any:
    from transformers import modeling_utils

    return getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", {})


def attention_function(name: str | None) -> Attend | None:
    """The function that transformers or the user has registered under this name."""
    function: Attend | None = _table().get(name)
    return getattr(function, _MARK, function)


def accept_block_mask(name: str) -> None:
    table = _table()
    if name in table and not hasattr(table[name], _MARK):
        entry = _around_sdpa(table[name]) if name == "sdpa" else _around_flash_attention(table[name])
        setattr(entry, _MARK, table[name])
        # An entry of the instance would hide whatever somebody registers later.
        if hasattr(table, "register") and name not in table._local_mapping:
            table.register(name, entry)
        else:
            table[name] = entry


def _around_sdpa(plain: Attend) -> Attend:
    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        *args: object,
        **kwargs: object,
    ) -> tuple[Tensor, Tensor | None]:
        is_ours = isinstance(attention_mask, BlockMask) or compiled_attention.is_ticket(attention_mask)
        if not is_ours or args or any(kwargs.get(name) is not None for name in _BEYOND_SDPA):
            return plain(module, query, key, value, attention_mask, *args, **kwargs)
        route: Callable[..., Tensor] = (
            _attend_in_blocks if isinstance(attention_mask, BlockMask) else compiled_attention.attend
        )
        output = route(query, key, value, attention_mask, kwargs.get("dropout", 0.0), kwargs.get("scaling"))
        return output.transpose(1, 2).contiguous(), None

    return attend


@never_compiled
def _attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, dropout: float, scale: float | None
) -> Tensor:
    attention = mask.use(query, key, value)
    attention.uses_by_table += 1
    return attention(query, key, value, dropout, scale)


def _around_flash_attention(plain: Attend) -> Attend:
    @never_compiled
    def attend_in_blocks(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor | None]:
        key, value, edges = mask.use(query, key, value).for_flash_attention(key, value)
        return plain(module, query, key, value, None, *args, **kwargs | edges)

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        *args: object,
        **kwargs: object,
    ) -> tuple[Tensor, Tensor | None]:
        route: Attend = attend_in_blocks if isinstance(attention_mask, BlockMask) else plain
        return route(module, query, key, value, attention_mask, *args, **kwargs)

    return attend

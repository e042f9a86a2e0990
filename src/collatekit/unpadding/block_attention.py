"""Attention over one row of examples, in which a token sees only its own example.

Queries, keys and values have the shape (1, heads, width, size), as in `scaled_dot_product_attention`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn import functional

from ..backends import Array, Tensor
from ..layout.grouped import GroupedLayout, group_by_length
from ..layout.shared import SharedLayout

_Kept = TypeVar("_Kept")

# On a CPU, a call with a mask takes this many queries, so that the mask grows only with the length of an example.
_QUERIES_IN_A_CALL = 256
# On an accelerator, a further call costs as much as this many tokens, and a layer makes at most this many calls.
_CALL_COST, MOST_CALLS = 2048, 4


def is_accelerator(device: Any) -> bool:
    return bool(device.type != "cpu")


class BlockAttention:
    """All layers of one kind share this object, so that its indices and masks are made once for a batch.

    Args:
        layout: Where the examples are in the row.
        causal: Whether a token sees only the tokens before it.
        window: As in transformers: a causal token sees this many tokens, and another sees this many to each side.
    """

    def __init__(self, layout: SharedLayout, causal: bool, window: int | None) -> None:
        self.layout, self._causal = layout, causal
        self._longest = max(layout.examples.sizes)
        # How many tokens a token sees before it and after it.
        self._before = self._longest if window is None else min(window - causal, self._longest)
        self._after = 0 if causal else self._before
        self._kept: dict[object, Any] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        device = query.device
        if torch.is_autocast_enabled(device.type) and query.dtype != torch.float64:
            query, key, value = (part.to(torch.get_autocast_dtype(device.type)) for part in (query, key, value))
        if not is_accelerator(device):
            route = self._one_by_one
        else:
            route = self._in_one_kernel if _has_flash_kernel(query, key, value, options) else self._in_groups
        # The routes work on the shape (tokens, heads, size), which is how the projections lie in memory.
        return _heads_first(route(_tokens_first(query), _tokens_first(key), _tokens_first(value), options))

    def _one_by_one(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """One call for each example. On a CPU calls are cheap, and this computes no padding."""
        keys, values = (self._by_example(part).split(self.layout.examples.sizes) for part in (key, value))
        examples = zip(query.split(self.layout.added.sizes), keys, values, strict=True)
        return torch.cat([self._one_example(*example, options) for example in examples if len(example[0])])

    def _one_example(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """The queries are those of the example's last tokens. Another example computes its shared prefix."""
        length, shared = len(key), len(key) - len(query)
        if length <= self._before + 1 and shared <= len(query):
            # The causal kernel skips half of the scores. That saves more than blank queries for a short prefix cost.
            query = functional.pad(query, (0, 0, 0, 0, shared, 0)) if shared else query
            output = _attention(query, key, value, is_causal=self._causal, **options)
            return output[shared:] if shared else output

        band, outputs = self._keep(("band", query.device, query.dtype), lambda: self._band(query)), []
        starts = range(shared, length, _QUERIES_IN_A_CALL)
        for start, queries in zip(starts, query.split(_QUERIES_IN_A_CALL), strict=True):
            first, end = max(start - self._before, 0), min(start + len(queries) + self._after, length)
            mask = band[: len(queries), first - start + self._before : end - start + self._before]
            outputs.append(_attention(queries, key[first:end], value[first:end], attn_mask=mask, **options))
        return torch.cat(outputs)

    def _band(self, like: Tensor) -> Tensor:
        """The additive mask for consecutive queries. Its first column is the first key that the first query sees."""
        queries = min(_QUERIES_IN_A_CALL, self._longest)
        keys = torch.arange(-self._before, queries + self._after, device=like.device)
        visible = self._sees(torch.arange(queries, device=like.device), keys)
        return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)

    def _in_groups(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """One padded call for each group of examples of similar length."""
        places, masks, back = self._keep(("groups", query.device), lambda: self._groups(query.device))
        sizes, outputs = [shape.numel() for _, shape in masks], []
        gathered = (part.index_select(0, places).split(sizes) for part in (query, key, value))
        for (mask, shape), *parts in zip(masks, *gathered, strict=True):
            padded = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
            is_causal = self._causal and mask is None
            output = functional.scaled_dot_product_attention(*padded, mask, is_causal=is_causal, **options)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, back)

    def _groups(self, device: Any) -> tuple[Tensor, list[tuple[Tensor | None, Any]], Tensor]:
        """The place that each cell of the groups reads, each group's mask and shape, and the cell of each place."""
        examples = self.layout.examples
        groups = GroupedLayout(examples, group_by_length(examples.lengths, _CALL_COST, MOST_CALLS))
        places = self.layout.places[np.concatenate([tokens.ravel() for tokens in groups.tokens])]
        masks = [(self._group_mask(filled, device), torch.Size(filled.shape)) for filled in groups.filled]
        back = groups.places[self.layout.tokens]
        return torch.as_tensor(places, device=device), masks, torch.as_tensor(back, device=device)

    def _group_mask(self, filled: Array, device: Any) -> Tensor | None:
        # Padding is on the right, where no causal token sees it.
        real = None if self._causal or filled.all() else torch.as_tensor(filled, device=device)[:, None, None]
        if filled.shape[1] <= self._before + 1:
            return real
        columns = torch.arange(filled.shape[1], device=device)
        near = self._sees(columns, columns)
        # Padding may see padding, since a query that sees nothing can give NaN.
        return near if real is None else near & (real | ~real.mT)

    def _in_one_kernel(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """torch's FlashAttention for variable lengths. It aligns an example's last query with its last key."""
        edges = np.array([[0, *rows.ends] for rows in (self.layout.added, self.layout.examples)], np.int32)
        query_edges, key_edges = self._keep(("edges", query.device), lambda: torch.tensor(edges, device=query.device))
        has_window = self._before + 1 < self._longest
        # The public `varlen_attn` calls this operator too, but it has no dropout.
        output, *_ = torch.ops.aten._flash_attention_forward(
            query,
            self._by_example(key),
            self._by_example(value),
            query_edges,
            key_edges,
            max(self.layout.added.sizes),
            self._longest,
            options["dropout_p"],
            self._causal,
            return_debug_mask=False,
            scale=options["scale"],
            window_size_left=self._before if has_window else None,
            window_size_right=self._after if has_window else None,
        )
        return output

    def _by_example(self, part: Tensor) -> Tensor:
        """The keys or the values of whole examples, one after another. A shared prefix is copied for each."""
        if not self.layout.shares:
            return part
        places = self._keep(("places", part.device), lambda: torch.as_tensor(self.layout.places, device=part.device))
        return part.index_select(0, places)

    def _sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (keys >= queries[:, None] - self._before) & (keys <= queries[:, None] + self._after)

    def _keep(self, name: object, make: Callable[[], _Kept]) -> _Kept:
        if name not in self._kept:
            self._kept[name] = make()
        kept: _Kept = self._kept[name]
        return kept


def _has_flash_kernel(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    if not query.is_cuda or query.shape[-1] % 8:
        return False
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(query, key, value, None, options["dropout_p"], False, options["enable_gqa"])
    return bool(cuda.can_use_flash_attention(call))


def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    return _tokens_first(functional.scaled_dot_product_attention(*map(_heads_first, (query, key, value)), **options))


def _tokens_first(part: Tensor) -> Tensor:
    return part.squeeze(0).transpose(0, 1)


def _heads_first(part: Tensor) -> Tensor:
    return part.transpose(0, 1).unsqueeze(0)

"""Attention over one row of examples, in which a token sees only its own example.

Queries, keys and values have the shape (1, heads, width, size), as in `scaled_dot_product_attention`.
"""

import inspect
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen

from ..layout.shared import SharedLayout
from . import device
from .device import Upload
from .spread import Spread, groups_on

# On a CPU, a call with a mask takes this many queries, so that the mask grows only with the length of an example.
_QUERIES_IN_A_CALL = 256
# On a CPU, a call for each example costs more than padding if there are this many, of this mean length or less.
_MANY_EXAMPLES, _SHORT_EXAMPLE = 12, 48
_VARLEN_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


class _Options(TypedDict):
    """The keywords of `scaled_dot_product_attention` that all routes pass on."""

    dropout_p: float
    scale: float | None
    enable_gqa: bool


class BlockAttention:
    """All layers of one kind share this object, so that its indices and masks are made once for a batch.

    Args:
        layout: Where the examples are in the row.
        causal: Whether a token sees only the tokens before it.
        window: As in transformers: a causal token sees this many tokens, and another sees this many to each side.
        upload: Takes the indices to the device.
    """

    def __init__(self, layout: SharedLayout, causal: bool, window: int | None, upload: Upload) -> None:
        self.layout, self._causal, self._upload = layout, causal, upload
        self._longest = max(layout.examples.sizes)
        # How many tokens a token sees before it and after it.
        self._before = self._longest if window is None else min(window - causal, self._longest)
        self._after = 0 if causal else self._before
        # An example that is a prefix of another has no query of its own, so it needs no keys either.
        has_queries = layout.added.lengths > 0
        queries, keys = layout.added.lengths[has_queries], layout.examples.lengths[has_queries]
        self._query_sizes, self._key_sizes = queries.tolist(), keys.tolist()
        self._edges = upload.add(np.pad(np.stack([queries, keys]).cumsum(1), ((0, 0), (1, 0))))
        self._key_places = upload.add(layout.places[layout.examples.spread(has_queries)]) if layout.shares else None
        self.groups: Spread | None = None
        self._squares: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        self._bands: dict[torch.dtype, Tensor] = {}
        self._group_masks: dict[torch.device, list[Tensor | None]] = {}
        self._sent_edges: dict[torch.device, tuple[Tensor, Tensor]] = {}
        # How often a layer has used this, and how often it came through transformers' table of attention functions.
        self.uses = self.uses_by_table = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None) -> Tensor:
        kind = query.device.type
        if not query.is_meta and torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
            query, key, value = (part.to(torch.get_autocast_dtype(kind)) for part in (query, key, value))
        options = _Options(dropout_p=dropout, scale=scale, enable_gqa=query.shape[1] != key.shape[1])
        if not device.is_accelerator(query.device):
            examples = self.layout.examples
            are_short = len(examples) >= _MANY_EXAMPLES and examples.total <= _SHORT_EXAMPLE * len(examples)
            route = self._in_groups if are_short else self._one_by_one
        else:
            route = self._in_one_kernel if _has_flash_kernel(query, key, value, options) else self._in_groups
        # The routes work on the shape (tokens, heads, size), which is how the projections lie in memory.
        return _heads_first(route(_tokens_first(query), _tokens_first(key), _tokens_first(value), options))

    def for_flash_attention(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, dict[str, object]]:
        """The keys, the values and the keywords that transformers' own FlashAttention function takes."""
        keys, values = (_heads_first(self._by_example(_tokens_first(part))) for part in (key, value))
        query_edges, key_edges = self._edges_on(key.device)
        edges = {"cu_seq_lens_q": query_edges, "cu_seq_lens_k": key_edges}
        return keys, values, edges | {"max_length_q": max(self._query_sizes), "max_length_k": self._longest}

    def squares(self, groups: Spread, dtype: torch.dtype, on: torch.device) -> list[Tensor]:
        """For each group, the mask that transformers would make: a boolean one, or one that is added to the scores."""
        if (key := (dtype, on)) not in self._squares:
            self._squares[key] = []
            for number, (examples, width) in enumerate(groups.shapes):
                mask = self._square(self._real_keys(groups, number, on), width, on)
                if dtype != torch.bool:
                    mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
                self._squares[key].append(mask.expand(examples, 1, width, width))
        return list(self._squares[key])

    def _one_by_one(self, query: Tensor, key: Tensor, value: Tensor, options: _Options) -> Tensor:
        """One call for each example, which computes no padding."""
        keys, values = (self._by_example(part).split(self._key_sizes) for part in (key, value))
        examples = zip(query.split(self._query_sizes), keys, values, strict=True)
        return torch.cat([self._one_example(*example, options) for example in examples])

    def _one_example(self, query: Tensor, key: Tensor, value: Tensor, options: _Options) -> Tensor:
        """The queries are those of the example's last tokens. Another example computes its shared prefix."""
        length, shared = len(key), len(key) - len(query)
        if length <= self._before + 1 and shared <= len(query):
            # The causal kernel skips half of the scores. That saves more than blank queries for a short prefix cost.
            query = functional.pad(query, (0, 0, 0, 0, shared, 0)) if shared else query
            output = _attention(query, key, value, options, is_causal=self._causal)
            return output[shared:] if shared else output

        if query.dtype not in self._bands:
            self._bands[query.dtype] = self._band(query)
        band, outputs = self._bands[query.dtype], []
        starts = range(shared, length, _QUERIES_IN_A_CALL)
        for start, queries in zip(starts, query.split(_QUERIES_IN_A_CALL), strict=True):
            first, end = max(start - self._before, 0), min(start + len(queries) + self._after, length)
            mask = band[: len(queries), first - start + self._before : end - start + self._before]
            outputs.append(_attention(queries, key[first:end], value[first:end], options, mask))
        return torch.cat(outputs)

    def _band(self, like: Tensor) -> Tensor:
        """The additive mask for consecutive queries. Its first column is the first key that the first query sees."""
        queries = min(_QUERIES_IN_A_CALL, self._longest)
        keys = torch.arange(-self._before, queries + self._after, device=like.device)
        visible = self._sees(torch.arange(queries, device=like.device), keys)
        return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)

    def _in_groups(self, query: Tensor, key: Tensor, value: Tensor, options: _Options) -> Tensor:
        """One padded call for each group of examples of similar length."""
        groups = self.groups_on(on := query.device)
        if on not in self._group_masks:
            self._group_masks[on] = [self._group_mask(groups, number, on) for number in range(len(groups.shapes))]
        if query.is_cuda and options["enable_gqa"]:  # CUDA's kernel for masks and float32 takes no grouped keys.
            key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
            options = options | {"enable_gqa": False}
        outputs = []
        for mask, *group in zip(self._group_masks[on], *map(groups.of, (query, key, value)), strict=True):
            queries, keys, values = (part.transpose(1, 2) for part in group)
            is_causal = self._causal and mask is None
            output = functional.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=is_causal, **options
            )
            outputs.append(output.transpose(1, 2))
        return groups.gather(outputs)

    def groups_on(self, on: torch.device) -> Spread:
        if self.groups is None:
            groups = groups_on(on, self.layout.examples.lengths, call_cost_on_cpu=2 * _SHORT_EXAMPLE)
            self.groups = Spread(self.layout, groups, self._upload)
        return self.groups

    def _group_mask(self, groups: Spread, number: int, on: torch.device) -> Tensor | None:
        real, width = self._real_keys(groups, number, on), groups.shapes[number][1]
        return real if width <= self._before + 1 else self._square(real, width, on)

    def _real_keys(self, groups: Spread, number: int, on: torch.device) -> Tensor | None:
        if self._causal or not groups.is_padded[number]:  # Padding is on the right, where no causal token sees it.
            return None
        return groups.filled[number].on(on).bool()[:, None, None]

    def _square(self, real: Tensor | None, width: int, on: torch.device) -> Tensor:
        columns = torch.arange(width, device=on)
        near = self._sees(columns, columns)
        # Padding may see padding, since a query that sees nothing can give NaN.
        return near if real is None else near & (real | ~real.mT)

    def _in_one_kernel(self, query: Tensor, key: Tensor, value: Tensor, options: _Options) -> Tensor:
        """torch's FlashAttention for variable lengths. It aligns an example's last query with its last key."""
        rows = query, self._by_example(key), self._by_example(value), *self._edges_on(query.device)
        sizes = max(self._query_sizes), self._longest
        window = (self._before, self._after) if self._before + 1 < self._longest else (-1, 0 if self._causal else -1)
        grouped = {"enable_gqa": True} if options["enable_gqa"] else {}
        if not options["dropout_p"] and (_VARLEN_TAKES_GROUPS or not grouped):
            output: Any = varlen.varlen_attn(*rows, *sizes, scale=options["scale"], window_size=window, **grouped)  # type: ignore[arg-type]
        else:  # This is the operator behind `varlen_attn`, which has no dropout, and no grouped keys in torch 2.11.
            limits = {"scale": options["scale"], "window_size_left": window[0], "window_size_right": window[1]}
            operator = torch.ops.aten._flash_attention_forward
            output, *_ = operator(*rows, *sizes, options["dropout_p"], self._causal, False, **limits)
        result: Tensor = output
        return result

    def _edges_on(self, on: torch.device) -> tuple[Tensor, Tensor]:
        """Where each example's queries begin and end, and where its keys do."""
        if on not in self._sent_edges:
            of_queries, of_keys = (edges.to(torch.int32) for edges in self._edges.on(on))
            self._sent_edges[on] = of_queries, of_keys
        return self._sent_edges[on]

    def _by_example(self, part: Tensor) -> Tensor:
        """The keys or the values of whole examples, one after another. A shared prefix is copied for each."""
        return part if self._key_places is None else part.index_select(0, self._key_places.on(part.device))

    def _sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (keys >= queries[:, None] - self._before) & (keys <= queries[:, None] + self._after)


def _has_flash_kernel(query: Tensor, key: Tensor, value: Tensor, options: _Options) -> bool:
    if not query.is_cuda or query.shape[-1] % 8:
        return False
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(query, key, value, None, options["dropout_p"], False, options["enable_gqa"])
    return bool(cuda.can_use_flash_attention(call))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, options: _Options, mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    query, key, value = map(_heads_first, (query, key, value))
    output = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, **options)
    return _tokens_first(output)


def _tokens_first(part: Tensor) -> Tensor:
    return part.squeeze(0).transpose(0, 1)


def _heads_first(part: Tensor) -> Tensor:
    return part.transpose(0, 1).unsqueeze(0)

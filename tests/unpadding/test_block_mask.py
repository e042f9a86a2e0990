"""Every route of the block mask against attention over each example alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from collatekit.layout.grouped import group_by_length
from collatekit.layout.shared import SharedLayout
from collatekit.rows.ragged import Rows
from collatekit.unpadding import block_attention
from collatekit.unpadding.block_mask import BlockMask
from collatekit.unpadding.device import Upload

from .support import distance, examples, needs_cuda


def layout_of(rows, shares=True, shortest=16):
    keys = np.concatenate(rows)[:, None] if shares else None
    return SharedLayout(Rows(list(map(len, rows))), keys, shortest)


def attention_over(layout, causal, window):
    return block_attention.BlockAttention(layout, causal, window, Upload())


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=1, max_size=8))
def test_each_distinct_prefix_has_one_place(rows):
    layout = layout_of(rows, shortest=1)
    prefixes = [tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)]
    assert [prefixes[token] for token in layout.tokens[layout.places]] == prefixes
    assert layout.width == len(set(prefixes))


def test_a_short_prefix_is_not_shared():
    assert [layout_of(examples((3, 3), prefix)).shares for prefix in (15, 16)] == [False, True]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=7), st.integers(1, 20))
def test_no_other_cut_of_the_sorted_lengths_costs_less(lengths, group_cost):
    def cost(groups):
        return sum(len(group) * max(group) + group_cost for group in groups)

    groups = group_by_length(np.array(lengths), group_cost)
    cuts = ([cut for cut in range(1, len(lengths)) if bits >> cut & 1] for bits in range(0, 2 ** len(lengths), 2))
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert cost([np.array(lengths)[group] for group in groups]) == min(
        cost(np.split(np.sort(lengths), cut)) for cut in cuts
    )


def alone(layout, causal, window, query, key, value):
    outputs = []
    for places in np.split(layout.places, layout.examples.ends[:-1]):
        back = torch.arange(len(places))[:, None] - torch.arange(len(places))
        reach = window or len(places)
        visible = (back >= 0) & (back < reach) if causal else back.abs() <= reach
        keys, values = (part[:, :, places].repeat_interleave(2, 1) for part in (key, value))
        scores = (query[:, :, places] @ keys.mT * 0.3).masked_fill(~visible, -torch.inf)
        outputs.append(scores.softmax(-1) @ values)
    return torch.cat(outputs, 2)[:, :, layout.tokens]


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr("collatekit.unpadding.device.is_accelerator", lambda device: True)
    monkeypatch.setattr("collatekit.unpadding.spread._CALL_COST_ON_ACCELERATOR", 16)


ROUTES = [
    ("one by one", "cpu", torch.float32),
    ("groups", "cpu", torch.float32),
    pytest.param("groups", "cuda", torch.float32, marks=needs_cuda),
    pytest.param("one kernel", "cuda", torch.bfloat16, marks=needs_cuda),
    pytest.param("one kernel", "cuda", torch.float16, marks=needs_cuda),
]


@pytest.mark.parametrize("window", [None, 1, 5, 280])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("route", "device", "dtype"), ROUTES)
def test_outputs_and_gradients(route, device, dtype, causal, window, request):
    if route == "groups":
        request.getfixturevalue("as_on_an_accelerator")
    rows = [*examples((3, 300, 1, 30), prefix=20), *examples((1, 12), seed=1), *examples((270, 280), 290, seed=2)]
    layout = layout_of([*rows, rows[0], rows[0][:18]], shares=causal)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, layout.width, 8, requires_grad=True) for heads in (4, 2, 2)]
    mask = BlockMask(attention_over(layout, causal, window), device)

    moved = [part.to(device, dtype) for part in inputs]
    found = functional.scaled_dot_product_attention(*moved, mask, scale=0.3, enable_gqa=True).float().cpu()
    expected, weights = alone(layout, causal, window, *inputs), torch.randn(found.shape)
    gradients = [torch.cat(torch.autograd.grad(output, inputs, weights), 1) for output in (found, expected)]
    assert max(distance(found, expected), distance(*gradients)) < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize(("route", "device", "dtype"), ROUTES)
def test_dropout_is_applied(route, device, dtype, request):
    if route == "groups":
        request.getfixturevalue("as_on_an_accelerator")
    layout = layout_of(examples((200, 90)))
    ones = torch.ones(1, 4, layout.width, 8, device=device, dtype=dtype)
    mask = BlockMask(attention_over(layout, False, None), device)
    torch.manual_seed(0)
    output = functional.scaled_dot_product_attention(ones, ones, ones, mask, dropout_p=0.5).float()
    assert abs(output.mean() - 1) < 0.02 < output.std()


@pytest.mark.usefixtures("as_on_an_accelerator")
def test_an_accelerator_gets_a_few_calls_for_any_number_of_examples(monkeypatch):
    layout, calls = layout_of(examples(range(1, 200), prefix=20)), []
    attend, query = functional.scaled_dot_product_attention, torch.ones(1, 1, layout.width, 1)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or attend(*a, **k))
    attend(query, query, query, BlockMask(attention_over(layout, True, None), "cpu"))
    assert 1 < len(calls) <= 4


def test_the_mask_can_be_handed_on_but_not_computed_with():
    mask = BlockMask(attention_over(layout_of(examples((3, 4))), True, None), "cpu")
    assert (mask.shape, mask.dtype) == ((1, 1, 7, 7), torch.bool)
    assert mask[:, :, :, :7] is mask.to("cpu") is mask.detach() is mask
    for use in (lambda: torch.add(mask, 1), lambda: mask[..., :6], lambda: mask.to(torch.float32), lambda: mask[0]):
        with pytest.raises(TypeError, match="works only in scaled_dot_product_attention"):
            use()

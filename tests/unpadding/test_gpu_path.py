"""What `unpad` does on a GPU, as far as a CPU can check it."""

import inspect

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import varlen

import collatekit
from collatekit.unpadding import block_attention, gain
from collatekit.unpadding.device import Upload

from .support import Recorder, assert_like_the_plain_call, build, examples, padded
from .test_block_mask import layout_of

ROWS = examples((9, 2, 30), prefix=20)


@pytest.fixture
def with_the_kernel(monkeypatch):
    monkeypatch.setattr("collatekit.unpadding.device.is_accelerator", lambda device: True)
    monkeypatch.setattr(block_attention, "_has_flash_kernel", lambda *arguments: True)


@pytest.mark.usefixtures("with_the_kernel")
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_a_layer_makes_one_call_of_varlen_attn_with_grouped_keys_as_they_are(name, monkeypatch):
    from tests.flash_stand_in import attend_varlen

    calls = []

    def kernel(*rows, scale, window_size, enable_gqa=False):
        calls.append([part.shape[:2] for part in rows[:3]])
        return attend_varlen(*rows, softmax_scale=scale, window_size=window_size)

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(block_attention, "_VARLEN_TAKES_GROUPS", True)
    assert_like_the_plain_call(build(name), padded([*ROWS, ROWS[0]]))
    heads = 4 if name == "gpt2" else 2
    assert calls[-2:] == [[(61, 4), (101, heads), (101, heads)]] * 2


@pytest.mark.usefixtures("with_the_kernel")
@pytest.mark.parametrize(("dropout", "heads"), [(0.0, 4), (0.0, 2), (0.1, 2)])
@pytest.mark.parametrize("window", [None, 5])
def test_the_real_operators_take_our_arguments(dropout, heads, window):
    """On the meta device they check their arguments and compute only shapes."""
    attention = block_attention.BlockAttention(layout_of(ROWS), True, window, Upload())
    parts = [torch.empty(1, count, 61, 8, dtype=torch.bfloat16, device="meta") for count in (4, heads, heads)]
    with Recorder(torch.ops.aten._flash_attention_forward) as private:
        assert attention(*parts, dropout, 0.3).shape == (1, 4, 61, 8)
    has_groups = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
    assert bool(private.calls) == bool(dropout or (heads == 2 and not has_groups))


def test_on_a_cpu_too_grouped_keys_reach_the_attention_as_they_are():
    model = build()
    with collatekit.unpad(model):
        model(**padded(ROWS))
        with Recorder(functional.scaled_dot_product_attention) as recorder:
            model(**padded(ROWS))
    assert {key.shape[1] for _, key, *_ in recorder.calls} == {2}


@pytest.mark.parametrize(
    ("flops", "attention_cost", "reason"),
    [(1e9, 1, None), (1e15, 1, "the GPU waits for Python"), (1e9, 4, "too little to gain")],
)
def test_a_gpu_gets_the_plain_call_where_that_is_faster(flops, attention_cost, reason, monkeypatch):
    monkeypatch.setattr(gain, "_gpu", lambda device: gain._Gpu(flops, attention_cost))
    handle = assert_like_the_plain_call(build(), padded(examples((300, 240))))
    assert handle.tokens_computed == (540 if reason is None else 600) and (reason or "") in repr(handle)

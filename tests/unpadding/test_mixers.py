"""Hybrids and eager attention run in one row. Only the modules that need whole examples get them."""

import copy
import gc
import pickle

import peft
import pytest
import torch

import collatekit
from utils.sweep.tiny import tiny_model

from .support import (
    IS_4X,
    Recorder,
    assert_like_each_example_alone,
    assert_like_the_plain_call,
    build,
    distance,
    examples,
    gradient,
    packed,
    padded,
)

pytestmark = pytest.mark.skipif(IS_4X, reason="transformers 4 lacks most of these models.")

ROWS = [*examples((9, 2, 14), prefix=20), *examples((1, 45), seed=1)]
DISTINCT = 20 + 9 + 2 + 14 + 1 + 45
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe", "nemotron_h", "granitemoehybrid"]
HYBRIDS += ["bamba", "falcon_h1", "jamba", "kimi_linear", "olmo_hybrid"]


def hybrid(name="qwen3_5_text"):
    return tiny_model("causal", name, "eager" if name == "gemma2" else None).train()


def patched(model):
    return [name for name, module in model.named_modules() if "forward" in vars(module)]


@pytest.mark.parametrize("name", [*HYBRIDS, "gemma2", "gpt_oss"])
def test_the_row_has_each_distinct_token_once(name):
    handle = assert_like_the_plain_call(hybrid(name), padded(ROWS), 1e-4)
    assert (handle.mode, handle.tokens_computed) == ("shared", DISTINCT)


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", "gpt_oss"])
def test_packed_rows_and_low_precision(name):
    assert assert_like_each_example_alone(hybrid(name), ROWS, packed(ROWS), 1e-4).tokens_computed == DISTINCT
    assert assert_like_the_plain_call(hybrid(name).bfloat16(), padded(ROWS), 0.1).mode == "shared"


def test_a_convolution_sees_groups_of_similar_length_and_linear_layers_see_a_prefix_once():
    model, rows = build("lfm2"), [*examples((3, 5, 4), prefix=200), *examples((6, 7), seed=1)]
    handle, layer = collatekit.unpad(model), model.model.layers[0]
    model(**padded(rows))
    with Recorder(torch.nn.functional.linear) as linear, Recorder(torch.conv1d) as convolution:
        model(**padded(rows))

    def shapes(module):
        return sorted(tuple(states.shape[:2]) for states, weight, *_ in linear.calls if weight is module.weight)

    assert shapes(layer.feed_forward.w1) == [(1, 225)] and shapes(layer.conv.in_proj) == [(1, 13), (1, 212)]
    assert [tuple(states.shape[::2]) for states, *_ in convolution.calls] == [(3, 205), (2, 7)]
    weights = [sum(one.numel() for one in part.parameters()) for part in (layer.conv, model.model, model.lm_head)]
    work = round((3 * 205 + 2 * 7 - 225) * weights[0] / (weights[1] - weights[2]))
    assert handle.tokens_computed == 2 * 225 and f"added the work of {2 * work} tokens" in repr(handle)
    assert f"saved {1 - (225 + work) / (5 * 205):.0%}" in repr(handle)


@pytest.mark.parametrize("name", ["lfm2", "gemma2"])
def test_prefixes_that_reach_across_groups_of_very_different_length(name):
    first, second = examples((1, 60, 130), prefix=30), examples((25, 95, 170), prefix=20, seed=1)
    rows = [*first, *second, first[2][:100], first[2], second[2][:60] + first[2]]
    assert assert_like_the_plain_call(build(name), padded(rows)).tokens_computed < 0.7 * sum(map(len, rows))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma2"])
def test_checkpointing_with_lora_and_two_calls_before_one_backward_pass(name, reentrant):
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(hybrid(name), settings)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    batches, before = [padded(ROWS), padded(examples((30, 3, 8), prefix=17, seed=2))], patched(model)
    expected = gradient(model, sum(model(**batch).loss for batch in batches))
    with collatekit.unpad(model) as handle:
        loss = sum(model(**batch).loss for batch in batches)
    # The layers run again after the handle is removed.
    assert distance(gradient(model, loss), expected) < 1e-4 and handle.tokens_computed == DISTINCT + 17 + 41
    del loss
    gc.collect()
    assert patched(model) == before


class Convolution(torch.nn.Module):
    """Keeps the examples of one row apart when it gets their numbers, as the kernel of causal-conv1d does."""

    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(32, 32)

    def forward(self, hidden_states, attention_mask=None, seq_idx=None, **_):
        before = torch.nn.functional.pad(hidden_states, (0, 0, 1, -1))
        if seq_idx is not None:
            before = before * (seq_idx.diff(prepend=seq_idx[:, :1]) == 0)[..., None]
        return self.projection(hidden_states + before)


def test_a_kernel_for_variable_lengths_gets_no_padding():
    model = build("lfm2")
    model.model.layers[0].conv = Convolution()
    assert assert_like_the_plain_call(model, padded(ROWS)).mode == "shared"
    with collatekit.unpad(model), Recorder(torch.nn.functional.pad) as shifts:
        model(**padded(ROWS))
    assert [states for states, *_ in shifts.calls if states.ndim == 3][-1].shape[:2] == (1, sum(map(len, ROWS)))


@pytest.mark.parametrize("name", ["lfm2", "gpt_oss"])
def test_a_first_call_in_inference_mode(name):
    model = hybrid(name).eval()
    with collatekit.unpad(model) as handle, torch.inference_mode():
        model(**padded(ROWS))
    assert (handle.mode, handle.tokens_computed) == ("shared", DISTINCT)


def test_copies_and_generation():
    model, batch = build("lfm2"), padded(ROWS)
    prompt = {"input_ids": batch["input_ids"][:2, :20], "max_new_tokens": 4, "do_sample": False}
    expected, generated = gradient(model, model(**batch).loss), model.generate(**prompt)
    collatekit.unpad(model)
    model(**batch)
    assert torch.equal(model.generate(**prompt), generated)
    for copied in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with collatekit.unpad(copied) as handle:
            before, output = handle.tokens_computed, copied(**batch)
        assert handle.tokens_computed - before == DISTINCT and not patched(copied)
        assert distance(gradient(copied, output.loss), expected) < 2e-5

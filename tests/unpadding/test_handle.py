"""The handle, and what else people do with a model that is unpadded."""

import copy
import inspect
import pickle
import types

import accelerate
import peft
import pytest
import torch

import collatekit
from collatekit.rehearsal import rehearsal
from collatekit.unpadding import handle_of
from tests.support import pack_by_hand

from .support import (
    assert_like_each_example_alone,
    assert_like_the_plain_call,
    build,
    distance,
    examples,
    packed,
    padded,
)


def test_the_handle_counts_and_undoes():
    model = build()
    attributes = set(vars(model)), set(vars(model.model))
    with collatekit.unpad(model) as handle:
        assert collatekit.unpad(model) is handle is handle_of(model) and "no batch" in repr(handle)
        model(**padded())
        with rehearsal():
            model(**padded())
        assert repr(handle) == "<LlamaForCausalLM computed 79 of 200 tokens in the mode 'shared', so unpad saved 60%.>"
    handle.remove()
    model(**padded())
    assert (set(vars(model)), set(vars(model.model))) == attributes
    assert handle.tokens_given == 200 and handle_of(model) is None


@pytest.mark.parametrize("thing", ["gpt2", torch.nn.Linear(1, 1)])
def test_other_things_are_refused(thing):
    with pytest.raises(TypeError, match="takes a torch model of transformers"):
        collatekit.unpad(thing)
    assert handle_of(thing) is None


def test_two_models_in_one_module_are_refused():
    with pytest.raises(ValueError, match="holds 2 models"):
        collatekit.unpad(torch.nn.ModuleList([build(), build()]))


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights_and_has_its_own_handle(copier):
    model = build()
    handle = collatekit.unpad(model)
    expected = model(**padded()).loss
    twin = copier(model)
    torch.nn.init.zeros_(model.model.norm.weight)
    handle.remove()
    assert twin(**padded()).loss == expected
    assert (handle.tokens_computed, handle_of(twin).tokens_computed) == (79, 2 * 79)


def test_saving_and_the_signature(tmp_path):
    model = build()
    before = list(model.state_dict()), inspect.signature(model.forward), inspect.signature(model.model.forward)
    collatekit.unpad(model)
    expected = model(**padded()).loss
    assert (
        list(model.state_dict()),
        inspect.signature(model.forward),
        inspect.signature(model.model.forward),
    ) == before
    model.save_pretrained(tmp_path)
    assert distance(type(model).from_pretrained(tmp_path)(**padded()).loss, expected) < 2e-5


@pytest.mark.parametrize("unpads_first", [True, False])
def test_the_hooks_of_accelerate_stay(unpads_first):
    model, calls = build(), []
    hook = accelerate.hooks.ModelHook()
    hook.post_forward = lambda module, output: calls.append(1) or output
    handle = collatekit.unpad(model) if unpads_first else None
    accelerate.hooks.add_hook_to_module(model, hook)
    with handle or collatekit.unpad(model) as handle:
        model(**padded())
    model(**padded())
    assert (len(calls), handle.tokens_computed) == (2, 79)


@pytest.fixture
def accelerator():
    """accelerate keeps one state for the process, which other tests set without mixed precision."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_copy_after_accelerate_has_added_mixed_precision(accelerator):
    model = build("llama", "")
    signature, handle = inspect.signature(model.forward), collatekit.unpad(model)
    twin = copy.deepcopy(accelerator.prepare(model))
    assert inspect.signature(twin.forward) == signature
    twin(**padded(labels=False))
    assert (handle.tokens_computed, handle_of(twin).tokens_computed) == (0, 79)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**padded(labels=False))
    assert handle.tokens_computed == 79


@pytest.mark.parametrize("unpads_first", [True, False])
def test_the_autocast_of_accelerate_ends_with_the_call(accelerator, unpads_first):
    model = build()
    for change in [collatekit.unpad, accelerator.prepare][:: 1 if unpads_first else -1]:
        change(model)
    output = model(**padded())
    assert output.logits.dtype == torch.float32 and output.logits.isfinite().all()
    assert not torch.is_autocast_enabled("cpu") and "reads them" in repr(handle_of(model))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "prompt tuning"],
)
def test_peft(config):
    handle = assert_like_the_plain_call(peft.get_peft_model(build(), config), padded(examples((30, 4))))
    assert handle.tokens_computed < handle.tokens_given


@pytest.mark.parametrize("name", ["mamba", "mixtral", "bert"])
def test_a_collator_packs_for_an_unpadded_model(name, tokenizer):
    model, rows = build(name), examples()
    alone = torch.cat([model(torch.tensor([row])).logits for row in rows], 1)
    handle = collatekit.unpad(model)
    batch = collatekit.Collator(tokenizer, model=model)([pack_by_hand([{"input_ids": row} for row in rows])])
    assert handle.tokens_given == 0
    assert "attention_mask" not in batch and distance(model(**batch).logits, alone) < 2e-5


def round_by_the_other_tokens(model):
    """Experts do this on some machines: a token's last bits depend on how many other tokens its expert gets."""

    def forward(embeddings, ids):
        return torch.nn.Embedding.forward(embeddings, ids) * (1 + ids.sum() % 97 * 1e-7)

    model.get_input_embeddings().forward = types.MethodType(forward, model.get_input_embeddings())


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_rounding_is_not_taken_for_a_leak_after_unpad_has_moved_the_tokens(name, tokenizer):
    model, rows = build(name), [pack_by_hand([{"input_ids": row} for row in examples(seed=seed)]) for seed in (0, 1)]
    collatekit.unpad(model)
    model(**padded())
    round_by_the_other_tokens(model)
    collator = collatekit.DataCollatorForCausalLM(tokenizer, model=model)
    assert collator.attention == "positions"
    report = collatekit.audit(rows, collator, model=model)
    assert "leak" not in report.rows and "leak" not in report.unchecked


def test_a_small_leak_in_the_head_shows_after_unpad_has_moved_the_tokens(tokenizer):
    model = build()
    collatekit.unpad(model)
    model.lm_head.register_forward_pre_hook(lambda _, states: states[0] + 1e-5 * states[0].cumsum(1) / 8)
    with pytest.raises(ValueError, match="its examples affected each other"):
        collatekit.DataCollatorForCausalLM(tokenizer, model=model, padding_free=True)


def test_a_long_packed_row_holds_no_square():
    model, rows, largest = build("mistral", sliding_window=300), examples([600, *[100] * 24]), [0]

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            largest[0] = max(largest[0], result.numel() if type(result) is torch.Tensor and not result.is_meta else 0)
            return result

    assert_like_each_example_alone(model, rows, packed(rows))
    with Watch():
        model(**packed(rows)).logits.sum().backward()
    assert largest[0] == 3000 * model.config.vocab_size

"""A call without labels is unpadded although `config.use_cache` asks for a cache, which is computed on first use."""

import copy

import accelerate
import peft
import pytest
import torch

import collatekit

from .support import CACHE, IS_4X, build, distance, padded

BATCH = padded(side="left", labels=False)


def decode(model, cache):
    mask = torch.nn.functional.pad(BATCH["attention_mask"], (0, 1), value=1)
    return model(torch.full((5, 1), 7), attention_mask=mask, **{CACHE: cache}).logits


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", *["lfm2"] * (not IS_4X)])
def test_a_decoding_loop_gets_a_working_cache_and_then_runs_plain(name, mode):
    model = build(name).eval()
    with mode():
        plain = model(**BATCH)[CACHE]
        with collatekit.unpad(model) as handle:
            given = {name: column.clone() for name, column in BATCH.items()}
            cache = accelerate.utils.convert_to_fp32(model(**given))[CACHE]
            given["input_ids"].zero_()
            assert handle.tokens_computed < 100 and isinstance(cache, type(plain))
            assert distance(decode(model, cache), decode(model, plain)) < 2e-5
            before = handle.tokens_computed
            assert model(**BATCH)[CACHE].get_seq_length() == 40 and handle.tokens_computed == before + 200


def test_a_copy_of_the_cache_is_a_real_one():
    model = build().eval()
    with collatekit.unpad(model), torch.no_grad():
        assert copy.deepcopy(model(**BATCH)[CACHE]).get_seq_length() == 40


@pytest.mark.parametrize("change", ["weights", "adapter"])
def test_a_cache_that_is_first_used_after_a_change_raises(change):
    model = peft.get_peft_model(build(), peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)).eval()
    collatekit.unpad(model)
    cache = model(**BATCH)[CACHE]
    model.merge_adapter() if change == "weights" else model.disable_adapter_layers()
    with pytest.raises(RuntimeError, match="weights or adapters have changed"):
        cache.get_seq_length()


def test_a_training_step_has_a_cache_that_says_why_it_is_missing():
    model, batch = build(), padded(side="left")
    with collatekit.unpad(model):
        cache = model(**batch)[CACHE]
        with pytest.raises(AttributeError, match="Pass use_cache=True"):
            cache.get_seq_length()
        with pytest.raises(ValueError, match="Pass use_cache=True"):
            decode(model, cache)
        assert model(**batch, use_cache=True)[CACHE].get_seq_length() == 40

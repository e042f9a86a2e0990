"""Under `Trainer`, the model that counts is the one that trains."""

import pickle
import types

import datasets
import peft
import pytest
import torch
import transformers
import trl

import collatekit
from collatekit import DataCollatorForCausalLM as Causal
from collatekit.trainer.fitting import fit_to_trainer
from tests.flash_stand_in import use_flash
from tests.models.support import PACKED, ROWS, TOKENIZER, assert_trains_as_alone, collator_for
from tests.support import pack_by_hand, tiny_tokenizer
from tests.training import arguments
from utils.sweep.tiny import tiny_model


def step(model, collator, data, folder, size, callbacks=(collatekit.EpochCallback,), **settings):
    """The update of one step of plain gradient descent."""
    before = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    settings |= {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 1.0}
    args = arguments(folder, per_device_train_batch_size=size, remove_unused_columns=False, **settings)
    transformers.Trainer(model, args, collator, data, callbacks=list(callbacks)).train()
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]) - before


def llama():
    return tiny_model("causal", "llama")


@pytest.mark.parametrize("change", ["FlashAttention", "another model", "no model"])
def test_the_callback_fits_the_form_to_the_model_that_trains(tmp_path, monkeypatch, change):
    def model():
        return use_flash(llama(), monkeypatch) if change == "FlashAttention" else tiny_model("causal", "mpt")

    stale = Causal(TOKENIZER, model=None if change == "no model" else llama())
    expected = step(model(), Causal(TOKENIZER), ROWS, tmp_path, len(ROWS))
    fitted = step(model(), pickle.loads(pickle.dumps(stale)), PACKED, tmp_path, 2)
    with pytest.warns(UserWarning) if change == "no model" else torch.enable_grad():
        unfitted = step(model(), stale, PACKED, tmp_path, 2, callbacks=())
    assert (fitted - expected).norm() < 1e-4 * expected.norm() < 0.01 * (unfitted - expected).norm()


def test_an_adapter_that_the_trainer_adds_is_refused(tmp_path):
    model, tokenizer = llama(), tiny_tokenizer(transformers, eos_token="[SEP]")
    trainer = trl.SFTTrainer(
        model,
        arguments(tmp_path, trl.SFTConfig, bf16=False, loss_type="nll"),
        Causal(tokenizer, model=model, padding_free=True),
        datasets.Dataset.from_list(ROWS),
        processing_class=tokenizer,
        callbacks=[collatekit.EpochCallback()],
        peft_config=peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    )
    with pytest.raises(ValueError, match="virtual tokens"):
        trainer.train()


def trainer_arguments(**settings):
    return types.SimpleNamespace(**{"bf16": False, "fp16": False, "n_gpu": 1} | settings)


def test_a_cast_changes_the_dtype_of_the_mask_and_autocast_refuses_nothing():
    model = tiny_model("masked", "distilbert")
    collator = collator_for("masked", model=model)
    fit_to_trainer(collator, model, trainer_arguments(bf16=True), PACKED)
    assert_trains_as_alone(model, "masked", collator(PACKED))
    fit_to_trainer(collator, model.half(), trainer_arguments(), PACKED)
    assert collator(PACKED)["attention_mask"].dtype == torch.float16 and model(**collator(PACKED)).loss.isfinite()


@pytest.mark.parametrize(
    ("options", "settings", "advised", "message"),
    [
        ({"padding_free": True}, {"n_gpu": 2}, {"n_gpu": 1}, "DataParallel.*torchrun"),
        ({"attention": "flash"}, {"n_gpu": 2}, {"n_gpu": 1}, "DataParallel"),
        ({}, {"parallelism_config": types.SimpleNamespace(cp_size=2)}, {"n_gpu": 2}, "Context parallelism"),
        (
            {"attention": "mask"},
            {"include_num_input_tokens_seen": "non_padding"},
            {"include_num_input_tokens_seen": "all"},
            'include_num_input_tokens_seen="all"',
        ),
    ],
)
def test_engines_that_break_packed_batches_are_refused(options, settings, advised, message):
    model = llama()
    with pytest.raises(ValueError, match=message):
        fit_to_trainer(Causal(TOKENIZER, **options), model, trainer_arguments(**settings), PACKED)
    collator = Causal(TOKENIZER, **options)
    fit_to_trainer(collator, model, trainer_arguments(**advised), PACKED)
    assert_trains_as_alone(model, "causal", collator(PACKED))


def test_a_run_that_may_not_pack_is_refused_only_at_its_first_packed_row():
    collator = Causal(TOKENIZER, model=llama())
    fit_to_trainer(collator, tiny_model("causal", "bloom"), trainer_arguments(), iter(ROWS))
    assert len(collator(ROWS)["input_ids"]) == len(ROWS)
    with pytest.raises(ValueError, match="BloomForCausalLM cannot be packed"):
        collator([pack_by_hand(ROWS, "position_ids")])


def test_a_padded_run_without_a_model_is_left_alone():
    collator = Causal(TOKENIZER)
    fit_to_trainer(collator, llama(), trainer_arguments(), ROWS)
    assert collator == Causal(TOKENIZER)


def test_neftune_and_a_model_that_cannot_be_tried_get_warnings():
    collator = Causal(TOKENIZER, model=llama())
    with pytest.warns(UserWarning, match="NEFTune"):
        fit_to_trainer(collator, llama(), trainer_arguments(neftune_noise_alpha=5), PACKED)
    with pytest.warns(UserWarning, match="its packing is unchecked"):
        fit_to_trainer(collator, llama().to("meta"), trainer_arguments(), PACKED)
    assert collator == Causal(TOKENIZER, model=llama())


def test_an_old_accelerate_cannot_dispatch_a_packed_stream_even_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate.__version__", "1.12.0")
    model, stream = llama(), datasets.Dataset.from_list(PACKED).to_iterable_dataset()
    with pytest.raises(ValueError, match="dispatch_batches"):
        step(model, Causal(TOKENIZER, model=model), stream, tmp_path, 2)
    advised = {"accelerator_config": {"dispatch_batches": False}}
    assert step(model, Causal(TOKENIZER, model=model), stream, tmp_path, 2, **advised).any()

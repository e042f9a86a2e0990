"""Under `Trainer` with its defaults, our collators get their columns, and are fitted to the model that trains."""

import copy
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
from collatekit.trainer.fitting import prepare_trainer
from tests.flash_stand_in import use_flash
from tests.models.support import PACKED, ROWS, TOKENIZER, assert_trains_as_alone, collator_for
from tests.support import lists, pack_by_hand, run_python, tiny_tokenizer
from tests.training import arguments
from utils.releases import environment
from utils.sweep.tiny import tiny_model

ONE_STEP = {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 1.0}
CONTAINERS = {
    "list": list,
    "dataset": datasets.Dataset.from_list,
    "stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset().map(dict),  # It has no column_names.
}


def update(trainer):
    """Of one step of plain gradient descent."""
    before = torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])
    trainer.train()
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()]) - before


def trainer_for(model, collator, data, folder, **settings):
    return transformers.Trainer(model, arguments(folder, **ONE_STEP | settings), collator, data)


def step(*args, **settings):
    return update(trainer_for(*args, **settings))


def sft_trainer(model, collator, data, folder, peft_config=None, **settings):
    args = arguments(folder, trl.SFTConfig, **ONE_STEP | {"bf16": False, "loss_type": "nll"} | settings)
    tokenizer = tiny_tokenizer(transformers, eos_token="[SEP]")
    return trl.SFTTrainer(model, args, collator, data, processing_class=tokenizer, peft_config=peft_config)


def llama():
    return tiny_model("causal", "llama")


def assert_same(found, expected):
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_loss_mask_reaches_the_collator_and_not_the_model(tmp_path, container, name):
    model, calls = llama(), []
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    data = CONTAINERS[container]([{"input_ids": [5, 6, 7, 8], name: [0, 0, 1, 1], "tags": [1], "text": "unused"}])
    trainer = trainer_for(model, Causal(TOKENIZER), data, tmp_path)
    trainer.train(), trainer.evaluate(data)
    assert [lists(call["labels"]) for call in calls] == [[[-100, -100, 7, 8]]] * 2
    assert all({name, "tags", "text"}.isdisjoint(call) for call in calls)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_column_that_only_looks_like_a_loss_mask_stops_the_run(tmp_path, container):
    data = CONTAINERS[container]([{"input_ids": [5, 6, 7], "response_mask": [0, 1, 1]}])
    with pytest.raises(ValueError, match="'response_mask' looks like a loss mask"):
        step(llama(), Causal(TOKENIZER), data, tmp_path)


@pytest.mark.parametrize(("container", "message"), [("list", "Row . has no"), ("dataset", "None is not a sequence")])
def test_a_mask_that_the_first_row_lacks_stops_the_run(tmp_path, container, message):
    rows = [{"input_ids": [5, 6]}, {"input_ids": [5, 6], "completion_mask": [0, 1]}]
    data = (
        rows if container == "list" else datasets.Dataset.from_list([{"completion_mask": None} | row for row in rows])
    )
    with pytest.raises(ValueError, match=f"{message}|None.*completion_mask|completion_mask.*None"):
        step(llama(), Causal(TOKENIZER), data, tmp_path)


@pytest.mark.parametrize("name", ["completion_mask", "loss_mask"])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_trl_keeps_the_loss_mask_and_the_boundaries_too(tmp_path, name, is_prepared):
    rows = [row | {name: [0, 0] + [1] * (len(row["input_ids"]) - 2)} for row in ROWS if len(row["input_ids"]) > 2]
    packed = datasets.Dataset.from_dict(collatekit.pack(datasets.Dataset.from_list(rows).to_dict(), 64))
    settings = {"dataset_kwargs": {"skip_prepare_dataset": is_prepared}}
    found = update(sft_trainer(llama(), Causal(TOKENIZER), packed, tmp_path, **settings))
    assert_same(found, step(llama(), Causal(TOKENIZER), rows, tmp_path, remove_unused_columns=False))


def test_the_columns_that_the_options_name_reach_the_collator(tmp_path):
    pairs = [{"prompt_ids": [5], "chosen_ids": [6, 0], "chosen_attention_mask": [1, 0], "rejected_ids": [7], "id": "a"}]
    seeded = {"seed": 0, "rng": "example", "id_column": "id"}
    for collator, rows in [
        (collatekit.DataCollatorForPreference(TOKENIZER), pairs),
        (collatekit.DataCollatorForSequences(TOKENIZER, ["chosen_ids", "rejected_ids"]), pairs),
        (collatekit.DataCollatorForLanguageModeling(TOKENIZER, **seeded), [ROWS[0] | {"id": "a"}]),
        (Causal(TOKENIZER, concat_columns=["patches"]), [ROWS[0] | {"patches": [[1.0]]}]),
    ]:
        (batch,) = trainer_for(llama(), collator, datasets.Dataset.from_list(rows), tmp_path).get_train_dataloader()
        assert "id" not in batch and lists(batch).items() <= lists(collator(rows)).items()
        assert lists(collator(rows)).keys() - batch.keys() <= {"id", "prompt_ids"}


def test_other_collators_lose_the_columns_that_they_always_lost(tmp_path):
    rows = [{"input_ids": [5, 6], "completion_mask": [0, 1], "seq_lengths": [1, 1]}]
    (batch,) = trainer_for(llama(), transformers.default_data_collator, rows, tmp_path).get_train_dataloader()
    assert list(batch) == ["input_ids"]


@pytest.mark.parametrize("name", ["bloom", "mamba"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_pack_on_a_model_that_takes_no_positions(tmp_path, name, container):
    packed = datasets.Dataset.from_list(ROWS).map(collatekit.pack, batched=True, fn_kwargs={"max_length": 64})
    data = CONTAINERS[container](packed.to_list())
    for collator in (Causal(TOKENIZER), collatekit.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)):
        with pytest.raises(ValueError, match=r"cannot be packed|Pass model=model"):
            step(tiny_model("causal", name), collator, data, tmp_path)
    collatekit.unpad(model := tiny_model("causal", name))
    expected = step(tiny_model("causal", name), Causal(TOKENIZER), ROWS, tmp_path)
    assert_same(step(model, Causal(TOKENIZER, model=model), data, tmp_path), expected)


@pytest.mark.parametrize("change", ["FlashAttention", "another model", "no model"])
def test_the_form_is_fitted_to_the_model_that_trains(tmp_path, monkeypatch, change):
    def model():
        return use_flash(llama(), monkeypatch) if change == "FlashAttention" else tiny_model("causal", "mpt")

    stale = pickle.loads(pickle.dumps(Causal(TOKENIZER, model=None if change == "no model" else llama())))
    if change != "no model":
        with pytest.raises(AssertionError):
            assert_trains_as_alone(model(), "causal", stale(PACKED))
    assert_same(step(model(), stale, PACKED, tmp_path), step(model(), Causal(TOKENIZER), ROWS, tmp_path))


@pytest.mark.parametrize("is_unpadded", [False, True])
@pytest.mark.parametrize("by", ["trl", "the user"])
def test_prompt_tuning_that_comes_after_the_collator_is_refused(tmp_path, is_unpadded, by):
    model, adapter = llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    if is_unpadded:
        collatekit.unpad(model)
    collator, data = Causal(TOKENIZER, model=model, padding_free=True), datasets.Dataset.from_list(ROWS)
    with pytest.raises(ValueError, match="virtual tokens"):
        if by == "trl":
            sft_trainer(model, collator, data, tmp_path, adapter).train()
        else:
            step(peft.get_peft_model(model, adapter), collator, data, tmp_path)


def test_a_model_that_was_loaded_again_without_unpad_is_refused(tmp_path):
    collatekit.unpad(model := tiny_model("causal", "mamba"))
    with pytest.raises(ValueError, match=r"Try collatekit\.unpad"):
        step(tiny_model("causal", "mamba"), Causal(TOKENIZER, model=model), PACKED, tmp_path)


def test_neftune_needs_unpad(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"NEFTune.*unpad"):
        step(llama(), Causal(TOKENIZER), PACKED, tmp_path, neftune_noise_alpha=5)
    collatekit.unpad(model := llama())
    assert step(model, Causal(TOKENIZER), PACKED, tmp_path, neftune_noise_alpha=5).any()
    with pytest.raises(ValueError, match="NEFTune"):  # unpad leaves a call with a mask of four axes as it is.
        step(model, Causal(TOKENIZER, attention="mask"), PACKED, tmp_path, neftune_noise_alpha=5)
    collatekit.unpad(model := use_flash(llama(), monkeypatch))
    assert step(model, Causal(TOKENIZER), PACKED, tmp_path, neftune_noise_alpha=5).any()
    assert step(llama(), Causal(TOKENIZER, model=llama()), ROWS, tmp_path, neftune_noise_alpha=5).any()


ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mamba", {}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 10.0}),
        ("llama", {"rope_parameters": ROPE, "max_position_embeddings": 20}),
    ],
)
def test_what_only_unpad_gets_right_trains_under_it_and_fails_without_it(tmp_path, name, settings):
    def model():
        return tiny_model("causal", name, **settings)

    trainer = trainer_for(model(), Causal(TOKENIZER, pad_to_multiple_of=16), PACKED, tmp_path)
    collatekit.unpad(trainer)
    batch = trainer.data_collator(PACKED)
    with pytest.raises(ValueError, match="only under collatekit"):
        model()(**batch)
    if name == "llama":  # Under padding too, the longest example would set the factors of the others.
        alone = [model()(torch.tensor([row["input_ids"]])).logits[0, 1:] for row in ROWS]
        found = trainer.model(**batch).logits[batch["labels"] != -100]
        torch.testing.assert_close(found, torch.cat(alone), atol=1e-4, rtol=1e-4)
    else:
        assert_same(update(trainer), step(model(), Causal(TOKENIZER), ROWS, tmp_path))


def test_the_routers_loss_that_trl_adds_is_that_of_padded_rows(tmp_path):
    settings = {"router_aux_loss_coef": 10.0, "dataset_kwargs": {"skip_prepare_dataset": True}}
    found, expected = (
        update(
            sft_trainer(
                tiny_model("causal", "mixtral"), Causal(TOKENIZER), CONTAINERS["dataset"](rows), tmp_path, **settings
            )
        )
        for rows in (PACKED, ROWS)
    )
    assert_same(found, expected)


def test_a_cast_changes_the_dtype_of_the_mask(tmp_path):
    model = tiny_model("masked", "distilbert")
    collator = collator_for("masked", model=model)
    prepare_trainer(trainer_for(model.half(), collator, PACKED, tmp_path))
    assert collator(PACKED)["attention_mask"].dtype == torch.float16 and model(**collator(PACKED)).loss.isfinite()


def test_the_trial_runs_in_the_precision_that_the_environment_sets(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    model, dtypes = llama(), set()
    trainer = trainer_for(model, Causal(TOKENIZER), PACKED, tmp_path)
    forward = transformers.LlamaForCausalLM.forward

    def noting(*args, **kwargs):
        dtypes.add((output := forward(*args, **kwargs)).logits.dtype)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", noting)
    prepare_trainer(trainer)
    assert not trainer.args.bf16 and dtypes == {torch.bfloat16} and trainer.data_collator.attention == "positions"


@pytest.mark.parametrize(
    ("options", "settings", "advised", "message"),
    [
        ({"padding_free": True}, {"_n_gpu": 2}, {"_n_gpu": 1}, "DataParallel.*torchrun"),
        ({"attention": "flash"}, {"_n_gpu": 2}, {"_n_gpu": 1}, "DataParallel"),
        ({}, {"parallelism_config": types.SimpleNamespace(cp_size=2)}, {"_n_gpu": 2}, "Context parallelism"),
        (
            {"attention": "mask"},
            {"include_num_input_tokens_seen": "non_padding"},
            {"include_num_input_tokens_seen": "all"},
            'include_num_input_tokens_seen="all"',
        ),
    ],
)
def test_engines_that_break_packed_batches_are_refused(tmp_path, options, settings, advised, message):
    refused, accepted = (trainer_for(llama(), Causal(TOKENIZER, **options), PACKED, tmp_path) for _ in range(2))
    vars(refused.args).update(settings), vars(accepted.args).update(advised)
    with pytest.raises(ValueError, match=message):
        prepare_trainer(refused)
    prepare_trainer(accepted)
    assert_trains_as_alone(accepted.model, "causal", accepted.data_collator(PACKED))


def test_a_run_that_may_not_pack_is_refused_only_at_its_first_packed_row(tmp_path):
    collator = Causal(TOKENIZER, model=llama())
    prepare_trainer(trainer_for(tiny_model("causal", "bloom"), collator, ROWS, tmp_path))
    assert len(collator(ROWS)["input_ids"]) == len(ROWS)
    with pytest.raises(ValueError, match="BloomForCausalLM cannot be packed"):
        collator([pack_by_hand(ROWS, "position_ids")])


def test_preparing_twice_changes_nothing_and_a_padded_run_without_a_model_is_left_alone(tmp_path):
    for data in (ROWS, PACKED):
        prepare_trainer(trainer := trainer_for(llama(), Causal(TOKENIZER), data, tmp_path))
        once = copy.copy(trainer.data_collator)
        prepare_trainer(trainer)
        assert trainer.data_collator == once == Causal(TOKENIZER, model=llama() if data is PACKED else None)


def test_a_model_that_cannot_be_tried_keeps_only_a_form_that_was_found_on_its_like(tmp_path):
    trainer = trainer_for(llama(), Causal(TOKENIZER, model=llama()), PACKED, tmp_path)
    trainer.model.to("meta")
    prepare_trainer(trainer)
    assert trainer.data_collator == Causal(TOKENIZER, model=llama())
    trainer.data_collator = Causal(TOKENIZER, model=tiny_model("causal", "gpt2"))
    prepare_trainer(trainer)
    with pytest.raises(ValueError, match="cannot run here"):
        trainer.data_collator(PACKED)


def test_an_old_accelerate_cannot_dispatch_a_packed_stream_even_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate.__version__", "1.12.0")
    model, stream = llama(), CONTAINERS["stream"](PACKED)
    with pytest.raises(ValueError, match="dispatch_batches"):
        step(model, Causal(TOKENIZER, model=model), stream, tmp_path)
    advised = {"accelerator_config": {"dispatch_batches": False}}
    assert step(model, Causal(TOKENIZER, model=model), stream, tmp_path, **advised).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "overlay", "line"),
    [
        ("4.41.2", True, ""),
        ("4.57.6", True, ""),
        (transformers.__version__, False, "trainer.add_callback(collatekit.EpochCallback())"),
        (transformers.__version__, False, "collatekit.audit(trainer)"),
        (transformers.__version__, False, "collatekit.unpad(trainer)"),
    ],
)
def test_the_mask_reaches_the_collator_on_older_hosts_and_with_the_overlay_off(tmp_path, version, overlay, line):
    code = f"""
        import collatekit, datasets, transformers
        from tests.support import tiny_tokenizer
        from tests.training import arguments, tiny_model
        data = datasets.Dataset.from_list([{{"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}}])
        collator = collatekit.DataCollatorForCausalLM(tiny_tokenizer(collatekit))
        trainer = transformers.Trainer(tiny_model("causal"), arguments({str(tmp_path)!r}), collator, data)
        {line}
        print(next(iter(trainer.get_train_dataloader()))["labels"].tolist())
    """
    assert run_python(code=code, env=environment(version, overlay=overlay)).stdout == "[[-100, -100, 7, 8]]\n"

"""Calls that `unpad` cannot serve run as they are, or raise where that would be wrong."""

import peft
import pytest
import torch

import collatekit

from .support import IS_4X, assert_like_the_plain_call, build, distance, examples, packed, padded


def steps_aside(model, batch):
    handle = assert_like_the_plain_call(model, batch, tolerance=1e-12)
    return handle.tokens_computed == handle.tokens_given > 0


def with_hole(batch):
    batch["attention_mask"][0, 5] = 0
    batch["labels"][0, 5:7] = -100
    return batch


CALLS = {
    "a cache": lambda: padded() | {"use_cache": True},
    "attentions": lambda: padded() | {"output_attentions": True},
    "a square mask": lambda: padded() | {"attention_mask": torch.ones(5, 1, 40, 40, dtype=torch.bool).tril()},
    "an unknown tensor": lambda: padded() | {"weights": torch.ones(5, 40)},
    "a hole": lambda: with_hole(padded()),
    "a mask that numbers examples": lambda: padded() | {"attention_mask": 2 * padded()["attention_mask"]},
    "positions that jump": lambda: padded() | {"position_ids": 2 * torch.arange(40)[None]},
    "no padding": lambda: padded(examples((9, 9))),
    "hardly any padding": lambda: padded(examples((40, 39))),
}


@pytest.mark.parametrize("kind", CALLS)
def test_calls_that_run_as_they_are(kind):
    assert steps_aside(build("mistral"), CALLS[kind]())


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"use_cache": True}, "asks for a cache"),
        ({"output_attentions": True}, "output_attentions"),
        ({"weight": 0.5}, "'weight' cannot be moved"),
        ({"seq_idx": torch.arange(79)[None] // 50}, "marks other examples"),
    ],
)
def test_packed_rows_raise_instead(extra, reason):
    model = build()
    with collatekit.unpad(model), pytest.raises(ValueError, match=f"These rows are packed.*{reason}"):
        model(**packed(examples()), **extra)


@pytest.mark.skipif(IS_4X, reason="It has no such switch.")
def test_a_switch_that_makes_the_model_bidirectional():
    assert assert_like_the_plain_call(build(), padded(examples(prefix=20)) | {"is_causal": False}).mode == "packed"


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_generation(name):
    model, batch = build(name).eval(), padded(side="left", labels=False)
    expected = model.generate(**batch, max_new_tokens=4, do_sample=False)
    with collatekit.unpad(model):
        assert torch.equal(model.generate(**batch, max_new_tokens=4, do_sample=False), expected)


def test_adapter_names_and_alora_go_by_row():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(build(), config).eval()
    batch = padded(labels=False) | {"adapter_names": ["default", "__base__"] * 2 + ["default"], "use_cache": False}
    expected = model(**batch).logits
    with collatekit.unpad(model):
        assert torch.equal(model(**batch).logits, expected)

    config.alora_invocation_tokens = examples()[0][10:12]
    assert steps_aside(peft.get_peft_model(build(), config), padded())


def test_a_replica_of_data_parallel_runs_its_own_layers():
    model, batch = build("bert", ""), padded(labels=False)
    other = build("bert", "", num_hidden_layers=1)
    collatekit.unpad(model)
    replica = model._replicate_for_data_parallel()
    replica._modules = other._modules
    with pytest.warns(UserWarning, match="DataParallel"):
        assert torch.equal(replica(**batch)[0], other(**batch)[0])


def scoring_padding():
    batch = padded()
    return build(), batch | {"labels": batch["input_ids"]}


def scoring_the_first_token_after_padding():
    batch = padded(side="left")
    return build(), batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def answering_questions():
    spans = dict.fromkeys(("start_positions", "end_positions"), torch.zeros(5, dtype=torch.int64))
    return build("bert", "ForQuestionAnswering"), padded(labels=False) | spans


def classifying(name, **padding):
    return build(name, "ForSequenceClassification"), padded(**padding) | {"labels": torch.tensor([0, 1, 1, 0, 1])}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (scoring_padding, "the labels score cells of padding"),
        (scoring_the_first_token_after_padding, "the labels score cells of padding"),
        (answering_questions, "question-answering"),
        (lambda: classifying("roberta", side="left", pad_id=1), "pools the first cell"),
        (lambda: classifying("llama", pad_id=5), "set model.config.pad_token_id"),
    ],
)
def test_a_loss_that_shows_that_it_reads_padding_gets_one_warning(case, reason):
    model, batch = case()
    expected = model(**batch).loss
    with collatekit.unpad(model), pytest.warns(UserWarning, match=reason) as caught:
        assert model(**batch).loss == expected == model(**batch).loss
    assert len(caught) == 1


def test_labels_are_seen_through_peft_that_is_added_later():
    model, batch = scoring_padding()
    collatekit.unpad(model)
    with pytest.warns(UserWarning, match="the labels score cells of padding"):
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))(**batch).loss.backward()


@pytest.mark.parametrize("name", ["bert", "mamba"])
def test_any_other_loss_that_reads_padding_raises_in_the_backward_pass(name):
    model, batch = build(name, ""), padded(labels=False)
    mask = batch["attention_mask"][..., None]
    with collatekit.unpad(model):
        with pytest.raises(RuntimeError, match="depends on the hidden states at padding"):
            model(**batch).last_hidden_state.mul_(2).square().mean().backward()
        with pytest.raises(RuntimeError, match="depends on the hidden states at padding"):
            model(**batch, output_hidden_states=True).hidden_states[1].sum().backward()
        found = (model(**batch).last_hidden_state * mask).square().mean()
        found.backward()
    assert distance(found, (model(**batch).last_hidden_state * mask).square().mean()) < 2e-5


def test_a_head_on_a_frozen_body_is_watched_too():
    model = build()
    model.model.requires_grad_(False)
    with collatekit.unpad(model), pytest.raises(RuntimeError, match="depends on the hidden states at padding"):
        model(**padded()).logits.sum().backward()


def test_an_overflow_is_left_to_the_gradient_scaler():
    model, batch = build("bert", ""), padded(labels=False)
    with collatekit.unpad(model):
        ((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum() * torch.inf).backward()
    assert not model.embeddings.word_embeddings.weight.grad.isfinite().all()

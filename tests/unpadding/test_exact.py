"""With `unpad`, a model gives the outputs, the loss and the gradients of the plain call."""

import copy

import pytest
import torch
import transformers

import collatekit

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

MODES = {
    "llama": "shared",
    "gpt2": "shared",
    "opt": "shared",
    "mistral": "shared",
    "gemma3_text": "shared",
    "bert": "packed",
    "roberta": "packed",
    "modernbert": "packed",
    "gemma2": "shared",
    "mamba": "shared",
    "lfm2": "shared",
    "bloom": "grouped",
}
if IS_4X:  # Its encoders and its Mamba take no mask of four axes.
    MODES |= dict.fromkeys(("bert", "roberta", "modernbert", "mamba"), "grouped")


@pytest.mark.parametrize("name", MODES)
def test_padded_batches(name):
    model = build(name)
    # In transformers 4, the convolutions of LFM2 see padding on the left.
    for side in ("right",) if IS_4X and name == "lfm2" else ("right", "left", "both"):
        batch = padded(side=side, pad_id=model.config.pad_token_id)
        handle = assert_like_the_plain_call(model, batch)
        assert (handle.mode, handle.tokens_given) == (MODES[name], batch["input_ids"].numel())
        # A group may hold a little padding.
        assert 0 <= handle.tokens_computed - batch["attention_mask"].sum() <= 30 * (handle.mode == "grouped")


@pytest.mark.parametrize("name", MODES)
def test_packed_rows(name):
    if IS_4X and name == "bloom":
        pytest.skip("This BLOOM takes no position ids.")
    rows = examples((30, 9, 1, 17, 23))
    batch = {key: value.view(2, -1) for key, value in packed(rows, start=2 * (name == "roberta")).items()}
    assert_like_each_example_alone(build(name), rows, batch)


@pytest.mark.skipif(IS_4X, reason="The stand-in is written for transformers 5.")
@pytest.mark.parametrize("name", ["mistral", "modernbert"])
def test_flash_attention_gets_one_call_of_its_own_kernel_in_a_layer(name, monkeypatch):
    from tests.flash_stand_in import use_flash

    queries, rows = [], examples((30, 9, 1, 17, 23))
    model = use_flash(build(name), monkeypatch, runs=lambda query: queries.append(query.shape) or True)
    for side in ("right", "left"):
        handle = assert_like_the_plain_call(model, padded(rows, side))
        assert (handle.mode, handle.tokens_computed) == (MODES[name], 80)
    batch = {key: value.view(2, -1) for key, value in packed(rows).items()}
    assert_like_each_example_alone(model, rows, batch)
    queries.clear()
    model(**batch)
    assert queries == [(80, 4, 8)] * 2


@pytest.mark.skipif(IS_4X, reason="The stand-in is written for transformers 5.")
def test_flash_attention_shares_prefixes(monkeypatch):
    from tests.flash_stand_in import use_flash

    rows = examples((9, 2, 30), prefix=20)
    model = use_flash(build("mistral"), monkeypatch)
    assert assert_like_the_plain_call(model, padded([*rows, rows[0][:18]])).tokens_computed == 20 + 9 + 2 + 30


def test_a_packed_row_with_a_mask_of_ones_and_the_edges_of_flash_attention():
    rows = examples()
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = dict(collator([{"input_ids": row} for row in rows]))
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    model = build("lfm2")
    expected = torch.cat([model(torch.tensor([row])).logits for row in rows], 1)
    with collatekit.unpad(model):
        assert distance(model(**batch).logits, expected) < 2e-5


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text"])
def test_a_prefix_is_computed_once_at_every_depth(name):
    system, first, second, *answers = examples((17, 5, 9, 20, 3, 1, 8))
    rows = [system + first + answers[0], system + second + answers[1], system + first + answers[2], answers[3]]
    rows += [rows[1], system]
    handle = assert_like_the_plain_call(build(name), padded(rows))
    assert handle.tokens_computed == 17 + 5 + 9 + 20 + 3 + 1 + 8

    apart = assert_like_the_plain_call(build(name), padded(rows), share_prefixes=False)
    assert (apart.mode, apart.tokens_computed) == ("packed", sum(map(len, rows)))


@pytest.mark.parametrize("name", ["mistral", "bert"])
def test_many_short_examples_take_a_few_calls_of_attention_on_a_cpu(name):
    model, batch = build(name), padded(examples([3, 9, 1, 14] * 8, prefix=16))
    assert_like_the_plain_call(model, batch)
    with collatekit.unpad(model):
        model(**batch)
        with Recorder(torch.nn.functional.scaled_dot_product_attention) as recorder:
            model(**batch)
    assert len(recorder.calls) <= 2 * 4 or IS_4X


def test_packed_examples_share_their_prefix():
    rows = examples((5, 9, 2), prefix=20)
    assert assert_like_each_example_alone(build(), rows, packed(rows)).tokens_computed == 20 + 5 + 9 + 2


def test_tokens_with_other_positions_or_types_are_not_shared():
    rows = examples((12, 2), prefix=20)
    assert assert_like_the_plain_call(build("gpt2"), padded(rows, "left")).tokens_computed == 54

    batch = padded(rows, "left")
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert assert_like_the_plain_call(build("gpt2"), batch).tokens_computed == 34

    batch["token_type_ids"] = torch.tensor([[0], [1]]).expand_as(batch["input_ids"])
    assert assert_like_the_plain_call(build("gpt2"), batch).tokens_computed == 54


@pytest.mark.parametrize("name", ["llama", "roberta", "mamba"])
def test_inputs_embeds_get_their_own_gradients(name):
    model = build(name)
    batch = padded(examples((9, 2, 30), prefix=20), "left", model.config.pad_token_id)
    embeds = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
    [expected] = torch.autograd.grad(model(inputs_embeds=embeds, **batch).loss, embeds)
    with collatekit.unpad(model) as handle:
        [found] = torch.autograd.grad(model(inputs_embeds=embeds, **batch).loss, embeds)
    assert distance(found, expected) < 2e-5 and handle.tokens_computed < handle.tokens_given


@pytest.mark.parametrize("name", ["bert", "albert", "roberta", "modernbert", "llama"])
def test_a_sequence_classifier(name):
    model = build(name, "ForSequenceClassification")
    batch = padded(pad_id=model.config.pad_token_id) | {"labels": torch.tensor([0, 1, 1, 0, 1])}
    if name in ("bert", "albert"):
        batch["token_type_ids"] = (batch["attention_mask"].cumsum(1) > 4) * batch["attention_mask"]
    handle = assert_like_the_plain_call(model, batch)
    assert handle.tokens_computed < handle.tokens_given


@pytest.mark.parametrize("name", ["bert", "llama", "mamba"])
def test_hidden_states_and_tuples_of_a_bare_body(name):
    model, batch = build(name, ""), padded(labels=False)
    mask = batch["attention_mask"] == 1
    options = {"attention_mask": mask, "output_hidden_states": True, "return_dict": False, "use_cache": False}
    expected = model(batch["input_ids"], **options)
    with collatekit.unpad(model) as handle:
        found = model(batch["input_ids"], **options)
    assert type(found) is tuple and len(found) == len(expected) and handle.tokens_computed < handle.tokens_given
    for ours, theirs in zip((found[0], *found[-1]), (expected[0], *expected[-1]), strict=True):
        assert distance(ours[mask], theirs[mask]) < 2e-5
    assert name != "bert" or distance(found[1], expected[1]) < 2e-5


def test_logits_to_keep():
    model, batch = build(), padded(examples((9, 30, 4)), "left", labels=False)
    expected = model(**batch, logits_to_keep=4).logits
    with collatekit.unpad(model) as handle:
        assert distance(model(**batch, logits_to_keep=4).logits, expected) < 2e-5
    assert handle.tokens_computed == 43


def test_the_loss_of_a_router():
    batch = padded(examples((9, 2, 30), prefix=20)) | {"output_router_logits": True}
    assert assert_like_the_plain_call(build("mixtral"), batch).tokens_computed == 61


def with_neftune(model):
    embeddings = model.get_input_embeddings()
    embeddings.neftune_noise_alpha = 5.0
    hooks = transformers.trainer_utils if IS_4X else transformers.integrations.neftune
    embeddings.register_forward_hook(hooks.neftune_post_forward_hook)
    return model


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_neftune_draws_the_same_noise(name):
    handle = assert_like_the_plain_call(with_neftune(build(name)), padded(examples((9, 2, 40), prefix=20)))
    assert handle.tokens_computed < handle.tokens_given


def test_neftune_gives_a_packed_example_the_noise_for_its_own_length():
    model, rows = with_neftune(build()), examples((100, 4))
    with collatekit.unpad(model):
        embedded = model(**packed(rows), output_hidden_states=True).hidden_states[0][0]
    noise = (embedded - model.get_input_embeddings().weight[rows[0] + rows[1]]).abs()
    for part, length in ((noise[:100], 100), (noise[100:], 4)):
        assert 0.9 < part.max() / (5.0 / (length * 32) ** 0.5) < 1.001


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
def test_gradient_checkpointing(name, reentrant):
    model = build(name)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    handle = assert_like_the_plain_call(model, padded(examples((9, 2, 40), prefix=20)))
    assert handle.mode == MODES[name] and handle.tokens_computed < handle.tokens_given


def test_the_first_call_under_autocast_gives_every_weight_its_gradient():
    model, batch = build(), padded()
    plain = copy.deepcopy(model)
    handle = collatekit.unpad(model)
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(**batch).loss, plain(**batch).loss
    assert handle.mode == "shared" and distance(gradient(model, losses[0]), gradient(plain, losses[1])) < 0.05


def test_longrope_keeps_its_factors():
    """The largest position of a call picks them, padding included."""
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = build("phi3", rope_scaling=rope, original_max_position_embeddings=32, max_position_embeddings=128)
    wide = {name: column[1:] for name, column in padded().items()}
    assert assert_like_the_plain_call(model, wide).tokens_computed == 160
    assert assert_like_the_plain_call(model, padded(examples((30, 4)))).tokens_computed == 34
    assert_like_each_example_alone(model, examples(), packed(examples()))


def test_a_body_that_takes_no_use_cache_although_its_config_has_one():
    model = build("bert")
    plain = model.bert.forward

    def forward(input_ids, attention_mask=None, token_type_ids=None, position_ids=None, return_dict=None):
        return plain(input_ids, attention_mask, token_type_ids, position_ids)

    model.bert.forward, batch = forward, padded(labels=False)
    expected = model.bert(**batch).last_hidden_state
    handle = collatekit.unpad(model.bert)
    found, is_real = model.bert(**batch).last_hidden_state, batch["attention_mask"] == 1
    assert handle.mode == MODES["bert"] and distance(found[is_real], expected[is_real]) < 2e-5


@pytest.mark.parametrize("name", ["llama", "mixtral", "gemma3_text", *["bert"] * (not IS_4X)])
def test_a_wide_row_runs_in_several_calls_on_a_cpu_and_still_shares(name, monkeypatch):
    rows = [*examples((9, 2), prefix=20), *examples((30, 1, 25), seed=1), *examples((9, 2, 4), prefix=20)[2:]]
    model = build(name, **{"output_router_logits": True} if name == "mixtral" else {})
    in_one_row = assert_like_the_plain_call(model, padded(rows)).tokens_computed
    monkeypatch.setattr("collatekit.unpadding.planning._ROW_ON_CPU", 30)
    assert assert_like_the_plain_call(model, padded(rows)).tokens_computed == in_one_row
    assert_like_each_example_alone(model, rows, packed(rows))
    with Recorder(torch.nn.functional.embedding) as recorder:
        model(**packed(rows))
    widths = [ids.shape[1] for ids, weight, *_ in recorder.calls if weight is model.get_input_embeddings().weight]
    assert len(widths) > 1 and sum(widths) == in_one_row

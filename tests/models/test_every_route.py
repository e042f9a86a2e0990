"""Exact or refused also holds for named forms, adapters, wide rows and low precision, and the advice works."""

import copy
import dataclasses
import pickle
import warnings

import accelerate
import peft
import pytest
import torch
import transformers

import collatekit
from collatekit import DataCollatorForCausalLM as Causal
from tests.flash_stand_in import use_flash
from tests.models.support import PACKED, ROWS, TOKENIZER, assert_trains_as_alone, collator_for
from tests.support import lists, pack_by_hand, random_rows, tiny_tokenizer, torchrun
from utils.sweep.tiny import tiny_model


def llama(**settings):
    return tiny_model("causal", "llama", **settings)


def refusal(model, kind="causal", **options):
    with pytest.raises(ValueError) as caught:
        collator_for(kind, model=model, **options)(PACKED)
    return str(caught.value)


@pytest.mark.parametrize("form", ["positions", "flash", "mask"])
@pytest.mark.parametrize(("kind", "name"), [("causal", "llama"), ("causal", "mistral"), ("masked", "roberta")])
def test_a_named_form_is_completed_from_the_model(kind, name, form):
    model = tiny_model(kind, name)
    collator = collator_for(kind, model=model, attention=form)
    assert collator.attention == form
    assert_trains_as_alone(model, kind, collator(PACKED))


@pytest.mark.parametrize(("name", "form"), [("lfm2", "flash"), ("mpt", "positions"), ("llama", "segments")])
def test_a_named_form_that_cannot_be_right_is_refused(name, form):
    assert f"cannot be packed with attention={form!r}" in refusal(tiny_model("causal", name), attention=form)


def test_leaving_the_form_out_works_as_advised():
    model = tiny_model("causal", "mpt")
    assert "Leave attention out" in refusal(model, attention="positions")
    assert_trains_as_alone(model, "causal", Causal(TOKENIZER, model=model)(PACKED))


@pytest.mark.parametrize("options", [{}, {"attention": "positions"}])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_head_with_one_output_for_each_row_is_refused(options, device):
    model = transformers.LlamaForSequenceClassification(llama(pad_token_id=0).config).to(device)
    assert "one output for a whole row" in refusal(model, **options)


def test_a_hybrid_is_told_of_its_kernels():
    assert "GPU kernels" in refusal(tiny_model("causal", "qwen3_next"))


@pytest.mark.parametrize("rows", [PACKED, [pack_by_hand(ROWS)]], ids=["two rows", "one row"])
@pytest.mark.parametrize("form", [None, "flash", "positions"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_the_flash_attention_path_with_stand_in_kernels(monkeypatch, name, form, rows):
    plain = tiny_model("causal", name, "eager")
    model = use_flash(copy.deepcopy(plain), monkeypatch)
    batch = Causal(TOKENIZER, model=model, attention=form, pad_to_multiple_of=16)(rows)
    assert len(batch["input_ids"]) == 1 and ("cu_seq_lens_q" in batch) == (form != "positions")
    assert_trains_as_alone(model, "causal", batch)
    assert model(**batch).loss.item() == pytest.approx(plain(**Causal(TOKENIZER)(ROWS)).loss.item(), rel=1e-5)


def test_flash_attention_leaks_between_positions_in_two_rows(monkeypatch):
    with pytest.raises(AssertionError):
        model = use_flash(llama(), monkeypatch)
        assert_trains_as_alone(model, "causal", Causal(TOKENIZER, attention="positions")(PACKED))


@pytest.mark.parametrize(("name", "is_exact"), [("llama", True), ("lfm2", False)])
@pytest.mark.parametrize("form", [None, "flash"])
def test_a_model_that_cannot_run_yet_is_tried_once_it_can(monkeypatch, name, is_exact, form):
    model = use_flash(tiny_model("causal", name), monkeypatch, runs=lambda query: query.dtype == torch.float64)
    collator = Causal(TOKENIZER, model=model, attention=form, padding_free=True)
    assert pickle.loads(pickle.dumps(collator)).attention == collator.attention
    passes = []
    with model.register_forward_pre_hook(lambda *_: passes.append(1)):
        if form is None:
            with pytest.raises(ValueError, match=r'cannot run here.*pass attention="flash"'):
                collator(PACKED)
        else:
            assert ("seq_idx" in collator(PACKED)) != is_exact and collator.attention.facts.causal is None
    assert not passes
    model.double()  # as if it had moved to a GPU
    if is_exact:
        assert_trains_as_alone(model, "causal", collator(PACKED))
        assert collator.attention.facts.causal is True
    else:
        with pytest.raises(ValueError, match="cannot be packed"):
            collator(PACKED)


@pytest.mark.parametrize(("kind", "name", "form"), [("causal", "llama", "flash"), ("masked", "roberta", "positions")])
def test_an_untried_form_is_completed_from_the_config(kind, name, form):
    model = tiny_model(kind, name)
    collator = collator_for(kind, model=copy.deepcopy(model).to("meta"), attention=form)
    assert_trains_as_alone(model, kind, collator(PACKED))


def test_untried_masks_that_cannot_be_right_are_refused(monkeypatch):
    assert 'Use attention="flash"' in refusal(use_flash(llama(), monkeypatch).to("meta"), attention="mask")
    assert 'Use attention="layer_masks"' in refusal(tiny_model("causal", "gemma2").to("meta"), attention="mask")


@pytest.mark.parametrize(
    ("adapter", "reason"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "virtual tokens"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "virtual tokens"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[7, 8]), "invocation tokens"),
    ],
)
def test_adapters_that_work_on_whole_rows_are_refused(adapter, reason):
    collator = Causal(TOKENIZER, model=(model := llama()))
    collator(PACKED)
    adapted = peft.get_peft_model(model, adapter)
    assert reason in refusal(adapted)
    with pytest.raises(ValueError, match=reason):  # The adapter came after this collator, and no trainer tells it.
        collator(PACKED)
    assert len(collator(ROWS)["input_ids"]) == len(ROWS)


def test_lora_or_freezing_after_the_collator_was_built_refuses_nothing():
    collator = Causal(TOKENIZER, model=(model := llama()))
    collator(PACKED), model.requires_grad_(False), collator(PACKED)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    assert_trains_as_alone(adapted, "causal", collator(PACKED))


def test_a_mixer_whose_output_starts_at_zero_is_refused_and_keeps_its_zeros():
    model = tiny_model("causal", "lfm2")
    weights = [weight for name, weight in model.named_parameters() if "conv.out_proj" in name]
    for weight in weights:
        torch.nn.init.zeros_(weight)
    assert weights and "affected each other" in refusal(model)
    assert not any(weight.any() for name, weight in model.named_parameters() if "conv.out_proj" in name)


def test_a_loss_that_does_not_shift_is_refused_for_next_tokens():
    assert "does not shift the labels" in refusal(tiny_model("causal", "whisper"))


def test_a_loss_that_reads_across_examples_is_refused():
    class TwoAhead(transformers.LlamaForCausalLM):
        def forward(self, labels=None, **inputs):
            output = super().forward(labels=labels, **inputs)
            if labels is not None:
                second = torch.nn.functional.cross_entropy(output.logits[:, :-2].transpose(1, 2), labels[:, 2:])
                output.loss = output.loss + second
            return output

    assert "cannot be packed" in refusal(TwoAhead(llama().config))


def test_a_model_that_shifts_never_predicts_a_masked_first_token_from_another_example():
    collator = collatekit.DataCollatorForMaskedDiffusion(TOKENIZER, padding_free=True, seed=0, model=llama())
    batch = collator(random_rows(40))
    firsts = batch["position_ids"] == 0
    assert (batch["input_ids"][firsts] == TOKENIZER.mask_token_id).any() and (batch["labels"][firsts] == -100).all()


def test_a_next_token_collator_refuses_a_model_that_looks_ahead(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)  # small weights
    assert "attend to later tokens" in refusal(tiny_model("masked", "bert"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama4_text", {"attention_chunk_size": None, "floor_scale": 32, "layer_types": ["full_attention"] * 4}),
        ("doge", {"keep_window_size": 32}),
        ("deepseek_v32", {"index_topk": 32}),
    ],
)
def test_limits_by_place_in_the_row_and_their_advice(name, settings):
    model = tiny_model("causal", name, **settings)
    advice = refusal(model)
    assert "PackedDataset(max_length=32)" in advice
    rows = random_rows(4, 10, 13)
    packed, collator = collatekit.PackedDataset(rows, 32), Causal(TOKENIZER, model=model)
    collator([pack_by_hand(random_rows(2, 14, 14))])
    with pytest.raises(ValueError, match="has 33 tokens"):
        collator([{"input_ids": [5] * 33, "seq_lengths": [16, 17]}])
    if "a batch size of 1" in advice:
        examples = [row for row in rows if str(row["input_ids"])[1:-1] in str(packed[0]["input_ids"].tolist())]
        assert_trains_as_alone(model, "causal", collator([packed[0]]), examples)
    else:
        assert_trains_as_alone(model, "causal", collator(list(packed)), rows)


class BrokenWindow(transformers.MistralForCausalLM):
    """It takes no mask, and forgets its window in packed rows. With `by_place`, it leaks in rows wider than that."""

    by_place = False

    def forward(self, input_ids, position_ids=None, attention_mask=None, **inputs):
        assert attention_mask is None or attention_mask.ndim == 2
        window = self.config.sliding_window
        if position_ids is not None and (position_ids.diff() != 1).any():
            if self.by_place and input_ids.shape[1] > window:
                position_ids = None
            self.config.sliding_window = None
        try:
            return super().forward(input_ids, attention_mask, position_ids, **inputs)
        finally:
            self.config.sliding_window = window


def test_a_window_that_the_probe_is_too_short_for_is_tried_and_limits_the_examples():
    model = BrokenWindow(tiny_model("causal", "mistral", window=20).config)
    assert "Pass max_length=20 to the collator" in refusal(model) and model.config.sliding_window == 20
    batch = Causal(TOKENIZER, model=model, max_length=20)(PACKED)
    assert_trains_as_alone(model, "causal", batch, [{"input_ids": row["input_ids"][:20]} for row in ROWS])
    model.by_place = True
    assert "exact only up to 20" in refusal(model, max_length=20)


@pytest.mark.parametrize(("name", "settings"), [("gpt2", {"n_positions": 32}), ("phi3", {})])
def test_the_filler_has_no_position_that_no_example_has(name, settings):
    if name == "phi3":
        factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 32}
        rope = {"rope_type": "longrope", "rope_theta": 1e4} | factors
        settings = {"rope_parameters": rope, "original_max_position_embeddings": 32, "max_position_embeddings": 256}
    model, rows = tiny_model("causal", name, **settings), random_rows(2, 18, 18)
    batch = Causal(TOKENIZER, model=model)(list(collatekit.PackedDataset(rows, 128)))
    assert batch["input_ids"].shape == (1, 128) and batch["position_ids"].max() == 19
    assert_trains_as_alone(model, "causal", batch, rows)


def test_a_routers_loss_is_that_of_padded_rows_or_the_filler_is_refused():
    model = tiny_model("causal", "mixtral", output_router_logits=True)
    packed, padded = (model(**batch) for batch in (Causal(TOKENIZER, model=model)(PACKED), Causal(TOKENIZER)(ROWS)))
    assert packed.aux_loss.item() == pytest.approx(padded.aux_loss.item(), rel=1e-5)
    assert packed.loss.item() == pytest.approx(padded.loss.item(), rel=1e-5)
    with pytest.raises(ValueError, match=r"router's loss.*pad_to_multiple_of"):
        Causal(TOKENIZER, model=model, pad_to_multiple_of=128)(PACKED)


def test_dynamic_rope_is_refused_where_one_example_would_rescale_the_others():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    longest = max(len(row["input_ids"]) for row in ROWS)
    fits, rescales = (
        tiny_model("causal", "llama", rope_parameters=rope, max_position_embeddings=size) for size in (longest, 10)
    )
    assert_trains_as_alone(fits, "causal", Causal(TOKENIZER, model=fits)(PACKED))
    with pytest.raises(ValueError, match="RoPE changes its factors"):
        Causal(TOKENIZER, model=rescales)(PACKED)


def test_rows_whose_dense_mask_costs_more_than_padding_get_one_warning_unless_the_model_is_unpadded():
    model, rows = llama(), random_rows(100)
    collator = Causal(TOKENIZER, model=model, padding_free=True)
    with warnings.catch_warnings(action="error"):
        collator(rows[:20])
    with pytest.warns(UserWarning, match=r"collatekit\.unpad\(model\)") as caught:
        collator(rows), collator(rows)
    with collatekit.unpad(model), warnings.catch_warnings(action="error"):
        Causal(TOKENIZER, model=model, padding_free=True)(rows)
        warnings.simplefilter("ignore")
    assert len(caught) == 1


@pytest.mark.parametrize(("kind", "name"), [("causal", "mamba"), ("causal", "bloom"), ("masked", "deberta-v2")])
def test_a_refused_model_is_accepted_once_it_is_unpadded(kind, name):
    model = tiny_model(kind, name)
    assert "collatekit.unpad(model)" in refusal(model, kind)
    handle = collatekit.unpad(model)
    collator = collator_for(kind, model=model)
    assert handle.tokens_given == 0
    assert_trains_as_alone(model, kind, collator(PACKED))
    handle.remove()
    with pytest.raises(ValueError, match=r"stay apart only under collatekit\.unpad"):
        model(**collator(PACKED))


def test_a_batch_that_relies_on_unpad_fails_without_it_however_it_travels():
    model, loaded_again = tiny_model("causal", "bloom"), tiny_model("causal", "bloom")
    collatekit.unpad(model)
    collator = pickle.loads(pickle.dumps(Causal(TOKENIZER, model=model)))
    from_worker = next(iter(torch.utils.data.DataLoader(PACKED, 2, collate_fn=collator, num_workers=1)))
    joined = accelerate.utils.concatenate([{"input_ids": from_worker["input_ids"]}] * 2)
    sliced = {**from_worker, **accelerate.utils.slice_tensors(joined, slice(2))}
    for batch in (from_worker.to("cpu"), copy.deepcopy(from_worker), accelerate.utils.send_to_device(sliced, "cpu")):
        assert_trains_as_alone(model, "causal", batch)
        with pytest.raises(ValueError, match="only under collatekit"):
            loaded_again(**batch)
    for batch in (collator(ROWS), collator([pack_by_hand(ROWS[:1])])):  # These are right without unpad.
        assert type(batch["input_ids"]) is torch.Tensor


def test_a_batch_that_is_right_without_unpad_runs_on_any_copy_of_the_model():
    collatekit.unpad(model := llama())
    assert_trains_as_alone(llama(), "causal", Causal(TOKENIZER, model=model)(PACKED))


@pytest.mark.parametrize("name", ["gpt2", "bart", "bloom"])
@pytest.mark.parametrize("knows_model", [False, True])
@pytest.mark.parametrize("comes_padded", [False, True])
def test_a_tokenizer_that_pads_on_the_left_changes_no_loss(name, knows_model, comes_padded):
    model, left = tiny_model("causal", name), tiny_tokenizer(collatekit, padding_side="left")
    collator = Causal(left, model=model if knows_model else None)
    batch = collator(left.pad(ROWS, pad_to_multiple_of=32) if comes_padded else ROWS)
    assert ("position_ids" in batch) == (knows_model and name == "gpt2") != batch["attention_mask"][:, 0].all()
    assert (batch["input_ids"].shape[1] == 32) == comes_padded
    found, alone = model(**batch).logits, [model(torch.tensor([row["input_ids"]])).logits[0] for row in ROWS]
    torch.testing.assert_close(found[batch["attention_mask"] == 1], torch.cat(alone), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("base", [Causal, collatekit.Collator, collatekit.DataCollatorForLanguageModeling])
def test_a_subclass_with_slots_that_skips_post_init_tries_the_model(base):
    @dataclasses.dataclass(slots=True)
    class Slim(base):
        def __post_init__(self):
            pass

    kind = "causal" if base is Causal else "masked"
    collator = Slim(TOKENIZER, model=tiny_model(kind, "roberta"))
    assert collator(PACKED)["position_ids"].min() == 2 and getattr(collator, "model", None) is None


class LowPrecisionInside(torch.nn.Linear):
    """As a quantized layer: float32 goes in and comes out, and the result depends on the shape by rounding."""

    def forward(self, inputs):
        scale = 1 + inputs.shape[1] / 7
        return torch.nn.functional.linear((inputs * scale).bfloat16(), self.weight.bfloat16()).float() / scale


def test_the_tolerance_follows_the_dtype_that_is_computed_in():
    model = llama()
    with torch.autocast("cpu", torch.bfloat16):
        assert Causal(TOKENIZER, model=model).attention == "positions"
    model.model.layers[0].mlp.down_proj.__class__ = LowPrecisionInside
    assert Causal(TOKENIZER, model=model).attention == "positions"


def test_the_lowest_value_of_a_mask_is_finite_in_float16():
    mask = collator_for("masked", model=tiny_model("masked", "distilbert").half())(PACKED)["attention_mask"]
    assert mask.dtype == torch.float16 and mask.min() == torch.finfo(torch.float16).min


def test_quantized_layers_never_run_in_evaluation_mode():
    model, modes = llama().train(), []
    layer = model.model.layers[0].mlp.down_proj
    layer.packed = torch.nn.Parameter(torch.zeros(4, dtype=torch.uint8), requires_grad=False)
    layer.register_forward_pre_hook(lambda module, _: modes.append((module.training, model.training)))
    Causal(TOKENIZER, model=model)
    assert set(modes) == {(True, False)}


def test_a_model_that_was_compiled_in_place_compiles_nothing_for_the_trial():
    model, graphs = llama(), []
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert Causal(TOKENIZER, model=model).attention == "positions" and not graphs


@pytest.mark.slow
def test_a_model_under_fsdp2_trains_as_without_the_trial():
    assert torchrun(2, "tests.models.sharded").stdout.count("same gradients") == 2


@pytest.mark.parametrize(("kind", "name"), [("causal", "mistral"), ("masked", "roberta")])
def test_what_the_trial_found_is_visible_and_survives_copies(kind, name):
    collator = collator_for(kind, model=tiny_model(kind, name), attention="mask")
    assert ("window=6" if kind == "causal" else "start=2") in repr(collator.attention)
    assert repr(collator.attention) in repr(collator) and collator.attention == "mask"
    assert vars(collator).keys() == vars(collator_for(kind)).keys()
    options = {name: value for name, value in vars(collator).items() if "generator" not in name}
    for twin in (
        dataclasses.replace(collator),
        copy.deepcopy(collator, {id(TOKENIZER): TOKENIZER}),
        type(collator)(**options),
    ):
        assert twin == collator and lists(twin(PACKED)) == lists(collator(PACKED))
    assert pickle.loads(pickle.dumps(collator)).attention.facts == collator.attention.facts
    start = {"position_ids_start": collator.position_ids_start}
    assert collator != collator_for(kind, attention="mask", **start)
    assert collator != collator_for(kind, model=tiny_model(kind, name).bfloat16(), attention="mask")


def test_replacing_the_model_tries_the_new_one():
    collator = collator_for("masked", model=tiny_model("masked", "roberta"))
    model = tiny_model("masked", "distilbert")
    assert_trains_as_alone(model, "masked", dataclasses.replace(collator, model=model)(PACKED))


def test_a_term_of_the_loss_that_counts_every_cell_is_no_reason_to_refuse():
    class WithZLoss(transformers.LlamaForCausalLM):
        def forward(self, labels=None, **inputs):
            output = super().forward(labels=labels, **inputs)
            output.loss = None if labels is None else output.loss + output.logits.square().sum() / 100
            return output

    assert Causal(TOKENIZER, model=WithZLoss(llama().config)).attention == "positions"


def test_an_error_far_above_float32s_rounding_is_refused_even_if_padding_causes_it_too():
    class ScalesByWidth(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **inputs):
            return super().forward(input_ids, **inputs).logits * (1 + input_ids.shape[1] / 500)

    assert "cannot be packed" in refusal(ScalesByWidth(llama().config))

"""`unpad` acts only where it knows that it is safe. "Plain" is the result of the same program without it."""

import copy
import gc
import threading
import types
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import collatekit

from .support import IS_4X, assert_like_each_example_alone, build, distance, examples, gradient, packed, padded

BATCH = padded(labels=False)
REAL = BATCH["attention_mask"] == 1


def compared(model, program, **options):
    """The distance to the plain result, and whether any token was saved."""
    torch.manual_seed(0)
    expected = program(model)
    with collatekit.unpad(model, **options) as handle:
        torch.manual_seed(0)
        return distance(program(model), expected), handle.tokens_computed < handle.tokens_given


def assert_plain(model, program, **options):
    assert compared(model, program, **options) == (0, False)


def assert_saves(model, program, **options):
    error, saves = compared(model, program, **options)
    assert error < 2e-5 and saves


def test_padding_holds_nothing_of_any_example():
    model, other = build().eval(), padded(examples(seed=1), labels=False)
    with collatekit.unpad(model) as handle:
        at_padding = torch.cat([model(**batch).logits[~REAL] for batch in (BATCH, other)])
    assert handle.tokens_computed == 2 * 79 and distance(at_padding, at_padding[:1].expand_as(at_padding)) < 1e-6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize(
    ("name", "head", "program"),
    [
        ("bert", "ForQuestionAnswering", lambda model: model(**BATCH).start_logits),
        ("bert", "ForTokenClassification", lambda model: model(**BATCH).logits),
        ("bert", "", lambda model: model(**BATCH).last_hidden_state.mean(1)),
        ("llama", None, lambda model: model(**BATCH, output_hidden_states=True).hidden_states[-1].mean(1)),
        ("llama", None, lambda model: model.model(**BATCH).last_hidden_state[:, -1]),
    ],
)
def test_outputs_at_padding_that_no_backward_pass_checks_are_plain(name, head, program, mode):
    with mode():
        assert_plain(build(name, head).eval(), program)


def test_the_user_can_say_that_padding_is_ignored():
    model = build("bert", "").eval()
    assert_saves(model, lambda model: model(**BATCH).last_hidden_state[REAL], padding_is_ignored=True)
    with collatekit.unpad(model) as handle:
        model(**BATCH)
    assert "padding_is_ignored=True" in repr(handle)


@pytest.mark.parametrize(
    ("name", "head", "labels"),
    [
        ("bert", "ForSequenceClassification", None),
        ("llama", "ForSequenceClassification", None),
        ("bert", "ForTokenClassification", torch.where(REAL, 1, -100)),
        ("bert", None, None),
        ("llama", None, None),
    ],
)
def test_evaluation_that_reads_no_padding_keeps_its_saving(name, head, labels):
    def program(model):
        logits = model(**BATCH, labels=labels).logits
        return logits[REAL] if logits.ndim == 3 else logits

    with torch.inference_mode():
        assert_saves(build(name, head).eval(), program)


class Pooled(torch.nn.Module):
    def __init__(self, pooling):
        super().__init__()
        self.encoder, self.pooling = build("bert", ""), pooling

    def forward(self, input_ids, attention_mask):
        states, mask = self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
        return {"masked": (states * mask).sum(1), "mean": states.mean(1), "max": states.amax(1), "all": states}[
            self.pooling
        ]


@pytest.mark.usefixtures("lost_speed")
def test_a_module_around_the_model_shows_whether_it_reads_padding():
    model = Pooled("masked").eval()
    with collatekit.unpad(model) as handle:
        for pooling in ("masked", "mean", "max", "all"):
            model.pooling, before = pooling, handle.tokens_computed
            found = model(**BATCH)
            assert (handle.tokens_computed - before < 200) == (pooling == "masked")
            assert distance(found, Pooled(pooling).eval()(**BATCH)) < 2e-5


def test_a_forward_that_somebody_has_assigned_gets_no_further_call():
    """The Matryoshka losses of sentence-transformers record each call in this way."""
    model, calls = Pooled("masked"), []
    forward = model.forward
    model.forward = lambda **batch: calls.append(1) or forward(**batch)
    with collatekit.unpad(model) as handle:
        model(**BATCH).sum().backward()
    assert calls == [1] and handle.tokens_computed < 200


def test_a_frozen_encoder_under_a_network_that_is_not_part_of_the_model():
    lstm = torch.nn.LSTM(32, 4, batch_first=True, bidirectional=True)
    model = build("bert", "").requires_grad_(False)
    assert_plain(model, lambda model: gradient(lstm, lstm(model(**BATCH).last_hidden_state)[0][REAL].sum()))


def test_the_states_of_frozen_layers_are_watched_too():
    model, probe = build("bert", ""), torch.nn.Linear(32, 1)
    model.embeddings.requires_grad_(False)
    with collatekit.unpad(model), pytest.raises(RuntimeError, match="depends on the hidden states at padding"):
        probe(model(**BATCH, output_hidden_states=True).hidden_states[0]).sum().backward()


def test_a_model_that_is_offloaded_in_part(tmp_path):
    model = build().eval()
    places = {"model.layers.1": "disk", "lm_head": "disk"}
    places |= dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    model = accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    assert_saves(model, lambda model: model(**padded()).loss)


def test_a_loss_that_starts_to_read_padding_late_still_raises():
    model = build("bert", "")
    with collatekit.unpad(model):
        for _ in range(5):
            model(**BATCH).last_hidden_state[REAL].sum().backward()
        with pytest.raises(RuntimeError, match="depends on the hidden states at padding"):
            model(**BATCH).last_hidden_state.amax(1).sum().backward()


def steer(module, inputs, output):
    (output[0] if isinstance(output, tuple) else output)[:, -1] += 5


@pytest.mark.parametrize("kind", ["forward", "backward", "global", "accelerate"])
def test_an_unknown_hook_means_the_plain_call_also_when_it_comes_later(kind):
    model, calls = build(), []
    layer, hook = model.model.layers[0].mlp, lambda module, *_: calls.append(module)
    with collatekit.unpad(model) as handle:
        model(**padded())
        if kind == "accelerate":
            added = accelerate.hooks.ModelHook()
            added.post_forward = lambda module, output: hook(module) or output
            accelerate.hooks.add_hook_to_module(layer, added)
            remove = lambda: accelerate.hooks.remove_hook_from_module(layer)  # noqa: E731
        else:
            every = torch.nn.modules.module.register_module_forward_hook
            remove = {"forward": layer.register_forward_hook, "backward": layer.register_full_backward_hook}.get(
                kind, every
            )(hook).remove
        try:
            model(**padded()).loss.backward()
        finally:
            remove()
        assert calls.count(layer) == 1 and handle.tokens_computed == 79 + 200 and "a hook on" in repr(handle)
        model(**padded())
        assert handle.tokens_computed == 79 + 200 + 79


def test_steering_is_plain():
    model = build().eval()
    model.model.layers[0].register_forward_hook(steer)
    assert_plain(model, lambda model: model(**BATCH).logits)


def test_hooks_outside_the_body_are_called_once():
    model, calls = build(), []
    for module in (model, model.model, model.lm_head):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    with collatekit.unpad(model) as handle:
        model(**padded())
    assert calls == [model.model, model.lm_head, model] and handle.tokens_computed == 79


def test_no_other_thread_sees_the_trial():
    model = build("mistral", sliding_window=20)
    torch.nn.init.zeros_(model.model.norm.weight)
    seen, forward = set(), type(model.model.norm).forward

    def watching(norm, states):
        seen.add((model.config.sliding_window, model.model.norm.weight.any().item(), model.model.training))
        return forward(norm, states)

    model.model.norm.forward = types.MethodType(watching, model.model.norm)
    with collatekit.unpad(model) as handle:
        threads = [threading.Thread(target=model, kwargs=padded()) for _ in range(2)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert seen == {(20, False, True)} and handle.tokens_computed == 2 * 79


@pytest.mark.parametrize("when", [lambda layer: layer.training, lambda layer: torch.is_grad_enabled()])
def test_a_layer_that_drops_its_mask(when):
    def forward(attention, *args, attention_mask, **kwargs):
        return type(attention).forward(
            attention, *args, attention_mask=None if when(attention) else attention_mask, **kwargs
        )

    model = build()
    attention = model.model.layers[1].self_attn
    attention.forward = types.MethodType(forward, attention)
    assert compared(model, lambda model: gradient(model, model(**padded()).loss))[0] < 2e-5


@pytest.mark.usefixtures("lost_speed")
def test_experts_with_a_capacity_in_training():
    def forward(mlp, states):
        is_kept = torch.arange(states.shape[:2].numel()).view(*states.shape[:2], 1) < states.shape[:2].numel() // 2
        return type(mlp).forward(mlp, states) * (is_kept if mlp.training else 1)

    model = build()
    model.model.layers[0].mlp.forward = types.MethodType(forward, model.model.layers[0].mlp)
    assert compared(model, lambda model: model(**padded()).loss)[0] < 1e-6
    assert_saves(model.eval(), lambda model: model(**padded()).loss)


def with_dropout(kind):
    if kind == "lora":
        return peft.get_peft_model(build(), peft.LoraConfig(lora_dropout=0.3, init_lora_weights=False))
    return build(attention_dropout=0.3) if kind == "attention" else build("gpt2", resid_pdrop=0.3)


@pytest.mark.parametrize("kind", ["lora", "attention", "residual"])
def test_under_dropout_a_text_that_stands_twice_gives_two_views(kind):
    model, [text, other] = with_dropout(kind), examples((30, 3))
    batch = padded([text, text, other])
    with collatekit.unpad(model) as handle:
        assert not torch.equal(*model(**batch).logits[:2])
        assert (handle.mode, handle.tokens_computed) == ("packed", 63) and "would save 30 more" in repr(handle)
        model.eval()(**batch)
        collatekit.unpad(model.train(), share_prefixes=True)
        assert torch.equal(*model(**batch).logits[:2]) and handle.tokens_computed == 63 + 33 + 33


@pytest.mark.parametrize(("name", "head"), [("bert", ""), ("gpt2", None)])
def test_a_pass_that_is_repeated_with_gradients_draws_the_same_noise(name, head):
    model, seen = build(name, head, hidden_dropout_prob=0.3, resid_pdrop=0.3), []

    def one_pass(scale):
        seen.append(model(**BATCH)[0][REAL])
        return scale * seen[-1]

    with collatekit.unpad(model):
        checkpoint(one_pass, torch.ones(1, requires_grad=True), use_reentrant=True).sum().backward()
    assert torch.equal(*seen)


@pytest.mark.parametrize("unpads_first", [True, False])
def test_removing_the_hooks_of_accelerate_leaves_unpad(unpads_first):
    model, rows = build("mamba"), examples()
    alone = torch.cat([model(torch.tensor([row])).logits for row in rows], 1)
    for change in [collatekit.unpad, accelerate.hooks.attach_align_device_hook][:: 1 if unpads_first else -1]:
        change(model)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert distance(model(**packed(rows)).logits, alone) < 2e-5


def test_a_body_that_reads_the_labels():
    class Body(transformers.LlamaModel):
        def forward(self, input_ids, **inputs):
            labels = inputs.pop("labels", None)
            return super().forward(input_ids if labels is None else input_ids * (labels < 0), **inputs)

    assert_plain(Body(build().config), lambda model: model(**padded()).last_hidden_state[REAL])


@pytest.mark.parametrize("marks", ["cu_seq_lens_q", "seq_idx"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
def test_examples_that_only_the_edges_mark(name, marks):
    rows = examples()
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collator([{"input_ids": row} for row in rows])
    assert_like_each_example_alone(build(name), rows, {name: batch[name] for name in ("input_ids", marks)})


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_packed_rows_that_an_adapter_or_a_head_takes_as_a_whole_raise():
    tuned = peft.get_peft_model(build(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    for model, reason in [(tuned, "its adapter"), (build(head="ForSequenceClassification"), "one result for each row")]:
        with collatekit.unpad(model), pytest.raises(ValueError, match=f"These rows are packed.*{reason}"):
            model(**packed(examples()))


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning_that_comes_after_unpad_takes_no_packed_rows():
    model, batch = build(), packed(examples())
    collatekit.unpad(model)
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert tuned(**padded()).loss.isfinite()
    with pytest.raises(ValueError, match="may be packed"):
        tuned(**batch, labels=batch["input_ids"])
    collatekit.unpad(tuned)
    assert tuned(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss.isfinite()


def test_packed_rows_run_plain_where_that_keeps_them_apart():
    model = build()
    model.model.layers[0].register_forward_hook(steer)
    assert_plain(model, lambda model: model(**packed(examples()), use_cache=False).logits)
    with collatekit.unpad(model), pytest.raises(ValueError, match=r"These rows are packed.*a hook on layers\.0"):
        model(**packed(examples()), use_cache=False, attention_mask=torch.ones(1, 79))


@pytest.mark.parametrize("name", ["llama", "mixtral", "mamba"])
def test_the_filler_of_a_packed_row_is_not_computed(name, tokenizer):
    model, rows = (
        build(name, output_router_logits=name == "mixtral"),
        [{"input_ids": row} for row in examples((40, 23))],
    )
    expected = model(**padded(examples((40, 23)))).loss
    handle = collatekit.unpad(model)
    batch = collatekit.DataCollatorForCausalLM(tokenizer, model=model)([collatekit.PackedDataset(rows, 200)[0]])
    assert batch["input_ids"].shape == (1, 200) and distance(model(**batch).loss, expected) < 2e-5
    assert handle.tokens_computed == 63


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def per_row_gradients(model):
    def loss(weights, ids):
        return torch.func.functional_call(model, weights, (ids[None], None)).square().mean()

    weights = {"model.bert.embeddings.LayerNorm.bias": torch.zeros(32)}
    return next(iter(torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, BATCH["input_ids"]).values()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(
            lambda model: torch.export.export(model, tuple(BATCH.values())).module()(*BATCH.values()),
            marks=pytest.mark.slow,
        ),
        lambda model: torch.jit.trace(model, tuple(BATCH.values()), check_trace=False)(*BATCH.values()),
        pytest.param(per_row_gradients, marks=pytest.mark.skipif(IS_4X, reason="Its plain BERT fails under vmap.")),
    ],
    ids=["export", "trace", "vmap"],
)
def test_tracers_get_the_plain_call(program):
    assert_plain(Logits(build("bert", attn_implementation="eager")).eval(), program)


@pytest.mark.skipif(IS_4X, reason="Its Trainer has no sequence parallelism.")
@pytest.mark.parametrize("kind", ["cp_size", "sp_size"])
def test_context_and_sequence_parallelism_get_the_plain_call(kind, monkeypatch):
    config = accelerate.ParallelismConfig(**{kind: 2})
    monkeypatch.setitem(accelerate.state.AcceleratorState._shared_state, "parallelism_config", config)
    monkeypatch.setattr("collatekit.unpadding.inventory._has_ranks", lambda: True)
    model = build()
    assert_plain(model, lambda model: model(**padded()).loss)
    with collatekit.unpad(model), pytest.raises(ValueError, match="context or sequence parallelism"):
        model(**packed(examples()))


def test_layerdrop_is_plain():
    model = build("opt", layerdrop=0.5, num_hidden_layers=4)
    assert compared(model, lambda model: model(**padded(), output_hidden_states=True).hidden_states[-1]) == (0, False)


def test_options_stay_until_they_are_named_again():
    model = build()
    collatekit.unpad(model, share_prefixes=False)
    handle = collatekit.unpad(model)
    model(**padded(examples((9, 2), prefix=20)))
    assert handle.tokens_computed == 51


def test_a_new_text_in_each_call_needs_no_new_trial(monkeypatch):
    from collatekit.unpadding import modes

    model, trials, try_modes = build(), [], modes.try_modes
    monkeypatch.setattr(modes, "try_modes", lambda *arguments: trials.append(1) or try_modes(*arguments))
    with collatekit.unpad(model) as handle:
        for number in range(6):
            model(**padded(), request=str(number))
    assert (len(trials), handle.tokens_computed) == (1, 6 * 79)


@pytest.mark.parametrize("make", [build, lambda: build("bert"), lambda: Pooled("masked"), lambda: build("lfm2")])
def test_del_frees_the_weights_at_once(make):
    model = make()
    handle, weights = collatekit.unpad(model), [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        model(**BATCH) if isinstance(model, Pooled) else model(**padded()).loss.backward()
        del model
        assert handle.tokens_computed < 200 and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize(("width", "saves"), [(16, False), (17, True)])
def test_narrow_rows_run_plain_on_a_cpu(width, saves):
    assert compared(build(), lambda model: model(**padded(examples((width, 3)))).loss)[1] == saves


@pytest.mark.skipif(IS_4X, reason="Its BERT is not unpadded in one row.")
def test_a_copy_of_a_module_around_the_model_is_unpadded_too():
    model = Pooled("masked").eval()
    collatekit.unpad(model)
    twin = copy.deepcopy(model)
    del model
    twin(**BATCH)
    assert collatekit.unpad(twin).tokens_computed == 79

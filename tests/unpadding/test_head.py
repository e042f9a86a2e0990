"""The head of a language model runs only on scored tokens, and all logits are computed if they are read."""

import contextlib
import copy
import io
import pickle

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn import functional

import collatekit
from tests.support import run_python
from utils.releases import ROOT

from .support import IS_4X, Recorder, build, distance, examples, gradient, padded

MODELS = {
    "llama": {},
    "gpt2": {},
    "opt": {},
    "mamba": {},
    "gemma2": {"final_logit_softcapping": 0.5},
    "cohere": {"logit_scale": 3.0},
    "granite": {"logits_scaling": 0.3},
    "mixtral": {"output_router_logits": True},
    "bert": {},
    "roberta": {},
    "modernbert": {},
}


def batch_for(model, lengths=(40, 7, 23, 12)):
    """Every third token is scored."""
    batch = padded(examples(lengths), pad_id=model.config.pad_token_id)
    batch["labels"][:, torch.arange(max(lengths)) % 3 != 2] = -100
    return batch


def head_rows(model, batch):
    """How many rows each product with the vocabulary has, in a call after the first."""
    model(**batch)
    with Recorder(functional.linear) as recorder:
        model(**batch)
    return [states.shape[:-1].numel() for states, weight, *_ in recorder.calls if len(weight) == 100]


def step(model, batch):
    loss = model(**batch).loss
    return loss, gradient(model, 3 * loss)


def assert_same_step(model, batch, tolerance=2e-5):
    expected = step(copy.deepcopy(model), batch)
    collatekit.unpad(model)
    for ours, theirs in zip(step(model, batch), expected, strict=True):
        assert ours.dtype == theirs.dtype and distance(ours, theirs) < tolerance


@pytest.fixture
def chunks_of_five(monkeypatch):
    monkeypatch.setattr("collatekit.unpadding.scored_head._MOST_LOGITS", 500)


@pytest.mark.parametrize("name", MODELS)
def test_the_head_runs_on_scored_tokens_and_in_chunks(name, request):
    model = build(name, **MODELS[name])
    batch = batch_for(model)
    assert_same_step(copy.deepcopy(model), batch)
    assert sum(head_rows(unpadded(model), batch)) == 26 + 2
    request.getfixturevalue("chunks_of_five")
    assert_same_step(model, batch)
    assert head_rows(model, batch) == [5] * 5 + [3]


def unpadded(model):
    collatekit.unpad(model := copy.deepcopy(model))
    return model


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("kind", ["counted", "shifted", "no padding", "adapter", "frozen body", "bfloat16"])
def test_other_kinds_of_step(kind, in_chunks, request):
    if in_chunks:
        request.getfixturevalue("chunks_of_five")
    model = build(tie_word_embeddings=kind != "adapter")
    batch = batch_for(model, (30, 30) if kind == "no padding" else (40, 7, 23))
    if kind == "counted":
        batch["num_items_in_batch"] = torch.tensor(70)
    if kind == "shifted":
        batch["shift_labels"] = batch["labels"].clone()
    if kind == "adapter":
        config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    if kind == "frozen body":
        model.model.layers.requires_grad_(False)
    assert_same_step(model.bfloat16() if kind == "bfloat16" else model, batch, 0.03 if kind == "bfloat16" else 2e-5)
    assert max(head_rows(model, batch)) <= (5 if in_chunks else 24)


@pytest.mark.slow
def test_the_logits_of_a_large_vocabulary_take_bounded_memory():
    """All logits of this step would take 1.8 GB, and the plain loss needs three times that."""
    code = """
        import resource, collatekit
        from tests.unpadding.support import build, examples, padded
        model = build(vocab_size=150_000, num_hidden_layers=1)
        collatekit.unpad(model)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        model(**padded(examples([500] * 6))).loss.backward()
        print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
    """
    assert int(run_python(code=code, cwd=ROOT).stdout) < 1.5e9


def test_a_batch_without_targets_has_the_plain_loss():
    model = build()
    batch = batch_for(model) | {"labels": torch.full((4, 40), -100)}
    collatekit.unpad(model)
    loss, found = step(model, batch | {"num_items_in_batch": 5})
    assert loss == 0 and not found.any() and model(**batch).loss.isnan()


@pytest.mark.usefixtures("chunks_of_five")
def test_a_second_derivative():
    def second(model):
        weight = model.lm_head.weight
        [first] = torch.autograd.grad(model(**batch_for(model)).loss, weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), weight)[0]

    model = build(attn_implementation="eager")
    assert distance(second(unpadded(model)), second(model)) < 2e-5


@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_code_that_reads_the_logits_gets_their_values_and_gradients(name):
    model = build(name, **MODELS[name])
    batch = batch_for(model)
    mask = batch["attention_mask"] == 1

    def results(model):
        output = model(**batch)
        return output.logits[mask], gradient(model, output.loss + output.logits[mask].square().mean())

    expected, handle = results(copy.deepcopy(model)), collatekit.unpad(model)
    for ours, theirs in zip(results(model), expected, strict=True):
        assert distance(ours, theirs) < 2e-5
    assert head_rows(model, batch) == [160] and "the program reads them" in repr(handle)


def saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def changed_in_place(logits):
    before = logits.clone()
    logits.mul_(2)[0] += 1
    return before


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: logits.detach().cpu().numpy(),
        lambda logits: np.asarray(logits.data),
        lambda logits: logits.double().tolist(),
        lambda logits: np.from_dlpack(logits.detach()),
        lambda logits: pickle.loads(pickle.dumps(logits)),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: logits.mul_(2) / 2,
        lambda logits: torch.cat([logits[:1], logits[1:]]),
        saved,
        changed_in_place,
    ],
)
def test_the_logits_can_be_read_in_any_way_after_the_backward_pass(read):
    model = build()
    batch = batch_for(model, (30, 30))
    output = unpadded(model)(**batch)
    output.loss.backward()
    assert distance(torch.as_tensor(read(output.logits)), model(**batch).logits) < 2e-5


@pytest.mark.parametrize("change", ["optimizer", "fused optimizer", "data", "adapter"])
def test_logits_that_are_first_read_after_a_change_raise(change):
    model = build()
    if change == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    collatekit.unpad(model)
    output = model(**batch_for(model))
    output.loss.backward()
    if change == "data":
        model.lm_head.weight.data.mul_(1.001)
    elif change == "adapter":
        model.disable_adapter_layers()
    else:
        torch.optim.AdamW(model.parameters(), 1e-6, fused=change == "fused optimizer").step()
    with pytest.raises(RuntimeError, match="weights or adapters have changed"):
        output.logits.argmax(-1)


def test_asking_for_the_gradient_of_the_logits_raises_once():
    model = unpadded(build())
    for is_first in (True, False):
        output = model(**batch_for(model))
        output.logits.retain_grad()
        with pytest.raises(RuntimeError, match="make this call again") if is_first else contextlib.nullcontext():
            output.loss.backward()
    assert output.logits.grad.any()


class WithZLoss(transformers.LlamaForCausalLM):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.loss = output.loss + (output.logits.logsumexp(-1) * inputs["attention_mask"]).square().mean()
        return output


def with_own_loss_function():
    model = build()
    model.loss_function = lambda logits, labels, **_: logits[labels != -100].square().mean()
    return model


def with_hook():
    model = build()
    model.lm_head.register_forward_hook(
        lambda module, inputs, output: output + (torch.arange(100) < 50) * output[:, :1]
    )
    return model


def with_z_loss_of_its_own():
    sizes = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
    return build("bamba", z_loss_coefficient=1e-7, attn_layer_indices=[1], **sizes)


@pytest.mark.parametrize(
    "make", [lambda: WithZLoss(build().config), with_own_loss_function, with_hook, with_z_loss_of_its_own]
)
def test_a_head_that_may_read_other_logits_runs_on_all_cells(make):
    model = make()
    batch = batch_for(model, (30, 30))
    assert_same_step(model, batch)
    assert head_rows(model, batch) == [60]


@pytest.mark.skipif(IS_4X, reason="trl needs transformers 5.")
@pytest.mark.parametrize("unpads_first", [True, False])
def test_the_fused_head_of_trl_in_either_order(unpads_first):
    from trl.trainer.utils import add_fused_lm_head

    model, plain = build(), build()
    batch = batch_for(model) | {"fused_lm_head": True}
    add_fused_lm_head(plain)
    for change in [collatekit.unpad, add_fused_lm_head][:: 1 if unpads_first else -1]:
        change(model)
    handle = collatekit.unpad(model)
    for ours, theirs in zip(step(model, batch), step(plain, batch), strict=True):
        assert distance(ours, theirs) < 2e-5
    with torch.no_grad():
        assert distance(model.eval()(**batch).log_probs, plain(**batch).log_probs) < 2e-5
        assert handle.tokens_computed == 2 * 82
        batch["labels"] = batch["input_ids"]
        with pytest.warns(UserWarning, match="the labels score cells of padding"):
            assert model(**batch).loss == plain(**batch).loss

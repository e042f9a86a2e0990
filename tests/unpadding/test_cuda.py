"""`unpad` on a GPU, in the precisions that people train in. The reference is the plain call in float32."""

import contextlib
import copy
import warnings

import pytest
import torch

import collatekit

from .support import build, distance, examples, gradient, moved, needs_cuda, packed, padded, real_logits
from .test_exact import MODES

pytestmark = needs_cuda


@pytest.fixture(autouse=True)
def small_models_are_unpadded(monkeypatch):
    monkeypatch.setattr("collatekit.unpadding.gain._gpu", lambda device: None)  # Launches bound their steps.


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast bfloat16", "autocast float16"])
@pytest.mark.parametrize("name", [*MODES, "mixtral"])
def test_the_error_is_that_of_the_plain_call(name, precision):
    exact, dtype = build(name, max_position_embeddings=2048).cuda(), getattr(torch, precision.split()[-1])
    model = copy.deepcopy(exact) if "autocast" in precision else copy.deepcopy(exact).to(dtype)
    rows = [*examples((9, 2, 4) * 10, prefix=20), *examples((1, 7, 200 if name == "mamba" else 900), seed=1)]
    batch = moved(padded(rows, pad_id=model.config.pad_token_id), "cuda")

    def results(model, batch, autocast=False):
        with torch.autocast("cuda", dtype) if autocast else contextlib.nullcontext():
            logits = real_logits(model(**batch), batch).flatten(0, -2)
        return logits, gradient(model, logits.float().logsumexp(1).square().sum() / 8)

    expected, plain = results(exact, batch), results(model, batch, "autocast" in precision)
    handle = collatekit.unpad(model)
    for given in (batch, moved(packed(rows, start=2 * (name == "roberta")), "cuda")):
        found = results(model, given, "autocast" in precision)
        for ours, theirs, right in zip(found, plain, expected, strict=True):
            assert distance(ours, right) < 2 * distance(theirs, right) + 1e-4
    assert handle.mode == MODES.get(name, "shared") and handle.tokens_computed < 0.5 * handle.tokens_given


def test_a_step_waits_for_the_device_once():
    model, batch = build().to("cuda", torch.bfloat16), moved(padded(examples(prefix=20)), "cuda")
    handle = collatekit.unpad(model)
    for _ in range(4):  # The first steps run the trials, and wait for their checks.
        model(**batch).loss.backward()
    with warnings.catch_warnings(record=True, action="always") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(**batch).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = [f"{wait.filename}:{wait.lineno}" for wait in waits if "called a synchronizing" in str(wait.message)]
    assert len(places) == 1 and handle.tokens_computed < 0.6 * handle.tokens_given, places


def test_compiled_layers_have_the_error_of_the_plain_call():
    exact = build(num_hidden_layers=1).cuda()
    plain, model = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    handle = collatekit.unpad(model)
    model.model.layers[0].compile()
    for longest in (40, 50):
        batch = moved(padded(examples((longest, 7, 23), prefix=20)), "cuda")
        right, theirs, ours = (gradient(one, one(**batch).loss) for one in (exact, plain, model))
        assert distance(ours, right) < 2 * distance(theirs, right)
    assert handle.tokens_computed < 0.7 * handle.tokens_given


def test_checkpointing_repeats_the_dropout_of_the_kernel():
    model = build(attention_dropout=0.3).to("cuda", torch.bfloat16)
    handle, batch, gradients = collatekit.unpad(model), moved(padded(), "cuda"), []
    for seed, checkpoints in (0, False), (1, False), (0, True):
        if checkpoints:
            model.gradient_checkpointing_enable()
        torch.manual_seed(seed)
        gradients.append(gradient(model, model(**batch).loss))
    assert distance(gradients[2], gradients[0]) < 0.02 < 0.1 < distance(gradients[1], gradients[0])
    assert handle.tokens_computed < 0.5 * handle.tokens_given

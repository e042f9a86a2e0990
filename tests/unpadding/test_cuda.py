"""`unpad` on a GPU, in the precisions that people train in. The reference is the plain call in float32."""

import contextlib
import copy

import pytest
import torch

import collatekit

from .support import build, distance, examples, gradient, moved, needs_cuda, packed, padded, real_logits
from .test_exact import MODES

pytestmark = needs_cuda


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast bfloat16", "autocast float16"])
@pytest.mark.parametrize("name", [*MODES, "mixtral"])
def test_the_error_is_that_of_the_plain_call(name, precision, monkeypatch):
    monkeypatch.setattr("collatekit.unpadding.gain._LAUNCH_TIME", 0)  # Launches bound the step of so small a model.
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

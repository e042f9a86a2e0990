"""Comparing a packed batch with each of its examples alone."""

import torch

import collatekit
from tests.support import pack_by_hand, random_rows, tiny_tokenizer

TOKENIZER = tiny_tokenizer(collatekit)
ROWS = random_rows(5, 1, 25)  # longer than the models' windows
PACKED = [pack_by_hand(ROWS[:3]), pack_by_hand(ROWS[3:])]


def collator_for(kind, **options):
    if kind == "causal":
        return collatekit.DataCollatorForCausalLM(TOKENIZER, **options)
    collator = collatekit.DataCollatorForLanguageModeling(
        TOKENIZER, mlm_probability=0.4, seed=0, rng="example", **options
    )
    collator.set_epoch(0)
    return collator


def loss_and_gradients(model, batches, shift):
    """Of the sum over all targets, by the model's own loss."""
    model.zero_grad()
    total = sum(model(**batch).loss * (batch["labels"][:, shift:] != -100).sum() for batch in batches)
    total.backward()
    return torch.cat([total.detach()[None], *(w.grad.flatten() for w in model.parameters() if w.grad is not None)])


def assert_trains_as_alone(model, kind, batch, rows=ROWS, tolerance=1e-4):
    alone = [collator_for(kind)([row]) for row in rows]
    alone = [batch for batch in alone if (batch["labels"] != -100).any()]
    found, expected = (loss_and_gradients(model, batches, int(kind == "causal")) for batches in ([batch], alone))
    assert (found - expected).norm() < tolerance * expected[1:].norm()

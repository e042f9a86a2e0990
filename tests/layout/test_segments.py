"""`attention="segments"` on small models of JAX and Keras."""

import numpy as np
import pytest

import collatekit
from tests.support import pack_by_hand, random_rows, tiny_tokenizer

ROWS = random_rows(5, 1, 12)
TOKENS, PLACES = np.random.default_rng(0).normal(size=(2, 100, 8)).astype(np.float32)


def jax_model(batch):
    import jax

    hidden = (jax.numpy.asarray(TOKENS)[batch["input_ids"]] + jax.numpy.asarray(PLACES)[batch["position_ids"]])[
        :, :, None
    ]
    same = batch["segment_ids"][:, None, :, None] == batch["segment_ids"][:, None, None, :]
    return jax.nn.dot_product_attention(hidden, hidden, hidden, mask=same, is_causal=True)[:, :, 0] @ TOKENS.T


def keras_model(batch):
    import keras

    keras.utils.set_random_seed(0)
    hidden = keras.layers.Embedding(100, 8)(batch["input_ids"]) + keras.layers.Embedding(100, 8)(batch["position_ids"])
    same = batch["segment_ids"][:, :, None] == batch["segment_ids"][:, None, :]
    return keras.layers.MultiHeadAttention(2, 4)(hidden * 30, hidden * 30, attention_mask=same, use_causal_mask=True)


@pytest.mark.parametrize(("framework", "model"), [("jax", jax_model), ("tf", keras_model)])
def test_each_example_gets_its_own_outputs(framework, model):
    options = {"attention": "segments", "return_tensors": framework}
    collator = collatekit.DataCollatorForCausalLM(tiny_tokenizer(collatekit), **options)
    batch = collator([pack_by_hand(ROWS[:3]), pack_by_hand(ROWS[3:])])
    alone = np.concatenate([model(collator([pack_by_hand([row])]))[0] for row in ROWS])
    real = np.asarray(batch["segment_ids"]) > 0
    assert np.allclose(np.asarray(model(batch))[real], alone, atol=1e-4) and not real.all()
    leaking = model({**batch, "segment_ids": batch["segment_ids"] * 0})
    assert not np.allclose(np.asarray(leaking)[real], alone, atol=1e-2)

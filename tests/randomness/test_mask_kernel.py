"""`collator.mask`: the collator's masks, on padded arrays, in their framework."""

import numpy as np
import pytest
import torch

from collatekit import DataCollatorForLanguageModeling as Masking
from tests.support import framework_of, lists, random_rows, tensor

ROWS = random_rows(16)
EPOCHS = [0, 3, 2**31 - 1]


@pytest.fixture(params=["left", "right"])
def collator(request, tokenizer):
    tokenizer.padding_side = request.param
    return Masking(tokenizer, mlm_probability=0.5, seed=2**63 + 11, rng="example")


def expected(collator, epoch):
    collator.set_epoch(epoch)
    batch = lists(collator(ROWS))
    collator.set_epoch(1)
    return [batch["input_ids"], batch["labels"]]


def padded(collator, framework):
    return tuple(collator.tokenizer.pad(ROWS, return_tensors=framework).values())


def test_it_equals_the_collator(collator, framework):
    ids, attention = padded(collator, framework)
    before = lists(ids)
    for epoch in EPOCHS:
        wanted = expected(collator, epoch)
        for result in (collator.mask(ids, attention, epoch=epoch), collator.mask(ids, epoch=tensor(epoch, framework))):
            assert lists(result) == wanted and {framework_of(part) for part in result} == {framework}
    assert lists(collator.mask(ids)) == expected(collator, 1) and lists(ids) == before


def test_one_row_unsigned_ids_and_padding_that_only_the_mask_knows(collator, framework):
    row = ROWS[0]["input_ids"]
    ids, attention = tensor([9, *row, 9], framework, np.uint8), tensor([0, *[1] * len(row), 0], framework, bool)
    assert lists(collator.mask(ids, attention)[1]) == [-100, *lists(collator([row])["labels"][0]), -100]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_under_tf_function(collator, jit_compile):
    import tensorflow as tf

    shapes = [tf.TensorSpec([None, None], tf.int32)] * 2 + [tf.TensorSpec([], tf.int64)]
    traced = tf.function(lambda *given: collator.mask(*given), jit_compile=jit_compile, input_signature=shapes)
    for epoch in EPOCHS:
        assert lists(traced(*padded(collator, "tf"), tf.constant(epoch, tf.int64))) == expected(collator, epoch)


def test_in_tf_data_with_parallel_calls_and_an_epoch_variable(collator):
    import tensorflow as tf

    epoch = tf.Variable(0)
    dataset = tf.data.Dataset.from_tensor_slices(padded(collator, "tf")).batch(3)
    dataset = dataset.map(lambda ids, mask: collator.mask(ids, mask, epoch=epoch), num_parallel_calls=4)
    for number in EPOCHS:
        epoch.assign(number)
        assert [np.concatenate(parts).tolist() for parts in zip(*dataset, strict=True)] == expected(collator, number)


def test_under_jax_jit_with_a_traced_epoch(collator):
    import jax

    traces = []
    jitted = jax.jit(lambda *given: traces.append(1) or collator.mask(*given))
    for epoch in EPOCHS:
        assert lists(jitted(*padded(collator, "jax"), epoch)) == expected(collator, epoch)
    assert len(traces) == 1


@pytest.mark.parametrize("device", ["meta", *(["cuda"] if torch.cuda.is_available() else [])])
def test_torch_results_stay_on_their_device(collator, device):
    result = collator.mask(*(part.to(device) for part in padded(collator, "pt")), epoch=3)
    assert [part.device.type for part in result] == [device] * 2
    assert device == "meta" or [part.tolist() for part in result] == expected(collator, 3)


@pytest.mark.parametrize(
    "setting",
    [{"id_column": "id"}, {"whole_word_mask": True}, {"min_masked": 1}, {"padding_free": True}, {"mlm": False}],
)
def test_it_refuses_what_it_cannot_honour(tokenizer, setting):
    with pytest.raises(ValueError, match=f"does not support {next(iter(setting))}"):
        Masking(tokenizer, seed=0, rng="example", **setting).mask(np.array([[5]]))


def test_it_refuses_a_stream_a_negative_epoch_and_fractions(tokenizer, framework):
    with pytest.raises(ValueError, match='rng="example"'):
        Masking(tokenizer, seed=0).mask(np.array([[5]]))
    with pytest.raises(ValueError, match="epoch=-1"):
        Masking(tokenizer, seed=0, rng="example").mask(tensor([[5]], framework), epoch=-1)
    with pytest.raises(ValueError, match=r"'input_ids'.*float"):
        Masking(tokenizer, seed=0, rng="example").mask(tensor([[5.5]], framework))

import copy
import pickle
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch

from collatekit import BatchEncoding, CharSpan, DataCollatorWithPadding, TokenSpan
from tests.support import dtype_of, framework_of, lists

DEVICES = ["meta", *(["cuda", 0] if torch.cuda.is_available() else [])]


@pytest.mark.parametrize("device", DEVICES)
def test_to_moves_tensors_drops_none_and_keeps_the_rest(device):
    array = np.ones(2)
    batch = BatchEncoding({"ids": torch.ones(2), "labels": None, "text": ["a"], "count": 3, "array": array})
    assert batch.to(device, non_blocking=True) is batch
    assert list(batch) == ["ids", "text", "count", "array"]
    assert batch["ids"].device.type == torch.device(device).type
    assert (batch["text"], batch["count"]) == (["a"], 3) and batch["array"] is array


def test_to_keeps_none_when_asked():
    assert BatchEncoding({"labels": None}).to(torch.device("meta"), keep_none=True) == {"labels": None}


@pytest.mark.parametrize("argument", [torch.float16, None, 1.5])
def test_to_warns_about_what_is_no_device(argument):
    ids = torch.ones(2)
    batch = BatchEncoding({"ids": ids, "labels": None})
    with pytest.warns(UserWarning, match="not a device"):
        assert batch.to(argument) is batch
    assert batch["ids"] is ids and "labels" in batch


def test_to_takes_an_int_for_a_device_and_moves_anything_with_a_to_method():
    class Movable:
        def to(self, device, non_blocking):
            return device, non_blocking

    assert BatchEncoding({"cache": Movable()}).to(1, non_blocking=True)["cache"] == (1, True)


def test_to_reaches_nested_tensors_and_leaves_the_callers_containers():
    pair = namedtuple("Pair", "left right")
    nested, numbers = {"a": [torch.ones(1), None]}, [[1, 2], [3]]
    batch = BatchEncoding({"nested": nested, "pair": pair("x", torch.ones(1)), "numbers": numbers}).to("meta")
    assert batch["nested"]["a"][0].is_meta and batch["nested"]["a"][1] is None and batch["pair"].right.is_meta
    assert batch["numbers"] is numbers and not nested["a"][0].is_meta


def test_to_casts_floating_tensors_alone():
    batch = BatchEncoding({"ids": torch.tensor([1]), "pixels": torch.ones(1)}).to("cpu", dtype=torch.bfloat16)
    assert (batch["ids"].dtype, batch["pixels"].dtype) == (torch.int64, torch.bfloat16)


def test_it_is_a_generic_userdict_built_as_callers_build_it(tokenizer):
    encodings = tokenizer(["w5"]).encodings
    batch = BatchEncoding[list]({"ids": [[1]]}, encodings, tensor_type="np")
    assert isinstance(batch, UserDict) and not isinstance(batch, dict)
    assert batch.is_fast and batch.ids is batch["ids"] and not hasattr(batch, "missing")
    assert type(batch)({"a": 1}) == {"a": 1} and BatchEncoding({}, encodings[0]).encodings == encodings


def test_torch_can_pin_it_by_copy_and_update():
    batch = BatchEncoding({"ids": 1})
    twin = copy.copy(batch)
    twin.update({"ids": 2})
    assert not hasattr(batch, "pin_memory") and (batch["ids"], twin["ids"]) == (1, 2)


def test_indexing(tokenizer):
    fast = tokenizer(["w5", "w6 w7"])
    assert [row.ids for row in fast[1:]] == [fast[1].ids] == [[2, 6, 7, 3]]
    assert BatchEncoding({"ids": [1, 2, 3]})[1:] == {"ids": [2, 3]}
    with pytest.raises(KeyError, match="column name or a slice"):
        BatchEncoding({"ids": [1]})[0]


@pytest.mark.parametrize("framework", ["pt", "tf", "np", "jax", "mlx"])
def test_conversion_takes_scalars_and_keeps_none(framework):
    batch = BatchEncoding({"a": 3, "b": None, "c": [1.5]})
    assert batch.convert_to_tensors(framework) is batch
    assert lists(batch) == {"a": 3, "b": None, "c": [1.5]} and framework_of(batch["a"]) == framework


def test_the_batch_axis_is_added_only_with_a_tensor_type():
    assert BatchEncoding({"a": [1]}, prepend_batch_axis=True) == {"a": [1]}
    assert lists(BatchEncoding({"a": [1]}, tensor_type="pt", prepend_batch_axis=True)) == {"a": [[1]]}


def test_numpy_holds_ragged_rows_and_text(tokenizer):
    assert dtype_of(tokenizer(["w5 w6", "w7"], return_tensors="np")["input_ids"]) == "object"
    assert BatchEncoding({"text": ["a", "b"]}, tensor_type="np")["text"].dtype.kind == "U"


def test_a_failed_conversion_names_the_row_and_changes_nothing():
    batch = BatchEncoding({"fine": [1], "ragged": [[1, 2], [3]]})
    with pytest.raises(ValueError, match=r"'ragged', row 1: \(1,\) is its shape.*padding=True"):
        batch.convert_to_tensors("pt")
    assert batch["fine"] == [1]


def test_n_sequences_survives_pickling(tokenizer):
    pair = tokenizer("w5", "w6")
    assert sorted(pair.__getstate__()) == ["data", "encodings"]
    assert pickle.loads(pickle.dumps(pair)).n_sequences == 2
    assert pickle.loads(pickle.dumps(BatchEncoding({}, n_sequences=2))).n_sequences == 2


def test_lookups_at_the_edges(tokenizer):
    batch = tokenizer(["w9", "w5 w6p70"])  # [CLS] w5 w6 ##p70 [SEP]
    assert batch.token_to_word(-1, -2) == batch.char_to_word(1, -1) == 1
    assert batch.token_to_chars(1, -2) == CharSpan(5, 8)
    assert batch.word_to_tokens(-1, -1) == TokenSpan(2, 4)
    assert batch.word_to_chars(1, -2) == CharSpan(0, 2)
    assert batch.char_to_token(1, -1) == 3
    for lookup in ("token_to_word", "token_to_chars", "token_to_sequence", "word_to_tokens", "word_to_chars"):
        assert [getattr(batch, lookup)(1, index) for index in (5, 99, -99)] == [None] * 3
    assert batch.char_to_token(1, 99) is None and batch.word_to_chars(1, 0, sequence_index=1) is None
    with pytest.raises(IndexError):
        batch.tokens(2)
    with pytest.raises(ValueError, match="fast tokenizer"):
        BatchEncoding({}).word_ids()
    with pytest.warns(FutureWarning, match="word_ids"):
        assert batch.words() == [None, 0, None]


def test_a_batch_goes_straight_into_jax_jit(tokenizer):
    import jax

    batch = DataCollatorWithPadding(tokenizer, return_tensors="jax")([{"input_ids": [5, 6]}, {"input_ids": [7]}])
    doubled = jax.jit(lambda given: jax.tree.map(lambda column: 2 * column, given))(batch)
    assert type(doubled) is BatchEncoding and lists(doubled["input_ids"]) == [[10, 12], [14, 0]]

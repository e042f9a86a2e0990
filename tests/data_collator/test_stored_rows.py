"""Rows as people store them give the batch that clean lists give."""

import collections
import copy
import dataclasses
import types

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import collatekit
from tests.parity import strategies as some
from tests.support import FRAMEWORKS, described, dtype_of, lists, rows_of, tensor, tiny_tokenizer

FORMS = {
    "list": list,
    "tuple": tuple,
    "numpy scalars": lambda row: list(np.array(row)),
    "tensor scalars": lambda row: list(torch.tensor(row)),
    "uint8": lambda row: np.array(row, np.uint8),
    "uint64": lambda row: np.array(row, np.uint64),
    "big-endian": lambda row: np.array(row, ">u2"),
    "objects": lambda row: np.array(row, object),
    "strided": lambda row: np.array(row).repeat(2)[::2],
    "torch": torch.tensor,
    "torch uint8": lambda row: torch.tensor(row, dtype=torch.uint8),
    "tensorflow": lambda row: tensor(row, "tf", np.int32),
    "jax": lambda row: tensor(row, "jax"),
}
COLLATORS = {
    "padding": ("DataCollatorWithPadding", {}),
    "seq2seq": ("DataCollatorForSeq2Seq", {}),
    "tagging": ("DataCollatorForTokenClassification", {}),
    "flattening": ("DataCollatorWithFlattening", {}),
    "masking": ("DataCollatorForLanguageModeling", {"seed": 0}),
    "example": ("DataCollatorForLanguageModeling", {"seed": 0, "rng": "example", "whole_word_mask": True}),
    "packed": ("DataCollatorForLanguageModeling", {"seed": 0, "padding_free": True, "attention": "flash"}),
    "whole words": ("DataCollatorForWholeWordMask", {"seed": 0}),
    "permutation": ("DataCollatorForPermutationLanguageModeling", {"seed": 0}),
    "causal": ("DataCollatorForCausalLM", {}),
    "spans": ("DataCollatorForSpanCorruption", {"seed": 0}),
}
TOKENIZER = tiny_tokenizer(collatekit, eos_token="[SEP]", extra_special_tokens=["<extra_id_0>", "<extra_id_1>"])
ROWS = rows_of(input_ids=[[5, 6, 70], [7]], attention_mask=[[1, 1, 1], [1]], labels=[[1, 2, 3], [4]])
every_collator = pytest.mark.parametrize("kind", COLLATORS)


def collate(kind, rows, framework="pt"):
    name, options = COLLATORS[kind]
    given = [] if kind == "flattening" else [TOKENIZER]
    return getattr(collatekit, name)(*given, return_tensors=framework, **options)(rows)


@every_collator
@given(data=st.data(), rows=some.features(optional=["token_type_ids", "labels"]), framework=st.sampled_from(FRAMEWORKS))
def test_the_form_of_a_row_never_changes_the_values_and_rows_are_never_changed(kind, data, rows, framework):
    forms = st.sampled_from(sorted(FORMS))
    forms = st.just(data.draw(forms)) if data.draw(st.booleans()) else forms
    stored = [{name: FORMS[data.draw(forms)](value) for name, value in row.items()} for row in rows]
    before = described(stored)
    batch = collate(kind, stored, framework)
    assert lists(batch) == lists(collate(kind, rows, framework))
    assert not any(dtype_of(value).startswith("uint") for value in batch.values())
    for value in batch.values():
        if isinstance(value, (np.ndarray, torch.Tensor)):
            value[...] = 99  # the batch shares no memory with the rows
    assert described(stored) == before


@given(rows=some.id_rows(shortest=0), side=some.sides, multiple=some.multiples, framework=st.sampled_from(FRAMEWORKS))
def test_unpadding_gives_the_input_back(rows, side, multiple, framework):
    options = {"padding_side": side, "pad_to_multiple_of": multiple, "return_tensors": framework}
    batch = TOKENIZER.pad(rows_of(input_ids=rows), **options)
    ids, real = np.asarray(batch["input_ids"]), np.asarray(batch["attention_mask"]) == 1
    assert [row[mask].tolist() for row, mask in zip(ids, real, strict=True)] == rows


@every_collator
@pytest.mark.parametrize("form", [None, "numpy", "torch", "tensorflow", "jax"])
def test_every_format_of_datasets_as_rows_and_as_columns(kind, form):
    dataset = datasets.Dataset.from_list(ROWS).with_format(form)
    expected = described(collate(kind, ROWS))
    assert described(collate(kind, [dataset[0], dataset[1]])) == described(collate(kind, dataset[:])) == expected


@every_collator
def test_rows_of_a_data_frame_and_columns_of_none(kind):
    frame = datasets.Dataset.from_list(ROWS).to_pandas().assign(token_type_ids=None)
    assert lists(collate(kind, [row for _, row in frame.iterrows()], "np")) == lists(collate(kind, ROWS, "np"))


@every_collator
def test_a_uint16_memmap(kind, framework, tmp_path):
    np.array([5, 6, 70, 7], np.uint16).tofile(tmp_path / "ids")
    stored = np.memmap(tmp_path / "ids", np.uint16, "r")
    expected = described(collate(kind, rows_of(input_ids=[[5, 6, 70], [7]]), framework))
    assert described(collate(kind, rows_of(input_ids=[stored[:3], stored[3:]]), framework)) == expected


@every_collator
@pytest.mark.parametrize("rows", [ROWS, [ROWS[0]] * 2], ids=["ragged", "equal"])
def test_the_batch_axis_of_one_tokenized_text_comes_off(kind, rows):
    wrapped = [{name: torch.tensor([value]) for name, value in row.items()} for row in rows]
    assert described(collate(kind, wrapped)) == described(collate(kind, rows))


@pytest.mark.parametrize("kind", ["seq2seq", "tagging", "flattening", "causal"])
def test_the_batch_axis_also_comes_off_labels_alone_and_off_some_rows(kind):
    labels = [row | {"labels": torch.tensor([row["labels"]])} for row in ROWS]
    mixed = [{name: np.array([value]) for name, value in ROWS[0].items()}, ROWS[1]]
    assert lists(collate(kind, labels)) == lists(collate(kind, mixed)) == lists(collate(kind, ROWS))


@pytest.mark.parametrize("kind", sorted(COLLATORS.keys() - {"flattening", "packed"}))
def test_one_bare_example_comes_back_without_a_batch_axis(kind, framework):
    example = copy.deepcopy(ROWS[0])
    expected = {name: value[0] for name, value in lists(collate(kind, [example], framework)).items()}
    assert lists(collate(kind, example, framework)) == expected and example == ROWS[0]


@pytest.mark.parametrize("mlm", [True, False])
def test_bare_unsigned_rows_widen(tokenizer, framework, mlm):
    collator = collatekit.DataCollatorForLanguageModeling(tokenizer, mlm, mlm_probability=0, return_tensors=framework)
    batch = collator([np.array([5, 6], np.uint8), np.array([7], np.uint8)])
    assert lists(batch["labels"])[1][1] == -100
    assert {dtype_of(value) for value in batch.values()} == {"int32" if framework == "jax" else "int64"}


def test_narrow_ids_widen_to_hold_the_mask_token(pretrained):
    tokenizer = pretrained("FacebookAI/roberta-base")
    options = {"mlm_probability": 1, "mask_replace_prob": 1, "random_replace_prob": 0, "return_tensors": "np"}
    batch = collatekit.DataCollatorForLanguageModeling(tokenizer, **options)([np.array([5, 6], np.int16)])
    assert lists(batch["input_ids"]) == [[50264, 50264]]


@pytest.mark.parametrize(
    ("labels", "values", "dtype"),
    [
        ([1, 2.5], [1.0, 2.5], "float32"),
        ([np.array(1), np.array(2)], [1, 2], "int64"),
        ([torch.tensor(1), torch.tensor(2)], [1, 2], "int64"),
    ],
)
def test_default_labels_are_never_truncated(framework, labels, values, dtype):
    batch = collatekit.default_data_collator(rows_of(label=labels), framework)
    assert lists(batch["labels"]) == values
    assert dtype_of(batch["labels"]) == ("int32" if (framework, dtype) == ("jax", "int64") else dtype)


def test_default_dtypes(framework):
    row = {"input_ids": np.ones(2, np.uint16), "pixel_values": np.ones(2, np.uint8), "empty": [], "text": np.str_("a")}
    batch = collatekit.default_data_collator([types.SimpleNamespace(**row)] * 2, framework)
    integer = "int32" if framework in ("tf", "jax") else "int64"
    assert {name: dtype_of(value) for name, value in batch.items()} == {
        "input_ids": integer,
        "pixel_values": "uint8",
        "empty": integer,
    }


def test_default_keeps_what_only_torch_can_hold():
    batch = collatekit.default_data_collator([{"pixels": torch.ones(2, dtype=torch.bfloat16, device="meta")}] * 2)
    assert batch["pixels"].is_meta and batch["pixels"].dtype == torch.bfloat16


@dataclasses.dataclass
class SizedRow:
    input_ids: list
    attention_mask: list
    labels: list

    def __len__(self):
        return len(self.input_ids)


CONTAINERS = {
    "sized dataclasses": lambda: [SizedRow(**row) for row in ROWS],
    "named tuples": lambda: [collections.namedtuple("Row", row)(**row) for row in ROWS],
    "slots": lambda: [dataclasses.make_dataclass("Row", row, slots=True)(**row) for row in ROWS],
    "data frame": lambda: pandas.DataFrame(ROWS),
    "arrow table": lambda: pyarrow.Table.from_pylist(ROWS),
    "record batch": lambda: pyarrow.RecordBatch.from_pylist(ROWS),
}


@every_collator
@pytest.mark.parametrize("container", CONTAINERS)
def test_other_containers_give_what_dicts_give(kind, container, framework):
    assert described(collate(kind, CONTAINERS[container](), framework)) == described(collate(kind, ROWS, framework))


@every_collator
def test_one_big_endian_row(kind, framework):
    stored = [{name: np.array(value, ">i8") for name, value in ROWS[0].items()}]
    assert lists(collate(kind, stored, framework)) == lists(collate(kind, ROWS[:1], framework))


@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_of_over_32767_tokens(side):
    batch = TOKENIZER.pad(rows_of(input_ids=[[5] * 40_000, [6] * 33_000, [7]]), padding_side=side, return_tensors="np")
    assert batch["attention_mask"].sum(1).tolist() == [40_000, 33_000, 1]
    assert batch["input_ids"][2, -1 if side == "left" else 0] == 7


def test_offsets_that_marshal_writes_as_long_as_pairs_of_integers():
    # An empty text takes the five bytes of an integer, so only the tags tell the two apart.
    with pytest.raises(ValueError, match="'' is not a number"):
        TOKENIZER.pad(
            rows_of(input_ids=[[5, 6], [7]], offset_mapping=[[(0, 1), (2, "")], [(0, 1)]]), return_tensors="pt"
        )


@pytest.mark.parametrize(("label", "dtype"), [(2**24, "float32"), (2**24 + 1, "int64")])
def test_label_ids_that_floats_would_round_stay_integers(label, dtype):
    labels = collatekit.default_data_collator([{"label_ids": torch.tensor([label])}], "np")["labels"]
    assert (labels.tolist(), dtype_of(labels)) == ([[label]], dtype)

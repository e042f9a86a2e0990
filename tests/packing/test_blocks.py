"""`pack`, and collators on Arrow tables."""

import datasets
import numpy as np
import pandas
import polars
import pyarrow
import pytest

import collatekit
from collatekit.rows.values import ListColumn
from tests.data_collator.test_stored_rows import collate, every_collator
from tests.packing.test_dataset import COLLATOR, ROWS, by_id
from tests.support import described, lists, rows_of

pytestmark = pytest.mark.filterwarnings("ignore::collatekit.CollatekitWarning")

COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
KINDS = {
    "lists": dict,
    "arrays": lambda columns: {
        name: np.array([np.array(row) for row in rows], object) for name, rows in columns.items()
    },
    "table": pyarrow.table,
    "chunks": lambda columns: pyarrow.Table.from_batches(pyarrow.table(columns).to_batches(7)),
    "batch": pyarrow.record_batch,
    "pandas": pandas.DataFrame,
    "polars": polars.DataFrame,
}


def packed_rows(kind, columns, *args, **options):
    given = KINDS[kind](columns)
    packed = collatekit.pack(given, *args, **options)
    assert type(packed) is type(given)
    if kind in ("pandas", "polars"):
        packed = {name: packed[name].to_list() for name in packed.columns}
    return rows_of(**packed) if isinstance(packed, dict) else packed.to_pylist()


def examples(rows):
    for row in rows:
        assert row.pop("position_ids") == [place for length in row["seq_lengths"] for place in range(length)]
    return by_id(rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("width", "overflow", "plan"),
    [
        (64, "error", "tight"),
        (64, "error", "mixed"),
        (20, "drop", "mixed"),
        (20, "truncate", "tight"),
        (9, "split", "tight"),
    ],
)
def test_a_block_holds_the_examples_of_a_packed_dataset(kind, width, overflow, plan):
    rows = packed_rows(kind, COLUMNS, width, overflow=overflow, plan=plan)
    dataset = collatekit.PackedDataset(ROWS, width, overflow=overflow, plan=plan)
    assert sorted(row["seq_lengths"] for row in rows) == sorted(row["seq_lengths"] for row in dataset)
    assert len(rows) == len(dataset) and max(len(row["input_ids"]) for row in rows) <= width
    assert sorted(examples(rows), key=repr) == sorted(by_id(dataset), key=repr)


@pytest.mark.parametrize("kind", ["lists", "table"])
def test_padding_empty_examples_and_empty_blocks(kind):
    columns = {"input_ids": [[0, 5, 6], [], [7, 0]], "attention_mask": [[0, 1, 1], [], [1, 0]]}
    columns["offset_mapping"] = [[[0, 0], [0, 1], [2, 3]], [], [[4, 5], [0, 0]]]
    assert packed_rows(kind, columns, 4) == [
        {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "offset_mapping": [[0, 1], [2, 3], [4, 5]]}
        | {"seq_lengths": [2, 1], "position_ids": [0, 1, 0]}
    ]
    assert collatekit.pack({"input_ids": []}, 4) == {"input_ids": [], "seq_lengths": [], "position_ids": []}
    assert collatekit.pack(pyarrow.table(columns).slice(0, 0), 4).num_rows == 0


@pytest.mark.parametrize("kind", ["lists", "table"])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": [[5], [5] * 9]}, "row 1 has 9 tokens, but a packed row has room for 4"),
        ({"text": ["a"]}, "has no 'input_ids'"),
        ({"input_ids": [[5], None]}, "row 1 has input_ids=None"),
        (
            {"input_ids": [[5], [6]], "completion_mask": [[1], [1, 1]]},
            "row 1 has 1 tokens, but its 'completion_mask' has length 2",
        ),
    ],
)
def test_mistakes_are_named(kind, columns, message):
    with pytest.raises(ValueError, match=message):
        packed_rows(kind, columns, 4)


@pytest.mark.parametrize("kind", ["lists", "table"])
@pytest.mark.parametrize("overflow", ["error", "split"])
def test_empty_examples_leave_no_zero_that_trl_would_join_examples_at(kind, overflow):
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    columns = {"input_ids": [[5, 6], [], [7, 8, 9], [4], []], "id": [0, 1, 2, 3, 4]}
    rows = packed_rows(kind, columns, 4, overflow=overflow)
    assert [(row["id"], row["seq_lengths"]) for row in rows] == [([2, 3], [3, 1]), ([0], [2])]
    batch = DataCollatorForLanguageModeling(0, padding_free=True)(rows)
    assert lists(batch["position_ids"]) == [[0, 1, 2, 0, 0, 1]]


@pytest.mark.parametrize("kind", ["lists", "table"])
@pytest.mark.parametrize("ids", [[[], []], [[5] * 9, []]])
def test_a_block_of_which_nothing_is_left_has_no_rows(kind, ids):
    assert packed_rows(kind, {"input_ids": ids, "text": ["a", "b"]}, 4, overflow="drop") == []


def test_a_mixed_block_is_shuffled_as_a_packed_dataset_is():
    packed = collatekit.pack(COLUMNS, 64, plan="mixed")
    assert packed["id"] == [row["id"] for row in collatekit.PackedDataset(ROWS, 64, plan="mixed")]

    with pytest.warns(UserWarning) as caught:
        for length in (6, 7, 8):
            collatekit.pack({"input_ids": [[5] * length, [6, 7], []]}, 4, overflow="truncate")
        collatekit.pack({"input_ids": [[5] * 9, [6]]}, 4, overflow="truncate")
    assert [str(warning.message).partition(" These")[0] for warning in caught] == [
        "pack truncated 1 of 3 examples for being longer than 4 tokens. That leaves out 2 of 8 tokens (25.0%).",
        "pack dropped 1 of 3 examples for having no tokens.",
        "pack truncated 1 of 2 examples for being longer than 4 tokens. That leaves out 5 of 10 tokens (50.0%).",
    ]
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"input_ids": [5, 6]}, {}, "batched=True"),
        ([{"input_ids": [5]}], {}, "got a list.*PackedDataset"),
        ({"input_ids": [[5]]}, {"plan": "loose"}, "plan='loose'"),
        ({"input_ids": [[5]]}, {"overflow": "wrap"}, "overflow='wrap'"),
    ],
)
def test_wrong_calls_are_explained(columns, options, message):
    with pytest.raises(ValueError, match=message):
        collatekit.pack(columns, 4, **options)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("form", [None, "arrow"])
def test_datasets_map(streamed, form):
    data = datasets.Dataset.from_list([row | {"attention_mask": [1] * len(row["input_ids"])} for row in ROWS])
    data = (data.to_iterable_dataset() if streamed else data).with_format(form)
    rows = list(data.map(collatekit.pack, batched=True, batch_size=100, fn_kwargs={"max_length": 64}).with_format(None))
    assert len(rows) < 100 and sorted(lists(COLLATOR(rows)["id"])) == list(range(300))
    assert [{name: example[name] for name in ROWS[0]} for example in examples(rows)] == ROWS


def test_a_row_of_one_example_stays_packed_when_trainer_has_removed_its_lengths():
    assert "segment_ids" in COLLATOR([{"input_ids": [5, 6], "position_ids": [0, 1]}])


@every_collator
def test_collators_read_arrow_without_making_lists(kind, monkeypatch, framework):
    rows = [{"input_ids": row["input_ids"], "attention_mask": [1] * len(row["input_ids"])} for row in ROWS[:99]]
    rows = [{name: value[:9] for name, value in row.items()} | {"labels": row["input_ids"][:9]} for row in rows]
    kinds = {"input_ids": pyarrow.int32(), "attention_mask": pyarrow.int8(), "labels": pyarrow.uint16()}
    table = pyarrow.Table.from_pylist(rows, pyarrow.schema({name: pyarrow.list_(kind) for name, kind in kinds.items()}))
    made, make = [], ListColumn.__getitem__
    monkeypatch.setattr(ListColumn, "__getitem__", lambda *args: made.append(1) or make(*args))
    batch = collate(kind, pyarrow.Table.from_batches(table.to_batches(40)).slice(3), framework)
    assert described(batch) == described(collate(kind, rows[3:], framework)) and 0 < len(made) < 15

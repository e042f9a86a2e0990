"""`pack`, and collators on Arrow tables."""

import datasets
import numpy as np
import pyarrow
import pytest

import collatekit
from collatekit.columns.values import ListColumn
from tests.data_collator.test_stored_rows import collate, every_collator
from tests.packing.test_dataset import COLLATOR, ROWS, by_id
from tests.support import described, lists, rows_of

COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
KINDS = {
    "lists": dict,
    "arrays": lambda columns: {
        name: np.array([np.array(row) for row in rows], object) for name, rows in columns.items()
    },
    "table": pyarrow.table,
    "chunks": lambda columns: pyarrow.Table.from_batches(pyarrow.table(columns).to_batches(7)),
    "batch": pyarrow.record_batch,
}


def packed_rows(kind, columns, *args, **options):
    given = KINDS[kind](columns)
    packed = collatekit.pack(given, *args, **options)
    assert type(packed) is type(given)
    return rows_of(**packed) if isinstance(packed, dict) else packed.to_pylist()


def examples(rows):
    for row in rows:
        assert row.pop("position_ids") == [place for length in row["seq_lengths"] for place in range(length)]
    return by_id(rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("width", "overflow"), [(64, "error"), (20, "truncate"), (9, "split")])
def test_a_block_holds_the_examples_of_a_packed_dataset(kind, width, overflow):
    rows, dataset = (
        packed_rows(kind, COLUMNS, width, overflow=overflow),
        collatekit.PackedDataset(ROWS, width, overflow=overflow),
    )
    assert len(rows) == len(dataset) and max(len(row["input_ids"]) for row in rows) <= width
    assert sorted(examples(rows), key=repr) == sorted(by_id(dataset), key=repr)


@pytest.mark.parametrize("kind", ["lists", "table"])
def test_padding_empty_examples_and_empty_blocks(kind):
    columns = {"input_ids": [[0, 5, 6], [], [7, 0]], "attention_mask": [[0, 1, 1], [], [1, 0]]}
    columns["offset_mapping"] = [[[0, 0], [0, 1], [2, 3]], [], [[4, 5], [0, 0]]]
    assert packed_rows(kind, columns, 4) == [
        {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "offset_mapping": [[0, 1], [2, 3], [4, 5]]}
        | {"seq_lengths": [2, 1, 0], "position_ids": [0, 1, 0]}
    ]
    assert collatekit.pack({"input_ids": []}, 4) == {"input_ids": [], "seq_lengths": [], "position_ids": []}
    assert collatekit.pack(pyarrow.table(columns).slice(0, 0), 4).num_rows == 0


@pytest.mark.parametrize("kind", ["lists", "table"])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": [[5], [5] * 9]}, "row 1: length 9, over the 4 that fit"),
        ({"text": ["a"]}, "'input_ids' is missing"),
        ({"input_ids": [[5], None]}, "'input_ids', row 1: None"),
        ({"input_ids": [[5], [6]], "completion_mask": [[1], [1, 1]]}, "'completion_mask', row 1: length 2"),
    ],
)
def test_mistakes_are_named(kind, columns, message):
    with pytest.raises(ValueError, match=message):
        packed_rows(kind, columns, 4)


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

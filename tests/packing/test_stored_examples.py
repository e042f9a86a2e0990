"""Examples as people store them give the rows that a clean list gives, or an error that names the faulty one."""

import pickle
import tracemalloc

import datasets
import numpy as np
import pandas
import polars
import pyarrow
import pytest
import torch

import collatekit
from collatekit import PackedDataset
from collatekit.rows.datasets import TableRows
from tests.packing.test_dataset import COLLATOR
from tests.support import lists, random_rows, rows_of

pytestmark = pytest.mark.filterwarnings("ignore::collatekit.CollatekitWarning")

CLEAN = random_rows(150, 2, 9)
UNSAMPLED = 100  # The sample that decides what a column is does not have this row.


def test_a_column_that_the_sample_misses_is_in_the_row_of_its_example():
    packed = PackedDataset(replaced(CLEAN, UNSAMPLED, CLEAN[0] | {"rare": 1}), 16)
    assert "rare" not in packed._names and [1 in row["rare"] for row in packed if "rare" in row] == [True]


def columns_of(rows):
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def table_of(rows):
    return pyarrow.Table.from_batches(pyarrow.table(columns_of(rows)).to_batches(40))


def dataset_of(rows):
    return datasets.Dataset(table_of(rows), fingerprint="rows")


def real_lengths(rows):
    return [sum(map(bool, row.get("attention_mask") or [1] * len(row["input_ids"]))) for row in rows]


PACKERS = {
    "list": lambda rows, **options: list(PackedDataset(rows, 16, **options)),
    "list with lengths": lambda rows, **options: list(PackedDataset(rows, 16, lengths=real_lengths(rows), **options)),
    "dataset": lambda rows, **options: list(PackedDataset(dataset_of(rows), 16, **options)),
    "table": lambda rows, **options: list(PackedDataset(table_of(rows), 16, **options)),
    "pack": lambda rows, **options: rows_of(**collatekit.pack(columns_of(rows), 16, **options)),
    "pack a table": lambda rows, **options: collatekit.pack(table_of(rows), 16, **options).to_pylist(),
}
every_packer = pytest.mark.parametrize("packer", PACKERS.values(), ids=PACKERS)
MEASURING = [name for name in PACKERS if name != "list with lengths"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, request):
    if "costs" not in request.node.name:
        monkeypatch.setattr("collatekit.packing.sources._TOKENS_IN_A_BLOCK", 300)


def with_column(name, make, rows=CLEAN):
    return [row | {name: make(row["input_ids"])} for row in rows]


def replaced(rows, number, row):
    return [*rows[:number], row, *rows[number + 1 :]]


def batch_of(rows):
    return lists(COLLATOR(rows, "np"))


def counting(ids):
    return list(range(len(ids)))


@every_packer
@pytest.mark.parametrize("number", [0, UNSAMPLED])
@pytest.mark.parametrize("others_have_it", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "harmless"),
    [
        ("position_ids", [0, 1, 2, 0, 1], counting),
        ("position_ids", [2, 3, 4, 2, 3], counting),
        ("position_ids", [0, 0, 0, 0, 0], counting),
        ("seq_lengths", [3, 2], lambda ids: None),
        ("attention_mask", [1, 1, 1, 2, 2], lambda ids: [1] * len(ids)),
    ],
)
def test_a_row_that_is_packed_already_is_refused(packer, number, others_have_it, name, value, harmless):
    rows = with_column(name, harmless) if others_have_it else CLEAN
    with pytest.raises(ValueError, match=f"row {number} has.* '{name}'.* packed already"):
        packer(replaced(rows, number, {"input_ids": [5, 6, 3, 8, 3], name: value}))


def test_a_packed_row_that_goes_straight_to_the_collator_keeps_its_examples_apart():
    row = {"input_ids": [5, 6, 3, 8, 3], "position_ids": [0, 1, 2, 0, 1]}
    assert batch_of([row])["segment_ids"] == [[1, 1, 1, 2, 2]]


def padded(row):
    count = len(row["input_ids"])
    positions = {"position_ids": [1, 1, *range(count), 0]}
    return {"input_ids": [0, 0, *row["input_ids"], 0], "attention_mask": [0, 0, *[1] * count, 0]} | positions


@every_packer
@pytest.mark.parametrize(
    "rows",
    [
        with_column("position_ids", counting),
        list(map(padded, CLEAN)),
        replaced(CLEAN, UNSAMPLED, padded(CLEAN[UNSAMPLED])),
        replaced(list(map(padded, CLEAN)), 0, CLEAN[0]),
        with_column("seq_lengths", lambda ids: None),
        with_column("attention_mask", lambda ids: [True] * len(ids)),
        with_column("labels", lambda ids: [ids]),
    ],
    ids=["positions", "padding", "one padded row", "one plain row", "no lengths", "booleans", "labels with an axis"],
)
def test_harmless_columns_change_nothing(packer, rows):
    assert batch_of(packer(rows)) == batch_of(packer(CLEAN))


@pytest.mark.parametrize("name", MEASURING)
def test_rows_with_a_batch_axis(name):
    rows = with_column("labels", lambda ids: [-100, -100, *ids[2:]], list(map(padded, CLEAN)))
    wrapped = [{column: [value] for column, value in row.items()} for row in rows]
    assert lists(PACKERS[name](wrapped)) == lists(PACKERS[name](rows))


@every_packer
@pytest.mark.parametrize("number", [0, UNSAMPLED])
@pytest.mark.parametrize("name", ["labels", "completion_mask", "token_type_ids", "weights", "attention_mask"])
def test_one_row_with_a_short_column_is_named(packer, number, name):
    rows = with_column(name, lambda ids: [1] * len(ids))
    with pytest.raises(ValueError, match=f"row {number} has 3 tokens, but its '{name}' has length 2"):
        packer(replaced(rows, number, {"input_ids": [5, 6, 3], name: [1, 1]}))


@every_packer
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("labels", replaced(with_column("labels", list), 0, CLEAN[0])),
        ("labels", [{"input_ids": [5, 6, 3], "labels": [5, 6]}, {"input_ids": [5, 3], "labels": [5, 3]}]),
        ("assistant_masks", with_column("assistant_masks", lambda ids: [1], CLEAN[:1])),
    ],
)
def test_targets_that_are_missing_or_often_wrong_are_named(packer, name, rows):
    with pytest.raises(ValueError, match=rf"row 0 has \d+ tokens, but its '{name}'"):
        packer(rows)


@every_packer
@pytest.mark.parametrize("name", ["labels", "completion_mask"])
def test_targets_that_only_one_row_has_are_refused(packer, name):
    with pytest.raises(ValueError, match=f"row {UNSAMPLED} has '{name}', but most|row 0 .* its '{name}' is None"):
        packer(replaced(CLEAN, UNSAMPLED, {"input_ids": [5, 6, 3], name: [0, 1, 1]}))


@every_packer
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("embedding", [[1, 2, 3]] * 3),
        ("tags", [[1, 2, 3], [1], [1]]),
        ("labels", [[1], [1], [0, 1]]),
        ("labels", [0, 1, 0]),
        ("word_ids", [[0, 1, 2], None, [0, 1]]),
    ],
)
def test_a_column_that_matches_some_lengths_by_chance_has_one_value_for_each_example(packer, name, values):
    [row] = lists(packer(rows_of(input_ids=[[5, 6, 3], [7, 8, 3], [9, 3]], id=[0, 1, 2], **{name: values})))
    assert row[name] == [values[number] for number in row["id"]]


@pytest.mark.parametrize("name", ["list", "dataset", "table", "pack"])
def test_a_value_that_is_no_number_is_named_by_its_row_in_the_input(name):
    with pytest.raises(ValueError, match=f"'input_ids', row {UNSAMPLED}: None is not a number"):
        PACKERS[name](replaced(CLEAN, UNSAMPLED, {"input_ids": [5, None]}))


@pytest.mark.parametrize("name", MEASURING)
@pytest.mark.parametrize("row", [{"chosen_ids": [5], "rejected_ids": [6]}, {"chosen": "a", "rejected": "b"}])
def test_preference_rows_are_pointed_to_unpad(name, row):
    with pytest.raises(ValueError, match=r"preference pairs.*collatekit\.unpad\(model\)"):
        PACKERS[name]([row])


@pytest.mark.parametrize(
    "convert",
    [
        lambda lengths: np.array(lengths, np.float32),
        lambda lengths: np.array(lengths, np.uint64),
        lambda lengths: np.array(lengths, np.uint8),
        lambda lengths: pandas.Series(lengths, dtype="Int64"),
        polars.Series,
        pyarrow.array,
        lambda lengths: torch.tensor(lengths).double(),
    ],
)
@pytest.mark.parametrize("overflow", ["drop", "truncate", "split"])
def test_lengths_of_any_type(convert, overflow):
    given = PackedDataset(CLEAN, 8, overflow=overflow, lengths=convert(real_lengths(CLEAN)))
    assert lists(list(given)) == lists(list(PackedDataset(CLEAN, 8, overflow=overflow)))


@pytest.mark.parametrize("mask", [None, [1] * 20, [0] * 3 + [1] * 17])
@pytest.mark.parametrize("length", [4, 18])
def test_a_wrong_length_of_an_example_that_is_cut_is_named(mask, length):
    packed = PackedDataset([{"input_ids": [5] * 20, "attention_mask": mask}], 3, overflow="split", lengths=[length])
    with pytest.raises(ValueError, match=f"row 0 has (20|17) tokens, but it was planned with {length}"):
        packed[0]


@pytest.mark.parametrize(
    "store",
    [
        pandas.DataFrame,
        lambda columns: pyarrow.table(columns).to_pandas(),
        polars.DataFrame,
        pyarrow.table,
        datasets.Dataset.from_dict,
    ],
)
def test_word_ids_with_none_become_minus_one(store):
    data = store({"input_ids": [[2, 5, 6, 3], [2, 7, 3]], "word_ids": [[None, 0, 1, None], [None, 0, None]]})
    words = PackedDataset(data, 8)[0]["word_ids"]
    assert words.dtype == np.int64 and words.tolist() == [-1, 0, 1, -1, -1, 0, -1]
    if isinstance(data, pandas.DataFrame):
        assert str(collatekit.pack(data, 8)["word_ids"][0]) == str(words.tolist())


@pytest.mark.parametrize("name", ["input_ids", "attention_mask", "position_ids", "labels"])
@pytest.mark.parametrize("value", [None, [None] * 5, [1], [2] * 5])
def test_a_faulty_row_that_was_filtered_out_does_no_harm(name, value):
    rows = with_column("labels", list, list(map(padded, CLEAN[:30])))
    faulty = padded({"input_ids": [5, 6]}) | {"labels": [5] * 5, name: value}
    data = dataset_of([*rows[:9], faulty, *rows[9:]]).filter(lambda _, number: number != 9, with_indices=True)
    assert lists(list(PackedDataset(data, 16))) == lists(list(PackedDataset(rows, 16)))


@every_packer
@pytest.mark.parametrize("overflow", ["truncate", "split"])
def test_long_examples_with_holes_in_their_masks_are_cut_as_clean_ones(packer, overflow):
    random = np.random.default_rng(0)
    rows = with_column(
        "attention_mask", lambda ids: random.integers(0, 3, len(ids)).clip(0, 1).tolist(), random_rows(30, 5, 70)
    )
    clean = [{"input_ids": np.compress(row["attention_mask"], row["input_ids"]).tolist()} for row in rows]
    assert batch_of(packer(rows, overflow=overflow)) == batch_of(packer(clean, overflow=overflow))


@pytest.mark.parametrize("kind", [pyarrow.list_(pyarrow.int16(), 3), pyarrow.large_list(pyarrow.uint8())])
def test_slices_of_other_list_types(kind):
    ids = np.arange(60).reshape(20, 3).tolist()
    table = pyarrow.table({"input_ids": pyarrow.array(ids, kind), "pairs": [[[n, n]] * 3 for n in range(20)]}).slice(7)
    expected = lists(list(PackedDataset(table.to_pylist(), 7)))
    assert lists(list(PackedDataset(table, 7))) == lists(list(PackedDataset(datasets.Dataset(table), 7))) == expected
    rows = pickle.loads(pickle.dumps(TableRows(table)))
    assert [rows[number] for number in range(-1, len(rows) - 1)] == [table.to_pylist()[-1], *table.to_pylist()[:-1]]


def test_the_audit_gets_an_example_of_a_table_as_lists():
    assert PackedDataset(table_of(CLEAN), 16)._example(70) == CLEAN[70]


def bytes_taken(work):
    """The peak of Python and NumPy, and what Arrow has allocated meanwhile."""
    before = pyarrow.default_memory_pool().total_bytes_allocated()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().total_bytes_allocated() - before
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("store", ["arrays", "table", "dataset"])
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("examples", [1, 2000])
def test_a_row_costs_its_own_length(store, padding, examples):
    """The data has four million tokens, in one example or in many chunks. Even one bit for each would be too much."""
    size = 4_000_000 // examples
    mask = np.tile(np.arange(size) >= padding, examples)
    flat = {"input_ids": np.arange(len(mask), dtype=np.int32), "attention_mask": mask, "completion_mask": mask}
    if store == "arrays":
        data = rows_of(**{name: values.reshape(examples, size) for name, values in flat.items()})
    else:
        flat["word_ids"] = pyarrow.array(flat["input_ids"], mask=~mask)
        offsets = np.arange(examples + 1) * size
        table = pyarrow.table({name: pyarrow.ListArray.from_arrays(offsets, values) for name, values in flat.items()})
        table = pyarrow.Table.from_batches(table.to_batches(500))
        data = table if store == "table" else datasets.Dataset(table, fingerprint="long")
    packed = PackedDataset(data, 1024, overflow="split")
    packed._row_contents(0)  # This arranges the epoch.
    if padding:  # The mask of a padded example is read once, when its first piece is.
        packed.__getitems__(range(8))
    assert bytes_taken(lambda: [packed[index] for index in range(8)] and None) < 480_000
    piece, row = packed._row_contents(5)[0], packed[5]
    first = piece.example * size + padding
    assert row["input_ids"][: piece.stop - piece.start].tolist() == list(range(first + piece.start, first + piece.stop))

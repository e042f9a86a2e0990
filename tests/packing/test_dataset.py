import collections
import pickle

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
import torch
from torch.utils.data import DataLoader

import collatekit
from collatekit import DataCollatorForCausalLM as Causal
from collatekit import PackedDataset
from tests.collators.kinds import TOKENIZER, DropWords
from tests.support import lists, random_rows, rows_of, run_python, unpadded

ROWS = [
    row | {"completion_mask": [token % 2 for token in row["input_ids"]], "id": index, "text": f"t{index}"}
    for index, row in enumerate(random_rows(300, 1, 30))
]
COLLATOR = Causal(TOKENIZER, attention="segments")


def examples_in(packed):
    """Each row's examples, taken apart again in plain Python."""
    rows = []
    for item in lists(list(packed)):
        ends = np.cumsum(lengths := item.pop("seq_lengths")).tolist()
        is_flat = {name: len(column) == ends[-1] and name not in ("id", "text") for name, column in item.items()}
        cuts = [(at, slice(end - length, end)) for at, (end, length) in enumerate(zip(ends, lengths, strict=True))]
        rows.append([{name: column[cut if is_flat[name] else at] for name, column in item.items()} for at, cut in cuts])
    return rows


def by_id(packed):
    return sorted((example for row in examples_in(packed) for example in row), key=lambda example: example["id"])


def neighbours(packed):
    return [frozenset(item["id"]) for item in packed]


def test_every_example_is_in_one_row_in_each_epoch_with_new_neighbours():
    packed, seen = PackedDataset(ROWS, 64), []
    for epoch in range(3):
        packed.set_epoch(epoch)
        assert by_id(packed) == ROWS and max(len(item["input_ids"]) for item in packed) <= 64
        seen.append(neighbours(packed))
    assert {len(rows) for rows in seen} == {len(packed)} and len(set(seen[0]) & set(seen[1])) < len(packed) / 10
    assert neighbours(PackedDataset(ROWS, 64)) == seen[0] != neighbours(PackedDataset(ROWS, 64, seed=1))
    assert neighbours(pickle.loads(pickle.dumps(packed))) == seen[2]


def test_indices_and_the_repr():
    packed = PackedDataset([[5] * 6, [6] * 3, [7] * 7], 10)
    assert repr(packed) == "PackedDataset(3 examples in 2 rows of 10 tokens, 20.00% padding)"
    assert lists(packed[-1]) == lists(packed[np.int64(1)]) and not isinstance(packed[0], dict)
    with pytest.raises(IndexError, match="no row 2"):
        packed[2]
    assert list(PackedDataset([], 10)) == []


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_set_epoch_reaches_running_workers(context):
    packed = PackedDataset(datasets.Dataset.from_list(ROWS), 64)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(packed, 8, collate_fn=COLLATOR, **options)
    for epoch in (None, 1, 4):
        if epoch:
            packed.set_epoch(epoch)
        assert [index for batch in loader for index in lists(batch["id"])] == [i for item in packed for i in item["id"]]


@pytest.mark.parametrize(
    "collator",
    [
        COLLATOR,
        collatekit.DataCollatorForLanguageModeling(TOKENIZER, attention="positions"),
        DropWords(TOKENIZER, attention="segments"),
        collatekit.DataCollatorForSpanCorruption(TOKENIZER, attention="segments"),
    ],
)
def test_batches_have_one_shape(collator):
    packed = PackedDataset(random_rows(40, 20, 30), 75, reserve=1)
    batches = [collator([dict(packed[index]), packed[index + 1]]) for index in range(len(packed) - 1)]
    assert {value.shape for batch in batches for value in batch.values()} == {(2, 75)}


def test_jax_compiles_once():
    import jax

    traces = []
    step = jax.jit(lambda batch: traces.append(1) or batch["segment_ids"].max())
    packed = PackedDataset(random_rows(100), 128)
    assert len({int(step(COLLATOR([item], "jax"))) for item in packed}) > 1 and len(traces) == 1


def test_masks_by_id_are_those_of_the_examples_alone():
    collator = collatekit.DataCollatorForLanguageModeling(
        TOKENIZER, seed=0, rng="example", id_column="id", attention="segments"
    )
    collator.set_epoch(0)
    item = PackedDataset(ROWS, 64)[0]
    batch, alone = collator([item]), unpadded(collator([ROWS[index] for index in item["id"]]))
    assert lists(batch["labels"][batch["segment_ids"] > 0]) == [label for _, labels in alone for label in labels]
    assert batch["text"] == item["text"] and len(alone) > 1


class Framed(collatekit.Collator):
    def transform(self, batch, random):
        ids = batch["input_ids"]
        return {"input_ids": collatekit.Ragged.join(ids.token(8), ids, ids.token(9))}


def test_an_objective_that_adds_tokens_reserves_room():
    collator = Framed(TOKENIZER, attention="segments")
    with pytest.raises(ValueError, match="over the width of 64.*reserve="):  # noqa: RUF043
        collator(list(PackedDataset(ROWS, 64)))
    assert collator(list(PackedDataset(ROWS, 64, reserve=2)))["input_ids"].shape[1] == 64


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
def test_overflow(wrap):
    with pytest.raises(ValueError, match=r"row 0: length 28, over the 20 that fit, as are 1\d\d of the 300 rows"):
        PackedDataset(wrap(ROWS), 20)
    cut = [row | {name: row[name][:20] for name in ("input_ids", "completion_mask")} for row in ROWS]
    assert by_id(PackedDataset(wrap(ROWS), 20, overflow="truncate")) == cut
    pieces = collections.Counter(
        (row["id"], *row["input_ids"][at : at + 9]) for row in ROWS for at in range(0, len(row["input_ids"]), 9)
    )
    split = by_id(PackedDataset(wrap(ROWS), 10, overflow="split", reserve=1))
    assert collections.Counter((piece["id"], *piece["input_ids"]) for piece in split) == pieces


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("side", ["left", "right"])
def test_empty_examples_and_rows_stored_with_padding(wrap, side):
    rows = [*ROWS[:20], {"input_ids": [], "completion_mask": [], "id": 20, "text": ""}]
    columns = TOKENIZER.pad(rows, "max_length", 70, padding_side=side, pad_values={"completion_mask": 0})
    packed = PackedDataset(wrap([{name: columns[name][index] for name in columns} for index in range(21)]), 64)
    assert by_id(packed) == rows and len(COLLATOR(list(packed))["id"]) == 21


CHANGES = {
    "as it is": lambda data: data,
    "shuffle": lambda data: data.shuffle(0),
    "select": lambda data: data.select(range(50, 200)).select([5, 3, 99]),
    "filter": lambda data: data.filter(lambda row: row["id"] % 3),
    "concatenate": lambda data: datasets.concatenate_datasets([data.select(range(9, 99)).shuffle(1), data.take(9)]),
    "chunks": lambda data: data.map(lambda row: row, writer_batch_size=7),
    "format": lambda data: data.with_format("torch", ["input_ids", "id"]),
    "booleans": lambda data: data.cast_column("completion_mask", datasets.LargeList(datasets.Value("bool"))),
    "transform": lambda data: data.with_transform(
        lambda rows: rows | {"input_ids": [ids[::-1] for ids in rows["input_ids"]]}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_arrow_buffers_give_what_indexing_gives(change, monkeypatch):
    data = CHANGES[change](datasets.Dataset.from_list(ROWS))
    expected = lists(list(PackedDataset([lists(row) for row in data], 64)))
    asked, index = [], datasets.Dataset.__getitem__
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda *args: asked.append(index(*args)) or asked[-1])
    assert lists(list(PackedDataset(data, 64))) == expected
    assert any("input_ids" in rows for rows in asked) == (change == "transform")


def test_rows_in_other_forms_and_from_mixed_sources():
    rows = [{"input_ids": torch.tensor([[5, 6]]), "source": "wiki"}, {"input_ids": np.array([7], np.uint16)}]
    assert lists(COLLATOR(list(PackedDataset(rows, 3)))) == {
        "input_ids": [[5, 6, 7]],
        "labels": [[-100, 6, -100]],
        "position_ids": [[0, 1, 0]],
        "segment_ids": [[1, 1, 2]],
        "source": ["wiki", None],
    }


def test_given_lengths_skip_the_scan_and_are_checked():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    rows, lengths = Counted(ROWS), [len(row["input_ids"]) for row in ROWS]
    packed = PackedDataset(rows, 64, lengths=lengths)
    assert rows.reads <= 64 and by_id(packed) == ROWS
    with pytest.raises(ValueError, match="row 0: length 28, but it was planned with 3"):
        list(PackedDataset(rows, 64, lengths=[3, *lengths[1:]]))


def test_a_long_scan_shows_progress(monkeypatch, capsys):
    PackedDataset(ROWS, 64)
    assert not capsys.readouterr().err
    monkeypatch.setattr("collatekit.columns.progress._SECONDS_BEFORE_SHOWING", 0)
    PackedDataset(ROWS, 64)
    assert "Measuring examples" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"overflow": "wrap"}, "overflow='wrap'"),
        (ROWS, {"reserve": 64}, "reserve=64"),
        (ROWS, {"lengths": [1]}, "1 entries, but the dataset 300"),
        (ROWS, {"seed": None}, "seed=None"),
        (iter(ROWS), {}, "collatekit.pack"),
        ([{"text": "a"}], {}, "'input_ids', row 0.*Tokenize"),
        ([ROWS[0], {"input_ids": None}], {}, "'input_ids', row 1: None"),
        ([{"input_ids": [5], "seq_lengths": [1]}], {}, "packed already"),
        ([ROWS[0], ROWS[1] | {"completion_mask": [1]}], {}, "'completion_mask', row 1: length 1"),
    ],
)
def test_mistakes_are_named(rows, options, message):
    with pytest.raises(ValueError, match=message):
        list(PackedDataset(rows, 64, **options))


def test_it_imports_no_framework():
    code = (
        "import sys, collatekit; collatekit.PackedDataset([[5]], 4)[0]; print({'torch', 'pyarrow'} & set(sys.modules))"
    )
    assert run_python(code=code).stdout == "set()\n"


@pytest.mark.parametrize("kind", ["Padding", "Flattening", "Seq2Seq", "TokenClassification", "WholeWordMask", None])
def test_collators_that_would_join_the_examples_refuse_them(tokenizer, kind):
    rows = list(collatekit.PackedDataset(rows_of(input_ids=[[5, 6], [7, 8]], labels=[[5, 6], [7, 8]]), 4))
    named = getattr(collatekit, f"DataCollatorFor{kind}", None) or getattr(collatekit, f"DataCollatorWith{kind}", None)
    collator = collatekit.default_data_collator if kind is None else named(*[tokenizer] * (kind != "Flattening"))
    with pytest.raises(ValueError, match=r"cannot keep the examples.*DataCollatorForCausalLM"):
        collator(rows)


def test_no_error_advises_padding_the_lengths(tokenizer):
    with pytest.raises(ValueError, match=r"'seq_lengths', row 1: length 1, but row 0 has 2. Give packed rows to"):
        collatekit.DataCollatorWithPadding(tokenizer)(rows_of(input_ids=[[5, 6], [7]], seq_lengths=[[1, 1], [1]]))


@pytest.mark.parametrize("form", [dict, pandas.DataFrame, pyarrow.table])
def test_columns_and_tables_are_datasets_too(form):
    columns = form({name: [row[name] for row in ROWS] for name in ROWS[0]})
    assert lists(list(PackedDataset(columns, 64))) == lists(list(PackedDataset(ROWS, 64)))

import collections
import pickle
import warnings
import weakref

import datasets
import numpy as np
import pandas
import polars
import pyarrow
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset

import collatekit
from collatekit import DataCollatorForCausalLM as Causal
from collatekit import PackedDataset
from collatekit.packing.plan import Plan
from collatekit.packing.wrappers import find_datasets
from tests.collators.kinds import TOKENIZER, DropWords
from tests.support import lists, random_rows, rows_of, run_python, unpadded
from utils.releases import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::collatekit.CollatekitWarning")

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


@pytest.mark.parametrize("plan", ["tight", "mixed"])
def test_every_example_is_in_one_row_in_each_epoch_with_new_neighbours(plan):
    packed, seen = PackedDataset(ROWS, 64, plan=plan), []
    for epoch in range(3):
        packed.set_epoch(epoch)
        assert by_id(packed) == ROWS and max(len(item["input_ids"]) for item in packed) <= 64
        seen.append(neighbours(packed))
    assert {len(rows) for rows in seen} == {len(packed)} and len(set(seen[0]) & set(seen[1])) < len(packed) / 10
    assert neighbours(PackedDataset(ROWS, 64, plan=plan)) == seen[0]
    assert neighbours(PackedDataset(ROWS, 64, plan=plan, seed=1)) != seen[0]
    assert neighbours(pickle.loads(pickle.dumps(packed))) == seen[2]


def test_indices_and_the_repr():
    packed = PackedDataset([[5] * 6, [6] * 3, [7] * 7], 10)
    assert repr(packed) == "PackedDataset(3 examples in 2 rows of 10 tokens, 20.00% padding)"
    assert lists(packed[-1]) == lists(packed[np.int64(1)]) and not isinstance(packed[0], dict)
    with pytest.raises(IndexError, match="no row 2"):
        packed[2]
    with pytest.raises(IndexError, match="no row -3"):
        packed[-3]
    assert lists(packed[-2]) == lists(packed[0]) and packed.__getitems__([]) == []
    assert list(PackedDataset([], 10)) == [] and "0 rows of 10 tokens, 0.00% padding" in repr(PackedDataset([], 10))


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
    with pytest.raises(ValueError, match="width of 64.*reserve="):  # noqa: RUF043
        collator(list(PackedDataset(ROWS, 64)))
    assert collator(list(PackedDataset(ROWS, 64, reserve=2)))["input_ids"].shape[1] == 64


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
def test_overflow(wrap):
    with pytest.raises(
        ValueError, match=r"row 0 has 28 tokens, but a packed row has room for 20 .too long: 127 of 300"
    ):
        PackedDataset(wrap(ROWS), 20)
    short = [row for row in ROWS if len(row["input_ids"]) <= 20]
    assert by_id(PackedDataset(wrap(ROWS), 22, overflow="drop", reserve=2)) == short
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
    assert by_id(packed) == rows[:20] and len(COLLATOR(list(packed))["id"]) == 20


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
    with pytest.raises(ValueError, match="row 0 has 28 tokens, but it was planned with 3"):
        list(PackedDataset(rows, 64, lengths=[3, *lengths[1:]]))


def test_a_long_scan_shows_progress(monkeypatch, capsys):
    PackedDataset(ROWS, 64)
    assert not capsys.readouterr().err
    monkeypatch.setattr("collatekit.rows.progress._SECONDS_BEFORE_SHOWING", 0)
    PackedDataset(ROWS, 64)
    assert "Measuring examples" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"overflow": "wrap"}, "overflow='wrap'"),
        (ROWS, {"plan": "loose"}, "plan='loose'"),
        (ROWS, {"reserve": -1}, "reserve=-1"),
        (ROWS, {"reserve": 64}, "reserve=64"),
        (ROWS, {"lengths": [1]}, "1 entries, but the dataset has 300"),
        (ROWS, {"seed": None}, "seed=None"),
        (iter(ROWS), {}, "collatekit.pack"),
        ([{"text": "a"}], {}, "row 0 has no 'input_ids'.*Tokenize"),
        ([ROWS[0], {"input_ids": None}], {}, "row 1 has input_ids=None"),
        ([{"input_ids": [5], "seq_lengths": [1]}], {}, "packed already"),
        ([ROWS[0], ROWS[1] | {"completion_mask": [1]}], {}, "row 1 .* 'completion_mask' has length 1"),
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
    with pytest.raises(ValueError, match=r"Row 0 is packed.* Give packed rows to"):
        collatekit.DataCollatorWithPadding(tokenizer)(rows_of(input_ids=[[5, 6], [7]], seq_lengths=[[1, 1], [1]]))


@pytest.mark.parametrize("form", [dict, pandas.DataFrame, polars.DataFrame, pyarrow.table, pyarrow.record_batch])
def test_columns_and_tables_are_datasets_too(form):
    columns = form({name: [row[name] for row in ROWS] for name in ROWS[0]})
    assert lists(list(PackedDataset(columns, 64))) == lists(list(PackedDataset(ROWS, 64)))


def test_the_plan_decides_whether_short_examples_share_rows_with_long_ones():
    rows = [[5] * 8] * 3 + [[6] * 2] * 12
    tight, mixed = (
        sorted(row["seq_lengths"] for row in PackedDataset(rows, 16, **options)) for options in ({}, {"plan": "mixed"})
    )
    assert tight == [[2] * 8, [8, 2, 2, 2, 2], [8, 8]] and mixed == [[8, 2, 2, 2, 2]] * 3


@pytest.mark.parametrize(
    ("overflow", "verb", "effect", "examples"),
    [
        ("drop", "dropped", "That leaves out 14 of 20 tokens (70.0%).", 2),
        ("truncate", "truncated", "That leaves out 6 of 20 tokens (30.0%).", 4),
        ("split", "split", "That made 5 pieces, which hold 14 of 20 tokens (70.0%).", 4),
    ],
)
def test_one_warning_says_what_overflow_did(overflow, verb, effect, examples):
    with pytest.warns(UserWarning) as caught:
        packed = PackedDataset([[5] * 9, [6] * 4, [7] * 5, [8] * 2], 5, overflow=overflow, reserve=1)
        packed.set_epoch(1)
        list(pickle.loads(pickle.dumps(packed)))
    expected = f"PackedDataset {verb} 2 of 4 examples for being longer than 4 tokens. {effect}"
    assert [(str(warning.message), warning.filename) for warning in caught] == [(expected, __file__)]
    assert repr(packed).startswith(f"PackedDataset({examples} examples")
    found = packed._too_long()
    assert (found.overflow, found.examples.tolist()) == (overflow, [0, 2])
    with warnings.catch_warnings(action="error"):
        assert PackedDataset([[5] * 4], 4, overflow=overflow)._too_long() is None


def test_empty_examples_are_left_out_unless_the_collator_adds_tokens():
    with pytest.warns(UserWarning, match="dropped 1 of 3 examples for having no tokens"):
        packed = PackedDataset({"input_ids": [[5], [], [6, 7]], "id": [0, 1, 2]}, 4)
    assert lists(list(packed)) == [{"input_ids": [6, 7, 5], "id": [2, 0], "seq_lengths": [2, 1]}]
    assert [piece.example for piece in packed._row_contents(0)] == [2, 0]
    with warnings.catch_warnings(action="error"):
        assert PackedDataset([[5], [], [6, 7]], 6, reserve=1)[0]["seq_lengths"] == [2, 1, 0]
        assert PackedDataset([[], []], 6)[0]["seq_lengths"] == [0, 0]


@pytest.mark.parametrize("overflow", ["drop", "truncate", "split"])
def test_the_audit_can_ask_what_a_row_holds(overflow):
    packed = PackedDataset(ROWS, 20, overflow=overflow)
    packed.set_epoch(2)
    for index, row in enumerate(examples_in(packed)):
        pieces = packed._row_contents(index)
        stored = [packed._example(piece.example)["input_ids"] for piece in pieces]
        assert [piece.total for piece in pieces] == list(map(len, stored))
        cuts = [ids[piece.start : piece.stop] for piece, ids in zip(pieces, stored, strict=True)]
        assert cuts == [example["input_ids"] for example in row]


def test_packed_datasets_are_found_inside_wrappers():
    one, two, three = (PackedDataset([[5]], 4) for _ in range(3))
    outer = ConcatDataset([one, Subset(ConcatDataset([two, [1]]), [0]), two, StackDataset(a=three), three, one])
    assert find_datasets(outer, PackedDataset) == [(one, False), (two, True), (three, False)]
    assert find_datasets(ConcatDataset([one, Subset(one, [0])]), PackedDataset) == [(one, True)]
    assert find_datasets(ROWS, PackedDataset) == []


class CountsItems(PackedDataset):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"calls": row.get("calls", 0) + 1}


class CountsBatches(PackedDataset):
    def __getitems__(self, indices):
        return [row | {"calls": row.get("calls", 0) + 1} for row in super().__getitems__(indices)]


class CountsBoth(CountsItems, CountsBatches):
    pass


@pytest.mark.parametrize("kind", [CountsItems, CountsBatches, CountsBoth])
def test_a_subclass_changes_each_row_once_however_it_is_asked_for(kind):
    packed, expected = kind(ROWS[:20], 64), [row | {"calls": 1} for row in lists(list(PackedDataset(ROWS[:20], 64)))]
    for data in (packed, Subset(packed, range(len(packed)))):
        assert lists([row for batch in DataLoader(data, 3, collate_fn=list) for row in batch]) == expected
    assert lists(list(packed)) == expected


def test_a_subclass_with_a_length_of_its_own_still_reaches_every_row():
    class LastRow(PackedDataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return super().__getitem__(2)

    assert lists(list(LastRow([[5], [6], [7]], 1))) == [lists(PackedDataset([[5], [6], [7]], 1)[2])]


def test_a_column_of_the_second_half_is_in_every_row():
    """As after joining two sources. `Trainer` and the collators need the same keys in all rows."""
    rows = [{"input_ids": [5, 6]}] * 100 + [{"input_ids": [7, 8], "source": "b"}] * 100
    found = collections.Counter(row["source"][0] for row in PackedDataset(rows, 2))
    assert found == {None: 100, "b": 100}


def test_an_epoch_is_arranged_once_and_freed_before_the_next(monkeypatch):
    packed, made, alive, arrange = PackedDataset(ROWS, 64), [], [], Plan.arrange

    def watched(*arguments):
        alive.append([reference() is not None for reference in made])
        made.append(weakref.ref((rows := arrange(*arguments)).values))
        return rows

    monkeypatch.setattr(Plan, "arrange", watched)
    before = pickle.dumps(packed)
    list(packed)
    assert pickle.dumps(packed) == before
    packed.set_epoch(1)
    list(packed)
    assert alive == [[], [False]]


def test_a_seed_that_is_assigned_later_counts():
    packed = PackedDataset(ROWS, 64)
    packed[0]
    packed.seed = 1
    assert neighbours(packed) == neighbours(PackedDataset(ROWS, 64, seed=1))


STORED = pickle.loads((ROOT / "tests/stored/packed-datasets-0.2.0.pickle").read_bytes())


@pytest.mark.parametrize("name", STORED)
def test_pickles_of_release_0_2_0_give_their_rows(name):
    pickled, rows = STORED[name]
    packed = pickle.loads(pickled)
    assert lists(list(packed)) == rows == lists(list(pickle.loads(pickle.dumps(packed))))
    assert sum(piece.stop - piece.start for piece in packed._row_contents(0)) == len(rows[0]["input_ids"])


def test_a_second_accelerate_loader_does_not_change_the_epoch_under_the_first():
    from accelerate.data_loader import prepare_data_loader

    packed, other, expected = (PackedDataset(ROWS[:40], 64) for _ in range(3))
    train, evaluation, unrelated = (
        prepare_data_loader(DataLoader(data, collate_fn=neighbours), num_processes=1, process_index=0)
        for data in (packed, packed, other)
    )
    for epoch in range(3):  # Each loader sets the epoch to the number of its own passes.
        expected.set_epoch(epoch)
        seen = []
        for batch in train:
            seen += batch
            list(evaluation)
        assert seen == neighbours(expected)
    abandoned = iter(train)
    next(abandoned)
    packed.set_epoch(2)
    assert neighbours(packed) == neighbours(expected)
    unrelated.iteration = train.iteration = 1
    expected.set_epoch(1)
    assert [row for [row] in unrelated] == neighbours(expected) == [row for [row] in train]
    at_its_last_batch = iter(train)
    for _ in range(len(train)):
        next(at_its_last_batch)
    evaluation.iteration = 1
    assert [row for [row] in evaluation] == neighbours(expected)


def test_a_new_epoch_moves_no_example_between_the_parts_of_a_random_split():
    packed = PackedDataset([{"input_ids": [number] * 2} for number in range(60)], 6)
    parts = torch.utils.data.random_split(packed, [15, 5])

    def examples(rows):
        return {int(token) for row in rows for token in row["input_ids"]}

    before, first_row = list(map(examples, parts)), examples([packed[0]])
    packed.set_epoch(1)
    assert list(map(examples, parts)) == before and examples([packed[0]]) != first_row
    assert examples(next(iter(DataLoader(parts[1], 5, collate_fn=list)))) == before[1]

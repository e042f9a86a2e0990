"""What holds for every collator of the core. A new one is tested once it is exported. Add it to IS_RANDOM."""

import copy
import dataclasses
import itertools
import pickle

import numpy as np
import pandas
import pyarrow
import pytest
import torch

import collatekit
from tests.collators.kinds import KINDS, build, marked_tokenizer, rows_for
from tests.support import FRAMEWORKS, framework_of, lists, pack_by_hand
from utils.sweep.tiny import tiny_model

FILLER = -7
PACKS = [kind for kind in KINDS if kind is not collatekit.DataCollatorForSequences]
OPTIONS = [field.name for field in dataclasses.fields(collatekit.Collator)][1:]
FOR_PACKING = ("attention", "position_ids_start", "return_seq_idx", "model")


def name_of(value):
    return getattr(value, "__name__", value)


@pytest.fixture(params=KINDS, ids=name_of)
def kind(request):
    return request.param


@pytest.fixture
def rows(kind):
    return rows_for(kind)


def padded_names(kind, rows):
    return [name for name, value in build(kind)(rows).items() if value.ndim > 1]


def without_padding(kind, rows, **options):
    """The rows of each padded column, in any order."""
    names = padded_names(kind, rows)
    batch = build(kind, pad_values=dict.fromkeys(names, FILLER), **options)(rows)
    return {name: sorted(row[row != FILLER].tolist() for row in batch[name]) for name in names}


# Stated here, since a collator whose draws were constant would say of itself that it has none.
IS_RANDOM = {
    **dict.fromkeys(["Collator", "DataCollatorForCausalLM", "DataCollatorForPreference"], False),
    **dict.fromkeys(["DataCollatorForSequences", "Echo"], False),
    **dict.fromkeys(["DataCollatorForFillInTheMiddle", "DataCollatorForMaskedDiffusion"], True),
    **dict.fromkeys(["DataCollatorForSpanCorruption", "DropWords", "TextInfilling", "MixtureOfDenoisers"], True),
}


def test_discovery_finds_every_file():
    in_files = {base.__module__ for kind in KINDS for base in kind.__mro__}
    modules = {f"collatekit.collators.{name}": module for name, module in vars(collatekit.collators).items()}
    for name, module in modules.items():
        defined = [
            value for value in getattr(module, "__dict__", {}).values() if getattr(value, "__module__", 0) == name
        ]
        if any(isinstance(value, type) and issubclass(value, collatekit.Collator) for value in defined):
            assert name in in_files
    assert len(KINDS) > 4


def test_every_form_of_input(kind, rows):
    def stored(convert):
        return [{name: convert(value) for name, value in row.items()} for row in rows]

    columns = {name: [row[name] for row in rows] for name in rows[0]}
    expected = lists(build(kind)(rows))
    forms = [stored(tuple), stored(torch.tensor), stored(lambda row: np.array(row, np.uint16)), columns]
    for form in (*forms, pandas.DataFrame(rows), pyarrow.table(columns), iter(rows)):
        assert lists(build(kind)(form)) == expected


def test_one_example_has_no_batch_axis(kind, rows):
    together = lists(build(kind)(rows[:1]))
    if all(len(value) == 1 for value in together.values()):
        together = {name: value[0] for name, value in together.items()}
    assert lists(build(kind)(rows[0])) == together


def test_bad_input_is_named(kind, rows):
    name = next(iter(rows[0]))
    with pytest.raises(ValueError, match=f"{name!r}, row 1: None is not a number"):
        build(kind)([rows[0], rows[1] | {name: [5, None]}])
    with pytest.raises(ValueError, match="batch is empty"):
        build(kind)([])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("framework", ["np", "pt"])
def test_no_memory_is_shared_and_rows_do_not_change(kind, rows, count, framework):
    rows = [{name: np.array(value) for name, value in row.items()} for row in rows[:count]]
    before = lists(rows)
    outputs = [np.asarray(value) for value in build(kind)(rows, framework).values()]
    inputs = [value for row in rows for value in row.values()]
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations(outputs + inputs, 2)))
    for output in outputs:
        output[...] = 0
    assert lists(rows) == before


@pytest.mark.parametrize("rng", ["stream", "example"])
def test_empty_rows(kind, rows, rng):
    empty = {name: [] for name in rows[0]}
    assert all(len(value) % 3 == 0 for value in build(kind, rng=rng)([empty, rows[0], empty]).values())
    assert build(kind, rng=rng)([empty]).keys() == build(kind, rng=rng)(rows).keys()


def test_the_same_result_alone_and_in_company(kind, rows):
    alone = [without_padding(kind, [row], rng="example") for row in rows]
    together = without_padding(kind, rows, rng="example")
    assert together == {name: sorted(row for result in alone for row in result[name]) for name in together}


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda collator: pickle.loads(pickle.dumps(collator))])
@pytest.mark.parametrize("rng", ["stream", "example"])
def test_a_pickle_goes_on_from_the_same_place(kind, rows, clone, rng):
    collator = build(kind, rng=rng)
    collator.set_epoch(3)
    collator(rows)
    twin = clone(collator)
    assert lists(twin(rows)) == lists(collator(rows))


def check_max_length(kind, rows):
    assert all(value.shape[-1] <= 4 for value in build(kind, max_length=4)(rows).values())
    left = without_padding(kind, rows, max_length=4, tokenizer=marked_tokenizer(truncation_side="left"))
    assert left != without_padding(kind, rows, max_length=4)


def check_padding(kind, rows):
    assert {value.shape[-1] for value in build(kind, max_length=99, padding="max_length")(rows).values()} == {99}


def check_pad_to_multiple_of(kind, rows):
    assert {value.shape[-1] for value in build(kind, pad_to_multiple_of=77)(rows).values()} == {77}


def check_padding_free(kind, rows):
    if kind not in PACKS:
        with pytest.raises(ValueError, match="padding_free"):
            build(kind, padding_free=True)(rows)
        return
    flat = build(kind, padding_free=True, attention="flash", rng="example")(rows)
    examples = np.split(flat["input_ids"][0], flat["cu_seq_lens_q"][1:-1])
    assert sorted(lists(examples)) == without_padding(kind, rows, rng="example")["input_ids"]
    assert "attention_mask" not in flat


def check_pad_values(kind, rows):
    for name in padded_names(kind, rows):
        batch = build(kind, pad_values={name: FILLER})(rows)
        assert [other for other, value in batch.items() if (value == FILLER).any()] == [name]


def check_return_tensors(kind, rows):
    expected = build(kind, rng="example")(rows)
    for framework in FRAMEWORKS:
        for batch in (
            build(kind, rng="example", return_tensors=framework)(rows),
            build(kind, rng="example")(rows, framework),
        ):
            assert {framework_of(value) for value in batch.values()} == {framework}
            assert all(np.allclose(batch[name], value) for name, value in expected.items())


def check_seed(kind, rows):
    collator = build(kind)
    first = lists(collator(rows))
    assert first == lists(build(kind)(rows))
    for rng in ("stream", "example"):
        one, other = (lists(build(kind, seed=seed, rng=rng)(rows)) for seed in (1, 2))
        assert (one != other) == IS_RANDOM[kind.__name__]
    collator.set_epoch(1)
    assert (lists(collator(rows)) != first) == IS_RANDOM[kind.__name__]


def check_rng(kind, rows):
    stream, example = build(kind), build(kind, rng="example")
    assert lists(example(rows)) == lists(example(rows))
    assert (lists(stream(rows)) != lists(stream(rows))) == IS_RANDOM[kind.__name__]


def check_id_column(kind, rows):
    collator = build(kind, rng="example", id_column="id")
    first, second = (lists(collator([row | {"id": f"{tag}{n}"} for n, row in enumerate(rows)])) for tag in "ab")
    assert "id" not in first and (first != second) == IS_RANDOM[kind.__name__]


def flat_batch(kind, rows, **options):
    named = {} if "model" in options else {"attention": "flash"}
    return build(kind, padding_free=True, **named | options)(rows)


def check_attention(kind, rows):
    batch = flat_batch(kind, rows, attention="segments")
    assert "cu_seq_lens_q" not in batch and batch["segment_ids"].max() == len(build(kind)(rows)["input_ids"])


def check_position_ids_start(kind, rows):
    shifted = flat_batch(kind, rows, position_ids_start=2)
    assert lists(shifted["position_ids"] - 2) == lists(flat_batch(kind, rows)["position_ids"])


def check_return_seq_idx(kind, rows):
    batch = flat_batch(kind, rows, return_seq_idx=True)
    assert lists(batch["seq_idx"]) == lists((batch["position_ids"] == 0).cumsum(1) - 1)


def check_model(kind, rows):
    batch = flat_batch(kind, rows, model=tiny_model("causal", "gpt2"))
    assert batch["use_cache"] is False and "cu_seq_lens_q" not in batch


def check_concat_columns(kind, rows):
    patches = [None, np.ones((4, 6), np.float32), np.zeros((8, 6), np.float32)]
    given = [rows[0], *(row | {"patches": values} for row, values in zip(rows[1:], patches, strict=False))]
    batch = build(kind, concat_columns=["patches"])(given)
    copies = len(batch.get("input_ids", given)) // len(given)
    assert lists(batch["patches"]) == lists(np.concatenate(patches[1:] * copies))
    assert "patches" not in build(kind, concat_columns=["patches"])(given[:2])


@pytest.mark.parametrize("by", ["seq_lengths", "position_ids"])
@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in PACKS if kind.main_column == "input_ids"], ids=name_of)
def test_rows_that_come_packed_give_what_their_examples_give(kind, rows, by, padding_free):
    packed = [pack_by_hand(group, by) for group in (rows[:5], rows[5:])]
    options = {"rng": "example", "attention": "segments"}
    batch, flat = build(kind, padding_free=padding_free, **options)(packed), flat_batch(kind, rows, **options)
    assert len(batch["input_ids"]) == 2 - padding_free and batch.keys() == flat.keys()
    for name in flat.keys() - {"segment_ids", "labels_segment_ids"}:
        real = batch["labels_segment_ids" if name.startswith("labels") and kind.own_width else "segment_ids"] > 0
        assert lists(batch[name][real]) == lists(flat[name][0])


@pytest.mark.parametrize(
    ("kind", "option"),
    [(kind, name) for kind in KINDS for name in OPTIONS if kind in PACKS or name not in FOR_PACKING],
    ids=name_of,
)
def test_each_option_has_its_effect(kind, rows, option):
    globals()[f"check_{option}"](kind, rows)

"""Where upstream's batch is wrong. Each case shows that batch on the real release, and ours beside it."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import collatekit
from tests.parity import cases
from tests.parity import strategies as some
from tests.parity.cases import Case
from tests.support import BERT, GPT2, ROBERTA, SEP, lists, paragraphs, rows_of, tiny_tokenizer
from utils.releases import CURRENT, LAST_4X

MLM, DEFAULT, EOS, X = "DataCollatorForLanguageModeling", "DefaultDataCollator", SEP, -100
EOS_PADS = (("eos_token", "[SEP]"), ("pad_token", "[SEP]"))
PADDERS = ["DataCollatorWithPadding", "DataCollatorForSeq2Seq", "DataCollatorForTokenClassification"]
pytestmark = pytest.mark.filterwarnings("ignore::collatekit.CollatekitWarning")


@pytest.fixture
def theirs(upstream):
    """Upstream's first batch. It has no JAX, and TensorFlow only in 4.x."""

    def run(case):
        case = case.on("np") if case.framework == "jax" else case
        return upstream(LAST_4X if case.framework == "tf" else CURRENT)(cases.values, "transformers", case)[0]

    return run


def ours(case):
    return cases.values("collatekit", case)[0]


def refused(case, message):
    for library in ("collatekit", "transformers"):  # The second has the overlay.
        with pytest.raises(ValueError, match=message):
            cases.values(library, case)


def unmasked(framework, rows, side="right", **options):
    return Case(MLM, framework, [rows], {"mlm": False} | options, side, tokenizer_settings=EOS_PADS)


@pytest.mark.parametrize(
    ("rows", "side", "labels"),
    [
        (rows_of(input_ids=[[5, 6, EOS], [5, EOS]]), "right", [[5, 6, EOS], [5, EOS, X]]),
        ([[5, 6, EOS], [5, EOS]], "left", [[5, 6, EOS], [X, 5, EOS]]),
        (rows_of(input_ids=[[5, 6, EOS]]), "right", [[5, 6, EOS]]),
        (rows_of(input_ids=[[EOS, 5, EOS, 6, EOS]]), "right", [[X, 5, EOS, 6, EOS]]),
        (rows_of(input_ids=[[5, EOS, 6, EOS, EOS]]), "right", [[5, EOS, 6, X, X]]),
        (rows_of(input_ids=[[5, EOS, EOS, EOS]], attention_mask=[[1, 1, 1, 0]]), "right", [[5, EOS, EOS, X]]),
        (rows_of(input_ids=[[EOS, EOS, 5, EOS]], attention_mask=[[0, 0, 1, 1]]), "left", [[X, X, 5, EOS]]),
        (rows_of(input_ids=[[5, EOS, EOS]], labels=[[5, EOS, X]]), "right", [[5, EOS, X]]),
    ],
)
def test_a_real_eos_is_scored_where_it_also_pads(theirs, framework, rows, side, labels):
    case = unmasked(framework, rows, side)
    wrong = theirs(case)
    assert EOS not in itertools.chain(*wrong["labels"])
    assert ours(case) == wrong | {"labels": labels}


@pytest.mark.parametrize(
    "ids", [[[5, 6, EOS], [5, EOS, EOS]], [[5, 6, 7], [5, 6, EOS]], [[EOS, EOS, 5], [EOS, 5, 6]], [[EOS, EOS]]]
)
def test_stored_padding_without_a_mask_keeps_upstreams_labels(check, framework, ids):
    check(unmasked(framework, rows_of(input_ids=ids)))


@given(rows=some.features(optional=["token_type_ids"]), data=st.data(), side=some.sides, multiple=some.multiples)
def test_with_a_mask_only_the_labels_of_a_real_eos_differ(upstream, rows, data, side, multiple):
    for row in rows:
        row["input_ids"] = [EOS if token % 3 == 0 else token for token in row["input_ids"]]
        row["attention_mask"] = data.draw(some.of_length(st.integers(0, 1), len(row["input_ids"])))
    case = unmasked("pt", rows, side, pad_to_multiple_of=multiple)
    [expected] = upstream(CURRENT)(cases.values, "transformers", case)
    is_real = (np.array(expected["input_ids"]) == EOS) & (np.array(expected["attention_mask"]) == 1)
    assert ours(case) == expected | {"labels": np.where(is_real, EOS, expected["labels"]).tolist()}


@pytest.mark.parametrize("settings", [(), EOS_PADS])
def test_labels_that_mask_a_prompt_are_kept(theirs, framework, settings):
    pad = EOS if settings else 0
    rows = rows_of(input_ids=[[5, 6, 7], [8, pad, pad]], labels=[[X, 6, 7], [8, pad, pad]])
    case = Case(MLM, framework, [rows], {"mlm": False}, tokenizer_settings=settings)
    wrong = theirs(case)
    assert wrong["labels"] == [[5, 6, 7], [8, X, X]]
    assert ours(case) == wrong | {"labels": [[X, 6, 7], [8, X, X]]}


@pytest.mark.parametrize("labels", [[[X, 7, 8]], [[X, 6]], [1], [[0.5, 1.0, 0.0]]])
def test_other_labels_are_replaced_as_upstream_does(check, tokenizer, labels):
    rows = rows_of(input_ids=[[5, 6, 7]], labels=labels)
    check(Case(MLM, "pt", [rows], {"mlm": False}))
    with pytest.warns(collatekit.CollatekitWarning, match="replaces the labels"):
        collatekit.DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)


@pytest.mark.parametrize("own", [None, "pad", "_pad"])
def test_each_row_keeps_its_labels_whatever_its_neighbours_and_its_layout(own):
    tokenizer = tiny_tokenizer(collatekit, padding_side="left", **dict(EOS_PADS))
    if own:
        setattr(tokenizer, own, functools.partial(getattr(tokenizer, own)))
    rows = rows_of(input_ids=[[5, 6, 7, EOS], [8, 9, EOS], [8, EOS]], labels=[[X, X, 7, EOS], [X, 1, 1], [X]])
    padded = collatekit.DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)
    assert lists(padded["labels"]) == [[X, X, 7, EOS], [X, 8, 9, EOS], [X, X, 8, EOS]]
    flat = collatekit.DataCollatorForLanguageModeling(tokenizer, mlm=False, attention="positions")
    packed = {"input_ids": [5, 6, 7, EOS, 8, 9, EOS], "labels": [X, X, 7, EOS, 8, 9, EOS], "seq_lengths": [4, 3]}
    assert lists(flat([packed])["labels"]) == [[X, X, 7, EOS, X, 9, EOS]]


PACKED = [{"seq_lengths": [2, 2]}, {"position_ids": [0, 1, 0, 1]}]


@pytest.mark.parametrize("marks", PACKED)
def test_flattening_keeps_the_examples_of_a_packed_row_apart(theirs, framework, marks):
    options = {"return_flash_attn_kwargs": True, "return_seq_idx": True}
    case = Case("DataCollatorWithFlattening", framework, [[{"input_ids": [5, 6, 7, 8]} | marks]], options)
    assert theirs(case.on("np"))["position_ids"] == [[0, 1, 2, 3]]
    assert ours(case) == theirs(Case(case.name, "np", [rows_of(input_ids=[[5, 6], [7, 8]])], options))


@pytest.mark.parametrize("marks", PACKED)
@pytest.mark.parametrize("name", [*PADDERS, "DataCollatorForPermutationLanguageModeling", "pad", DEFAULT, MLM])
def test_packed_rows_are_refused_where_they_would_be_joined(check, theirs, framework, name, marks):
    row = {"input_ids": [5, 6, 7, 8]} | marks | ({"labels": [5, 6, 7, 8]} if name in PADDERS else {})
    case = Case(name, framework, [[row]], {"mlm": False} if name == MLM else {})
    assert theirs(case).get("attention_mask", [[1] * 4]) == [[1] * 4]
    if name in ("pad", DEFAULT) and "position_ids" in marks:  # Other people's collators pack this way, with these two.
        check(case)
    elif (name, *marks) != (MLM, "seq_lengths"):  # That collator keeps them apart.
        refused(case, f"Row 0 is packed: its '{next(iter(marks))}' mark 2 examples.*DataCollatorForCausalLM")


@pytest.mark.parametrize(
    "marks",
    [
        {"seq_lengths": [4]},
        {"seq_lengths": 4},
        {"position_ids": [3, 4, 5, 6]},
        {"position_ids": [0, 1, 0, 1], "attention_mask": [1, 1, 2, 2]},
        {"seq_lengths": [2, 2], "attention_mask": np.eye(4, dtype=int).tolist()},
    ],
)
def test_rows_of_one_example_or_with_a_mask_of_their_own_are_not_refused(check, marks):
    check(Case("DataCollatorWithPadding", "pt", [[{"input_ids": [5, 6, 7, 8]} | marks]]))


def test_only_a_subclass_with_a_call_of_its_own_may_take_positions_that_restart(tokenizer):
    class Own(collatekit.DataCollatorForSeq2Seq):
        def __call__(self, features):
            return {name: column for name, column in super().__call__(features).items() if name != "attention_mask"}

    rows = [{"input_ids": [5, 6, 7, 8]} | PACKED[1]]
    assert lists(Own(tokenizer)(rows)["position_ids"]) == [[0, 1, 0, 1]]
    with pytest.raises(ValueError, match="is packed"):
        type("Empty", (collatekit.DataCollatorForSeq2Seq,), {})(tokenizer)(rows)


LATE = {"labels": [X, 8], "loss_mask": [0, 1], "start_positions": 1, "pixel_values": [0.5], "attention_mask": [1, 0]}


@pytest.mark.parametrize("column", LATE)
@pytest.mark.parametrize("name", [*PADDERS, DEFAULT, "pad", MLM])
def test_targets_and_inputs_that_the_first_row_lacks_are_refused(theirs, framework, name, column):
    rows = [{"input_ids": [5, 6]}, {"input_ids": [7, 8], column: LATE[column]}]
    case = Case(name, framework, [rows], {"mlm": False} if name == MLM else {})
    if framework == "pt":
        assert theirs(case) == theirs(Case(name, "pt", [rows_of(input_ids=[[5, 6], [7, 8]])], case.options))
    refused(case, f"Row 0 has no '{column}', but row 1 has it")


def test_the_other_routes_refuse_labels_that_the_first_row_lacks(tokenizer):
    late = [{"input_ids": [5, 6]}, {"input_ids": [7, 8], "labels": [X, 8]}]
    own = tiny_tokenizer(collatekit)
    own.pad = lambda *args, **kwargs: tokenizer.pad([{"input_ids": [5, 6]}] * 2, **kwargs)
    calls = [
        (collatekit.DataCollatorWithFlattening(), late),
        (collatekit.DataCollatorWithFlattening(), [late[0] | {"labels": None}, late[1]]),
        (collatekit.default_data_collator, [late[0] | {"labels": None}, late[1]]),
        (collatekit.default_data_collator, [late[0] | {"labels": None}, late[1], late[0]]),
        (collatekit.DataCollatorWithPadding(own), late),
        (collatekit.DataCollatorForSeq2Seq(own), late),
        (collatekit.DataCollatorWithPadding(tokenizer, return_tensors=None), late),
        (collatekit.DataCollatorForMultipleChoice(tokenizer), [{"input_ids": [[5]]}, {"input_ids": [[6]], "label": 0}]),
    ]
    for collator, rows in calls:
        with pytest.raises(ValueError, match=r"Row 0 has no 'labels?', but row 1 has it"):
            collator(rows)


@pytest.mark.parametrize("name", ["DataCollatorWithPadding", DEFAULT])
def test_notes_that_the_first_row_lacks_are_left_out_as_upstream_does(check, name):
    notes = {"id": 7, "source": "wiki", "words": ["a"], "attention_mask": [1], "token_type_ids": [0], "label": None}
    check(Case(name, "pt", [[{"input_ids": [5]}, {"input_ids": [6]} | notes]]))


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [2, 5, 70, 6, 3], "labels": [1, 2]},
        {"input_ids": [5, 70, 6], "label": [1, 2]},
        {"input_ids": [5, 6, 7], "labels": [1, 2], "word_ids": [0, 0, 1]},
    ],
)
def test_labels_of_words_are_refused(theirs, framework, row):
    case = Case("DataCollatorForTokenClassification", framework, [[row]])
    wrong = theirs(case.on("pt"))
    assert wrong.get("labels", wrong.get("label"))[0][:3] == [1, 2, X]
    refused(case, "row 0: its length is 2, which is one label for each word.*word_labels")


@pytest.mark.parametrize("name", [BERT, ROBERTA, GPT2])
def test_labels_of_real_words_are_refused_without_any_other_column(pretrained, name):
    tokenizer = pretrained(name, add_prefix_space=True, pad_token="[PAD]") if name != BERT else pretrained(name)
    collator = collatekit.DataCollatorForTokenClassification(tokenizer)
    for words in map(str.split, paragraphs()[:40]):
        ids = tokenizer(words, is_split_into_words=True)["input_ids"]
        with pytest.raises(ValueError, match="word_labels"):
            collator([{"input_ids": ids, "labels": [1] * len(words)}])
        assert lists(collator([{"input_ids": ids, "labels": [X] + [1] * (len(ids) - 2)}])["labels"])[0][-1] == X


@pytest.mark.parametrize("name", ["DataCollatorWithPadding", DEFAULT, "pad"])
def test_positions_with_three_axes_are_not_stacked_in_the_wrong_order(theirs, framework, name):
    case = Case(name, framework, [rows_of(input_ids=[[5] * 5] * 2, position_ids=[[[0, 1, 1, 2, 3]] * 3] * 2)])
    assert np.shape(theirs(case)["position_ids"]) == (2, 3, 5)
    refused(case, r"Qwen2-VL reads \(axes, batch, tokens\).*pad_values=\{'position_ids': 0\}")

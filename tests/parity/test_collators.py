"""Every mirrored collator, and `pad`, against the real releases."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.parity import cases
from tests.parity import strategies as some
from tests.parity.cases import Case
from tests.support import FRAMEWORKS, PAD, random_rows, rows_of
from utils.releases import CURRENT, LAST_4X

every_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
# Upstream has no working TensorFlow path for these: see test_without_reference.py.
but_tensorflow = pytest.mark.parametrize("framework", ["pt", "np", "jax"])
MLM = "DataCollatorForLanguageModeling"


@pytest.mark.parametrize("version", [CURRENT, LAST_4X])
def test_the_reference_runs_upstreams_own_unedited_code(upstream, version):
    assert upstream(version)(cases.provenance) == (version, [True] * 5, False)


def test_the_provenance_check_notices_the_overlay():
    assert cases.provenance() == (CURRENT, [False] * 5, True)


def with_columns(data, rows, **columns):
    for name in data.draw(st.lists(st.sampled_from(sorted(columns)), unique=True, max_size=2)):
        for row in rows:
            row[name] = data.draw(columns[name])
    return rows


@pytest.mark.parametrize("framework", [*FRAMEWORKS, "mlx", None])
@pytest.mark.parametrize("name", ["pad", "DataCollatorWithPadding"])
@given(data=st.data(), side=some.sides, padding=some.padding_options())
def test_padding(check, name, framework, data, side, padding):
    options, length = padding
    numpy_scalars = {"count": some.classes.map(np.int32), "ratio": some.scores.map(np.float32)}
    rows = with_columns(
        data,
        data.draw(some.features(length)),
        label=some.classes,
        label_ids=some.of_length(some.classes, 2),
        weight=some.scores,
        flag=st.booleans(),
        vector=some.of_length(some.scores, 3),
        **numpy_scalars if framework != "mlx" else {},  # upstream cannot read them for MLX
    )
    check(Case(name, framework, [rows], options, side, data.draw(some.forms(framework))))


@pytest.mark.parametrize("framework", ["np", None])
@given(rows=some.features(shortest=0), side=some.sides, max_length=st.integers(0, 8), pads=st.booleans())
def test_pad_leaves_rows_ragged_where_upstream_can(check, framework, rows, side, max_length, pads):
    for row in rows:
        row |= {"text": "w5" * len(row["input_ids"]), "spans": [1] * (len(row["input_ids"]) % 3), "nothing": None}
    options = {"padding": "max_length", "max_length": max_length} if pads else {"padding": False}
    if any(row["input_ids"] for row in rows):
        check(Case("pad", framework, [rows], options, side))


@pytest.mark.parametrize("framework", [*FRAMEWORKS, None])
@given(data=st.data(), side=some.sides, other_side=st.none() | some.sides, padding=some.padding_options())
def test_pad_on_one_example_and_on_columns(check, framework, data, side, other_side, padding):
    options, length = padding
    rows = data.draw(some.features(length, optional=["token_type_ids", "special_tokens_mask"]))
    options |= {"padding_side": other_side, "return_attention_mask": data.draw(st.none() | st.booleans())}
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    check(Case("pad", framework, [rows[0], columns], options, side))


@pytest.mark.parametrize("name", ["DataCollatorWithPadding", "DefaultDataCollator"])
@pytest.mark.parametrize("form", [None, ("pt", "int64")])
@pytest.mark.parametrize("label", [1, [1], 0.5, [0.5]])
def test_labels_that_are_tensors_of_one_value(check, name, form, label):
    import torch

    check(Case(name, "pt", [[{"input_ids": [5, 6], "label": torch.tensor(label)}] * 2], form=form))


@every_framework
@given(data=st.data())
def test_default(check, framework, data):
    rows = data.draw(some.features(length=4))
    labels = [some.classes, some.scores, some.classes.map(np.int64), some.scores.map(np.float32)]
    form = data.draw(some.forms(framework))
    if form is None:
        labels.append(some.of_length(some.classes, 3))
    label_columns = {
        "label": data.draw(st.sampled_from(labels)),
        "label_ids": some.of_length(data.draw(st.sampled_from([some.classes, some.scores])), 3),
        "labels": some.of_length(some.classes, 4),
    }
    name = data.draw(st.sampled_from(sorted(label_columns)))
    rows = with_columns(data, rows, **{name: label_columns[name]})
    rows = with_columns(data, rows, text=st.just("a"), nothing=st.none(), weight=some.scores, flag=st.booleans())
    if framework == "tf" and form and form[1] == "int32" and form[0] == "tf":
        form = ("tf", "int64")  # upstream cannot widen its own tensors
    check(Case("DefaultDataCollator", framework, [rows], form=form))


@every_framework
@given(data=st.data(), side=some.sides, padding=some.padding_options(), filler=st.sampled_from([-100, 0, -1]))
def test_seq2seq(check, framework, data, side, padding, filler):
    options, length = padding
    name = data.draw(st.sampled_from(["labels", "label"]))
    targets = (
        st.lists(some.tokens, min_size=1, max_size=some.LONGEST) if length is None else some.of_length(some.tokens, 3)
    )
    rows = [row | {name: data.draw(targets)} for row in data.draw(some.features(length))]
    form = data.draw(some.forms(framework)) if length is None else None
    check(Case("DataCollatorForSeq2Seq", framework, [rows], options | {"label_pad_token_id": filler}, side, form))


@every_framework
@given(data=st.data(), side=some.sides, padding=some.padding_options(), filler=st.sampled_from([-100, 0]))
def test_token_classification(check, framework, data, side, padding, filler):
    options, length = padding
    rows = data.draw(some.features(length))
    name = data.draw(st.sampled_from(["labels", None] if framework == "tf" else ["labels", "label", None]))
    for row in rows if name else ():
        row[name] = data.draw(some.of_length(some.classes, len(row["input_ids"]) - data.draw(st.integers(0, 1))))
    form = None if framework == "tf" and name else data.draw(some.forms(framework))
    options |= {"label_pad_token_id": filler}
    case = Case("DataCollatorForTokenClassification", framework, [rows], options, side, form)
    if name and any(some.are_labels_of_words(row["input_ids"], row[name], filler) for row in rows):
        with pytest.raises(ValueError, match="one label for each word"):  # See test_corrections.py.
            cases.run("collatekit", case)
    else:
        check(case)


@pytest.mark.parametrize("framework", ["pt", "tf", "jax"])
@given(data=st.data(), side=some.sides, padding=some.padding_options(), choices=st.integers(1, 4))
def test_multiple_choice(check, framework, data, side, padding, choices):
    options, length = padding
    one_choice = st.lists(some.tokens, min_size=length or 1, max_size=length or some.LONGEST)
    ids = data.draw(st.lists(some.of_length(one_choice, choices), min_size=1, max_size=3))
    name = data.draw(st.sampled_from(["label", "labels"]))
    types = [[[token % 2 for token in choice] for choice in row] for row in ids]
    rows = rows_of(input_ids=ids, token_type_ids=types, **{name: [data.draw(some.classes) for _ in ids]})
    check(Case("DataCollatorForMultipleChoice", framework, [rows], options, side))


@but_tensorflow
@given(data=st.data(), rows=some.features(shortest=0), labelled=st.booleans())
def test_flattening(check, framework, data, rows, labelled):
    rows.append({name: [1] for name in rows[0]})
    for row in rows if labelled else ():
        row["labels"] = data.draw(some.of_length(some.tokens, len(row["input_ids"])))
    options = {
        name: data.draw(st.booleans()) for name in ("return_position_ids", "return_flash_attn_kwargs", "return_seq_idx")
    }
    options |= {"separator_id": data.draw(st.sampled_from([-100, -1])), "position_ids_start": data.draw(some.classes)}
    check(Case("DataCollatorWithFlattening", framework, [rows], options, form=data.draw(some.forms(framework))))


def stream_seed(data, on_4x):
    return data.draw(some.seeds.filter(lambda seed: not (on_4x and seed == 0)))  # 4.x takes 0 for no seed


@every_framework
@given(data=st.data(), side=some.sides, multiple=some.multiples, shares=some.replacement_shares(), bare=st.booleans())
def test_masking(check, framework, data, side, multiple, shares, bare):
    batches = data.draw(some.several(some.id_rows() if bare else some.features()))
    form = data.draw(some.forms(framework))
    if bare and form == ("pt", "int32"):
        form = ("pt", "int64")  # upstream crashes on the random ids
    options = shares | {"pad_to_multiple_of": multiple, "seed": stream_seed(data, framework == "tf")}
    check(Case(MLM, framework, batches, options, side, form))


@every_framework
@pytest.mark.parametrize("seed", [None, 7])
def test_masking_at_full_size(check, framework, seed):
    """Enough draws to meet the ends of the ranges, where a shortcut could differ from upstream's call."""
    check(Case(MLM, framework, [random_rows(64, 128, 510, seed=index) for index in range(2)], {"seed": seed}))


@every_framework
@given(data=st.data(), side=some.sides, multiple=some.multiples, bare=st.booleans())
def test_language_modeling_without_masking(check, framework, data, side, multiple, bare):
    rows = data.draw(some.id_rows() if bare else some.features())
    options = {"mlm": False, "pad_to_multiple_of": multiple}
    check(Case(MLM, framework, [rows], options, side, data.draw(some.forms(framework))))


@but_tensorflow
@given(data=st.data(), side=some.sides, shares=some.replacement_shares(), seed=some.seeds)
def test_whole_words_from_offsets(check, framework, data, side, shares, seed):
    batches = data.draw(some.several(some.features(length=data.draw(st.integers(1, some.LONGEST)))))
    for row in (row for rows in batches for row in rows):
        gaps = data.draw(some.of_length(st.integers(0, 1), len(row["input_ids"])))
        row["offset_mapping"] = [(int(end) - 2, int(end)) for end in np.cumsum(np.add(gaps, 2))]
    check(Case(MLM, framework, batches, shares | {"whole_word_mask": True, "seed": seed}, side))


def test_the_whole_word_helpers_that_subclasses_call(upstream):
    random = np.random.default_rng(0)
    ends = random.integers(2, 4, (8, 30)).cumsum(1)
    given = (
        np.stack([ends - 2, ends], axis=-1),
        (random.random(ends.shape) < 0.2).astype(int),
        random.random(ends.shape) < 0.2,
    )
    assert cases.word_helpers("collatekit", *given) == upstream(CURRENT)(cases.word_helpers, "transformers", *given)


@but_tensorflow
@given(data=st.data(), side=some.sides, multiple=some.multiples, shares=some.replacement_shares())
def test_the_whole_word_class(check, framework, data, side, multiple, shares):
    kind = data.draw(st.sampled_from(["bare", "rows", "chinese"]))
    batches = data.draw(some.several(some.id_rows() if kind == "bare" else some.features()))
    for row in (row for rows in batches for row in rows) if kind == "chinese" else ():
        row["chinese_ref"] = data.draw(st.lists(st.integers(0, some.LONGEST), unique=True))
    options = shares | {"pad_to_multiple_of": multiple, "seed": stream_seed(data, on_4x=True)}
    form = data.draw(st.sampled_from([None, ("np", "int64"), ("np", "int32")]))
    check(Case("DataCollatorForWholeWordMask", framework, batches, options, side, form), LAST_4X)


@given(batches=some.several(some.id_rows()), label=st.integers(0, 1))
def test_sentence_order(check, batches, label):
    import torch

    batches = [
        [
            {"input_ids": ids, "token_type_ids": [i % 2 for i in ids], "sentence_order_label": torch.tensor(label)}
            for ids in rows
        ]
        for rows in batches
    ]

    def with_a_mask_of_the_padding(expected):
        for (_, columns), rows in zip(expected, batches, strict=True):
            *kind, (_, width) = columns["attention_mask"][:3]
            mask = [[float(i != PAD) for i in (row["input_ids"] + [PAD] * width)[:width]] for row in rows]
            columns["attention_mask"] = (*kind, (len(rows), width), mask)
        return expected

    check(Case("DataCollatorForSOP", "pt", batches, form=("pt", "int64")), LAST_4X, with_a_mask_of_the_padding)


@every_framework
@given(data=st.data(), side=some.sides, bare=st.booleans(), longest_span=st.integers(1, 6))
def test_permutation(check, framework, data, side, bare, longest_span):
    batches = data.draw(st.lists(some.id_rows(), min_size=1, max_size=2))
    batches = [[*rows, [7] * some.LONGEST] for rows in batches]  # upstream needs an even width
    batches = batches if bare else [rows_of(input_ids=rows) for rows in batches]
    options = {"plm_probability": data.draw(st.sampled_from([1 / 6, 0.3, 1.0])), "max_span_length": longest_span}
    check(Case("DataCollatorForPermutationLanguageModeling", framework, batches, options, side))


@pytest.mark.parametrize("name", [MLM, "DataCollatorForPermutationLanguageModeling"])
@pytest.mark.parametrize(("framework", "method"), [("pt", "torch_mask_tokens"), ("np", "numpy_mask_tokens")])
@given(batches=some.several(some.id_rows(length=12)))
def test_mask_tokens_methods_and_what_they_do_to_their_argument(check, name, framework, method, batches):
    check(Case(name, framework, batches, method=method))

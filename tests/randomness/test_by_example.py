"""`rng="example"`: what happens to an example depends on the seed, the epoch and the example alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import collatekit
from collatekit import DataCollatorForLanguageModeling as Masking
from tests.parity import strategies as some
from tests.support import FRAMEWORKS, lists, random_rows, run_python, tensor, tiny_tokenizer, unpadded

SENTINELS = [f"<extra_id_{number}>" for number in range(10)]
TOKENIZERS = {
    side: tiny_tokenizer(collatekit, padding_side=side, eos_token="[SEP]", extra_special_tokens=SENTINELS)
    for side in ("left", "right")
}
KINDS = {
    "tokens": (Masking, {"mlm_probability": 0.4}),
    "words": (Masking, {"whole_word_mask": True, "min_masked": 2}),
    "whole-word class": (collatekit.DataCollatorForWholeWordMask, {"mlm_probability": 0.4}),
    "sentence order": (collatekit.DataCollatorForSOP, {"mlm_probability": 0.4}),
    "permutation": (collatekit.DataCollatorForPermutationLanguageModeling, {"plm_probability": 0.5}),
    "spans": (collatekit.DataCollatorForSpanCorruption, {"noise_density": 0.4}),
}
ROWS = random_rows(6)


def fates(kind, rows, side="right", framework="np", seed=1, epoch=0, padding=0, **extra):
    """What happens to each example, free of padding. `padding` is how much the rows arrive with."""
    collator_class, options = KINDS[kind]
    collator = collator_class(TOKENIZERS[side], seed=seed, rng="example", return_tensors=framework, **options, **extra)
    collator.set_epoch(epoch)

    def padded(values, filler):
        return [filler] * padding + values if side == "left" else values + [filler] * padding

    given = []
    for row in rows:
        ids = row["input_ids"]
        columns = {"input_ids": padded(ids, 9), "attention_mask": padded([1] * len(ids), 0)}
        given.append(row | columns | {"token_type_ids": padded([0] * len(ids), 0), "sentence_order_label": 0})
    batch = {name: np.asarray(value) for name, value in collator(given).items()}
    if kind == "spans":
        triples = zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
        return [(ids[mask == 1].tolist(), labels[labels != -100].tolist()) for ids, mask, labels in triples]
    results = []
    for index, row in enumerate(rows):
        start = batch["labels"].shape[1] - len(row["input_ids"]) if side == "left" else 0
        own = slice(start, start + len(row["input_ids"]))
        assert (np.delete(batch["labels"][index], own) == -100).all()
        order = batch["perm_mask"][index, own, own].tolist() if kind == "permutation" else None
        results.append((batch["input_ids"][index, own].tolist(), batch["labels"][index, own].tolist(), order))
    return results


@pytest.mark.parametrize("kind", KINDS)
@given(rows=some.id_rows(), side=some.sides, framework=st.sampled_from(FRAMEWORKS), padding=st.integers(0, 3))
def test_neither_company_nor_padding_nor_framework_matters(kind, rows, side, framework, padding):
    rows = [{"input_ids": ids} for ids in rows]
    alone = [fates(kind, [row])[0] for row in rows]
    assert fates(kind, rows[::-1], side, framework, padding=padding) == alone[::-1]


@pytest.mark.parametrize("kind", KINDS)
def test_seed_and_epoch_matter_and_are_not_added(kind):
    results = [fates(kind, ROWS, seed=seed, epoch=epoch) for seed, epoch in [(1, 0), (0, 1), (1, 1), (1 + 2**32, 0)]]
    assert all(results.count(result) == 1 for result in results)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("names", [[1, 2, 1], ["a", "b", "a"]])
def test_an_id_column_tells_duplicates_apart(kind, names):
    first, second, third = fates(kind, [ROWS[0] | {"id": name} for name in names], id_column="id")
    assert first == third != second


def test_ids_in_any_container_and_their_errors(tokenizer):
    collator = Masking(tokenizer, seed=0, rng="example", id_column="id")
    collator.set_epoch(0)
    for name, forms in [(7, [np.uint8(7), tensor(7, "pt")]), ("é", [np.str_("é"), "é".encode(), tensor("é", "tf")])]:
        expected = lists(collator([ROWS[0] | {"id": name}]))
        assert "id" not in expected and all(lists(collator([ROWS[0] | {"id": form}])) == expected for form in forms)
    with pytest.raises(ValueError, match=r"'id', row 0: 1\.5 cannot identify an example"):
        collator([ROWS[0] | {"id": 1.5}])
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        collator(ROWS)


def test_special_tokens_are_known_from_the_ids_and_never_drawn(tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": ["w50", "<last>"]})
    collator = Masking(tokenizer, mlm_probability=1, mask_replace_prob=0, random_replace_prob=1, seed=0, rng="example")
    row = {"input_ids": [2, 50, *[5] * 5000]}
    batch = lists(collator([row]))
    assert lists(collator([row | {"special_tokens_mask": [0, 0, *[1] * 5000]}])) == batch
    assert batch["labels"][0][:3] == [-100, -100, 5] and set(batch["input_ids"][0][2:]) == set(range(5, 100)) - {50}


def test_the_hash_seed_of_the_process_does_not_matter():
    code = """
        import collatekit
        from tests.support import random_rows, tiny_tokenizer
        options = dict(seed=1, rng="example", id_column="id", whole_word_mask=True, return_tensors="np")
        collator = collatekit.DataCollatorForLanguageModeling(tiny_tokenizer(collatekit), **options)
        print(collator([random_rows(1, 99, 99)[0] | {"id": "name"}])["labels"].tolist())
    """
    assert len({run_python(code=code, env={"PYTHONHASHSEED": seed}).stdout for seed in "12"}) == 1


@pytest.mark.parametrize("options", [{}, {"whole_word_mask": True, "min_masked": 1}])
def test_padding_free_gives_each_example_its_padded_mask(tokenizer, framework, options):
    options = options | {"seed": 1, "rng": "example", "return_tensors": framework}
    rows = [row | {"token_type_ids": [1] * len(row["input_ids"])} for row in ROWS]
    expected = unpadded(Masking(tokenizer, **options)(rows))
    flat = lists(collatekit.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows))
    for arriving in (rows, tokenizer.pad(rows)):
        packed = lists(Masking(tokenizer, padding_free=True, attention="flash", **options)(arriving))
        assert packed == flat | {
            "input_ids": [[token for ids, _ in expected for token in ids]],
            "labels": [[token for _, labels in expected for token in labels]],
            "token_type_ids": [[1] * len(flat["labels"][0])],
        }


@pytest.mark.parametrize("rng", ["stream", "example"])
@pytest.mark.parametrize("padding_free", [False, True])
def test_min_masked_gives_every_row_a_target(tokenizer, framework, rng, padding_free):
    rows = [*random_rows(400, 4, 4), {"input_ids": [2, 3, 2, 3, 2, 3]}]

    def targets(least):
        options = {
            "seed": 0,
            "rng": rng,
            "padding_free": padding_free,
            "attention": "flash",
            "return_tensors": framework,
        }
        return np.asarray(Masking(tokenizer, min_masked=least, **options)(rows)["labels"]).reshape(-1, 6) != -100

    plain, topped_up = targets(0), targets(1)
    assert (plain.sum(1) == 0).mean() > 0.45
    assert topped_up.sum(1).tolist() == [*np.maximum(plain.sum(1), 1)[:-1], 0] and (topped_up >= plain).all()
    assert (topped_up & ~plain).sum(0)[1:-1].min() > 30  # any position may be the one
    assert targets(9).sum(1).tolist() == [4] * 400 + [0]

"""Whole-word masking from ids alone."""

import copy

import numpy as np
import pytest

import collatekit
from collatekit import DataCollatorForLanguageModeling as Masking
from tests.support import BERT, GPT2, MASK, ROBERTA, XLMR, lists, paragraphs, random_rows
from utils.word_agreement import agreement, english

ALL_HIDDEN = {"mask_replace_prob": 1, "random_replace_prob": 0}


def words(tokenizer, row, rng="example"):
    """The groups of positions that are only ever masked together."""
    collator = Masking(tokenizer, whole_word_mask=True, mlm_probability=0.5, seed=0, rng=rng, **ALL_HIDDEN)
    histories = []
    for epoch in range(30):
        collator.set_epoch(epoch)
        batch = collator([row])
        histories.append(lists(batch["labels"][0] != -100))
    assert set(batch) <= {"input_ids", "attention_mask", "token_type_ids", "labels"}
    groups = {}
    for position, history in enumerate(zip(*histories, strict=True)):
        groups.setdefault(history, []).append(position)
    return [positions for history, positions in groups.items() if any(history)]


def spelled(tokenizer, text):
    row = tokenizer(text)
    return [tokenizer.decode([row["input_ids"][place] for place in word]).strip() for word in words(tokenizer, row)]


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
def test_boundaries_from_the_vocabulary_agree_with_word_ids_on_english(pretrained, name):
    assert agreement(pretrained(name), english())[0] >= 0.995


def test_a_gpt2_sentence_is_not_one_word():
    tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained(GPT2, mask_token="<mask>", pad_token="<pad>")
    assert spelled(tokenizer, "Tokenizers aren't infallible.") == ["Tokenizers", "aren", "'t", "infallible", "."]


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
def test_a_run_of_chinese_is_not_one_word(pretrained, name):
    found = spelled(pretrained(name), "中国人不学日文")
    assert len(found) >= 4 and "".join(found) == "中国人不学日文"


@pytest.mark.parametrize("rng", ["stream", "example"])
def test_where_words_come_from(tokenizer, rng):
    row = {"input_ids": [2, 5, 70, 6, 7, 3]}
    offsets = {"offset_mapping": [(0, 0), (0, 1), (2, 3), (3, 4), (5, 6), (0, 0)]}
    assert words(tokenizer, row, rng) == [[1, 2], [3], [4]]
    assert words(tokenizer, row | {"word_ids": [None, 0, 1, 1, 1, None]}, rng) == [[1], [2, 3, 4]]
    assert words(tokenizer, row | {"chinese_ref": [4, 99]}, rng) == [[1, 2], [3, 4]]
    assert words(tokenizer, row | offsets, rng) == ([[1], [2, 3], [4]] if rng == "stream" else [[1, 2], [3], [4]])


def test_ragged_offsets_give_the_masks_of_padded_ones(pretrained, framework):
    tokenizer = pretrained(BERT)
    batches = [tokenizer(paragraphs()[:4], return_offsets_mapping=True, padding=padding) for padding in (False, True)]
    options = {"whole_word_mask": True, "seed": 0, "return_tensors": framework} | ALL_HIDDEN
    ragged, padded = (lists(Masking(tokenizer, **options)(batch)) for batch in batches)
    assert ragged == padded


def test_example_mode_keeps_80_10_10_and_a_stream_keeps_upstreams_rule(tokenizer):
    rows = random_rows(500)
    batch = Masking(tokenizer, whole_word_mask=True, seed=0, rng="example", return_tensors="np")(rows)
    targets = batch["labels"] != -100
    assert 0.76 < (batch["input_ids"][targets] == MASK).mean() < 0.84
    assert 0.07 < (batch["input_ids"] == batch["labels"])[targets].mean() < 0.13
    with pytest.warns(UserWarning, match="sets mask_replace_prob to 1"):
        batch = Masking(tokenizer, whole_word_mask=True, seed=0, return_tensors="np")(rows)
    assert np.array_equal(batch["input_ids"] == MASK, batch["labels"] != -100)


def test_a_token_added_later_is_a_word_of_its_own(tokenizer):
    assert words(tokenizer, {"input_ids": [5, 70]}) == [[0, 1]]
    tokenizer.add_tokens(["new"])
    assert words(tokenizer, {"input_ids": [5, 100, 6, 70]}) == [[0], [1], [2, 3]]


@pytest.mark.parametrize("name", [ROBERTA, XLMR])
def test_the_whole_word_class_finds_words_without_hashes(pretrained, framework, name):
    row = pretrained(name)("Tokenizers are infallibly unglamorous")
    collator = collatekit.DataCollatorForWholeWordMask(pretrained(name), mlm_probability=0.5, seed=1)
    targets = np.asarray(collator([row] * 40, framework)["labels"]) != -100
    word_ids = np.array([-1 if word is None else word for word in row.word_ids()])
    assert not targets[:, word_ids < 0].any() and len(word_ids) > 8
    for word in range(4):
        pieces = targets[:, word_ids == word]
        assert (pieces == pieces[:, :1]).all() and 0 < pieces.mean() < 1


def test_words_that_are_added_after_a_first_batch_are_seen(tokenizer):
    collator = collatekit.DataCollatorForLanguageModeling(tokenizer, whole_word_mask=True, seed=0, rng="example")
    fresh = copy.deepcopy(collator)
    rows = [[5, 70] * 50]
    before = lists(collator(rows))
    for changed in (collator, fresh):
        changed.tokenizer.add_tokens(["##p70"])
    assert lists(collator(rows)) == lists(fresh(rows)) != before


@pytest.mark.parametrize("rng", ["stream", "example"])
def test_the_whole_word_class_takes_at_most_512_targets(tokenizer, rng):
    collator = collatekit.DataCollatorForWholeWordMask(tokenizer, mlm_probability=0.9, seed=0, rng=rng)
    assert (collator([[5] * 1000])["labels"] != -100).sum() == 512


def test_packed_examples_of_one_token_keep_their_word_marks(tokenizer):
    options = {"whole_word_mask": True, "mlm_probability": 1, "seed": 0, "rng": "example", "attention": "positions"}
    row = {"input_ids": [5, 6], "seq_lengths": [1, 1], "chinese_ref": [1]}
    assert lists(collatekit.DataCollatorForLanguageModeling(tokenizer, **options)([row])["labels"]) == [[5, 6]]

import warnings

import pytest

from collatekit import DataCollatorForTokenClassification as Tagging
from tests.support import BERT, dtype_of, lists, paragraphs, rows_of


@pytest.mark.parametrize("mode", ["first", "all"])
def test_labels_reach_the_tokens_of_their_words_in_rows_that_overflow(pretrained, framework, mode):
    tokenizer, texts = pretrained(BERT), [text.split() for text in paragraphs()[:6]]
    options = {"truncation": True, "max_length": 24, "stride": 5, "return_overflowing_tokens": True}
    encoded = tokenizer(texts, is_split_into_words=True, **options)
    rows = [
        {"input_ids": ids, "word_ids": encoded.word_ids(index), "labels": list(map(len, texts[text]))}
        for index, (ids, text) in enumerate(
            zip(encoded["input_ids"], encoded["overflow_to_sample_mapping"], strict=True)
        )
    ]
    expected = [[-100] * 24 for _ in rows]
    for index, row in enumerate(rows):
        for word in set(row["word_ids"]) - {None}:
            start, end = encoded.word_to_tokens(index, word)
            for place in range(start, end if mode == "all" else start + 1):
                expected[index][place] = row["labels"][word]
    with warnings.catch_warnings(action="error", category=UserWarning):
        batch = Tagging(tokenizer, word_labels=mode, return_tensors=framework)(rows)
    assert lists(batch["labels"]) == expected and "word_ids" not in batch and len(rows) > 2 * len(texts)


def test_token_labels_that_stop_early_stay_where_they_are_with_one_warning(tokenizer):
    collator, rows = Tagging(tokenizer), rows_of(input_ids=[[2, 5, 70, 3]], labels=[[-100, 1]])
    with pytest.warns(UserWarning, match="not scored") as caught:
        assert [lists(collator(rows)["labels"]) for _ in range(2)] == [[[-100, 1, -100, -100]]] * 2
    assert len(caught) == 1


def test_float_targets(tokenizer, framework):
    rows = rows_of(input_ids=[[5, 70], [6]], labels=[[0.5, 1], [0.25]], word_ids=[[0, 0], [0]])
    for mode, expected in ((None, [0.5, 1]), ("all", [0.5, 0.5])):
        labels = Tagging(tokenizer, float_labels=True, word_labels=mode, return_tensors=framework)(rows)["labels"]
        assert lists(labels) == [expected, [0.25, -100]] and dtype_of(labels).startswith("float")


@pytest.mark.parametrize(
    ("mode", "columns", "message"),
    [
        ("last", {"word_ids": [[0, 1]]}, "word_labels='last'"),
        ("first", {}, "'word_ids' is missing.*remove_unused_columns"),
        ("first", {"word_ids": [[0, 1]]}, "'labels', row 0: its length is 1, but the row's word_ids go up to 1"),
        ("first", {"word_ids": [[0]]}, "'word_ids', row 0: its length is 1, but the row has 2 ids"),
    ],
)
def test_mistakes_are_named(tokenizer, mode, columns, message):
    with pytest.raises(ValueError, match=message):
        Tagging(tokenizer, word_labels=mode)(rows_of(input_ids=[[5, 6]], labels=[[1]], **columns))

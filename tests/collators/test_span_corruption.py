import collections

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import collatekit
from collatekit import DataCollatorForSpanCorruption as Spans
from tests.support import FRAMEWORKS, SEP, T5, VOCABULARY_SIZE, lists, paragraphs, tiny_tokenizer

EOS, FIRST_SENTINEL = SEP, VOCABULARY_SIZE
SENTINELS = [f"<extra_id_{number}>" for number in range(40)]
TOKENIZER = tiny_tokenizer(collatekit, eos_token="[SEP]", extra_special_tokens=SENTINELS)


def pairs(batch):
    batch = lists(batch)
    for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        yield ids[: sum(mask)], [label for label in labels if label != -100]


def pieces(tokens):
    """The sentinels' numbers, and the runs before, between and after them."""
    numbers, runs = [], [[]]
    for token in tokens[:-1]:
        if token >= FIRST_SENTINEL:
            numbers.append(token - FIRST_SENTINEL)
            runs.append([])
        else:
            runs[-1].append(token)
    assert tokens[-1] == EOS
    return numbers, runs


@given(
    texts=st.lists(st.lists(st.integers(5, 99), max_size=60), min_size=1, max_size=5),
    density=st.sampled_from([0.01, 0.15, 0.25, 0.5, 0.99]),
    mean=st.sampled_from([1, 2.0, 3.0, 20.0]),
    ended=st.booleans(),
    rng=st.sampled_from(["stream", "example"]),
    framework=st.sampled_from(FRAMEWORKS),
)
def test_inputs_and_labels_have_the_stated_lengths_and_rebuild_the_text(texts, density, mean, ended, rng, framework):
    collator = Spans(TOKENIZER, density, mean, seed=0, rng=rng, return_tensors=framework)
    for text, (inputs, labels) in zip(texts, pairs(collator([text + [EOS] * ended for text in texts])), strict=True):
        length = len(text)
        noise = min(max(round(length * density), 1), length - 1) if length >= 2 else 0
        spans = min(max(round(noise / mean), 1), noise, length - noise) if noise else 0
        assert (len(inputs), len(labels)) == (length - noise + spans + 1, noise + spans + 1)
        (in_inputs, clean), (in_labels, hidden) = pieces(inputs), pieces(labels)
        assert in_inputs == in_labels == list(range(spans)) and all(clean[:spans]) and all(hidden[1:])
        assert [token for both in zip(hidden, clean, strict=True) for run in both for token in run] == text
        assert not spans or clean[-1] == hidden[0] == []


def test_568_tokens_give_512_and_114():
    collator = Spans(TOKENIZER)
    batch = collator([[5] * 568])
    assert (batch["input_ids"].shape[1], batch["labels"].shape[1], collator.raw_length(512)) == (512, 114, 568)


@pytest.mark.parametrize("width", [2, 3, 17, 64, 128])
def test_raw_length_is_the_longest_row_that_fits(width):
    collator = Spans(TOKENIZER, 0.3, 2.0)
    fits, over = (collator([[5] * (collator.raw_length(width) + extra)])["input_ids"].shape[1] for extra in (0, 1))
    assert fits <= width < over


@pytest.mark.parametrize("rng", ["stream", "example"])
def test_every_split_is_equally_likely(rng):
    texts = np.random.default_rng(0).integers(5, 100, (6000, 10))
    batch = Spans(TOKENIZER, 0.5, 1.7, seed=0, rng=rng)(texts)
    shapes = collections.Counter(tuple(len(run) for part in pair for run in pieces(part)[1]) for pair in pairs(batch))
    assert len(shapes) == 6 * 6 and stats.chisquare(list(shapes.values())).pvalue > 1e-4


def test_missing_sentinels_and_bad_settings_are_named(tokenizer):
    with pytest.raises(
        ValueError, match=r"row 1: its length is 1000, which makes 50 spans, but the tokenizer has 40.*Shorten"
    ):
        Spans(TOKENIZER)([[5], [5] * 1000])
    with pytest.raises(ValueError, match="<extra_id_0>"):
        Spans(tokenizer)
    with pytest.raises(ValueError, match="mean_span_length=0"):
        Spans(TOKENIZER, mean_span_length=0)
    with pytest.raises(ValueError, match="noise_density=1"):
        Spans(TOKENIZER, noise_density=1)


@pytest.mark.slow
def test_pretrained_t5_recognises_its_objective(pretrained):
    tokenizer, model = pretrained(T5), transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    rows = tokenizer([text for text in paragraphs() if len(text) > 500][:16], truncation=True, max_length=96)
    batch = Spans(tokenizer, seed=0, rng="example")(rows)
    with torch.no_grad():
        own, others = (model(**{**batch, "labels": batch["labels"].roll(shift, 0)}).loss.item() for shift in (0, 1))
    print(f"loss {own:.2f} on a row's own labels, {others:.2f} on another's")
    assert own < 0.6 * others

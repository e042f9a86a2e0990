"""The format of `rng="example"`: frozen vectors, a second implementation from the docs, and its statistical quality."""

import functools
import hashlib
import json
import struct
from pathlib import Path

import mmh3
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import collatekit
from collatekit import DataCollatorForLanguageModeling as Masking
from tests.parity import strategies as some
from tests.randomness.test_by_example import KINDS, fates
from tests.support import MASK, ROBERTA, VOCABULARY_SIZE, XLMR, lists, random_rows, tiny_tokenizer

FROZEN = Path(__file__).parent.parent / "stored" / "masks-v1.json"
TOKENIZER = tiny_tokenizer(collatekit)
TEXT = "Don't split “unbelievable”\n\n  words,x=12: 你好世界 🙂 ok."


def vectors(pretrained):
    """What `stored/masks-v1.json` holds. Never write that file again: a different result is a new format version."""
    rows = [row | {"id": name} for row, name in zip(random_rows(2, 10, 14), [7, "seven"], strict=True)]
    found = {}
    for kind in KINDS:
        found[kind] = fates(kind, rows, seed=2**40 + 5, epoch=3)
        found[f"{kind}, by id"] = fates(kind, rows, seed=0, id_column="id")
    for name in (ROBERTA, XLMR):
        collator = Masking(pretrained(name), whole_word_mask=True, mlm_probability=0.5, seed=0, rng="example")
        for epoch in range(4):
            collator.set_epoch(epoch)
            found[f"{name}, epoch {epoch}"] = collator([pretrained(name)(TEXT)])["input_ids"]
    return lists(found)


def test_frozen_vectors(pretrained):
    assert vectors(pretrained) == json.loads(FROZEN.read_text())


def hashed(seed, *words):
    return mmh3.hash(struct.pack(f"<{len(words)}I", *words), seed, signed=False)


def as_specified(tokens, seed, epoch, name, select, hide, swap):
    """docs/reference/mask-format.md, on the reference implementation of MurmurHash3."""
    lanes = [hashed(lane, seed % 2**32, seed >> 32, epoch, 1) for lane in (1, 2)]
    if name is None:
        low, high = (sum(hashed(lane, *pair) for pair in enumerate(tokens)) % 2**32 for lane in lanes)
    else:
        digest = hashlib.blake2s((f"i{name}" if isinstance(name, int) else f"s{name}").encode(), digest_size=8)
        low, high = (hashed(lane, *struct.unpack("<2I", digest.digest())) for lane in lanes)
    ordinary = range(MASK + 1, VOCABULARY_SIZE)
    for position, token in enumerate(tokens):
        first, second = hashed(low, position, high), hashed(high, position, low)
        if token not in ordinary or first >= int(select * 2**32):
            yield token, -100
        elif second < int(hide * 2**32):
            yield MASK, token
        else:
            yield ordinary[(first ^ second) % len(ordinary)] if second < int((hide + swap) * 2**32) else token, token


@given(
    tokens=st.lists(st.integers(1, VOCABULARY_SIZE - 1), min_size=1, max_size=40),
    seed=st.integers(0, 2**64 - 1),
    epoch=st.integers(0, 2**32 - 1),
    name=st.none() | st.integers() | st.text(),
    shares=some.replacement_shares(),
)
def test_the_specification_is_enough_to_write_it_again(tokens, seed, epoch, name, shares):
    collator = Masking(TOKENIZER, seed=seed, rng="example", id_column=None if name is None else "id", **shares)
    collator.set_epoch(epoch)
    batch = lists(collator([{"input_ids": tokens, "id": name}]))
    ours = list(zip(batch["input_ids"][0], batch["labels"][0], strict=True))
    assert ours == list(as_specified(tokens, seed, epoch, name, *shares.values()))


IDS = np.random.default_rng(0).integers(5, VOCABULARY_SIZE, (4000, 250))


def masked(ids=IDS, seed=0, epoch=0, tokenizer=TOKENIZER, **shares):
    collator = Masking(tokenizer, seed=seed, rng="example", return_tensors="np", **shares)
    collator.set_epoch(epoch)
    batch = collator(ids)
    return batch["input_ids"], batch["labels"] != -100


@functools.cache
def half_masked():
    return masked(mlm_probability=0.5)[1]


def is_likely(hits, probability):
    return stats.binomtest(int(hits.sum()), hits.size, probability).pvalue > 1e-4


def uncorrelated(first, second):
    return abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / np.sqrt(first.size)


def test_rates():
    inputs, targets = masked()
    assert is_likely(targets, 0.15) and is_likely(inputs[targets] == MASK, 0.8)
    assert is_likely((inputs == IDS)[targets], 0.1 + 0.1 / 95)
    # Per row and per position, the counts spread as binomial ones do.
    for axis, trials in enumerate(IDS.shape):
        counts = targets.sum(axis)
        assert (
            1e-4 < stats.chi2.sf(((counts - 0.15 * trials) ** 2).sum() / (0.15 * 0.85 * trials), len(counts)) < 1 - 1e-4
        )


def test_replacements_are_uniform(pretrained):
    tokenizer = pretrained(ROBERTA)
    inputs, targets = masked(tokenizer=tokenizer, mlm_probability=0.9, mask_replace_prob=0.1, random_replace_prob=0.9)
    counts = np.bincount(inputs[targets], minlength=len(tokenizer))
    assert stats.chisquare(np.delete(counts, tokenizer.all_special_ids)).pvalue > 1e-4


@pytest.mark.parametrize("distance", [1, 2, 3, 4, 8, 16, 32, 64, 128])
def test_positions_are_uncorrelated(distance):
    targets = half_masked()
    assert uncorrelated(targets[:, distance:], targets[:, :-distance])


@pytest.mark.parametrize("change", ["seed", "high seed", "epoch", "first token", "last token", "order"])
def test_neighbours_are_uncorrelated(change):
    other = IDS.copy()
    if change.endswith("token"):
        column = 0 if change == "first token" else -1
        other[:, column] = np.where(other[:, column] == 5, 6, other[:, column] - 1)
    if change == "order":
        other = np.roll(other, 1, axis=1)
    settings = {"seed": {"seed": 1}, "high seed": {"seed": 2**32}, "epoch": {"epoch": 1}}.get(change, {})
    assert uncorrelated(half_masked(), masked(other, mlm_probability=0.5, **settings)[1])

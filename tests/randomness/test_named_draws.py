"""Named draws: frozen vectors, a second implementation from the docs, and their independence."""

import hashlib
import itertools
import json
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import collatekit
from collatekit.rows.ragged import Rows
from tests.collators.kinds import TOKENIZER
from tests.randomness.test_mask_format import hashed
from tests.releases.record import STORED
from tests.support import PAD


def drawn(rows, ask, epoch=0, **options):
    found = []

    class Asking(collatekit.Collator):
        def transform(self, batch, random):
            found.extend(ask(random))
            return {"input_ids": batch["input_ids"]}

    collator = Asking(TOKENIZER, **{"seed": 0, "rng": "example", "return_tensors": "np"} | options)
    collator.set_epoch(epoch)
    collator(rows)
    return found


def words(rows, name, **options):
    both = drawn(rows, lambda random: [random.per_row(name), random.per_token(name)], **options)
    return [(numbers * 2**32).tolist() for numbers in both]


def vectors():
    """What `stored/draws-v1.json` holds. Never write that file again."""
    rows = [{"input_ids": [2, 9, 0, 31, 3], "id": 7}, {"input_ids": [5], "id": "seven"}]
    return {
        "by tokens": words(rows, "drop", seed=2**40 + 5, epoch=3),
        "by id": words(rows, "d\u00e9j\u00e0", id_column="id"),
    }


def test_frozen_vectors():
    assert vectors() == json.loads((STORED / "draws-v1.json").read_text())


def as_specified(key, name, count):
    digest = struct.unpack("<2I", hashlib.blake2s(f"s{name}".encode(), digest_size=8).digest())
    first, second = (hashed(half, *digest) for half in key)
    return [[hashed(second, 2**32 - 1, first)], [hashed(first, position, second) for position in range(count)]]


@given(
    tokens=st.lists(st.integers(0, 99), max_size=30),
    seed=st.integers(0, 2**64 - 1),
    epoch=st.integers(0, 2**32 - 1),
    name=st.text(),
)
def test_the_specification_is_enough_to_write_them_again(tokens, seed, epoch, name):
    lanes = [hashed(lane, seed % 2**32, seed >> 32, epoch, 1) for lane in (1, 2)]
    real = [token for token in tokens if token != PAD]
    key = [sum(hashed(lane, *pair) for pair in enumerate(real)) % 2**32 for lane in lanes]
    assert words([{"input_ids": tokens}], name, seed=seed, epoch=epoch) == as_specified(key, name, len(tokens))


def test_under_a_stream_the_key_is_two_words_from_the_generator():
    key = np.random.default_rng(4).integers(0, 2**32, 2).tolist()
    assert words([[5, 6]], "a", seed=4, rng="stream") == as_specified(key, "a", 2)


@pytest.mark.parametrize("rng", ["stream", "example"])
def test_draws_are_uniform_and_independent_and_their_order_is_free(rng):
    rows = [[5 + number // 9025, 5 + number // 95 % 95, 5 + number % 95] for number in range(40_000)]
    names = ["a", "b", "aa", "drop"]

    def ask(random, names):
        tokens = {name: random.per_token(name).reshape(-1, 3) for name in names}
        return [draws for name in sorted(names) for draws in (random.per_row(name), *tokens[name].T[:2])]

    series = drawn(rows, lambda random: ask(random, names), rng=rng)
    assert np.array_equal(series, drawn(rows, lambda random: ask(random, names[::-1]), rng=rng))
    for first, second in itertools.combinations([*series, np.roll(series[0], 1)], 2):
        counts = np.histogram2d(first, second, 8, [[0, 1]] * 2)[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-5


def test_draws_for_other_rows():
    longer = collatekit.Ragged(np.zeros(5), [5])
    short, long = drawn([[5, 6]], lambda random: [random.per_token("a"), random.per_token("a", longer)])
    assert len(long) == 5 and np.array_equal(long[:2], short)


@given(rows=st.lists(st.lists(st.integers(0, 3), max_size=6), min_size=1, max_size=4), count=st.integers(-1, 7))
def test_the_lowest_are_chosen_and_ties_go_to_the_first(rows, count):
    priorities = np.array([value for row in rows for value in row], np.uint32)
    found = Rows(list(map(len, rows))).smallest(priorities, None, np.array(count))
    ranks = [np.argsort(np.argsort(row, kind="stable")) for row in rows]
    assert found.tolist() == (np.concatenate(ranks) < count).tolist()

"""What users pickled with a release opens whole in every later one. Add files to `stored/`; never replace one."""

import pickle
import sys
from pathlib import Path

import pytest

from tests.collators import kinds
from tests.support import lists

STORED = sorted((Path(__file__).parent.parent / "stored").glob("pickles-*.pickle"))


def test_there_is_something_stored():
    assert STORED


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_collators_go_on_where_they_stopped_and_batches_keep_their_encodings(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.core.collators", kinds)  # where the stored subclass was defined
    stored = pickle.loads(path.read_bytes())
    for collator, rows, next_batch in stored["collators"]:
        assert lists(collator(rows)) == next_batch, collator
    for pickled, columns, word_ids in stored["batches"]:
        batch = pickle.loads(pickled)
        assert (lists(batch), batch.word_ids(), batch.n_sequences) == (columns, word_ids, 2)
    for pickled, items in stored.get("iterables", ()):
        assert lists(list(pickle.loads(pickled))) == items

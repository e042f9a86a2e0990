"""What users pickled with a release opens whole in every later one. Add files to `stored/`; never replace one."""

import pickle
import pkgutil
import sys
from pathlib import Path

import pytest

from tests.collators import kinds
from tests.releases import record_names
from tests.support import lists, run_python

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


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def names(request):
    return pickle.loads((STORED[0].parent / f"names-{request.param}.pickle").read_bytes())


def test_every_public_class_and_function_loads_from_the_module_that_it_had(names):
    assert len(names["references"]) > 50
    for path, pickled in names["references"].items():
        assert pickle.loads(pickled) is pkgutil.resolve_name(path), path


def test_a_moved_module_loads_in_a_process_that_has_not_imported_collatekit():
    code = f"""
        import pickle, sys
        pickled = pickle.load(open({str(STORED[0].parent / "names-0.1.0.pickle")!r}, "rb"))["references"]
        assert "collatekit" not in sys.modules
        print(pickle.loads(pickled["collatekit:DataCollatorMixin"]).__name__)
    """
    assert run_python(code=code).stdout == "DataCollatorMixin\n"


def test_a_subclass_keeps_its_own_attributes_and_our_options(names, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", record_names)  # where the stored subclasses were defined
    assert len(names["subclasses"]) == 4
    for pickled, rows, batch in names["subclasses"]:
        loaded = pickle.loads(pickled)
        for collator in (loaded, pickle.loads(pickle.dumps(loaded))):
            assert lists(collator(rows)) == batch and vars(collator).items() >= record_names.OWN.items()


def test_a_ragged_column_loads():
    stored = pickle.loads((STORED[0].parent / "names-0.2.0.pickle").read_bytes())["ragged"]
    found = [(lists(ragged.values), lists(ragged.lengths), lists(ragged.sum())) for ragged in map(pickle.loads, stored)]
    assert found == [([5, 6, 7], [2, 0, 1], [11, 0, 7])] * 2

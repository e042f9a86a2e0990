"""What users pickled with a release opens whole in every later one. Add files to `stored/`; never replace one."""

import copy
import dataclasses
import io
import pickle
import pkgutil
import sys
from pathlib import Path

import pyarrow
import pytest
import torch

import collatekit
from collatekit import pickles
from tests.collators import kinds
from tests.releases import record, record_names
from tests.support import lists, random_rows, run_python

STORED = sorted((Path(__file__).parent.parent / "stored").glob("pickles-*.pickle"))


def test_there_is_something_stored():
    assert STORED


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_collators_go_on_where_they_stopped_and_batches_keep_their_encodings(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.core.collators", kinds)  # where the stored subclass was defined
    stored = pickle.loads(path.read_bytes())
    for collator, rows, next_batch in stored["collators"]:
        if isinstance(collator, collatekit.DataCollatorForSOP):  # Its mask hid the targets. Now it hides the padding.
            width = len(next_batch["input_ids"][0])
            next_batch["attention_mask"] = [[at < len(row["input_ids"]) for at in range(width)] for row in rows]
        assert lists(collator(rows)) == next_batch, collator
    for pickled, columns, word_ids in stored["batches"]:
        batch = pickle.loads(pickled)
        assert (lists(batch), batch.word_ids(), batch.n_sequences) == (columns, word_ids, 2)
    for pickled, items in stored.get("iterables", ()):
        assert lists(list(pickle.loads(pickled))) == items
    for pickled, batch, loss, given, computed in stored.get("models", ()):
        with collatekit.unpad(model := pickle.loads(pickled)) as handle:
            found = model(**{name: torch.tensor(column) for name, column in batch.items()}).loss.item()
        assert found == pytest.approx(loss, 1e-5)
        assert (handle.tokens_given, handle.tokens_computed) == (2 * given, 2 * computed)
    for pickled, rows in stored.get("reports", ()):
        assert rows and pickle.loads(pickled).rows == rows


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0", "0.4.0"])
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


def test_a_report_keeps_its_figures_and_its_text():
    [(pickled, public, text)] = pickle.loads((record.STORED / "audited-and-unpadded-0.3.0.pickle").read_bytes())[
        "reports"
    ]
    loaded = pickle.loads(pickled)
    for report in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert {name: getattr(report, name) for name in public} == public
        assert str(report).splitlines()[:3] == text.splitlines()[:3] and "<svg" in report._repr_html_()
        assert all(f"{code}: " in str(report) for code in public["rows"]) and public["rows"]


@pytest.mark.parametrize("number", range(3))
def test_an_unpadded_model_stays_unpadded_and_keeps_its_handle(number):
    stored = pickle.loads((record.STORED / "audited-and-unpadded-0.3.0.pickle").read_bytes())["models"][number]
    pickled, batch, expected, shares, given, computed = stored
    batch = {name: torch.tensor(column) for name, column in batch.items()}
    loaded = pickle.loads(pickled)
    assert modules_named_by(loaded) == {"collatekit.pickles"}
    for model in (pickle.loads(pickle.dumps(loaded)), loaded):
        output, handle = model(**batch)[0], collatekit.unpad(model)
        found = output if "labels" in batch else output[batch["attention_mask"] == 1].square().mean()
        tokens = 61 if shares and "labels" in batch else 101
        assert found.item() == pytest.approx(expected, 1e-5)
        assert (handle.tokens_given, handle.tokens_computed) == (given + 150, computed + tokens)
        handle.remove()
        assert not any("forward" in vars(module) or "_call_impl" in vars(module) for module in model.modules())


def modules_named_by(value):
    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    found = set()
    Recording(io.BytesIO(pickle.dumps(value))).load()
    return {module for module in found if module.startswith("collatekit")}


def test_new_pickles_name_only_the_loader_and_no_private_attribute():
    tokenizer, rows = record.tiny_tokenizer(collatekit), random_rows(5)
    columns = pyarrow.Table.from_pylist(rows)
    packed = [collatekit.PackedDataset(data, 64) for data in (rows, columns, {"input_ids": columns["input_ids"]})]
    collators = [
        collatekit.DataCollatorForCausalLM(tokenizer, attention="mask"),
        collatekit.DataCollatorForMaskedDiffusion(tokenizer, seed=1),
        collatekit.DataCollatorForLanguageModeling(tokenizer, seed=1),
        kinds.OwnMasking(tokenizer, seed=1, min_masked=2),
        collatekit.DataCollatorWithFlattening(),
    ]
    for collator in collators:
        collator(rows)
    others = [
        collatekit.TokenBudgetSampler([3, 4], 8),
        collatekit.Ragged([5], [1]),
        collatekit.audit(rows, collators[0]),
    ]
    for value in (tokenizer, *collators, *packed, packed[0][0], *others):
        assert modules_named_by(value) == {"collatekit.pickles"}, type(value)
        state = value.__reduce_ex__(2)[2]
        attributes = {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}
        assert {name for name in attributes if name.startswith("_")} <= {"_generator_pid"}  # It is upstream's.
    assert all(lists(list(pickle.loads(pickle.dumps(one)))) == lists(list(packed[0])) for one in packed)


@dataclasses.dataclass(slots=True)
class WithSlots(collatekit.DataCollatorForMaskedDiffusion):
    owner: object = None


class WithOwnState(collatekit.DataCollatorForMaskedDiffusion):
    def __getstate__(self):
        return self.__dict__.copy()

    def __setstate__(self, state):
        self.__dict__.update(state)


@pytest.mark.parametrize("kind", [WithSlots, WithOwnState])
@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_subclass_keeps_its_stream_and_its_own_attributes_also_in_a_circle(tokenizer, kind, protocol):
    collator, rows = kind(tokenizer, seed=1), random_rows(4)
    collator.owner = [collator]
    collator.set_epoch(2)
    collator(rows)
    loaded, copied = pickle.loads(pickle.dumps(collator, protocol)), copy.copy(collator)
    assert loaded.owner[0] is loaded
    assert lists(collator(rows)) == lists(loaded(rows)) == lists(copied(rows))


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        pickles.load("Ragged", pickles.FORMAT + 1, {})

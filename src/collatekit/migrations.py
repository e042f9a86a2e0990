"""Opens the pickles of releases 0.1.0 to 0.3.0. Nothing else in the source knows their layout.

Those pickles hold private attributes, and name the module of each class and function. Here each old path leads to
today's object or to a stand-in, and the old attributes become the values that `_collatekit_load` takes.

They also build `SharedEpoch`, `Plan`, `Pieces`, `ArrowExamples` and `IndexedExamples` under today's paths. If you
change what one of these is built from, give it a new name, and add a stand-in for the old one.
"""

import importlib.util
import operator
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._mirror.subclassing.options import Given, HasAddedOptions, added_options, is_default
from ._mirror.subclassing.overrides import is_stock_class
from ._mirror.subclassing.side_table import has_hidden
from .collators.span_corruption import DataCollatorForSpanCorruption
from .inspection.report import Report
from .layout.forms import Form, ModelFacts
from .packing.dataset import PackedDataset
from .packing.sampler import TokenBudgetSampler
from .pickles import Values, migrations
from .randomness.epoch import SharedEpoch
from .randomness.source import FollowsEpochs, Source, give_source
from .rows.arrow import ArrowColumn
from .rows.datasets import TableRows
from .rows.ragged import Ragged
from .rows.values import ListColumn
from .unpadding.handle import UnpadHandle


class _Record:
    """Stands in for a class of which only the stored attributes are needed."""

    def __setstate__(self, state: Values | tuple[None, Values]) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)


class _Columns(dict[str, object]):
    """Stands in for a dict that has attributes too."""


class _Form:
    """A form was a `str`, and so it was built from its name."""

    def __new__(cls, name: str) -> Any:
        return Form(name)


class _Facts:
    """The facts were stored in the order of their fields. The last was the text of a warning about a router's loss."""

    def __new__(cls, *values: Any) -> Any:
        fields = """causal start has_cache needs_seq_idx dtype layer_types window widest text_only refusal requested
            one_row longest shifts_labels dense_width"""
        return ModelFacts(**dict(zip(fields.split(), values, strict=False)), router_loss=any(values[15:]))


def _span_generator(collator: DataCollatorForSpanCorruption, attributes: Values) -> None:
    attributes.pop("_generator_pid", None)
    if (generator := attributes.pop("generator", None)) is not None:
        collator.generator = generator


def _restore(make: Callable[..., Any], arguments: tuple[object, ...], parts: dict[type, Any]) -> object:
    """0.2.0 and 0.3.0 made an object through this call, and gave it the parts of its hidden state."""
    owner = make(*arguments)
    if Source in parts:
        give_source(owner)
        epoch, stream = parts[Source]
        _load_source(owner, epoch[0][0] if epoch else None, stream)
    if Given in parts and isinstance(owner, HasAddedOptions):
        owner._collatekit_load({"options": parts[Given]})
    return owner


def _load_source(owner: FollowsEpochs, epoch: int | None, stream: tuple[object, ...] | None) -> None:
    named = stream and dict(zip(("framework", "worker", "state"), stream, strict=True))
    owner._collatekit_source.load({"epoch": epoch, "stream": named})


def _source_of_0_1(collator: FollowsEpochs, attributes: Values) -> None:
    give_source(collator)  # The oldest pickle protocols skip `__new__`.
    if isinstance(attributes.get("_epoch"), SharedEpoch):
        epoch = attributes.pop("_epoch")
        _load_source(collator, epoch.value if epoch.changes else None, attributes.pop("_stream", None))


def _options_of_0_1(collator: HasAddedOptions, attributes: Values) -> None:
    """0.1.0 stored its options as plain attributes. An attribute named like a later option is the subclass's own."""
    defaults = added_options(collator)
    names = (
        {"seed", "rng", "id_column", "min_masked", "padding_free", "pad_values"} & defaults.keys() & attributes.keys()
    )
    is_from_0_1 = names >= ({"rng", "id_column"} if "rng" in defaults else {"pad_values"})
    if is_from_0_1 and not is_stock_class(type(collator)) and not has_hidden(collator, Given):
        changed = {name: attributes[name] for name in sorted(names) if not is_default(attributes[name], defaults[name])}
        collator._collatekit_load({"options": changed})


def _take(attributes: Values, names: str, **since_0_3: object) -> Values:
    """Remove private attributes, and return them under their names without the underscore."""
    taken = {name: attributes.pop(f"_{name}") for name in names.split()}
    return taken | {name: attributes.pop(f"_{name}", default) for name, default in since_0_3.items()}


def _packed_dataset(packed: PackedDataset, attributes: Values) -> None:
    if "_plan" in attributes:
        old = _take(attributes, "examples names token_names lengths")
        old |= _take(attributes, "pieces plan arranged", absent_targets=(), skips_empty=False)
        new = {"examples": old["examples"].saved(), "pieces": old["pieces"]._asdict(), "plan": old["plan"].saved()}
        packed._collatekit_load(old | new)


def _sampler(sampler: TokenBudgetSampler, attributes: Values) -> None:
    if "_progress" in attributes:
        old = _take(
            attributes, "max_tokens seed world_size rank widths offsets settings progress resuming epoch_just_set"
        )
        sampler._collatekit_load(old | vars(old["progress"]))


def _ragged(ragged: Ragged, attributes: Values) -> None:
    if "_values" in attributes:
        stored = vars(attributes.pop("_rows"))
        lengths = stored["lengths" if "lengths" in stored else "sizes"]
        ragged._collatekit_load({"values": attributes.pop("_values"), "lengths": lengths})


def _report(report: Report, attributes: Values) -> None:
    if "_counts" in attributes:
        since_0_3 = {"eval_examples": {}, "ignored": (), "crashed": (), "has_separate_targets": False}
        report._collatekit_load(_take(attributes, "examples notes lengths counts", **since_0_3))
        attributes.update({"eval_rows": {}, "unchecked": {}} | attributes)


class _Dispatcher(_Record):
    """In 0.3.0, this joined the patches of an unpadded model and its handle. They load in any order."""

    handle: UnpadHandle
    _model: Any
    _patches: "list[_Patch]"

    def __setstate__(self, state: Values | tuple[None, Values]) -> None:
        super().__setstate__(state)
        self.convert_once_loaded()

    def convert_once_loaded(self) -> None:
        if "handle" not in vars(self) or not all(map(vars, [self.handle, *self._patches])):
            return
        from .unpadding.callers import CallerPatch
        from .unpadding.dispatch import BodyPatch

        for patch, kind in zip(self._patches, (BodyPatch, CallerPatch), strict=False):
            old = vars(patch)
            patch.__dict__, patch.__class__ = {}, kind  # type: ignore[assignment]
            patch.__setstate__(
                _take(old, "key replaced") | {"module": old["module"], "handle": self.handle, "method": "forward"}
            )
        CallerPatch(self._model, self.handle, "_call_impl")

    call_body = call_head = undo = convert_once_loaded  # The others name these methods.


class _Patch(_Record):
    _handler: Callable[[], object]
    _replicate = staticmethod(operator.methodcaller("replicate"))

    def __setstate__(self, state: Values | tuple[None, Values]) -> None:
        super().__setstate__(state)
        self._handler()


def _handle(handle: UnpadHandle, attributes: Values) -> None:
    if "_undo" in attributes:
        old = _take(attributes, "model_name undo share_prefixes has_collator reasons_to_step_aside warnings")
        # `True` was the default, which shared a prefix also under dropout.
        options = {"share_prefixes": None if old["share_prefixes"] else False, "padding_is_ignored": False}
        handle._collatekit_load(options | {"model": old["model_name"], "plain": old["reasons_to_step_aside"]})
        if old["undo"] is not None:
            old["undo"]()


class _Tuple(tuple[object, ...]):
    """Stands in for a named tuple that is no longer needed."""

    def __new__(cls, *fields: object) -> "_Tuple":
        return super().__new__(cls, fields)


_BARE_ROWS = ("_numpy_collate_batch", "_tf_collate_batch", "_torch_collate_batch")

# For each module inside `collatekit` that a release named: today's module of those names, and the names.
_MOVED = {
    "_mirror.bare_rows": (".data.data_collator", *_BARE_ROWS),
    "_mirror.tokenizer_padding": ("", "pad_without_fast_tokenizer_warning"),
    "columns.batch": ("", "Batch"),
    "columns.errors": (".errors", "MissingColumnError", "UnevenColumnsError"),
    "columns.packed_rows": (".rows.packed_rows", "SeqLengths"),
    "columns.ragged": ("", "Ragged"),
    "data.data_collator.bare_rows": (".data.data_collator", *_BARE_ROWS),
    "data.data_collator.base": ("", "DataCollatorMixin"),
    "data.data_collator.causal": ("", "DataCollatorForCausalLM"),
    "data.data_collator.span_corruption": ("", "DataCollatorForSpanCorruption"),
    "data.data_collator.tokenizer_padding": ("", "pad_without_fast_tokenizer_warning"),
    "display": ("", "show"),
    "integrations.trainer": ("", "EpochCallback"),
    "models.unpadding": ("", "unpad"),
}
_STAND_INS = {
    "_mirror.options:Given": Given,
    "attention.forms:Form": _Form,
    "attention.forms:ModelFacts": _Facts,
    "columns.arrow:ArrowColumn": ArrowColumn,
    "columns.datasets:TableRows": TableRows,
    "columns.ragged:Rows": _Record,
    "columns.segments:Segments": _Record,
    "columns.table:Table": _Columns,
    "columns.values:ListColumn": ListColumn,
    "hidden_state:restore": _restore,
    "models.unpadding.dispatch:Dispatcher": _Dispatcher,
    "models.unpadding.handle:UnpadHandle": UnpadHandle,
    "models.unpadding.patch:Patch": _Patch,
    "models.unpadding.positions:DefaultPositions": _Tuple,
    "models.unpadding.probe:Inputs": _Tuple,
    "models.unpadding.trial:Verdict": _Tuple,
    "packing.sampler:_Progress": _Record,
}


def _module(path: str) -> ModuleType:
    """The module at this path inside `collatekit`. It is made, with its parents, if there is none."""
    name, parent = f"collatekit.{path}", path.rpartition(".")[0]
    if name not in sys.modules:
        if parent:
            _module(parent)
        if importlib.util.find_spec(name) is None:
            sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    return importlib.import_module(name)


def install() -> None:
    """Call this after the package has imported its modules."""
    for old, (new, *names) in _MOVED.items():
        vars(_module(old)).update({name: pkgutil.resolve_name(f"collatekit{new}:{name}") for name in names})
    for path, stand_in in _STAND_INS.items():
        module, name = path.split(":")
        setattr(_module(module), name, stand_in)
    migrations.update({FollowsEpochs: _source_of_0_1, HasAddedOptions: _options_of_0_1, PackedDataset: _packed_dataset})
    migrations.update({TokenBudgetSampler: _sampler, Ragged: _ragged, Report: _report, UnpadHandle: _handle})
    migrations[DataCollatorForSpanCorruption] = _span_generator

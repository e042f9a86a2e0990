"""Telling a collator and a packed dataset the epoch under transformers' `Trainer`."""

import copy
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._mirror.calls import DataCollatorMixin
from ..errors import warn
from ..packing.dataset import PackedDataset
from ..packing.wrappers import SPLIT_BEFORE_PACKING, find_datasets
from ..randomness.source import FollowsEpochs
from .fitting import patch_trainer

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

_MISSING = object()
_KEEPS_ITS_ROWS = (
    "The training data is a Subset of a PackedDataset, as random_split makes it. It keeps the same rows in every "
    f"epoch, since new rows would hold examples from outside it. {SPLIT_BEFORE_PACKING}"
)
_NOTHING_TO_DO = (
    "EpochCallback does nothing here: the collator {!r:.80} has no set_epoch, and the training data has no "
    "PackedDataset. If that is a function around a collator, give Trainer the collator itself."
)


class EpochCallback:
    """A callback for `Trainer` that gives each epoch new masks and new packed rows, also after a resume.

    It takes no arguments. It calls `set_epoch` on the collator, and on each `PackedDataset` in the training data, also
    inside a `ConcatDataset`. Training gets a copy of the collator, which follows changes to the collator's settings.
    Evaluation uses the original, whose epoch does not change, so that evaluation losses can be compared.

    Where the overlay is off, it also lets the columns that our collators read reach them, and has their packing tried
    on the trainer's own model.

    Example:
        >>> import tempfile
        >>> import collatekit
        >>> from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
        >>> packed = collatekit.PackedDataset([tokenizer("One example.")] * 10, max_length=8, plan="mixed")
        >>> collator = collatekit.DataCollatorForCausalLM(tokenizer, model=model)
        >>> args = TrainingArguments(tempfile.mkdtemp(), report_to=[])
        >>> trainer = Trainer(model, args, collator, packed, callbacks=[collatekit.EpochCallback()])
        >>> len(trainer.train_dataset)
        5
    """

    def __init__(self) -> None:
        patch_trainer()  # No event of a callback comes before `Trainer` removes columns.
        self._followers: list[Any] = []  # all that is told the epoch
        self._epoch = 0
        self._streamed = False

    def on_train_begin(
        self,
        args: "TrainingArguments",
        state: "TrainerState",
        control: object,
        train_dataloader: object = None,
        **kwargs: object,
    ) -> None:
        """`Trainer` calls this. It finds the collator, the packed datasets, and the epoch to start or resume with."""
        collator = getattr(*(slot := collator_slot(train_dataloader)), None)
        dataset = getattr(train_dataloader, "dataset", None)
        datasets = find_datasets(dataset, PackedDataset)
        self._followers = [found.dataset for found in datasets if not found.in_subset]
        if any(found.in_subset for found in datasets):
            warn(_KEEPS_ITS_ROWS)
        if hasattr(collator, "set_epoch"):
            _allow_repeated_masks(collator)
            self._followers.append(training_copy := _TrainingCopy(collator))
            setattr(*slot, training_copy)
        elif not datasets and not isinstance(collator, DataCollatorMixin):
            warn(_NOTHING_TO_DO.format(collator))
        self._epoch, self._streamed = _first_epoch(args, state, train_dataloader)

    def on_epoch_begin(
        self, args: "TrainingArguments", state: "TrainerState", control: object, **kwargs: object
    ) -> None:
        """`Trainer` calls this. It sets the epoch."""
        for follower in self._followers:
            follower.set_epoch(self._epoch)
        if self._streamed:  # The checkpoint has to hold the epoch. `Trainer` stores a callback's state in this form.
            state.stateful_callbacks[EpochCallback.__name__] = {"args": {}, "attributes": {}, "epoch": self._epoch}
        self._epoch += 1

    def on_prediction_step(
        self,
        args: "TrainingArguments",
        state: "TrainerState",
        control: object,
        eval_dataloader: object = None,
        **_: object,
    ) -> None:
        """`Trainer` calls this. Evaluation repeats its masks on purpose, so the collator must not warn about that."""
        _allow_repeated_masks(getattr(*collator_slot(eval_dataloader), None))

    def __getattr__(self, name: str) -> Callable[..., None]:
        # All other events do nothing. Inheriting them from `TrainerCallback` would mean importing transformers.
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")


class _TrainingCopy:
    """Stands for a copy of the collator. Before each batch, the copy takes over what was assigned to the original.

    Training cannot use the original: evaluation has no event at its start, and its first batch is made before any.
    """

    _original: object
    _copy: Any
    _seen: dict[str, object]

    def __init__(self, original: object) -> None:
        vars(self).update(_original=original, _copy=copy.copy(original), _seen=dict(getattr(original, "__dict__", {})))

    def _updated(self) -> Any:
        for name, value in getattr(self._original, "__dict__", {}).items():
            if value is not self._seen.get(name, _MISSING) and name not in ("generator", "_generator_pid"):
                self._seen[name] = value
                setattr(self._copy, name, value)
        return self._copy

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._updated()(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._updated(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._copy, name, value)

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ([self._updated()], 0)  # A spawned worker needs only the copy.


def collator_slot(loader: object) -> tuple[object, str]:
    """The object and attribute that hold the live collator, inside accelerate's and Trainer's wrappers."""
    from transformers.trainer_utils import RemoveColumnsCollator

    loader = getattr(loader, "base_dataloader", loader)
    collate = getattr(loader, "collate_fn", None)
    return (collate, "data_collator") if isinstance(collate, RemoveColumnsCollator) else (loader, "collate_fn")


def _allow_repeated_masks(collator: object) -> None:
    if isinstance(collator, FollowsEpochs):
        collator._collatekit_source.epoch.accept_repeats()


def _first_epoch(args: "TrainingArguments", state: "TrainerState", loader: Any) -> tuple[int, bool]:
    """The epoch that training starts or resumes in, and whether the data is streamed."""
    try:
        return state.global_step // _updates_per_epoch(args, len(loader)), False
    except TypeError:  # Streamed data has no length, and `Trainer` counts its passes from 0 again after a resume.
        stored = state.stateful_callbacks.get(EpochCallback.__name__, {})
        return int(stored.get("epoch", state.epoch or 0)) if state.global_step else 0, True


def _updates_per_epoch(args: "TrainingArguments", batches: int) -> int:
    """The optimizer steps in an epoch, as `Trainer` counts them when it resumes. Before 4.52 it rounded down."""
    import transformers
    from packaging.version import Version

    rounded = math.floor if Version(transformers.__version__).release < (4, 52) else math.ceil
    return max(rounded(batches / args.gradient_accumulation_steps), 1)

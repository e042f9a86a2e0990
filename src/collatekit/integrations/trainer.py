"""Telling a collator and a packed dataset the epoch under transformers' `Trainer`."""

import copy
import math
import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ..hidden_state import hidden
from ..packing.dataset import PackedDataset
from ..randomness.source import FollowsEpochs, Source

_MISSING = object()


class EpochCallback:
    """Pass `callbacks=[EpochCallback()]` to `Trainer` for fresh masks and packed rows in each epoch, also on resuming.

    Training gets a copy of the collator, which follows changes to its settings. The original stays at its epoch, and
    serves evaluation.
    """

    def __init__(self) -> None:
        self._followers: list[Any] = []
        self._epoch = 0
        self._streamed = False

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **kwargs: Any) -> None:
        holder, name = collator_slot(train_dataloader)
        original = getattr(holder, name, None)
        dataset = getattr(train_dataloader, "dataset", None)
        self._followers = [dataset] if isinstance(dataset, PackedDataset) else []
        if hasattr(original, "set_epoch"):
            _expect_evaluation(original)
            # Evaluation has no event at its start and is collated a batch ahead, so one collator cannot serve both.
            self._followers.append(_TrainingCopy(original))
            setattr(holder, name, self._followers[-1])
        elif not self._followers and not type(original).__module__.startswith("collatekit."):
            message = f"EpochCallback does nothing: {original!r:.80} has no set_epoch. Pass the collator itself."
            warnings.warn(message, stacklevel=2)
        try:
            self._epoch, self._streamed = state.global_step // _updates_per_epoch(args, len(train_dataloader)), False
        except TypeError:  # streamed data has no length, and `Trainer` counts its passes anew after a resume
            self._epoch, self._streamed = _stored_pass(state), True

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for follower in self._followers:
            follower.set_epoch(self._epoch)
        if self._streamed:  # in the form that `Trainer` stores callbacks in
            state.stateful_callbacks[EpochCallback.__name__] = {"args": {}, "attributes": {}, "epoch": self._epoch}
        self._epoch += 1

    def on_prediction_step(self, args: Any, state: Any, control: Any, eval_dataloader: Any = None, **_: Any) -> None:
        _expect_evaluation(getattr(*collator_slot(eval_dataloader), None))

    def __getattr__(self, name: str) -> Callable[..., None]:
        # Subclassing `TrainerCallback` for its empty events would make `import collatekit` import transformers.
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")


class _TrainingCopy:
    """Stands for a copy of the collator. Before each batch, the copy takes over what was assigned to the original."""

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

    def __getattr__(self, name: str) -> Any:
        return getattr(self._updated(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._copy, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._updated()], 0)  # a spawned worker needs the copy alone


def collator_slot(loader: object) -> tuple[object, str]:
    """The object and attribute that hold the live collator, inside accelerate's and Trainer's wrappers."""
    loader = getattr(loader, "base_dataloader", loader)
    collate = getattr(loader, "collate_fn", None)
    return (collate, "data_collator") if type(collate).__name__ == "RemoveColumnsCollator" else (loader, "collate_fn")


def _expect_evaluation(collator: object) -> None:
    if isinstance(collator, FollowsEpochs):
        hidden(collator, Source).epoch.accept_repeats()


def _updates_per_epoch(args: Any, batches: int) -> int:
    """As `Trainer` counts them when it resumes. Before 4.52 it rounded down."""
    release = tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))
    rounded = math.floor if release < (4, 52) else math.ceil
    return max(rounded(batches / args.gradient_accumulation_steps), 1)


def _stored_pass(state: Any) -> int:
    """The pass that the checkpoint was saved in."""
    stored = state.stateful_callbacks.get(EpochCallback.__name__, {})
    return int(stored.get("epoch", state.epoch or 0)) if state.global_step else 0

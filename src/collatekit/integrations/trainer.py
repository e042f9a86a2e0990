"""Telling a collator the epoch under transformers' `Trainer`."""

import copy
import math
import warnings
from typing import Any

from .._mirror.seeded import SeededCollator


class EpochCallback:
    """Pass `callbacks=[EpochCallback()]` to `Trainer` for fresh masks in each epoch, also after a resume.

    Training gets a copy of the collator. The original stays at its epoch, and serves evaluation.
    """

    def __init__(self) -> None:
        self._collator: Any = None
        self._epoch = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **kwargs: Any) -> None:
        holder, name = _collator_slot(train_dataloader)
        original = getattr(holder, name, None)
        self._collator = None
        if not hasattr(original, "set_epoch"):
            if not type(original).__module__.startswith("collatekit."):
                message = f"EpochCallback does nothing: {original!r:.80} has no set_epoch. Pass the collator itself."
                warnings.warn(message, stacklevel=2)
            return
        _expect_evaluation(original)
        # Evaluation has no event at its start and is collated a batch ahead, so one collator cannot serve both.
        self._collator = copy.copy(original)
        setattr(holder, name, self._collator)
        self._epoch = state.global_step // _updates_per_epoch(args, state, train_dataloader)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._collator is not None:
            self._collator.set_epoch(self._epoch)
            self._epoch += 1

    def on_prediction_step(self, args: Any, state: Any, control: Any, eval_dataloader: Any = None, **_: Any) -> None:
        _expect_evaluation(getattr(*_collator_slot(eval_dataloader), None))

    def __getattr__(self, name: str) -> Any:
        # Subclassing `TrainerCallback` for its empty events would make `import collatekit` import transformers.
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")


def _collator_slot(loader: Any) -> tuple[Any, str]:
    """The object and attribute that hold the live collator, inside accelerate's and Trainer's wrappers."""
    loader = getattr(loader, "base_dataloader", loader)
    collate = getattr(loader, "collate_fn", None)
    return (collate, "data_collator") if type(collate).__name__ == "RemoveColumnsCollator" else (loader, "collate_fn")


def _expect_evaluation(collator: Any) -> None:
    if isinstance(collator, SeededCollator):
        collator._epoch.accept_repeats()


def _updates_per_epoch(args: Any, state: Any, loader: Any) -> int:
    """As `Trainer` counts them when it resumes."""
    try:
        return max(math.ceil(len(loader) / args.gradient_accumulation_steps), 1)
    except TypeError:  # streamed data has no length, and a resumed run skips into its first pass
        return int(state.max_steps) + 1

"""A copy of a `Trainer`, which builds its own loaders and computes its own loss while the original stays as it is."""

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..backends import Tensor
from ..models import runner_for
from ..rows.conventions import IGNORED_LABEL
from ..trainer.callback import collator_slot
from ..trainer.fitting import autocast_dtype, fit_to_trainer, patch_trainer
from .copies import copied_state, deep_copy, package_of, with_own_state
from .feed import Feed, format_of

_PLAIN_LOADERS = ("torch", "torchdata", "accelerate")
_PLAIN_SAMPLERS = ("RandomSampler", "SeedableRandomSampler", "SequentialSampler")
# The audit runs in one process, so it neither shards its loaders nor waits for other ranks.
_PASSING_THROUGH = ("prepare", "prepare_data_loader", "gather", "gather_for_metrics", "reduce", "pad_across_processes")


class TrainerCopy:
    def __init__(self, trainer: Any) -> None:
        if trainer.train_dataset is None and package_of(type(trainer).get_train_dataloader) in ("transformers", "trl"):
            raise ValueError("The trainer has no train_dataset. Call audit(dataset, trainer.data_collator) instead.")
        self._original, self.model, self.args = trainer, trainer.model, trainer.args
        patch_trainer()
        self.autocast_dtype = autocast_dtype(trainer)
        self._twin = twin = copy.copy(trainer)
        for name, value in vars(trainer).items():
            if getattr(value, "__self__", None) is trainer:
                vars(twin)[name] = value.__func__.__get__(twin)
            elif not name.endswith("dataset"):
                is_own_helper = package_of(type(value)) == package_of(type(trainer)) and not callable(value)
                vars(twin)[name] = with_own_state(value) if is_own_helper else copied_state(value)
        twin.state, twin.control = copy.deepcopy((trainer.state, trainer.control))
        twin.state.epoch, twin.state.max_steps = twin.state.epoch or 0.0, twin.state.max_steps or 1  # as in `train`
        twin.is_in_train = True  # Its loaders then leave the fitting of the collator to `_fit_collator`.
        twin.log = lambda *args, **kwargs: None
        twin.accelerator = copy.copy(trainer.accelerator)
        vars(twin.accelerator).update(dict.fromkeys(_PASSING_THROUGH, lambda value, *args, **kwargs: value))
        vars(twin).pop("_eval_dataloaders", None)
        vars(twin).setdefault("current_gradient_accumulation_steps", self.args.gradient_accumulation_steps)

        self.processor = getattr(trainer, "processing_class", None) or vars(trainer).get("tokenizer")
        self.has_own_loss = self._overrides("compute_loss") or getattr(trainer, "compute_loss_func", None) is not None

    @property
    def prepares_batches(self) -> bool:
        """Whether it may make the model's inputs from raw rows by itself, after the loader."""
        return package_of(self._original._prepare_inputs.__func__) != "transformers"

    def _overrides(self, method: str) -> bool:
        return package_of(getattr(getattr(self._original, method), "__func__", None)) not in ("transformers", "trl")

    def may_need_training(self, error: str) -> bool:
        """Whether a loss may have failed only because no training is under way, with its optimizer and gradients."""
        is_missing_state = re.search(r"^AttributeError|NoneType|requires?[ _]grad", error) is not None
        return self._overrides("training_step") or (self.has_own_loss and is_missing_state)

    @property
    def aligns_special_tokens(self) -> bool:
        """Whether `train` will write the tokenizer's pad and EOS ids into the model's configs."""
        base = [kind for kind in type(self._original).__mro__ if package_of(kind) == "transformers"][-1]
        called = inspect.unwrap(vars(base)["train"]).__code__.co_names  # Releases before 4.56 do not do it.
        return self.processor is not None and any("align_special_tokens" in name for name in called)

    def loss(self, batch: Mapping[str, Any], is_training: bool) -> Tensor:
        """The loss of a training step. The caller has borrowed the model, and this borrows any other, as a teacher."""
        twin, was_training = self._twin, self.model.training
        with contextlib.ExitStack() as stack:
            for runner in filter(None, (runner_for(one) for one in vars(twin).values() if one is not self.model)):
                if runner.model is not self.model:
                    stack.enter_context(runner.borrowed())
            self.model.training = is_training  # A loss may ask. The layers stay without dropout.
            stack.callback(setattr, self.model, "training", was_training)
            inputs, counted = twin._prepare_inputs(dict(batch)), {}
            if hasattr(twin, "get_batch_samples"):
                counted["num_items_in_batch"] = self._count_targets(inputs)
            with twin.compute_loss_context_manager():
                return twin.compute_loss(self.model, inputs, **counted)

    def _count_targets(self, inputs: Mapping[str, Any]) -> object:
        count = getattr(self._twin, "_get_num_items_in_batch", None)
        if count is not None:
            return count([inputs], self.args.device)
        return (inputs["labels"] != IGNORED_LABEL).sum() if "labels" in inputs else None

    def feeds(self, tokenizer: object, batch_size: int | None, in_order: bool) -> Iterator[Feed]:
        """The training set, and then each evaluation set. With `in_order`, plain shuffling is left out."""
        twin, sets = self._twin, self._original.eval_dataset
        feed = self._feed(twin.get_train_dataloader, None, tokenizer, batch_size, in_order)
        if self.args.max_steps > 0:
            batches = self.args.max_steps * self.args.gradient_accumulation_steps * self.args.world_size
            feed.most_rows = batches * feed.batch_size
        yield feed
        if isinstance(sets, dict):
            for name in sets:
                yield self._feed(lambda name=name: twin.get_eval_dataloader(name), name, tokenizer, None, in_order)
        elif sets is not None:
            yield self._feed(twin.get_eval_dataloader, "eval", tokenizer, None, in_order)

    def _feed(
        self, make_loader: Callable[..., Any], name: str | None, tokenizer: object, size: int | None, in_order: bool
    ) -> Feed:
        twin, shared = self._twin, (tokenizer, self.processor, self.model, self._original, self._twin)
        twin.data_collator = deep_copy(self._original.data_collator, shared)
        with self._noting_removed_columns() as originals:
            given = make_loader()
        loader = getattr(given, "base_dataloader", given)
        is_plain = package_of(type(given).__iter__) in _PLAIN_LOADERS
        if not is_plain or getattr(loader, "batch_sampler", None) is None:
            return Feed.of_batches(given, name)

        holder, slot = collator_slot(loader)
        collator, dataset, sampler = getattr(holder, slot), loader.dataset, loader.batch_sampler
        kept = None if holder is loader else loader.collate_fn.signature_columns
        # A transform sees only the columns that are left, so those that were removed cannot be put back.
        if id(dataset) in originals and format_of(dataset) != "custom":
            dataset, kept = originals[id(dataset)], set(dataset.column_names)
        usual_size = size or getattr(sampler, "batch_size", None) or self.args.train_batch_size
        feed = Feed(dataset, deep_copy(collator, shared), usual_size, shared, name, kept)
        if feed.collator is not collator:
            feed.packing_problem = self._fit_collator(feed)
        only_shuffles = type(getattr(sampler, "sampler", None)).__name__ in _PLAIN_SAMPLERS
        if size is None and feed.count(None) is not None and not (in_order and only_shuffles):
            feed.batch_sampler = deep_copy(sampler, (*shared, dataset, loader.dataset))
            if feed.batch_sampler is not sampler and getattr(sampler, "drop_last", False):
                vars(feed.batch_sampler)["drop_last"] = False  # Other epochs train on those rows.
        return feed

    def _fit_collator(self, feed: Feed) -> str | None:
        """Give the feed's collator the form that training will use. Return why its packing cannot be right, if so."""
        try:
            fit_to_trainer(feed.collator, self._twin, feed.dataset)
        except ValueError as error:
            return str(error)
        return None

    @contextlib.contextmanager
    def _noting_removed_columns(self) -> Iterator[dict[int, Any]]:
        """Collect the datasets that `Trainer` removes columns from, by the `id` of what is left."""
        originals, remove = {}, self._twin._remove_unused_columns

        def remove_and_note(dataset: Any, *args: object, **kwargs: object) -> Any:
            left = remove(dataset, *args, **kwargs)
            originals[id(left)] = dataset
            return left

        self._twin._remove_unused_columns = remove_and_note
        try:
            yield originals
        finally:
            self._twin._remove_unused_columns = remove

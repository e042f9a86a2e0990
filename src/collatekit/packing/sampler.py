"""Batches of examples of similar length, for models that cannot be packed."""

import reprlib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..backends import Array
from ..columns.errors import check_count
from ..randomness.epoch import check_epoch
from .arguments import check_seed, read_lengths
from .batch_sizes import batch_offsets
from .histogram import histogram_of, narrowed
from .shuffle import epoch_permutations, longest_first, shuffled_range


@dataclass
class _Progress:
    """Each pass has its own, so that one that was abandoned cannot move the next."""

    epoch: int
    batches: int = 0


class TokenBudgetSampler:
    """A `batch_sampler` whose batches, once padded, have at most `max_tokens` cells.

    In each epoch every example goes to exactly one rank, and all ranks get `len(sampler)` batches. It shards by itself,
    so keep accelerate from sharding its loader again: docs/token-budget.md shows how.

    Args:
        lengths: The number of tokens in each example: a list, an array, a tensor or a column of a dataset.
        max_tokens: The most that a batch's examples times its padded width may come to, on one rank.
        seed: Decides the batches and their order, with the epoch. Give all ranks the same.
        rank: Which share of the batches this process gets, from 0.
        world_size: The number of ranks.
        pad_to_multiple_of: What the collator rounds a batch's width up to.
    """

    def __init__(
        self,
        lengths: object,
        max_tokens: int,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        self._max_tokens = check_count("max_tokens", max_tokens)
        self._seed = check_seed(seed)
        self._world_size = check_count("world_size", world_size)
        self._rank = check_count("rank", rank, least=0)
        if self._rank >= self._world_size:
            raise ValueError(
                f"rank={rank} is not below world_size={world_size}. Count ranks from 0, and pass their number too."
            )
        multiple = 1 if pad_to_multiple_of is None else check_count("pad_to_multiple_of", pad_to_multiple_of)
        self._widths = _padded_widths(read_lengths(lengths), self._max_tokens, multiple)
        self._offsets = batch_offsets(histogram_of(self._widths), self._max_tokens, self._world_size)
        # What the batches depend on. Not the rank, so that one rank's state serves all.
        self._settings = {
            "seed": self._seed,
            "max_tokens": self._max_tokens,
            "world_size": self._world_size,
            "pad_to_multiple_of": multiple,
            "lengths_checksum": zlib.crc32(self._widths.astype("<u4").tobytes()),
        }
        self._progress = _Progress(epoch=0)
        # Both hold until a batch is asked for, because loaders make iterators that they never use.
        self._resuming = self._epoch_just_set = False

    def __len__(self) -> int:
        return (len(self._offsets) - 1) // self._world_size

    def __iter__(self) -> Iterator[list[int]]:
        if not self._resuming:
            self._progress = _Progress(self._progress.epoch)
        return self._batches(self._progress)

    def _batches(self, progress: _Progress) -> Iterator[list[int]]:
        self._resuming = self._epoch_just_set = False
        of_examples, of_batches = epoch_permutations(self._seed, progress.epoch)
        examples = longest_first(self._widths, of_examples)
        own = shuffled_range(len(self._offsets) - 1, of_batches)[self._rank :: self._world_size]
        for batch in own[progress.batches :].tolist():
            progress.batches += 1
            yield examples[self._offsets[batch] : self._offsets[batch + 1]].tolist()

    def set_epoch(self, epoch: int) -> None:
        """Choose the batches of the next pass. A loaded state keeps its place if it is of this epoch."""
        epoch = check_epoch(epoch)
        if not (self._resuming and epoch == self._progress.epoch):
            self._progress = _Progress(epoch)
        self._epoch_just_set = True

    def state_dict(self) -> dict[str, int]:
        """The epoch, the number of its batches that were handed out, and the settings that they depend on."""
        return {"epoch": self._progress.epoch, "batches": self._progress.batches, **self._settings}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Have the next pass go on where the state was taken, unless a later epoch has just been set."""
        stored = self._read_state(state_dict)
        # StatefulDataLoader loads only once its pass begins, which is after the training loop has set the epoch.
        if self._epoch_just_set and self._progress.epoch > stored.epoch:
            stored = _Progress(self._progress.epoch)
        self._progress, self._resuming = stored, True

    def _read_state(self, state: Mapping[str, int]) -> _Progress:
        if not isinstance(state, Mapping) or not state.keys() >= self.state_dict().keys():
            raise ValueError(
                f"{reprlib.repr(state)} is no state of a TokenBudgetSampler. Pass what its state_dict() returned."
            )
        for name, value in self._settings.items():
            if state[name] != value:
                raise ValueError(
                    f"The state has {name}={state[name]} and this sampler {value}, so their batches differ. Build the "
                    "sampler as before, or leave the state out and begin the next epoch with set_epoch."
                )
        batches = check_count("batches", state["batches"], least=0)
        if batches > len(self):
            raise ValueError(f"batches={batches} is past the epoch's end. Pass a number from 0 to {len(self)}.")
        return _Progress(check_epoch(state["epoch"]), batches)


def _padded_widths(lengths: Array, max_tokens: int, multiple: int) -> Array:
    """An empty example counts as one token, so that no batch is without a limit."""
    if multiple > max_tokens:
        raise ValueError(
            f"pad_to_multiple_of={multiple} is over max_tokens={max_tokens}, so nothing fits. Raise max_tokens."
        )
    lengths = np.maximum(narrowed(lengths), 1, dtype=np.int64)
    widths = -(-lengths // multiple) * multiple
    too_long = np.flatnonzero(widths > max_tokens)
    if len(too_long):
        first = too_long[0]
        padded = f", or {widths[first]} once padded" if widths[first] > lengths[first] else ""
        raise ValueError(
            f"max_tokens={max_tokens} is too small for {len(too_long):,} of the {len(lengths):,} examples. The first "
            f"is example {first}, of {lengths[first]} tokens{padded}. Pass max_tokens={widths.max()} or more, or "
            "truncate or leave out such examples."
        )
    return narrowed(widths)

"""Batches of examples of similar length, for models that cannot be packed."""

import reprlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..backends import Array
from ..errors import check_count
from ..guesses import accelerate_divides_batches, counter_of_used_batches
from ..pickles import PickledAsData, Values
from ..randomness.epoch import check_epoch
from .arguments import check_seed, read_lengths
from .histogram import Histogram, histogram_of, narrowed
from .shuffle import epoch_permutations, longest_first

# A pickle holds these attributes as they are.
_PLAIN = ("max_tokens", "seed", "world_size", "rank", "widths", "offsets", "settings", "resuming", "epoch_just_set")


@dataclass
class _Pass:
    """How far a pass has come. Each pass has its own, so that an abandoned pass cannot move the next one."""

    epoch: int
    batches: int = 0  # those that the sampler has given out
    count_used: Callable[[], int] | None = None  # for a loader that asks for batches ahead of training

    def saved(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batches": self.batches if self.count_used is None else self.count_used()}


class TokenBudgetSampler(PickledAsData):
    """A `batch_sampler` that puts examples of similar length together, so that little is padded.

    Use it for models that cannot be packed. A padded batch has at most `max_tokens` tokens. In each epoch, every
    example goes to exactly one rank, and all ranks get `len(sampler)` batches. The sampler divides the batches among
    the ranks by itself, so do not pass its loader to `accelerator.prepare`. See docs/reference/token-budget.md.

    Args:
        lengths: The number of tokens in each example: a list, an array, a tensor or a column of a dataset.
        max_tokens: The limit for the examples of a batch times its padded width, on one rank.
        seed: Decides the batches and their order, together with the epoch. Give all ranks the same seed.
        rank: The number of this process, from 0.
        world_size: The number of ranks.
        pad_to_multiple_of: The collator's argument of the same name, so that the limit holds after its rounding.

    Example:
        >>> from collatekit import TokenBudgetSampler
        >>> sampler = TokenBudgetSampler([60, 8, 30, 7, 58, 31], max_tokens=128)
        >>> sorted(sampler)
        [[0, 4], [5, 2, 1, 3]]
    """

    _collatekit_private = (*(f"_{name}" for name in _PLAIN), "_progress")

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
                f"rank={rank} is not below world_size={world_size}. Ranks count from 0, and world_size is the number "
                "of ranks."
            )
        multiple = 1 if pad_to_multiple_of is None else check_count("pad_to_multiple_of", pad_to_multiple_of)
        self._widths = _padded_widths(read_lengths(lengths), self._max_tokens, multiple)
        self._offsets = _batch_offsets(histogram_of(self._widths), self._max_tokens, self._world_size)
        # The batches depend on these. The rank is left out, so that one rank's state serves all ranks.
        self._settings = {
            "seed": self._seed,
            "max_tokens": self._max_tokens,
            "world_size": self._world_size,
            "pad_to_multiple_of": multiple,
            "lengths_checksum": zlib.crc32(self._widths.astype("<u4").tobytes()),
        }
        self._progress = _Pass(epoch=0)
        # Both flags stay set until a batch is asked for, because loaders make iterators that they never use.
        self._resuming = self._epoch_just_set = False

    def _collatekit_save(self) -> Values:
        return self._progress.saved() | {name: getattr(self, f"_{name}") for name in _PLAIN}

    def _collatekit_load(self, values: Values) -> None:
        vars(self).update({f"_{name}": values[name] for name in _PLAIN})
        self._progress = _Pass(values["epoch"], values["batches"])

    def __len__(self) -> int:
        return (len(self._offsets) - 1) // self._world_size

    def __iter__(self) -> Iterator[list[int]]:
        if self._world_size > 1 and accelerate_divides_batches():
            raise ValueError(
                "accelerate divides this rank's batches among the ranks again, so most examples are never trained. "
                "Do not pass the loader to accelerator.prepare. Use prepare_data_loader(loader, device, "
                "num_processes=1, process_index=0, put_on_device=True) from accelerate.data_loader."
            )
        if not self._resuming:
            self._progress = _Pass(self._progress.epoch)
        return self._batches(self._progress)

    def _batches(self, progress: _Pass) -> Iterator[list[int]]:
        self._resuming = self._epoch_just_set = False
        of_examples, of_batches = epoch_permutations(self._seed, progress.epoch)
        examples = longest_first(self._widths, of_examples)
        shuffled = of_batches.apply(np.arange(len(self._offsets) - 1, dtype=np.uint32)).argsort()
        own = shuffled[self._rank :: self._world_size]
        progress.count_used = counter_of_used_batches(progress.batches) or progress.count_used
        for batch in own[progress.batches :].tolist():
            progress.batches += 1
            yield examples[self._offsets[batch] : self._offsets[batch + 1]].tolist()

    def set_epoch(self, epoch: int) -> None:
        """Choose the batches of the next pass. Call it before each epoch, or every pass is the same.

        If a state of this epoch was loaded, the pass still goes on where that state was saved.

        Args:
            epoch: The number of the epoch, from 0.

        Example:
            >>> from collatekit import TokenBudgetSampler
            >>> sampler = TokenBudgetSampler([5, 5, 5, 5], max_tokens=10)
            >>> for epoch in range(2):
            ...     sampler.set_epoch(epoch)
            ...     print(list(sampler))
            [[2, 1], [0, 3]]
            [[0, 1], [2, 3]]
        """
        epoch = check_epoch(epoch)
        if not (self._resuming and epoch == self._progress.epoch):
            self._progress = _Pass(epoch)
        self._epoch_just_set = True

    def state_dict(self) -> dict[str, int]:
        """Return what `load_state_dict` needs to resume: the epoch, the batches used so far, and the settings.

        Example:
            >>> from collatekit import TokenBudgetSampler
            >>> sampler = TokenBudgetSampler([5, 5, 5, 5], max_tokens=10)
            >>> first_batch = next(iter(sampler))
            >>> state = sampler.state_dict()
            >>> state["epoch"], state["batches"]
            (0, 1)
        """
        return self._progress.saved() | self._settings

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Make the next pass go on where the state was saved, unless `set_epoch` has just chosen a later epoch.

        Args:
            state_dict: What `state_dict()` returned, on any rank, for a sampler with the same arguments.

        Example:
            >>> from collatekit import TokenBudgetSampler
            >>> stopped, resumed = (TokenBudgetSampler([5, 5, 5, 5], max_tokens=10) for _ in range(2))
            >>> first_batch = next(iter(stopped))
            >>> resumed.load_state_dict(stopped.state_dict())
            >>> len(list(resumed)), len(resumed)
            (1, 2)
        """
        stored = self._read_state(state_dict)
        # StatefulDataLoader loads the state when its pass begins, which is after the training loop has set the epoch.
        if self._epoch_just_set and self._progress.epoch > stored.epoch:
            stored = _Pass(self._progress.epoch)
        self._progress, self._resuming = stored, True

    def _read_state(self, state: Mapping[str, int]) -> _Pass:
        if not isinstance(state, Mapping) or not state.keys() >= self.state_dict().keys():
            raise ValueError(
                f"{reprlib.repr(state)} is not the state of a TokenBudgetSampler. Pass what its state_dict() returned."
            )
        for name, value in self._settings.items():
            if state[name] != value:
                raise ValueError(
                    f"The state has {name}={state[name]}, but this sampler has {value}, so their batches differ. Build "
                    "the sampler with the same lengths and arguments as before. Or do not load the state, and start "
                    "the next epoch with set_epoch."
                )
        batches = check_count("batches", state["batches"], least=0)
        if batches > len(self):
            raise ValueError(f"batches={batches} is past the end of the epoch. Pass a number from 0 to {len(self)}.")
        return _Pass(check_epoch(state["epoch"]), batches)


def _padded_widths(lengths: Array, max_tokens: int, multiple: int) -> Array:
    """The width that each example is padded to. An empty one counts as 1, or a batch could hold any number of them."""
    if multiple > max_tokens:
        raise ValueError(
            f"pad_to_multiple_of={multiple} is more than max_tokens={max_tokens}, so no example fits. Raise max_tokens."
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


def _batch_offsets(widths: Histogram, max_tokens: int, world_size: int) -> Array:
    """Where to cut the examples, widest first, into batches: the start of each batch, and the end of the last.

    The number of batches is a multiple of `world_size`.
    """
    starts: list[int] = []
    start = examples = 0
    for width, count in widths.items():
        examples += count
        size = max_tokens // width
        opened = range(start, examples, size)
        starts += opened
        start += len(opened) * size
    missing = -len(starts) % world_size
    if len(starts) + missing > examples:
        raise _too_few_examples(examples, len(starts), max_tokens, world_size)
    offsets = np.array([*starts, examples], np.int64)
    for _ in range(missing):  # The batch with the most examples is cut in two.
        largest = np.diff(offsets).argmax()
        offsets = np.insert(offsets, largest + 1, (offsets[largest] + offsets[largest + 1]) // 2)
    return offsets


def _too_few_examples(examples: int, batches: int, max_tokens: int, world_size: int) -> ValueError:
    if examples < world_size:
        return ValueError(
            f"world_size={world_size} is more than the number of examples, {examples}, so a rank would get no batch. "
            "Use fewer ranks or more examples."
        )
    return ValueError(
        f"With max_tokens={max_tokens}, the {examples:,} examples need {batches:,} batches, and {world_size} ranks "
        f"cannot share those equally. Raise max_tokens, or leave out {examples % world_size} of the examples."
    )

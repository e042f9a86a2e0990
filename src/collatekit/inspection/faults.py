"""What a check can answer: its faulty rows with an excerpt, or why it cannot tell."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..backends import Array
from ..models.facts import is_instance
from ..rows.conventions import IGNORED_LABEL
from ..rows.ragged import Ragged
from ..tokenizer_protocol import Tokenizer
from .show import marked_text

NO_ROW = -1  # stands for rows that are no longer in the dataset
FEWEST_ROWS = 8  # Fewer rows may be alike by chance, or to try something out.
_AROUND = 16  # tokens on each side of the one at fault


class CannotCheck(Exception):
    """A check lacks something. The message says what would let it run. Any other error in a check is our fault."""


class Crash(CannotCheck):
    """The user's model, loss, collator or tokenizer raised an error. The message has its type and its text."""


def described(error: Exception) -> str:
    """A lack of memory is a crash, since it is not the fault of the rows."""
    text = f"{type(error).__name__}: {error!s:.600}".rstrip(":. ")
    # On a CPU, torch raises a plain `RuntimeError`, so only its text tells.
    if "can't allocate" in text or isinstance(error, MemoryError) or is_instance(error, "torch", "OutOfMemoryError"):
        raise Crash(text) from error
    return text


@contextlib.contextmanager
def running_users_code() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise error if isinstance(error, CannotCheck) else Crash(described(error)) from error.__cause__


class Text(NamedTuple):
    """The tokens that a model reads, or those that its decoder writes."""

    ids: Ragged
    labels: Array  # for each token, what it is trained to be, or -100
    owners: Array  # for each example, the place of its row
    has_classes: bool = False

    def at(self, tokens: Array | Sequence[int], cause: str = "", fix: str = "") -> "Fault":
        """A fault in these tokens. They are given by their indices, or by a mark for each token."""
        tokens = np.flatnonzero(tokens) if np.asarray(tokens).dtype == bool else np.asarray(tokens, np.int64)
        examples, firsts = np.unique(self.ids.rows.ends.searchsorted(tokens, "right"), return_index=True)
        return Fault(self.owners[examples], cause, fix, self, tokens[firsts])

    def at_ends(self, examples: Array | Sequence[int], cause: str = "", fix: str = "") -> "Fault":
        return self.at((self.ids.rows.ends - 1)[examples][self.ids.lengths[examples] > 0], cause, fix)

    def example(self, index: int) -> Array:
        return self.ids.values[self.ids.rows.starts[index] : self.ids.rows.ends[index]]

    def excerpt(self, tokenizer: Tokenizer, place: int, token: int | None) -> str:
        """The tokens around one of a row. By default that is its first target."""
        own = np.flatnonzero(self.ids.spread(self.owners == place))
        if not len(own):
            return ""
        token = int(own[(self.labels[own] != IGNORED_LABEL).argmax()]) if token is None else token
        example = self.ids.rows.ends.searchsorted(token, "right")
        start, end = self.ids.rows.starts[example], self.ids.rows.ends[example]
        cut = slice(max(token - _AROUND, start), min(token + _AROUND + 1, end))
        text = marked_text(tokenizer, self.ids.values[cut], self.labels[cut], "classes" if self.has_classes else "ids")
        text = f"{'... ' * int(cut.start > start)}{text}{' ...' * int(cut.stop < end)}"
        return f"At token {token - start + 1:,} of {end - start:,}: {text}"


class Fault(NamedTuple):
    """Rows that have a fault for one cause."""

    places: Array | Sequence[int]
    cause: str = ""
    fix: str = ""  # It replaces the check's usual fix.
    text: Text | None = None
    tokens: Array | None = None  # for each place, the token at fault in the `text`
    compared: Collection[int] = ()  # for a check of the sample, the places of the rows in which it looked for this

    def among(self, compared: Collection[int], least_share: float = 0) -> "Fault":
        """The fault, as found among these rows. It has no places if they are so few that sound data may have them."""
        if len(compared) < FEWEST_ROWS:
            return Fault([])
        return (self if len(self.places) >= least_share * len(compared) else Fault([]))._replace(compared=compared)

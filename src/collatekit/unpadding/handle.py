"""What `unpad` returns."""

import collections
import warnings
from collections.abc import Callable
from typing import Literal, Self

from ..rehearsal import is_rehearsal

Mode = Literal["shared", "packed", "grouped", "unchanged"]

# The body keeps its handle under this name, so that a copy of the model gets a handle of its own.
ATTRIBUTE = "_collatekit_unpad"


class UnpadHandle:
    """Tells what `unpad` has saved on one model, and undoes it. As a context manager, it undoes it at the end.

    Attributes:
        mode: `"shared"`, `"packed"`, `"grouped"` or `"unchanged"`. It is `None` until the model has been called.
        tokens_given: The cells of all batches so far, padding included.
        tokens_computed: How many cells the body of the model has computed for those batches.
    """

    def __init__(self, model_name: str, undo: Callable[[], None]) -> None:
        self.mode: Mode | None = None
        self.tokens_given = 0
        self.tokens_computed = 0
        self._model_name = model_name
        self._undo: Callable[[], None] | None = undo
        self._share_prefixes = True
        self._has_collator = False
        self._reasons_to_step_aside: collections.Counter[str] = collections.Counter()
        self._warnings: set[str] = set()

    def remove(self) -> None:
        """Give the model its plain `forward` back. A second call does nothing."""
        if self._undo is None:
            return
        self._undo()
        self._undo = None
        if self._has_collator:
            warnings.warn(
                f"A collator was built for this {self._model_name} while it was unpadded. Without unpad, the examples "
                "in its packed rows may affect each other. Build the collator again, or call unpad(model) again.",
                stacklevel=2,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        if not self.tokens_given:
            return f"<unpad has seen no batch of {self._model_name} yet.>"
        mode = f" in the mode {self.mode!r}" if self.mode else ""
        saved = 1 - self.tokens_computed / self.tokens_given
        text = f"{self._model_name} computed {self.tokens_computed:,} of {self.tokens_given:,} tokens{mode}"
        text += f", so unpad saved {saved:.0%}." if saved >= 0 else ", since its groups needed padding."
        for reason, count in self._reasons_to_step_aside.most_common(1):
            text += f" It stepped aside in {count:,} {'call' if count == 1 else 'calls'} because {reason}."
        return f"<{text}>"

    def _note_collator(self) -> None:
        """A collator's packed rows rely on `unpad` from now on."""
        self._has_collator = True

    def _count(self, given: int, computed: int, reason_to_step_aside: str | None = None) -> None:
        if not is_rehearsal():
            self.tokens_given += given
            self.tokens_computed += computed
            self._reasons_to_step_aside.update([reason_to_step_aside] if reason_to_step_aside else [])

    def _warn_once(self, message: str) -> None:
        if not is_rehearsal() and message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, stacklevel=2)

"""What `unpad` returns."""

import collections
import weakref
from typing import Literal, Protocol, Self

from ..pickles import PickledAsData, Values
from ..rehearsal import is_rehearsal

Mode = Literal["shared", "packed", "grouped", "unchanged"]

# The body keeps its handle under this name, so that a copy of the model gets a handle of its own.
ATTRIBUTE = "_collatekit_unpad"


class Removable(Protocol):
    def remove(self) -> None: ...


class UnpadHandle(PickledAsData):
    """Tells what `unpad` has saved on one model, and undoes it. As a context manager, it undoes it at the end.

    Attributes:
        mode: `"shared"`, `"packed"`, `"grouped"` or `"unchanged"`. It is `None` until the model has been tried.
        tokens_given: The tokens of all batches so far, padding included.
        tokens_computed: How many tokens the body of the model has computed for those batches.
    """

    _collatekit_private = (
        *("_model_name", "_share_prefixes", "_padding_is_ignored", "_plain_calls"),
        *("_unshared_tokens", "_work_of_mixers", "_why_all_logits", "_changes"),
    )

    def __init__(self, model_name: str) -> None:
        self.mode: Mode | None = None
        self.tokens_given = 0
        self.tokens_computed = 0
        self._collatekit_load({"model": model_name, "share_prefixes": None, "padding_is_ignored": False, "plain": {}})

    def _collatekit_save(self) -> Values:
        options = {"share_prefixes": self._share_prefixes, "padding_is_ignored": self._padding_is_ignored}
        return options | {"model": self._model_name, "plain": dict(self._plain_calls), "mixers": self._work_of_mixers}

    def _collatekit_load(self, values: Values) -> None:
        self._model_name: str = values["model"]
        self._share_prefixes: bool | None = values["share_prefixes"]
        self._padding_is_ignored: bool = values["padding_is_ignored"]
        self._plain_calls = collections.Counter[str](values["plain"])  # by their reason
        self._work_of_mixers: int = values.get("mixers", 0)  # beyond `tokens_computed`, in tokens of the whole body
        self._unshared_tokens = 0  # what sharing would have saved under dropout
        self._why_all_logits: str | None = None
        # The handle keeps no model alive.
        self._changes = weakref.WeakSet[Removable]()

    def remove(self) -> None:
        """Give the model its plain `forward` back. A second call does nothing."""
        while self._changes:
            self._changes.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        if not self.tokens_given:
            return f"<unpad has seen no batch of {self._model_name} yet.>"
        mode = f" in the mode {self.mode!r}" if self.mode else ""
        saved = 1 - (self.tokens_computed + self._work_of_mixers) / self.tokens_given
        text = f"{self._model_name} computed {self.tokens_computed:,} of {self.tokens_given:,} tokens{mode}"
        if self._work_of_mixers:
            text += f". The modules that need whole examples added the work of {self._work_of_mixers:,} tokens"
        text += f", so unpad saved {saved:.0%}." if saved >= 0 else ", since its groups needed padding."
        for reason, count in self._plain_calls.most_common(2):
            text += f" It ran {count:,} {'call' if count == 1 else 'calls'} without a change, because {reason}."
        if self._unshared_tokens:
            text += (
                f" Under dropout it shares no prefix. share_prefixes=True would save {self._unshared_tokens:,} more "
                f"tokens ({self._unshared_tokens / self.tokens_given:.0%}), and the examples would share their noise."
            )
        if self._why_all_logits is not None:
            text += f" The head computes all logits, because {self._why_all_logits}."
        return f"<{text}>"

    def _count(
        self, given: int, computed: int, reason_for_plain_call: str | None = None, unshared: int = 0, of_mixers: int = 0
    ) -> None:
        if not is_rehearsal():
            self.tokens_given += given
            self.tokens_computed += computed
            self._unshared_tokens += unshared
            self._work_of_mixers += of_mixers
            self._plain_calls.update([reason_for_plain_call] if reason_for_plain_call else [])

    def _keep_all_logits(self, reason: str = "the program reads them") -> None:
        if not is_rehearsal():
            self._why_all_logits = reason

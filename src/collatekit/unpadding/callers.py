"""Watching the calls that lead to the body: those of the model with its head, and of a module around it.

The body does not get the labels, and it cannot see what its callers do with its output. So these patches tell it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

from torch import Tensor, nn

from ..errors import warn_once
from ..models.facts import body_of, is_model, is_peft_wrapper
from . import compiling
from .handle import UnpadHandle
from .inventory import Inventory
from .model_call import CACHES, ModelCall, RunPlain
from .patch import Patch

BATCH_BY_LENGTH = "To compute less padding, batch examples of similar length with TokenBudgetSampler."


class Finishes(Protocol):
    def finish(self, output: Any) -> Any: ...


@dataclasses.dataclass
class Caller:
    """A call in progress. The body fills in the fields that have defaults."""

    patch: "CallerPatch"
    args: Sequence[object]
    kwargs: Mapping[str, object]
    arguments: Mapping[str, Any]  # by name
    until_it_returns: contextlib.ExitStack
    reached_body: bool = False
    packing_was_seen: bool = False
    packed_examples: int = 0
    head: Finishes | None = None


_callers: contextvars.ContextVar[tuple[Caller, ...]] = contextvars.ContextVar("callers", default=())


def callers_of(handle: UnpadHandle) -> list[Caller]:
    """The outermost comes first."""
    return [caller for caller in _callers.get() if caller.patch.handle is handle]


class CallerPatch(Patch):
    """A model gets two of these. The one on `_call_impl` also sees a call if trl or Liger replaces `forward` later."""

    _inventory: Inventory | None = None
    _findings: dict[Hashable, Any]

    @property
    def takes_a_batch(self) -> bool:
        """Whether its arguments mean what they mean in transformers."""
        return is_model(self.module) or is_peft_wrapper(self.module)

    def inventory(self, body: nn.Module) -> Inventory:
        """The modules beside the body."""
        if self._inventory is None or not self._inventory.is_current():
            self._findings, self._inventory = {}, Inventory(self.module, without=body)
        return self._inventory

    def findings(self, body: nn.Module) -> dict[Hashable, Any]:
        """What trials have shown of those modules."""
        self.inventory(body)
        return self._findings

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        with contextlib.ExitStack() as stack:
            caller = Caller(self, args, kwargs, self.by_name(args, kwargs), stack)
            stack.callback(_callers.reset, _callers.set((*_callers.get(), caller)))
            # A head that runs only on scored tokens cannot be compiled. Its body still is.
            may_score = self.method == "forward" and "labels" in caller.arguments and is_model(self.module)
            with compiling.deferred() if may_score else contextlib.nullcontext():
                output = compiling.as_compiled(self.plain, args, kwargs)
        if self.takes_a_batch:
            self._check(caller, output)
        return output if caller.head is None else caller.head.finish(output)

    def _check(self, caller: Caller, output: object) -> None:
        call = ModelCall(caller.arguments)
        if not caller.reached_body and is_model(self.module) and not any(name in call.arguments for name in CACHES):
            self.handle.mode = self.handle.mode or "unchanged"
            plain = RunPlain(f"its head does not call its {type(body_of(self.module)).__name__}", BATCH_BY_LENGTH)
            if call.is_packed:
                refuse_packed(self.handle, plain.reason)
            count_plain_call(self.handle, call, plain)
            for outer in callers_of(self.handle):
                outer.reached_body = outer.packing_was_seen = True
        elif not caller.packing_was_seen and not is_served(call) and call.is_packed:
            refuse_packed(self.handle, "its head or its adapter does not hand the batch to its body as it is")
        logits = output.get("logits") if caller.packed_examples and isinstance(output, Mapping) else None
        if isinstance(logits, Tensor) and logits.ndim == 2 and len(logits) == call.shape[0] != caller.packed_examples:
            refuse_packed(self.handle, "its head gives one result for each row, and not one for each example")


def is_served(call: ModelCall) -> bool:
    """Continuous batching generates from packed rows, and keeps them apart through its own cache."""
    return "cu_seq_lens_q" in call.arguments and any(name in call.arguments for name in CACHES)


def refuse_packed(handle: UnpadHandle, reason: str) -> NoReturn:
    raise ValueError(
        "These rows are packed: their position_ids restart, or other inputs mark several examples in a row. unpad "
        f"cannot keep those apart in this call of {handle._model_name}, because {reason}. Change that, or pad the "
        "examples and do not pack them."
    ) from None


def count_plain_call(handle: UnpadHandle, call: ModelCall, plain: RunPlain) -> None:
    if plain.advice is not None:
        warn_once(
            handle, f"unpad lets {handle._model_name} compute all padding, because {plain.reason}. {plain.advice}"
        )
    handle._count(call.size, call.size, plain.reason)

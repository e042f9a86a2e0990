"""Watching the calls that lead to the body: those of the model with its head, and of a module around it.

The body does not get the labels, and it cannot see what its callers do with its output. So these patches tell it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from torch import Tensor

from ..errors import warn_once
from ..models.facts import body_of, is_model, is_peft_wrapper
from . import compiling
from .handle import UnpadHandle
from .model_call import ModelCall, Output, RunPlain
from .patch import Patch
from .switch import assigned

BATCH_BY_LENGTH = "To compute less padding, batch examples of similar length with TokenBudgetSampler."


@dataclasses.dataclass
class Caller:
    """A call in progress. The body fills in the fields that have defaults."""

    patch: "CallerPatch"
    args: Sequence[object]
    kwargs: Mapping[str, object]
    call: ModelCall
    until_it_returns: contextlib.ExitStack
    reached_body: bool = False
    packing_was_seen: bool = False
    packed_examples: int = 0
    finish: Callable[[Output], Output] | None = None  # completes the output of a head that ran only on scored tokens

    def note(self, call: ModelCall) -> None:
        """The body has got this call."""
        self.reached_body = True
        self.packing_was_seen |= call.may_be_packed
        self.packed_examples = len(call.cells) if call.may_leak else 0


_callers: contextvars.ContextVar[tuple[Caller, ...]] = contextvars.ContextVar("callers", default=())


def callers_of(handle: UnpadHandle) -> list[Caller]:
    """The outermost comes first."""
    return [caller for caller in _callers.get() if caller.patch.handle is handle]


class CallerPatch(Patch):
    """A model gets two of these. The one on `_call_impl` also sees a call if trl or Liger replaces `forward` later."""

    @property
    def takes_a_batch(self) -> bool:
        """Whether its arguments mean what they mean in transformers."""
        return is_model(self.module) or is_peft_wrapper(self.module)

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        with contextlib.ExitStack() as stack:
            caller = Caller(self, args, kwargs, ModelCall(self.module, self.by_name(args, kwargs)), stack)
            stack.enter_context(assigned(_callers, (*_callers.get(), caller)))
            # A head that runs only on scored tokens cannot be compiled. Its body still is.
            may_score = self.method == "forward" and "labels" in caller.call.arguments and is_model(self.module)
            with compiling.deferred() if may_score else contextlib.nullcontext():
                output = compiling.as_compiled(self.plain, *args, **kwargs)
        if self.takes_a_batch:
            self._check(caller, output)
        return output if caller.finish is None else caller.finish(output)

    def _check(self, caller: Caller, output: object) -> None:
        call = caller.call
        if not caller.reached_body and is_model(self.module) and not call.has_cache:
            self.handle.mode = self.handle.mode or "unchanged"
            plain = RunPlain(f"its head does not call its {type(body_of(self.module)).__name__}", BATCH_BY_LENGTH)
            if call.is_packed:
                refuse_packed(self.handle, plain.reason)
            count_plain_call(self.handle, call.size, plain)
            for outer in callers_of(self.handle):
                outer.reached_body = outer.packing_was_seen = True
        elif not caller.packing_was_seen and call.may_leak:
            refuse_packed(self.handle, "its head or its adapter does not hand the batch to its body as it is")
        logits = output.get("logits") if caller.packed_examples and isinstance(output, Mapping) else None
        if isinstance(logits, Tensor) and logits.ndim == 2 and len(logits) == call.shape[0] != caller.packed_examples:
            refuse_packed(self.handle, "its head gives one result for each row, and not one for each example")


def refuse_packed(handle: UnpadHandle, reason: str) -> NoReturn:
    raise ValueError(
        "These rows are packed: their position_ids restart, or other inputs mark several examples in a row. unpad "
        f"cannot keep those apart in this call of {handle._model_name}, because {reason}. Change that, or pad the "
        "examples and do not pack them."
    ) from None


def count_plain_call(handle: UnpadHandle, size: int, plain: RunPlain) -> None:
    if plain.advice is not None:
        warn_once(
            handle, f"unpad lets {handle._model_name} compute all padding, because {plain.reason}. {plain.advice}"
        )
    handle._count(size, size, plain.reason)

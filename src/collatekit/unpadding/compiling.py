"""`unpad` under `torch.compile` and other tracers. A layout depends on the data, so it is made outside the graph."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch._C._dynamo import eval_frame

from .switch import assigned

if TYPE_CHECKING:
    from torch._dynamo.types import DynamoCallback

_Function = TypeVar("_Function", bound=Callable[..., object])
_Result = TypeVar("_Result")

# What compiles the frames of the call in progress, and what waits for the next patch further in. Each may be `None`.
_compilers = ContextVar[tuple["DynamoCallback", "DynamoCallback"]]("compilers", default=(None, None))


def never_compiled(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.disable(function))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Dynamo has to run this. If torch 2.11 traced it, the answer would be yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def is_traced() -> bool:
    """Whether a tracer records this call as one graph, which could not hold a layout."""
    if _is_exporting():
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(torch._C._is_tracing() or torch._C._are_functorch_transforms_active() or is_captured)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_one_graph() -> bool:
    """Whether Dynamo traces this call with `fullgraph=True`. It runs this function while it traces."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def outside_the_graph(function: Callable[..., _Result], *args: object) -> _Result:
    """Nothing that the function calls is compiled, apart from what it gives to `as_compiled`."""
    compiler = eval_frame.set_eval_frame(None)
    try:
        with assigned(_compilers, (_compilers.get()[1] if compiler is None else compiler, None)):
            return function(*args)
    finally:
        eval_frame.set_eval_frame(compiler)


def deferred() -> contextlib.AbstractContextManager[None]:
    """Inside this, `as_compiled` compiles nothing until the call reaches the next patch."""
    return assigned(_compilers, (None, _compilers.get()[0]))


def is_compiled() -> bool:
    return _compilers.get()[0] is not None


def as_compiled(function: Callable[..., _Result], /, *args: object, **kwargs: object) -> _Result:
    """Call the user's model, compiled if the call in progress was."""
    before = eval_frame.set_eval_frame(_compilers.get()[0])
    try:
        return function(*args, **kwargs)
    finally:
        eval_frame.set_eval_frame(before)

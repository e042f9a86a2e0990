"""How one of upstream's functions or classes differs from ours. The overlay and the drift check both ask."""

import enum
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_SPECIAL_METHODS = ("__init__", "__call__")


class Difference(NamedTuple):
    kind: str  # "new": upstream has it and we do not. "changed": both have it, but not alike.
    name: str
    detail: str


def compare(name: str, theirs: Any, ours: Any) -> list[Difference]:
    if not inspect.isclass(theirs):
        return list(_compare_signatures(name, theirs, ours))
    if issubclass(theirs, enum.Enum):
        known = {member.value for member in ours}
        return [Difference("new", f"{name}.{item.name}", "a member") for item in theirs if item.value not in known]
    differences: list[Difference] = []
    for member in members(theirs):
        if not hasattr(ours, member):
            differences.append(Difference("new", f"{name}.{member}", "a method"))
        elif inspect.isfunction(getattr(theirs, member)):
            differences += _compare_signatures(f"{name}.{member}", getattr(theirs, member), getattr(ours, member))
    return differences


def members(cls: type) -> list[str]:
    """The public methods and properties that the class has from its own package."""
    package = cls.__module__.partition(".")[0]
    found = {
        name
        for base in cls.__mro__
        if base.__module__.partition(".")[0] == package
        for name, value in vars(base).items()
        if inspect.isfunction(value) or isinstance(value, (property, staticmethod, classmethod))
    }
    return sorted(name for name in found if name in _SPECIAL_METHODS or not name.startswith("_"))


def _named_parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind not in _VARIADIC}


def _compare_signatures(name: str, theirs: Callable[..., object], ours: Callable[..., object]) -> Iterator[Difference]:
    their_parameters, our_parameters = _named_parameters(theirs), _named_parameters(ours)
    for key, parameter in their_parameters.items():
        if key not in our_parameters:
            yield Difference("new", name, f"the parameter {key}")
        elif parameter.default != our_parameters[key].default:
            defaults = (_shown(parameter.default), _shown(our_parameters[key].default))
            yield Difference("changed", name, "the default of {} is {}, and ours is {}".format(key, *defaults))
    their_order, our_order = (
        [key for key, parameter in parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY]
        for parameters in (their_parameters, our_parameters)
    )
    their_order = [key for key in their_order if key in our_parameters]
    if their_order != our_order[: len(their_order)]:
        yield Difference("changed", name, f"the positional order is {their_order}, and ours is {our_order}")


def _shown(default: object) -> str:
    return "absent" if default is inspect.Parameter.empty else repr(default)

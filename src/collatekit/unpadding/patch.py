"""Replacing a method of one module, in a way that copies, pickles and other libraries' wrappers survive."""

import functools
import inspect
import operator
import threading
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import torch
from torch import nn

from ..guesses import is_stock
from ..models.twin import StandsInForMethod, Twin
from ..pickles import FORMAT, PickledAsData, load
from . import compiling
from .handle import ATTRIBUTE, UnpadHandle
from .inventory import Inventory
from .model_call import CACHES, PACKING, UNREAD, other_columns
from .switch import is_switched_off

_KEY = "_collatekit_patch_"
_REPLICATE = "_replicate_for_data_parallel"


class Patch(StandsInForMethod, PickledAsData):
    """Stands in for a method of a module, and hands each call to `run`.

    It holds its module weakly, so `del model` frees the weights at once.
    """

    def __init__(self, module: nn.Module, handle: UnpadHandle, method: str = "forward") -> None:
        attributes, key = vars(module), f"{_KEY}{id(self)}"
        # accelerate's hook keeps the `forward` that it wraps, and puts that one back when it is removed.
        slot = "_old_forward" if method == "forward" and "_old_forward" in attributes else method
        values = {"module": module, "handle": handle, "method": method, "key": key, "replaced": attributes.get(slot)}
        self.__setstate__(values)
        attributes[slot] = attributes[key] = self
        attributes[_REPLICATE] = functools.partial(operator.methodcaller("replicate"), self)

    def __setstate__(self, values: Any) -> None:
        self._module: Callable[[], nn.Module | None] = weakref.ref(values["module"])
        self.handle: UnpadHandle = values["handle"]
        self.method: str = values["method"]
        self._key: str = values["key"]
        self.replaced: Callable[..., object] | None = values["replaced"]  # accelerate and trl replace `forward` too.
        self._is_active: bool = values.get("is_active", True)
        self.is_replica, self.lock = False, threading.RLock()
        self._inventory: Inventory | None = None
        self.handle._changes.add(self)

    def _values(self) -> dict[str, object]:
        values = {"module": self.module, "handle": self.handle, "method": self.method, "key": self._key}
        return values | {"replaced": self.replaced, "is_active": self._is_active}

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # The values are the state and no arguments, because what this patch replaced may refer back to it.
        return load, (type(self).__name__, FORMAT, {}), self._values()

    def for_twin(self, twin: Twin) -> Callable[..., object]:
        if twin.is_bare:
            return twin.of(self.plain)
        patch, handle = object.__new__(type(self)), twin.copy_of(self.handle)
        values = {"module": twin.of(self.module), "replaced": twin.of(self.replaced), "handle": handle}
        patch.__setstate__(self._values() | values)
        return patch

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        raise NotImplementedError

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if not self._is_active or compiling.is_traced():
            return self.plain(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and _stays_in_the_graph(kwargs):
            return self.plain(*args, **kwargs)
        return compiling.outside_the_graph(self._run_unless_switched_off, args, kwargs)

    def _run_unless_switched_off(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if is_switched_off(self.handle):
            return compiling.as_compiled(self.plain, *args, **kwargs)
        return self.run(args, kwargs)

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("The unpadded model no longer exists. Keep the model, and not only its forward.")
        return module

    @property
    def plain(self) -> Callable[..., Any]:
        if self.replaced is not None:
            return self.replaced
        module = self.module
        return functools.partial(getattr(type(module), self.method), module)

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and `generate` read the signature to learn which inputs a model takes."""
        return inspect.signature(self.plain)

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads the name and the file of a `forward` from this."""
        return type(self.module).forward.__code__

    @property
    def __func__(self) -> Callable[..., object]:
        """accelerate wraps this for mixed precision and binds it again, so that a later copy runs its own module."""
        key, signature = self._key, self.__signature__

        def forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            return getattr(module, key)(*args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        return forward

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """Those of the module's `forward`."""
        return inspect.signature(self.plain if self.method == "forward" else self.module.forward).parameters

    def inventory(self, without: nn.Module | None = None) -> Inventory:
        """That of the module. When the module changes, there is a new one, without the findings of the old."""
        with self.lock:
            if self._inventory is None or not self._inventory.is_current():
                self._inventory = Inventory(self.module, without)
            return self._inventory

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """The arguments of a call that are not `None`."""
        arguments = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        arguments = {name: value for name, value in arguments.items() if value is not None}
        return arguments | {name: UNREAD for name in other_columns(arguments) if not self.may_read(name)}

    def may_read(self, name: str) -> bool:
        """transformers' own code only hands on a keyword that it does not name."""
        codes = [type(self.module).forward, *[self.plain] * (self.method == "forward")]
        return name in self.parameters or not all(map(is_stock, codes))

    def remove(self) -> None:
        """If somebody has wrapped this patch since, it stays in their wrapper and passes all calls on."""
        self._is_active = False
        module = self._module()
        attributes = {} if module is None else vars(module)
        attributes.pop(_REPLICATE, None)
        if attributes.get(ATTRIBUTE) is self.handle:
            del attributes[ATTRIBUTE]
        if attributes.get(self.method) is self:
            del attributes[self.method], attributes[self._key]
            if self.replaced is not None:
                attributes[self.method] = self.replaced

    def replicate(self) -> nn.Module:
        """`DataParallel` copies the attributes of a module, so its replica would call the original module."""
        replica: nn.Module = getattr(type(self.module), _REPLICATE)(self.module)
        patches = patches_of(replica)
        for original in patches:
            for name in (original.method, "_old_forward", original._key):
                vars(replica).pop(name, None)
        for original in patches:
            type(original)(replica, original.handle, original.method).is_replica = True
        return replica


def patches_of(module: nn.Module) -> list[Patch]:
    return [value for name, value in vars(module).items() if name.startswith(_KEY) and value._is_active]


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether code that we do not know has been assigned as this module's `forward`."""
    forward = vars(module).get("forward")
    forward = forward.replaced if isinstance(forward, Patch) else forward
    is_own = forward is None or getattr(forward, "__func__", None) is type(module).forward
    return not is_own and not is_stock(forward)


def _stays_in_the_graph(kwargs: Mapping[str, object]) -> bool:
    """Decoding keeps its one graph. So does `fullgraph=True`, unless the rows may be packed and would then leak."""
    if any(kwargs.get(name) is not None for name in CACHES):
        return True
    return compiling.needs_one_graph() and all(kwargs.get(name) is None for name in PACKING)

"""Finding the body of a model, and replacing the `forward` of one module."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Module = Any

_is_off = contextvars.ContextVar("is_off", default=False)


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """Inside this, and in this thread, an unpadded model runs as if it were not."""
    token = _is_off.set(True)
    try:
        yield
    finally:
        _is_off.reset(token)


def is_switched_off() -> bool:
    return _is_off.get()


def find_model(wrapper: Module) -> Module:
    """The model of transformers in a module, which may be the module itself."""
    found = list({id(model): model for model in _outermost_models(wrapper)}.values())
    name = type(wrapper).__name__
    if not found:
        raise TypeError(f"unpad takes a torch model of transformers, but this {name} is none and holds none.")
    if len(found) > 1:
        raise ValueError(f"This {name} holds {len(found)} models of transformers. Call unpad on each of them.")
    return found[0]


def _outermost_models(module: Module) -> list[Module]:
    if _is_model(module):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]


def _is_model(module: Module) -> bool:
    # Wrappers hand attributes on to their model, so this asks the class.
    return hasattr(type(module), "base_model_prefix") and "config" in vars(module)


def find_body(model: Module) -> Module:
    """The module that turns tokens into hidden states, and that the head calls."""
    body = model.base_model
    if body is model:  # Either it has no head, or its `base_model_prefix` is wrong, as in Llama 4.
        inner = [child for child in model.children() if _is_model(child)]
        body = inner[0] if len(inner) == 1 and model.get_output_embeddings() is not None else model
    # The heads of OPT and of BART's relatives go round the base model, and call its decoder.
    return body.decoder if [name for name, _ in body.named_children()] == ["decoder"] else body


class Patch:
    """Stands in for the `forward` of a module, and hands each call to `handler(patch, args, kwargs)`.

    It is an object and not a closure, so that copies and pickles of the model refer to their own modules.
    """

    def __init__(self, module: Module, handler: Callable[..., Any], is_replica: bool = False) -> None:
        self.module, self.is_replica = module, is_replica
        self._handler: Callable[..., Any] | None = handler
        # accelerate and trl also replace `forward` on the instance.
        self._replaced = None if is_replica else vars(module).get("forward")
        parameters = self.__signature__.parameters
        self.parameters = list(parameters)
        self.takes_any_keyword = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        self._key = f"_collatekit_patch_{id(self)}"
        module.forward = module.__dict__[self._key] = self
        module._replicate_for_data_parallel = functools.partial(Patch._replicate, self)

    @property
    def plain(self) -> Callable[..., Any]:
        forward: Callable[..., Any] = self._replaced or type(self.module).forward.__get__(self.module)
        return forward

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and `generate` read the signature to learn which inputs a model takes."""
        return inspect.signature(self.plain)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this for mixed precision and binds it again, so that a later copy runs its own module."""
        key, signature = self._key, self.__signature__

        def forward(module: Module, /, *args: object, **kwargs: object) -> Any:
            return vars(module)[key](*args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        return forward

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.plain(*args, **kwargs) if self._handler is None else self._handler(self, args, kwargs)

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        """The arguments of a call that are not `None`."""
        arguments = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        return {name: value for name, value in arguments.items() if value is not None}

    def remove(self) -> None:
        """If somebody has wrapped this patch since, it stays in their wrapper and passes all calls on."""
        self._handler = None
        attributes = self.module.__dict__
        attributes.pop("_replicate_for_data_parallel", None)
        if attributes.get("forward") is self:
            del attributes["forward"], attributes[self._key]
            if self._replaced is not None:
                attributes["forward"] = self._replaced

    def _replicate(self) -> Module:
        """`DataParallel` copies the attributes of a module, so its replica would call the original module."""
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        if self._handler is not None:
            Patch(replica, self._handler, is_replica=True)
        return replica

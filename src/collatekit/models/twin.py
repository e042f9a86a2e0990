"""A twin is a second tree of modules around the same weights. What we try on it leaves no trace on the user's model."""

import contextlib
import copy
import functools
import math
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..backends import preserving_generators
from .hooks import HOOK_TABLES, is_harmless, is_part_of_the_computation
from .noise import switch_off_noise

_Value = TypeVar("_Value")

# Larger buffers are tables and quantized weights. No forward pass writes to them, and a copy would cost too much.
LARGEST_COPIED_BUFFER = 2**20
_MODEL_PARALLEL = ("tp", "ep")


class StandsInForMethod:
    """An object that has replaced a method of a module."""

    def for_twin(self, twin: "Twin") -> Callable[..., Any]:
        raise NotImplementedError


class Twin:
    """The twin has no hooks of FSDP2 or of DeepSpeed, and it is not compiled.

    Args:
        original: The root of the modules to copy.
        hollow: A module among them that gets no children or weights, because the caller will replace its `forward`.
        is_for_trial: Whether the twin gets configs and small buffers of its own, which a trial may change.
        is_bare: Whether the user's hooks and `unpad` are left out too.
    """

    def __init__(
        self, original: nn.Module, hollow: nn.Module | None = None, is_for_trial: bool = True, is_bare: bool = True
    ) -> None:
        self._copies: dict[int, Any] = {}
        self._hollow, self._is_for_trial, self.is_bare = hollow, is_for_trial, is_bare
        self.originals: list[nn.Module] = []
        self.configs: list[Any] = []
        self.module = self._shell(original)
        for module in self.originals:
            self._fill(module, self._copies[id(module)])
        self.modules: list[nn.Module] = [self.of(module) for module in self.originals]

    def of(self, value: _Value) -> _Value:
        """The twin of a module, or of a function that refers to modules. Anything else stays as it is."""
        if id(value) not in self._copies:
            if not callable(value) or isinstance(value, (type, nn.Module)):
                return value
            self._copies[id(value)] = value  # It may refer to itself.
            self._copies[-id(value)] = value  # Its id stays taken.
            self._copies[id(value)] = self._rebound(value)
        return cast(_Value, self._copies[id(value)])

    def copy_of(self, value: _Value) -> _Value:
        """A shallow copy, which is the same each time."""
        return cast(_Value, self._copies.setdefault(id(value), copy.copy(value)))

    def _shell(self, module: nn.Module) -> nn.Module:
        if id(module) not in self._copies:
            if (compiled := module._modules.get("_orig_mod")) is not None:
                self._copies[id(module)] = self._shell(compiled)
            else:
                self._copies[id(module)] = object.__new__(type(module))
                self.originals.append(module)
                for child in () if module is self._hollow else module.children():
                    self._shell(child)
        return cast(nn.Module, self._copies[id(module)])

    def _fill(self, original: nn.Module, twin: nn.Module) -> None:
        attributes = vars(twin)
        attributes.update(self._attributes_of(original))
        for table in HOOK_TABLES:
            hooks = attributes[table].items()
            attributes[table] = OrderedDict((key, self.of(one)) for key, one in hooks if self._keeps(one))
        if self.is_bare and "_hf_hook" in attributes and not is_harmless(attributes["_hf_hook"]):
            attributes["forward"] = attributes["_old_forward"]
        attributes.pop("_compiled_call_impl", None)
        attributes["_modules"] = {name: self.of(child) for name, child in original._modules.items()}
        attributes["_parameters"] = dict(dict.items(original._parameters))  # DeepSpeed's table gathers what is read.
        if original is self._hollow:
            attributes.update(_modules={}, _parameters={})
        if self._is_for_trial:
            if hasattr(attributes.get("config"), "__dict__"):
                attributes["config"] = self._config(vars(original)["config"])
            for name, buffer in original._buffers.items():
                if buffer is not None and buffer.numel() <= LARGEST_COPIED_BUFFER:
                    twin._buffers[name] = buffer.clone()

    def _keeps(self, hook: object) -> bool:
        return is_part_of_the_computation(hook) or not (self.is_bare or is_harmless(hook))

    def _config(self, config: Any) -> Any:
        if id(config) not in self._copies:
            self._copies[id(config)] = copied = copy.copy(config)
            self.configs.append(copied)
            for name, value in vars(config).items():
                if hasattr(value, "get_text_config"):
                    vars(copied)[name] = self._config(value)
                elif type(value) is dict:
                    vars(copied)[name] = value.copy()
        return self._copies[id(config)]

    def _rebound(self, function: Any) -> Any:
        """accelerate, trl, Liger and tensor parallelism replace `forward` with something that holds the module."""
        if isinstance(function, StandsInForMethod):
            return function.for_twin(self)
        if isinstance(function, types.MethodType):
            parts = self.of(function.__func__), self.of(function.__self__)
            return function if _are_same(parts, (function.__func__, function.__self__)) else types.MethodType(*parts)
        if isinstance(function, functools.partial):
            return self._partial(function)
        if isinstance(function, types.FunctionType):
            if vars(function).get("_torchdynamo_wrapper_id", id(function)) == id(function):
                function = self.of(vars(function).get("_torchdynamo_orig_callable", function))
            return self._with_new_closure(function) if isinstance(function, types.FunctionType) else function
        held = getattr(function, "__dict__", {})
        # accelerate wraps `forward` in one autocast object, which cannot be entered while the real call is inside it.
        if _are_same(map(self.of, held.values()), held.values()) and not isinstance(function, torch.autocast):
            return function
        twin = object.__new__(type(function))
        vars(twin).update(self._attributes_of(function))
        return twin

    def _attributes_of(self, original: object) -> dict[str, Any]:
        held = list(vars(original).items())
        return {name: one.copy() if type(one) in (dict, OrderedDict, list, set) else self.of(one) for name, one in held}

    def _partial(self, partial: "functools.partial[object]") -> object:
        keywords = {name: self.of(value) for name, value in partial.keywords.items()}
        twin = functools.partial(self.of(partial.func), *map(self.of, partial.args), **keywords)
        vars(twin).update(vars(partial))
        parts = ([one.func, *one.args, *one.keywords.values()] for one in (twin, partial))
        return partial if twin.func is partial.func and _are_same(*parts) else twin

    def _with_new_closure(self, function: types.FunctionType) -> types.FunctionType:
        cells = list(function.__closure__ or ())
        for index, cell in enumerate(cells):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                if (twin := self.of(cell.cell_contents)) is not cell.cell_contents:
                    cells[index] = types.CellType(twin)
        if _are_same(cells, function.__closure__ or ()):
            return function
        rebound = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
        rebound.__kwdefaults__ = function.__kwdefaults__
        vars(rebound).update(vars(function))
        return rebound

    def replace_shards(self) -> None:
        """Put local noise in the place of weights that FSDP2 or ZeRO-3 has spread over the ranks.

        A trial asks how the modules treat tokens, and any weights show that. So it needs no other rank, and it does
        not disturb the wrapper. All matrices are views of one buffer, which is as large as the largest of them.
        """
        fsdp2 = [module for module in self.originals if is_fsdp2(module)]
        places = [
            (module, *item)
            for module in self.modules
            for item in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        shards = [(module, name, weight) for module, name, weight in places if is_shard(weight, bool(fsdp2))]
        largest = max((math.prod(_whole_shape(weight)) for _, _, weight in shards), default=0)
        state = fsdp2[0]._get_fsdp_state() if fsdp2 and shards else None  # type: ignore[operator]
        dtype, noise = None if state is None else state._mp_policy.param_dtype, None
        for number, (module, name, weight) in enumerate(shards):
            local, shape = _local_part(weight), _whole_shape(weight)
            device = weight.device if state is None else state._device
            size, kind = math.prod(shape), dtype if dtype and local.is_floating_point() else local.dtype
            if len(shape) > 1 and local.is_floating_point():
                if noise is None:
                    noise = torch.empty(largest + 64 * len(shards), dtype=kind, device=device)
                    noise.normal_(0, min(shape[-2:]) ** -0.5, generator=torch.Generator(device).manual_seed(0))
                values = noise[64 * number : 64 * number + size].to(kind)
            else:  # The size of a norm's weights or a bias matters, so the shard is repeated.
                local = local.flatten() if local.numel() else local.new_ones(1)
                values = local.to(device, kind).repeat(-(-size // len(local)))[:size]
            module._parameters[name] = nn.Parameter(_split_like(weight, values.view(shape)), requires_grad=False)


def _are_same(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(map(operator.is_, these, those))


def is_quantized(module: nn.Module) -> bool:
    """Such a module must not run in evaluation mode, where bitsandbytes repacks its weights to pass no gradient on."""
    return "quant_state" in vars(module) or any(not weight.is_floating_point() for weight in module.parameters(False))


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard")


def is_shard(weight: Tensor, has_fsdp2: bool) -> bool:
    """Whether a wrapper has to gather this weight before it is used. Tensor parallelism computes with its parts."""
    if hasattr(weight, "device_mesh"):
        return has_fsdp2 and not set(weight.device_mesh.mesh_dim_names or [""]) <= set(_MODEL_PARALLEL)
    return hasattr(weight, "ds_id")


def _whole_shape(weight: Any) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))


def _local_part(weight: Any) -> Tensor:
    local: Tensor = weight.ds_tensor if hasattr(weight, "ds_id") else weight.to_local()
    return local.detach()


def _split_like(weight: Any, whole: Tensor) -> Tensor:
    """Where FSDP2 stands on top of tensor parallelism, the weight stays split in that way."""
    mesh = getattr(weight, "device_mesh", None)
    kept = [name for name in getattr(mesh, "mesh_dim_names", None) or () if name in _MODEL_PARALLEL]
    if mesh is None or not kept:
        return whole
    from torch.distributed.tensor import distribute_tensor

    placements = [weight.placements[mesh.mesh_dim_names.index(name)] for name in kept]
    return distribute_tensor(whole, mesh[tuple(kept)], placements, src_data_rank=None)


@contextlib.contextmanager
def quiet_twin(original: nn.Module, hollow: nn.Module | None = None, is_bare: bool = True) -> Iterator[Twin]:
    """A twin for a trial. It is in the mode of the original, but gives the same result each time that it is called."""
    # Some trials need gradients, which inference mode forbids.
    with torch.inference_mode(False), torch.no_grad(), preserving_generators():
        twin = Twin(original, hollow, is_bare=is_bare)
        twin.replace_shards()
        switch_off_noise([*twin.modules, *twin.configs])
        for module in twin.modules:
            if "gradient_checkpointing" in vars(module):
                vars(module)["gradient_checkpointing"] = False
            module.training |= is_quantized(module)
        try:
            yield twin
        finally:
            # Autocast keeps its copies of the weights until the real call ends. These were made without a gradient.
            torch.clear_autocast_cache()
            # The twin's modules refer to themselves, so they would hold the weights until a garbage collection.
            for module in twin.modules:
                vars(module).clear()

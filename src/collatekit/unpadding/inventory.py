"""What is inside a model and around a call: its modules, hooks, adapters, noise and precision.

Each call has to check these, so they are listed once. A call then only compares lists, and walks no tree of modules.
"""

import itertools
import operator
import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..guesses import comes_from
from ..models.facts import text_config
from ..models.hooks import HOOK_TABLES, global_hook_tables, is_harmless
from ..models.noise import noise_rates
from ..models.twin import is_fsdp2

_CONFIG_SWITCHES = (
    *("_attn_implementation", "is_causal", "is_decoder", "num_hidden_layers", "sliding_window"),
    *("output_hidden_states", "output_router_logits"),
)
_REPLACEMENTS = [operator.methodcaller("get", name) for name in ("forward", "_compiled_call_impl", "_hf_hook")]
_IS_TRAINING = operator.itemgetter("training")
_flat = itertools.chain.from_iterable


class Inventory:
    """The modules below a root, without those of `without`. It does not keep the root alive."""

    def __init__(self, root: nn.Module, without: nn.Module | None = None) -> None:
        left_out = set() if without is None else set(without.modules())
        named = [(name, module) for name, module in root.named_modules() if name and module not in left_out]
        self._names, self.modules = [name for name, _ in named], [module for _, module in named]
        self._attributes = list(map(vars, self.modules))
        self._children = [module._modules for module in (root, *self.modules)]
        self._weights = [module._parameters for module in (root, *self.modules)]
        self._hook_tables = [held[name] for held in self._attributes for name in HOOK_TABLES] + global_hook_tables()
        self._structure = self._current_structure()
        self._hook_keys: list[int] | None = None
        self._unknown_hook: str | None = None
        self.findings: dict[Hashable, Any] = {}  # what trials have shown of these modules

        self._adapters = [held for held in self._attributes if "_active_adapter" in held]
        self._noise = [(vars(module), name) for module in self.modules for name in noise_rates(module)]
        self._root_noise = noise_rates(root)
        self._checkpointed = [module for module in self.modules if hasattr(module, "gradient_checkpointing")]
        self._root_is_fsdp2 = is_fsdp2(root)
        self.has_compiled_layers = any(
            held.get("_compiled_call_impl") or "_orig_mod" in held["_modules"] or _is_compiled(held.get("forward"))
            for held in self._attributes
        )

    def _current_structure(self) -> list[object]:
        replaced = (map(getter, self._attributes) for getter in _REPLACEMENTS)
        return [*_flat(map(dict.values, self._children)), *map(type, self.modules), *_flat(replaced)]

    def accept_structure(self) -> None:
        """Call this after a change that makes no result of a trial wrong."""
        self._structure = self._current_structure()

    def is_current(self) -> bool:
        """Whether the modules and their `forward` are still those that were listed."""
        return self._current_structure() == self._structure

    def weights(self) -> Iterator[Tensor]:
        return (weight for weight in _flat(map(dict.values, self._weights)) if weight is not None)

    def first_weight(self) -> Tensor:
        return next((weight for weight in self.weights() if weight.is_floating_point()), torch.zeros(()))

    def is_trained(self) -> bool:
        return any(weight.requires_grad for weight in self.weights())

    def unknown_hook(self) -> str | None:
        """The name of a module with a hook that is not known to be harmless."""
        keys = list(_flat(self._hook_tables))
        if keys != self._hook_keys:
            found = (name for name, module in zip(self._names, self.modules, strict=True) if has_unknown_hook(module))
            has_global = not all(map(is_harmless, _flat(map(dict.values, global_hook_tables()))))
            self._unknown_hook, self._hook_keys = "every module" if has_global else next(found, None), keys
        return self._unknown_hook

    def adapters(self) -> Hashable:
        """Which of PEFT's adapters are active, merged and switched off."""
        states = (
            (held["_active_adapter"], held.get("_disable_adapters"), held.get("merged_adapters"))
            for held in self._adapters
        )
        return frozenset(map(str, states))

    def state(self) -> Hashable:
        """Beside the weights, all that has to stay the same for a call to give the same result later."""
        return self.is_current(), self.adapters(), any(held["training"] and held[name] for held, name in self._noise)

    def setting(self, root: nn.Module) -> Hashable:
        """The result of a trial holds for as long as this stays the same."""
        weight = self.first_weight()
        device = "cpu" if weight.is_meta else weight.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        config = text_config(getattr(root, "config", None))
        switches = (
            tuple(str(vars(config).get(name, vars(config).get(f"{name}_internal"))) for name in _CONFIG_SWITCHES)
            if config
            else ()
        )
        modes = root.training, bytes(map(_IS_TRAINING, self._attributes))
        return weight.device, weight.dtype, autocast, self.adapters(), switches, modes

    def active_noise(self, root: nn.Module) -> list[str]:
        """The names of the rates, such as dropout's, by which the modules draw random numbers now."""
        rates = [*self._noise, *((vars(root), name) for name in self._root_noise)]
        return [name for held, name in rates if held["training"] and held[name]]

    def noisy_embeddings(self) -> nn.Module | None:
        """The embeddings, if NEFTune adds noise to them now."""
        pairs = zip(self.modules, self._attributes, strict=True)
        return next((module for module, held in pairs if "neftune_noise_alpha" in held and module.training), None)

    def is_sharded(self) -> bool:
        """Whether a call makes the ranks talk to each other, so that all must make the same calls."""
        return _has_ranks() and (
            self._root_is_fsdp2 or any(map(is_fsdp2, self.modules)) or any(map(is_spread, self.weights()))
        )

    def allows_one_call_only(self) -> bool:
        """With reentrant checkpointing, each call gives the weights a gradient of its own, and DDP takes only one."""
        if not _has_ranks():
            return False
        checkpointed = (module for module in self._checkpointed if module.training and module.gradient_checkpointing)
        functions = (getattr(module, "_gradient_checkpointing_func", None) for module in checkpointed)
        is_reentrant = any(getattr(one, "keywords", {}).get("use_reentrant") is not False for one in functions)
        return is_reentrant or self.is_sharded()


def is_spread(weight: Tensor) -> bool:
    """Whether other ranks hold parts of this weight."""
    return hasattr(weight, "device_mesh") or hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened")


def has_unknown_hook(module: nn.Module) -> bool:
    hooks: Iterable[object] = _flat(vars(module)[name].values() for name in HOOK_TABLES)
    return not all(map(is_harmless, [*hooks, *filter(None, [vars(module).get("_hf_hook")])]))


def splits_sequences(attention_function: object) -> bool:
    """Whether each rank gets only a part of each row, as under context parallelism and DeepSpeed's Ulysses."""
    if not _has_ranks():
        return False
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    config = getattr(state, "_shared_state", {}).get("parallelism_config")
    is_split = max(getattr(config, "cp_size", 1) or 1, getattr(config, "sp_size", 1) or 1) > 1
    return is_split or (attention_function is not None and comes_from(attention_function, "deepspeed"))


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")

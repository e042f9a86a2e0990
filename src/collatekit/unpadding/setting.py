"""What is around a call: the adapters, the precision, and how the ranks share the model."""

from collections.abc import Hashable

import torch

from ..models.config import text_config
from .patch import Module

_CONFIG_SWITCHES = ("_attn_implementation", "is_causal", "is_decoder", "output_hidden_states", "output_router_logits")


def fingerprint(body: Module, modules: list[Module]) -> Hashable:
    """The result of a trial holds for as long as this stays the same."""
    weight = next((weight for weight in body.parameters() if weight.is_floating_point()), torch.zeros(()))
    device = "cpu" if weight.is_meta else weight.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    adapters = frozenset(
        (str(attributes["_active_adapter"]), attributes.get("_disable_adapters"))
        for attributes in map(vars, modules)
        if "_active_adapter" in attributes
    )
    switches = tuple(str(getattr(text_config(body.config), name, None)) for name in _CONFIG_SWITCHES)
    return weight.device, weight.dtype, autocast, adapters, switches, len(modules)


def has_adapters_by_row(modules: list[Module]) -> bool:
    """PEFT hands `adapter_names`, aLoRA's offsets and the like to its layers through hooks, for each row."""
    hooks = (hook for module in modules for hook in module._forward_pre_hooks.values())
    return any(str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("peft.") for hook in hooks)


def is_sharded(modules: list[Module]) -> bool:
    """Whether a call of the body makes the ranks talk to each other, so that all must make the same calls."""
    return torch.distributed.is_available() and torch.distributed.is_initialized() and any(map(_is_sharded, modules))


def _is_sharded(module: Module) -> bool:
    has_shards = any(hasattr(weight, "device_mesh") or hasattr(weight, "ds_id") for weight in module.parameters(False))
    return has_shards or "_is_fsdp_managed_module" in vars(module)


def allows_one_call_only(modules: list[Module]) -> bool:
    """With reentrant checkpointing, each call gives the weights a gradient of its own, and DDP takes only one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized() and torch.is_grad_enabled()):
        return False
    checkpointed = (module for module in modules if module.training and vars(module).get("gradient_checkpointing"))
    functions = (getattr(module, "_gradient_checkpointing_func", None) for module in checkpointed)
    return any(getattr(function, "keywords", {}).get("use_reentrant") is not False for function in functions)


def rescaling_position(config: object) -> int | None:
    """Dynamic RoPE and LongRoPE change all positions of a call once its largest position reaches this."""
    text = text_config(config)
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    limits = []
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = str(settings.get("rope_type") or settings.get("type"))
        if "dynamic" in kind:
            limits.append(getattr(text, "max_position_embeddings", None))
        elif kind in ("longrope", "su") or "long_mscale" in settings:
            name = "original_max_position_embeddings"
            limits += [settings.get(name), getattr(text, name, None), getattr(text, "max_position_embeddings", None)]
    return min(filter(None, limits), default=None)

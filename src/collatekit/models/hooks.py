"""Where a hook or a `forward` comes from. We know what some libraries' code does. Other code may do anything."""

import functools
from collections.abc import Iterator

from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# Hooks from these modules treat each token alike. The first ones change what is computed, so a twin keeps them.
_COMPUTING = (
    "torch.distributed.tensor",
    "torch.nn.utils",
    "transformers.distributed",
    "transformers.integrations.tensor_parallel",
    "transformers.models",
    "transformers.utils",  # It records hidden states.
    "trl.trainer",  # It casts the embeddings.
)
_MANAGING = (
    "accelerate.hooks",
    "collatekit",
    "deepspeed",
    "peft.mixed_model",  # These and `modeling_utils` make the embeddings require a gradient, for checkpointing.
    "peft.peft_model",
    "peft.utils",
    "torch.distributed._composable",
    "torch.distributed.fsdp",
    "torch.utils",
    "transformers.integrations.neftune",
    "transformers.modeling_utils",
    "transformers.trainer_utils",  # NEFTune, in transformers 4.
    "trl.models.activation_offloading",
)
_LIBRARIES = ("accelerate", "collatekit", "torch", "transformers", "transformers_modules", "trl")


def _layers(function: object) -> Iterator[object]:
    """The function, and each one that it wraps."""
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__self__") and hasattr(function, "__func__"):
            function = function.__func__
        else:
            yield function
            function = getattr(function, "__wrapped__", None)


def _home(function: object) -> str:
    """`functools.wraps` copies `__module__`, but the globals stay those of the module that holds the code."""
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


def _is_inside(name: str, packages: tuple[str, ...]) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def comes_from(function: object, *packages: str) -> bool:
    """Whether the code that does the work, inside all its wrappers, stands in one of these packages."""
    return _is_inside(_home([*_layers(function)][-1]), packages)


def is_stock(function: object) -> bool:
    """Whether a function and all its wrappers come from transformers, its neighbours or a model's own repository."""
    return all(_is_inside(_home(layer), _LIBRARIES) for layer in _layers(function))


def is_harmless(hook: object) -> bool:
    """Whether a hook gives the same result however the tokens are laid out."""
    if hasattr(hook, "pre_forward"):  # accelerate's hooks are objects, and users subclass them.
        parts = getattr(hook, "hooks", None) or (getattr(hook, "pre_forward", 0), getattr(hook, "post_forward", 0))
        return all(map(is_harmless, parts))
    return comes_from(hook, *_COMPUTING, *_MANAGING)


def is_part_of_the_computation(hook: object) -> bool:
    return comes_from(hook, *_COMPUTING)


def global_hook_tables() -> list[dict[int, object]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]

"""What the hooks of some libraries are known to do. Other hooks may do anything."""

from torch import nn

from ..guesses import comes_from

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

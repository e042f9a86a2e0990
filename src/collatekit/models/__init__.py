"""All that runs a user's torch model. The modules that import torch are imported only once there is such a model."""

from typing import TYPE_CHECKING

from .facts import is_module

if TYPE_CHECKING:
    from .runner import ModelRunner


def runner_for(model: object) -> "ModelRunner | None":
    """A runner for a torch model, and `None` for anything else."""
    if not is_module(model):
        return None
    from .runner import ModelRunner

    return ModelRunner(model)

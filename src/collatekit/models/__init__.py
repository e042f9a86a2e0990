"""All that runs a user's torch model. The modules that import torch are imported only once there is such a model."""

from typing import TYPE_CHECKING

from ..backends import imported_backend

if TYPE_CHECKING:
    from .runner import ModelRunner


def runner_for(model: object) -> "ModelRunner | None":
    """A runner for a torch model, and `None` for anything else."""
    torch = imported_backend("pt")
    if torch is None or not torch.is_model(model):
        return None
    from .runner import ModelRunner

    return ModelRunner(model)

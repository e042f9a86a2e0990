"""Notices an adapter that a model got after the trial, also in a training loop that tells us nothing."""

import sys
import weakref
from typing import TYPE_CHECKING

from ..guesses import live_instances
from .facts import reason_against_adapters

if TYPE_CHECKING:
    from torch import nn


class AdapterWatch:
    """It does not keep the model alive."""

    def __init__(self, model: "nn.Module") -> None:
        self._model = weakref.ref(model)
        self._wrappers: weakref.WeakSet[object] | None = None

    def __call__(self) -> str | None:
        """Why the model cannot be packed any longer, if that is so."""
        model, wrapper_class = self._model(), getattr(sys.modules.get("peft"), "PeftModel", None)
        if model is None or wrapper_class is None:
            return None
        if hasattr(model, "peft_config") or any(weight.requires_grad for weight in model.parameters()):
            self._wrappers = None
            return reason_against_adapters(model)
        if self._wrappers is None:  # Prompt learning freezes the model. So we search once for what wraps it.
            found = live_instances(wrapper_class)
            self._wrappers = weakref.WeakSet(one for one in found if getattr(one, "base_model", None) is model)
        return next(filter(None, map(reason_against_adapters, self._wrappers)), None)

"""Running a user's torch model, and leaving no trace on it."""

import contextlib
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .base import Array, Backend, ModelRunner, Tensor

# Larger buffers are tables and quantized weights, which no forward pass writes to, and too dear to copy.
_LARGEST_COPIED_BUFFER = 2**20


class TorchRunner(ModelRunner):
    def __init__(self, model: Any, backend: Backend) -> None:
        # Compiling for the trial's shapes would be slow, and the other ranks are not waiting for it.
        wrappers = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
        while isinstance(model, wrappers) or "_orig_mod" in model._modules:
            model = model.module if isinstance(model, wrappers) else model._orig_mod
        self._model, self.backend = model, backend
        self.name = type(getattr(model, "get_base_model", lambda: model)()).__name__
        self.config = getattr(model, "config", None)
        self._embeddings = _input_embeddings(model)
        self.vocabulary_size = getattr(self._embeddings, "num_embeddings", None)
        modules = (module for name, module in model.named_modules() if "pos" in name.rpartition(".")[2])
        table = next((module for module in modules if isinstance(module, torch.nn.Embedding)), None)
        self.has_position_table = table is not None
        padding = getattr(table, "padding_idx", None) if type(table) is torch.nn.Embedding else None
        self.reserved_positions = 0 if padding is None else padding + 1
        weights = (*self._embeddings.parameters(), *model.parameters())
        weight = next((weight for weight in weights if weight.is_floating_point()), torch.zeros(()))
        self.dtype = str(weight.dtype).removeprefix("torch.")
        self._device = "cpu" if weight.is_meta else weight.device  # an offloaded model moves its inputs itself

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        # A forward pass may leave caches, hooks and new buffers on a module, so its attributes are put back whole.
        attributes = [vars(owner) for owner in (*self._model.modules(), self.config) if hasattr(owner, "__dict__")]
        tables = [value for held in attributes for value in held.values() if type(value) in (dict, OrderedDict)]
        saved = [(table, table.copy()) for table in (*attributes, *tables)]
        small = (buffer for buffer in self._model.buffers() if buffer.numel() <= _LARGEST_COPIED_BUFFER)
        buffers = [(buffer, buffer.clone()) for buffer in small if not buffer.is_meta]
        try:
            with warnings.catch_warnings(action="ignore"):
                self._model.eval()
                yield
        finally:
            for table, before in saved:
                table.clear()
                table.update(before)
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.data.copy_(before)

    def takes(self, keyword: str) -> bool:
        parameters = inspect.signature(self._model.forward).parameters
        return keyword in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())

    def outputs(self, inputs: Mapping[str, object]) -> Array:
        with torch.no_grad():
            array: Array = self._forward(inputs).float().numpy(force=True)
        return array

    def gradient_reaches(self, inputs: Mapping[str, object], watched: Array, sources: Array) -> bool:
        embedded = []

        def watch(module: object, arguments: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        try:
            with self._embeddings.register_forward_hook(watch), torch.inference_mode(False), torch.enable_grad():
                outputs = self._forward(inputs)[self._moved(watched)]
                [gradient] = torch.autograd.grad(outputs.float().square().sum(), embedded[0])
            reached = (gradient != 0).any(-1).numpy(force=True)
            return bool(reached[sources].any() or not reached[watched].any())
        except Exception:  # whatever a model raises that has no backward pass
            return True

    def _forward(self, inputs: Mapping[str, object]) -> Tensor:
        output = self._model(**self._moved(inputs))
        return output if torch.is_tensor(output) else output.logits if hasattr(output, "logits") else output[0]

    def _moved(self, value: object) -> Any:
        if isinstance(value, Mapping):
            return {name: self._moved(item) for name, item in value.items()}
        return torch.as_tensor(value, device=self._device) if isinstance(value, (np.ndarray, torch.Tensor)) else value


def _input_embeddings(model: Any) -> Any:
    with contextlib.suppress(AttributeError, NotImplementedError):
        if isinstance(embeddings := model.get_input_embeddings(), torch.nn.Module):
            return embeddings
    return next((module for module in model.modules() if isinstance(module, torch.nn.Embedding)), torch.nn.Identity())

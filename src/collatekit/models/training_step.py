"""Computing a training step's loss on a user's torch model, to see what that loss does. Use it inside `borrowed`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.nn import functional

from ..backends import Array, Tensor
from ..errors import UnreachableLabel
from ..rows.conventions import IGNORED_LABEL
from .facts import body_of, has_language_head, models_in
from .runner import ModelRunner

Loss = Callable[[Mapping[str, Any]], Tensor | None]  # calls the model on a batch
_DIFFERENCES = (torch.sub, torch.Tensor.sub, torch.Tensor.__sub__, functional.mse_loss, functional.l1_loss)
_Call = tuple[tuple[Any, ...], dict[str, Any]]


class CellGradients(NamedTuple):
    """What the gradient of a loss says about each cell of a batch."""

    scored: Array  # whether the loss has a gradient in the cell's last hidden state
    trained_ids: Array | None  # the id whose logit has the largest gradient; `None` if a fused head builds no logits
    size: float  # a sum of the gradient, which tells one gradient from another


class _ModelWasCalled(Exception):
    pass


class _LabelWatch(torch.overrides.TorchFunctionMode):
    """torch checks neither that a probability or a cosine can reach its target, nor that each row meets its own."""

    def __init__(self, labels: object) -> None:
        super().__init__()
        self._labels = torch.as_tensor(labels).tolist() if len(getattr(labels, "shape", ())) == 1 else []
        self._cosines: object = None

    def _spreads_labels(self, first: object, second: object) -> bool:
        if not (torch.is_tensor(first) and torch.is_tensor(second) and len(self._labels) > 1):
            return False
        flat, column = sorted((first, second), key=torch.Tensor.dim)
        has_shapes = (flat.shape, column.shape) == ((len(self._labels),), (len(self._labels), 1))
        return has_shapes and flat.tolist() == self._labels != column.flatten().tolist()

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function in _DIFFERENCES and len(args) > 1 and self._spreads_labels(*args[:2]):
            raise ValueError(
                "The loss compares each output with the labels of all rows. Call squeeze(-1) on the outputs"
            )
        is_cosine = function is functional.mse_loss and args[0] is self._cosines
        if is_cosine or function is functional.binary_cross_entropy_with_logits:
            lowest, kind = (-1, "cosine") if is_cosine else (0, "probability")
            if len(wrong := args[1][((args[1] < lowest) & (args[1] != IGNORED_LABEL)) | (args[1] > 1)]):
                raise UnreachableLabel(f"The loss compares a {kind} with the label {wrong[0].item():g}")
        result = function(*args, **kwargs or {})
        self._cosines = result if function is torch.cosine_similarity else self._cosines
        return result


class TrainingStep:
    def __init__(self, runner: ModelRunner, loss: Loss | None, batch: Mapping[str, Any]) -> None:
        """Without a `loss`, it takes the model's own."""
        self.runner, self._loss, self._batch = runner, loss or self._model_loss, batch

    def _model_loss(self, batch: Mapping[str, Any]) -> Tensor | None:
        """Columns that the model cannot take are left to the user's training loop."""
        output = self.runner._call({name: value for name, value in batch.items() if self.runner.takes(name)})
        return output.get("loss") if isinstance(output, Mapping) else None

    def _run(self) -> Tensor | None:
        return self._loss(self.runner._moved(self._batch))

    def loss(self) -> float | None:
        with torch.inference_mode(False), torch.no_grad(), _LabelWatch(self._batch.get("labels")):
            loss = self._run()
        return None if loss is None else loss.float().mean().item()

    def trace(self, shape: Sequence[int]) -> CellGradients | None:
        """`None` if the loss reads no cell of a language model. It keeps no gradient and no activation."""
        states: list[Tensor] = []
        logits: list[Tensor] = []

        def watch(seen: list[Tensor], module: object, arguments: object, output: Any) -> None:
            values = output if torch.is_tensor(output) else output[0]
            # Prompt tuning puts cells before each row. A pass without gradients is that of a reference.
            if torch.is_grad_enabled() and values.ndim == 3 and len(values) == shape[0] and values.shape[1] >= shape[1]:
                seen.append(values.requires_grad_())

        with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
            for weight in self.runner.model.parameters():
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(False)
            # Gradient checkpointing asks for the gradient of the embeddings, which would keep all activations.
            stack.enter_context(self.runner.embeddings.register_forward_hook(lambda _, ids, output: output.detach()))
            for model in filter(has_language_head, models_in(self.runner.model)):
                head = cast(Any, model).get_output_embeddings()
                stack.enter_context(body_of(model).register_forward_hook(functools.partial(watch, states)))
                stack.enter_context(head.register_forward_hook(functools.partial(watch, logits)))
            loss = self._run()
            if loss is None or not loss.requires_grad or not states + logits:
                return None
            gradients = torch.autograd.grad(loss.float().mean(), logits + states, allow_unused=True)
        for index, gradient in enumerate(gradients):
            if gradient is not None and gradient.any():
                sizes, ids = gradient[:, -shape[1] :].abs().max(-1)
                trained_ids = ids.numpy(force=True) if index < len(logits) else None
                return CellGradients(
                    (sizes > 0).numpy(force=True), trained_ids, gradient.float().clamp(min=0).sum().item()
                )
        return None

    def inputs(self) -> Mapping[str, Any]:
        """The keywords that the loss passes to the model. The model itself does not run."""
        call = self._first_call([self.runner.model])
        return self._batch if call is None or call[0] else call[1]

    def tokens(self) -> dict[str, Tensor]:
        """The ids and the mask that reach the model's body, also if the loss itself tokenizes. Nothing runs."""
        call = self._first_call([*map(body_of, models_in(self.runner.model)), self.runner.embeddings])
        inputs = {} if call is None else dict(zip(["input_ids"], call[0], strict=False)) | call[1]
        return {name: inputs[name] for name in ("input_ids", "attention_mask") if torch.is_tensor(inputs.get(name))}

    def _first_call(self, modules: Sequence[torch.nn.Module]) -> _Call | None:
        def stop(module: object, arguments: tuple[object, ...], keywords: dict[str, Any]) -> None:
            raise _ModelWasCalled(arguments, keywords)

        try:
            with contextlib.ExitStack() as stack, torch.no_grad():
                for module in modules:
                    stack.enter_context(module.register_forward_pre_hook(stop, with_kwargs=True))
                self._run()
        except _ModelWasCalled as called:
            return called.args[0], called.args[1]
        return None

"""Computing a training step's loss on a user's torch model, to see what that loss does. Use it inside `borrowed`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..backends import Array, Tensor
from ..rows.conventions import IGNORED_LABEL
from .runner import ModelRunner

Loss = Callable[[Mapping[str, Any]], Tensor | None]  # calls the model on a batch


class Step(NamedTuple):
    loss: float | None  # `None` if the model gave none
    trained_ids: Array | None  # for each cell, the id whose logit the loss pushes up, or -100; `None` if not known


class _ModelWasCalled(Exception):
    pass


def model_loss(runner: ModelRunner, batch: Mapping[str, Any]) -> Tensor | None:
    """The model's own loss. Columns that the model cannot take are left to the user's training loop."""
    output = runner._call({name: value for name, value in batch.items() if runner.takes(name)})
    return output.get("loss") if isinstance(output, Mapping) else None


def run_step(runner: ModelRunner, compute_loss: Loss, batch: Mapping[str, Any], trace_targets: bool) -> Step:
    """No weight gets a gradient. With `trace_targets`, the gradient of the logits tells what each cell learns."""
    head = getattr(runner.model, "get_output_embeddings", lambda: None)() if trace_targets else None
    logits: list[Tensor] = []

    def watch(module: object, arguments: object, output: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # From here on only, so that the model's body keeps no activations.
        logits.append(output.detach().requires_grad_())
        return logits[-1].clone()

    watching = contextlib.nullcontext() if head is None else head.register_forward_hook(watch)
    with watching, torch.inference_mode(False), torch.no_grad():
        loss = compute_loss(runner._moved(batch))
        if loss is None:
            return Step(None, None)
        loss = loss.float().mean()
        gradients = torch.autograd.grad(loss, logits, allow_unused=True) if logits and loss.requires_grad else ()
    gradient = next((one for one in gradients if one is not None), None)
    if gradient is None:
        return Step(loss.item(), None)
    lowest, ids = gradient.min(-1)
    return Step(loss.item(), torch.where(lowest < 0, ids, IGNORED_LABEL).numpy(force=True))


def model_inputs(runner: ModelRunner, compute_loss: Loss, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """The keywords that `compute_loss` passes to the model for this batch. The model itself does not run."""

    def stop(module: object, arguments: tuple[object, ...], keywords: dict[str, Any]) -> None:
        raise _ModelWasCalled(batch if arguments else keywords)

    try:
        with runner.model.register_forward_pre_hook(stop, with_kwargs=True), torch.no_grad():
            compute_loss(runner._moved(batch))
    except _ModelWasCalled as called:
        inputs: Mapping[str, Any] = called.args[0]
        return inputs
    return batch

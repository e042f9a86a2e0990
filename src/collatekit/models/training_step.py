"""Computing a training step's loss on a user's torch model, to see what that loss does. Use it inside `borrowed`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..backends import Array
from .facts import body_of, has_language_head, models_in
from .loss_watch import LossWatch, Misuse
from .runner import ModelRunner

Loss = Callable[[Mapping[str, Any]], Tensor | None]  # calls the model on a batch
_Call = tuple[tuple[Any, ...], dict[str, Any]]
_STEPS = 20  # towards the optimum of a loss


class CellGradients(NamedTuple):
    """What the gradient of a loss says about each cell of a batch."""

    scored: Array  # whether the loss has a gradient in the cell's last hidden state
    trained_ids: Array | None  # the id whose logit has the largest gradient; `None` if a fused head builds no logits
    size: float  # a sum of the gradient, which tells one gradient from another


class Optimum(NamedTuple):
    loss: float
    outputs: Array  # for each row
    is_at_rest: bool  # whether no gradient is left


class _ModelWasCalled(Exception):
    pass


class _ActivationIsGone(Exception):
    pass


def _refuse_backward(activation: object) -> Tensor:
    raise _ActivationIsGone


def _weights_before(loss: Tensor) -> set[int]:
    """The `id` of each weight that the loss has a gradient for."""
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in nodes)
    return {id(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}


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

    def loss(self) -> tuple[float | None, Misuse | None]:
        with torch.inference_mode(False), torch.no_grad(), LossWatch(self._batch.get("labels")) as watch:
            loss = self._run()
        return None if loss is None else loss.float().mean().item(), watch.misuse

    @contextlib.contextmanager
    def _without_activations(self) -> Iterator[contextlib.ExitStack]:
        """Gradients are on, but only for the tensors that a hook asks for."""
        with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
            for weight in self.runner.model.parameters():
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(False)
            # Gradient checkpointing asks for the gradient of the embeddings, which would keep all activations.
            stack.enter_context(self.runner.embeddings.register_forward_hook(lambda _, ids, output: output.detach()))
            yield stack

    def _heads(self) -> list[torch.nn.Linear]:
        """The linear layers that come after a model's body."""
        inner = {module for model in models_in(self.runner.model) for module in body_of(model).modules()}
        inner -= {cast(Any, model).get_output_embeddings() for model in models_in(self.runner.model)}
        return [one for one in self.runner.model.modules() if isinstance(one, torch.nn.Linear) and one not in inner]

    def head_outputs(self) -> Array | None:
        """What the last linear layer after the body gives, or `None` if none runs. It measures the rounding."""
        outputs: list[Tensor] = []
        with contextlib.ExitStack() as stack, torch.no_grad(), self.runner._watch:
            for head in self._heads():
                stack.enter_context(head.register_forward_hook(lambda _, inputs, output: outputs.append(output)))
            self._run()
        return outputs[-1].float().numpy(force=True) if outputs else None

    @contextlib.contextmanager
    def _free_logits(self, cells: Sequence[int]) -> Iterator[dict[torch.Size, Tensor]]:
        """Variables that start at 0 take the place of the heads' outputs for these cells. The last head's is last."""
        logits: dict[torch.Size, Tensor] = {}  # A head may run twice, and another layer may come before it.

        def replace(module: object, inputs: object, output: Tensor) -> Tensor:
            if output.shape[:-1][: len(cells)] != tuple(cells):
                return output
            zeros = logits.pop(output.shape, torch.zeros_like(output, dtype=torch.float32, requires_grad=True))
            return logits.setdefault(output.shape, zeros).to(output, copy=True)

        with self._without_activations() as stack:
            for head in self._heads():
                stack.enter_context(head.register_forward_hook(replace))
            yield logits

    def optimum(self, row_count: int) -> Optimum | None:
        """Train the heads' outputs themselves, as a perfect model would. `None` if the loss reads no such outputs."""
        with self._free_logits([row_count]) as logits:
            if (loss := self._run()) is None or not loss.requires_grad or not logits:
                return None
            free = list(logits.values())
            # Rprop doubles its step while the direction stays, so it reaches targets of any size.
            optimizer = torch.optim.Rprop(free, lr=1, etas=(0.5, 2), step_sizes=(0, 2**_STEPS))
            for _ in range(_STEPS):
                optimizer.zero_grad()
                loss.float().mean().backward(inputs=free)
                if is_at_rest := not any(one.grad is not None and one.grad.any() for one in free):
                    break
                optimizer.step()
                loss = cast(Tensor, self._run())
        outputs = torch.cat([one.flatten(1) for one in free], 1)
        return Optimum(loss.float().mean().item(), outputs.numpy(force=True), is_at_rest)

    def gradient_at_equal_logits(self, cells: Sequence[int]) -> Array | None:
        """The gradient in a head's outputs for these cells, if all are 0. `None` if the loss reads no such outputs."""
        with self._free_logits(cells) as logits:
            if (loss := self._run()) is None or not loss.requires_grad or not logits:
                return None
            [gradient] = torch.autograd.grad(loss.float().mean(), logits.popitem()[1], allow_unused=True)
        if gradient is None:
            return None
        # A decoder's classifier gives logits for each token, and then picks one token.
        return gradient.nan_to_num().reshape(*cells, -1, gradient.shape[-1]).sum(-2).numpy(force=True)

    def reached_weights(self) -> set[int] | None:
        """The `id` of each weight that the loss trains. `None` if that cannot be told."""
        loss, has_gradients = None, list[bool]()
        with (
            contextlib.suppress(_ActivationIsGone),  # A loss may run a backward pass of its own.
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_backward),  # The graph is enough.
            self.runner.embeddings.register_forward_hook(lambda *_: has_gradients.append(torch.is_grad_enabled())),
        ):
            loss = self._run()
        is_known = has_gradients and all(has_gradients)  # A body under `no_grad` is meant to stay.
        return _weights_before(loss) if loss is not None and is_known else None

    def trace(self, shape: Sequence[int]) -> CellGradients | None:
        """`None` if the loss reads no cell of a language model. It keeps no gradient and no activation."""
        states: list[Tensor] = []
        logits: list[Tensor] = []

        def watch(seen: list[Tensor], module: object, arguments: object, output: Any) -> None:
            values = output if torch.is_tensor(output) else output[0]
            # Prompt tuning puts cells before each row. A pass without gradients is that of a reference.
            if torch.is_grad_enabled() and values.ndim == 3 and len(values) == shape[0] and values.shape[1] >= shape[1]:
                seen.append(values.requires_grad_())

        with self._without_activations() as stack:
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
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: inputs[name] for name in names if torch.is_tensor(inputs.get(name))}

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

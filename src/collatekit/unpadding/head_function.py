"""The head of a language model as a function of the hidden states, and two ways to call it with little memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..models.facts import has_router_loss
from ..models.twin import Twin
from .lazy import LazyTensor, Snapshot
from .model_call import ModelCall, ModelForward

# Beyond this many chunks, adding their gradients in bfloat16 would lose too much.
_MOST_ROUNDED_SUMS = 16


class HeadFunction:
    """A twin of the model whose body only returns the hidden states that it is given.

    So the model's own code runs, with its scale, its soft cap and its adapters, but no hook of FSDP2 does. The weights
    are arguments too, which lets autograd see them.

    Args:
        call: The call of the model with the head.
        forward: Its plain `forward`.
        body: Its body.
        output_type: What the body returns.
    """

    def __init__(self, call: ModelCall, forward: ModelForward, body: nn.Module, output_type: type) -> None:
        twin = Twin(call.module, hollow=body, is_for_trial=False)
        self._forward, self._body, self._output_type = twin.of(forward), twin.of(body), output_type
        tables = [module._parameters for module in twin.modules]
        self._slots = [(table, name) for table in tables for name, weight in table.items() if weight is not None]
        self.weights = [weight for table in tables for weight in table.values() if weight is not None]
        self._fill([None] * len(self._slots), None)
        self._arguments = {call.token_input: call.arguments[call.token_input], "return_dict": True, **call.options}
        if has_router_loss(call.config) or "output_router_logits" in call.options:
            self._arguments["output_router_logits"] = False

    def __call__(self, hidden_states: Tensor, *weights: Tensor) -> Tensor:
        self._fill(weights, lambda *args, **kwargs: self._output_type(last_hidden_state=hidden_states))
        try:
            logits: Tensor = self._forward(**self._arguments).logits
            return logits
        finally:
            self._fill([None] * len(weights), None)

    def _fill(self, weights: Sequence[Any], body: Callable[..., object] | None) -> None:
        """Between calls the twin holds no tensor, because only a garbage collection frees it."""
        vars(self._body)["forward"] = body
        for (table, name), weight in zip(self._slots, weights, strict=True):
            table[name] = weight


def _gradients(
    function: Callable[..., Tensor], ctx: Any, inputs: Sequence[Tensor], of_result: Tensor
) -> list[Tensor | None]:
    """Run the function again in the backward pass. The `inputs` are the last ones of the autograd function."""
    needed, for_second_order = ctx.needs_input_grad[-len(inputs) :], torch.is_grad_enabled()
    # Views keep the graph, and are tensors of their own even where two inputs are one.
    with torch.enable_grad():
        pairs = zip(inputs, needed, strict=True)
        inputs = [one.view_as(one) if for_second_order else one.detach().requires_grad_(need) for one, need in pairs]
        result = function(*inputs)
    wanted = [one for one in inputs if one.requires_grad]
    found = iter(torch.autograd.grad(result, wanted, of_result, create_graph=for_second_order, allow_unused=True))
    return [next(found) if one.requires_grad else None for one in inputs]


class SummedLoss(torch.autograd.Function):
    """The sum of the cross-entropy over many tokens, of which only a chunk has logits at any time.

    Each chunk gets its gradient at once. Keeping it for the backward pass would mean running the head twice.
    """

    @staticmethod
    def forward(
        ctx: Any, head: HeadFunction, snapshot: Snapshot, chunk: int, targets: Tensor, *inputs: Tensor
    ) -> Tensor:
        states, *weights = inputs
        needed = ctx.needs_input_grad[4:]
        leaves = [weight.detach().requires_grad_(need) for weight, need in zip(weights, needed[1:], strict=True)]
        is_long = len(targets) > _MOST_ROUNDED_SUMS * chunk
        total, of_states = torch.zeros((), device=targets.device), []
        of_weights: list[Tensor | None] = [None] * len(leaves)
        # Checkpointing and offloading must not take over the tensors of this short-lived graph.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            for rows, wanted in zip(states.detach().split(chunk), targets.split(chunk), strict=True):
                loss = _summed_loss(head, snapshot, wanted, rows.requires_grad_(), *leaves)
                trained = [rows, *(leaf for leaf in leaves if leaf.requires_grad)]
                found = iter(torch.autograd.grad(loss, trained, materialize_grads=True))
                total += loss.detach().to(total.device)
                of_states.append(next(found))
                for index in (index for index, leaf in enumerate(leaves) if leaf.requires_grad):
                    gradient, so_far = next(found), of_weights[index]
                    if so_far is None:
                        is_rounded = gradient.dtype == torch.float16 or (is_long and gradient.dtype == torch.bfloat16)
                        of_weights[index] = gradient.float() if is_rounded else gradient
                    else:
                        so_far.add_(gradient)
        ctx.save_for_backward(*inputs, torch.cat(of_states), *of_weights)
        ctx.function = functools.partial(_summed_loss, head, snapshot, targets)
        return total

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, gradients = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        if torch.is_grad_enabled():  # A second derivative needs the graph.
            return None, None, None, None, *_gradients(ctx.function, ctx, inputs, of_loss)
        scaled = (None if one is None else one * of_loss.to(one.device) for one in gradients)
        return None, None, None, None, *scaled


def _summed_loss(head: HeadFunction, snapshot: Snapshot, targets: Tensor, states: Tensor, *weights: Tensor) -> Tensor:
    with snapshot.autocast():
        logits = head(states[None], *weights)[0]
    precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(precise, targets.to(logits.device), reduction="sum")


class AllLogits(torch.autograd.Function):
    """The logits of all cells, computed if somebody reads them. The backward pass then runs the head again.

    `compute` maps the `inputs` to the logits, and `values` are those inputs as they are to be read. `scored_logits` are
    an input so that the hooks of FSDP2 on the real head run before this backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        compute: Callable[..., Tensor],
        on_watch: Callable[[], None],
        values: Sequence[Tensor] | None,
        scored_logits: Tensor,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.compute, ctx.values = compute, inputs if values is None else values
        detached, shape = [one.detach() for one in ctx.values], (*inputs[0].shape[:2], scored_logits.shape[-1])
        return LazyTensor(torch.no_grad()(lambda: compute(*detached)), on_watch, shape, scored_logits)

    @staticmethod
    def backward(ctx: Any, of_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        if of_logits is None:
            return (None,) * (4 + len(ctx.values))
        return None, None, None, None, *_gradients(ctx.compute, ctx, ctx.values, of_logits)

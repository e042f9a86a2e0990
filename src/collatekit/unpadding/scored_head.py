"""Running the head of a language model only on the tokens that have a label.

The body returns only the hidden states of those tokens, and the model's own `forward` goes on with them. When it calls
`cross_entropy`, that call gets their labels. So the model adds its own terms, such as a router's loss, and divides as
it always does. Where the logits would be too large, all tokens but one go through `SummedLoss` first.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..models.facts import text_config
from ..rows.conventions import IGNORED_LABEL
from .head_function import AllLogits, HeadFunction, SummedLoss
from .lazy import Snapshot
from .model_call import ModelCall, Output
from .outputs import output_of

# Each logit takes up to 20 bytes in a step: its own, a copy in float32, the softmax and their gradients.
_MOST_LOGITS = 2**26


def tokens_in_a_chunk(config: object) -> int:
    return max(_MOST_LOGITS // int(text_config(config).vocab_size), 1)


class ReplacedCrossEntropy(torch.overrides.TorchFunctionMode):
    """Inside this, and only in this thread, `cross_entropy` calls the given function."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return (self._replacement if function is functional.cross_entropy else function)(*args, **(kwargs or {}))


class ScoredHead:
    """For one call. `narrow` takes the output of the body, and `finish` that of the model.

    Args:
        call: It has the labels, and takes our indices to the device.
        shifts: Whether the logits of a cell are scored on the label of the next cell.
        chunk: The most tokens that may have logits at one time.
    """

    def __init__(self, call: ModelCall, shifts: bool, chunk: int) -> None:
        targets = call.targets(shifts)
        cells = np.flatnonzero(targets != IGNORED_LABEL)
        self.count, self._chunk = len(cells), chunk
        # Two more cells without a target: a model may drop the last cell, and it needs one even if no token is scored.
        self._cells = call.upload.add(np.append(cells, [0, 0]))
        self._targets = call.upload.add(np.append(targets[cells], [IGNORED_LABEL] * 2))
        self._chunked = self.count - 1 if self.count > chunk else 0  # how many tokens go through `SummedLoss`

    def narrow(
        self,
        output: Output,
        head: HeadFunction,
        snapshot: Snapshot,
        until_the_model_returns: contextlib.ExitStack,
        on_read: Callable[[], None],
        are_gathered: bool = False,
    ) -> Output:
        """`on_read` is called if the logits of all cells are needed after all."""
        self._head, self._snapshot, self._on_read = head, snapshot, on_read
        self._states: Tensor = output.last_hidden_state
        # FSDP2 frees the weights that it has gathered, so the logits need a copy.
        self._values = [self._states, *(weight.detach().clone() for weight in head.weights)] if are_gathered else None

        on = self._states.device
        scored, self._earlier_sum = self._states.flatten(0, 1).index_select(0, self._cells.on(on)), None
        if self._chunked:
            earlier, scored = scored.split([self._chunked, len(scored) - self._chunked])
            targets = self._targets.on(on)[: self._chunked]
            self._earlier_sum = SummedLoss.apply(head, snapshot, self._chunk, targets, earlier, *head.weights)
        until_the_model_returns.enter_context(ReplacedCrossEntropy(self._cross_entropy))
        return output_of(type(output), dict(output) | {"last_hidden_state": scored[None]})

    def _cross_entropy(self, logits: Tensor, labels_of_all_cells: Tensor, reduction: str, **defaults: object) -> Tensor:
        targets = self._targets.on(logits.device)[self._chunked :][: len(logits)]
        if self._earlier_sum is None:
            return functional.cross_entropy(logits, targets, reduction=reduction)
        last = functional.cross_entropy(logits, targets, reduction="sum")
        total: Tensor = self._earlier_sum.to(last.device) + last
        return (total / self.count if reduction == "mean" else total).to(last.dtype)

    def finish(self, output: Output) -> Output:
        compute = functools.partial(_all_logits, self._head, self._snapshot, self._on_read, output.logits.dtype)
        on_watch = functools.partial(_refuse_backward_pass, output.logits.grad_fn, self._on_read)
        inputs = output.logits, self._states, *self._head.weights
        output["logits"] = AllLogits.apply(compute, on_watch, self._values, *inputs)
        return output


def _refuse_backward_pass(scored_logits: torch.autograd.graph.Node | None, on_read: Callable[[], None]) -> None:
    """The model's loss has not read the logits of all cells, so they would silently get no gradient from it."""

    def refuse(gradients: Sequence[Tensor | None]) -> None:
        if any(gradient is not None for gradient in gradients):
            raise RuntimeError(
                "The program asks for the gradient of the logits, but collatekit.unpad has computed the model's loss "
                "without them. Later calls compute all logits, so make this call again."
            )

    on_read()
    if scored_logits is not None:
        scored_logits.register_prehook(refuse)


def _all_logits(
    head: HeadFunction, snapshot: Snapshot, on_read: Callable[[], None], dtype: torch.dtype, *inputs: Tensor
) -> Tensor:
    snapshot.require_no_change("logits of a training step", "Read them before the optimizer's step.")
    on_read()
    with snapshot.autocast():
        logits = head(*inputs).to(dtype)
    torch.clear_autocast_cache()
    return logits


def is_ordinary(weight: Tensor) -> bool:
    """Whether a head can use this weight as it is: it is whole, in memory and not quantized."""
    is_plain = type(weight) in (nn.Parameter, Tensor) and not hasattr(weight, "ds_id")
    return is_plain and weight.is_floating_point() and not weight.is_meta

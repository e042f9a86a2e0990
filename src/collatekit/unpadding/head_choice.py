"""Whether the head of a call may run only on scored tokens, and the trial that shows that this is exact."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..backends import Array
from ..guesses import is_stock
from ..models.facts import has_language_head
from ..models.runner import RoundingWatch
from ..models.twin import is_fsdp2, quiet_twin
from ..rows.conventions import IGNORED_LABEL
from . import gain
from .body_call import BodyCall
from .callers import Caller
from .head_function import HeadFunction
from .inventory import Inventory, has_unknown_hook
from .lazy import Snapshot
from .model_call import ModelCall, ModelForward, Output
from .outputs import Shape
from .patch import has_foreign_forward
from .scored_head import ReplacedCrossEntropy, ScoredHead, is_ordinary, tokens_in_a_chunk
from .stand_in import StandInBody, small_batch

_DEFAULTS = {"weight": None, "size_average": None, "ignore_index": IGNORED_LABEL, "reduce": None, "label_smoothing": 0}


def head_choice(call: BodyCall) -> "HeadChoice | None":
    """`None` unless only code that we know stands between the body and the loss. Other code may read any logit."""
    if not call.heads or call.patch.is_replica:
        return None
    caller = call.heads[-1]
    model, outer = caller.patch.module, caller.call
    if caller.patch.method != "forward" or caller.finish is not None or "labels" not in outer.arguments:
        return None
    if not torch.is_grad_enabled() or call.label_name is None or gain.is_narrow(call) or not has_language_head(model):
        return None
    kept, inventory = outer.arguments.get("logits_to_keep", 0), caller.patch.inventory(call.module)
    wants_all = call.handle._why_all_logits is not None or not isinstance(kept, int) or kept != 0
    wants_tuple = not outer.asks_for("return_dict", default=True)
    if wants_all or wants_tuple or outer.shape != call.shape or outer.unknown_arguments - call.media.keys():
        return None
    has_hooks = inventory.unknown_hook() is not None or has_unknown_hook(call.module)
    has_hooks |= any(map(has_foreign_forward, inventory.modules))
    functions = caller.patch.plain, type(model).forward, vars(model).get("_loss_function")
    # Logits that are computed later would draw other noise.
    is_known = not has_hooks and not inventory.active_noise(model) and all(map(is_stock, filter(None, functions)))
    return HeadChoice(call, caller, inventory) if is_known else None


class HeadChoice:
    """For one call. Make it before the body runs, so that its indices go with the body's."""

    def __init__(self, call: BodyCall, caller: Caller, inventory: Inventory) -> None:
        self._call, self._caller, self._inventory, self._model = call, caller, inventory, caller.patch.module
        code = type(self._model).forward, vars(self._model).get("_loss_function"), functional.cross_entropy
        labels = call.label_name, *caller.call.for_the_head
        self._key = "head", caller.call.switches, labels, code, inventory.setting(self._model)
        self._scored = self._if_it_gains()

    def _if_it_gains(self) -> ScoredHead | None:
        if (shifts := self._inventory.findings.get(self._key)) is None:
            return None
        scored = ScoredHead(self._call, shifts, chunk := tokens_in_a_chunk(self._model.config))
        return scored if scored.count <= gain.WORTHWHILE * self._call.size or self._call.size > chunk else None

    def narrow(self, output: Output, sample: Output, shape: Shape) -> Output:
        """What the head gets for this `output`. The body itself returned the `sample` for a batch of `shape`."""
        call, caller, inventory = self._call, self._caller, self._inventory
        # Only now has FSDP2 gathered the weights of the head, if it is going to keep them.
        weights = list(inventory.weights())
        if "last_hidden_state" not in getattr(output, "keys", dict)() or not all(map(is_ordinary, weights)):
            return output
        if not output.last_hidden_state.requires_grad and not inventory.is_trained():
            return output
        if self._key not in inventory.findings:
            inventory.findings[self._key] = self._try(sample, shape)
            self._scored = self._if_it_gains()
        if self._scored is None:
            return output
        head = HeadFunction(caller.call, caller.patch.plain, call.module, type(output))
        are_gathered = any(map(is_fsdp2, modules := [self._model, *inventory.modules]))
        current = _shards(modules, weights).copy if are_gathered else inventory.weights
        snapshot = Snapshot(current, inventory.state, output.last_hidden_state.device.type)
        caller.finish, stack = self._scored.finish, caller.until_it_returns
        return self._scored.narrow(output, head, snapshot, stack, call.handle._keep_all_logits, are_gathered)

    def _try(self, sample: Output, shape: Shape) -> bool | None:
        """Whether the model shifts its labels, or `None` if the head has to run on all cells."""
        with quiet_twin(self._model, hollow=self._call.module) as twin:
            # transformers names the head only if the body has embeddings, and a hollow body has none.
            model: Any = self._model
            head = twin.of(model.get_output_embeddings())
            vars(twin.module)["get_output_embeddings"] = lambda: head
            body = StandInBody(twin.of(self._call.module), self._call.patch, sample, shape)
            trial = _HeadTrial(twin.module, twin.of(self._caller.patch), body, self._caller.call)
            try:
                return trial.shifts()
            except Exception as error:  # A model may raise anything.
                self._call.handle._keep_all_logits(f"its trial failed ({type(error).__name__}: {error!s:.200})")
                return None


def _shards(modules: Sequence[Any], weights: Sequence[Tensor]) -> list[Tensor]:
    """This rank's parts of weights that FSDP2 has gathered. The optimizer changes those parts."""
    shards, gathered = [], set(weights)
    for state in {module._get_fsdp_state() for module in modules if is_fsdp2(module)}:
        groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
        held = (weight for group in groups for weight in group.fsdp_params)
        shards += [one.sharded_param._local_tensor for one in held if vars(one).get("_unsharded_param") in gathered]
    return shards


class _HeadTrial:
    def __init__(self, model: nn.Module, forward: ModelForward, body: StandInBody, like: ModelCall) -> None:
        self._call, self._forward, self._body = ModelCall(model, small_batch(like)), forward, body

    def shifts(self) -> bool | None:
        """A fused head never calls `cross_entropy`. That comes first, since its kernel must not get other shapes."""
        first, calls = self._without_cross_entropy(last_seed=0)
        if len(calls) != 1:
            return None
        [(labels, options)] = calls
        is_usual = options.pop("reduction") in ("mean", "sum") and all(
            options[name] == _DEFAULTS[name] for name in options
        )
        # A term such as a z-loss reads the logits in another way.
        if not is_usual or not torch.equal(first.loss, self._without_cross_entropy(last_seed=1)[0].loss):
            return None
        rows, width = self._call.shape
        labels = np.pad(labels.reshape(rows, -1), ((0, 0), (0, 1)), constant_values=IGNORED_LABEL)[:, :width]
        shifts = next(shifts for shifts in (True, False) if np.array_equal(self._call.targets(shifts), labels.ravel()))
        self._body.restart()
        with RoundingWatch() as watch:
            expected = self._forward(**self._call.arguments)
        is_exact = all(
            self._matches(self._run(ScoredHead(self._call, shifts, size)), expected, watch) for size in (3, 99)
        )
        return shifts if is_exact else None

    def _without_cross_entropy(self, last_seed: int) -> tuple[Output, list[tuple[Array, dict[str, object]]]]:
        calls = []

        def record(logits: Tensor, labels: Tensor, **options: object) -> Tensor:
            calls.append((labels.numpy(force=True), options))
            return logits.new_zeros(())

        self._body.restart(last_seed=last_seed)
        with ReplacedCrossEntropy(record):
            return self._forward(**self._call.arguments), calls

    def _run(self, scored: ScoredHead) -> Output:
        def narrow(output: Output) -> Output:
            head = HeadFunction(self._call, self._forward, self._body.module, type(output))
            snapshot = Snapshot(list, tuple, output.last_hidden_state.device.type)
            return scored.narrow(output, head, snapshot, stack, lambda: None)

        self._body.restart(then=narrow)
        with contextlib.ExitStack() as stack:
            stack.callback(self._body.restart)  # A circle through `narrow` would keep the weights alive.
            output = self._forward(**self._call.arguments)
        return scored.finish(output)

    def _matches(self, found: Output, expected: Output, watch: RoundingWatch) -> bool:
        pairs = [(found[name], value) for name, value in expected.items() if isinstance(value, Tensor)]
        return list(found) == list(expected) and all(
            (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            and (ours - theirs).float().norm() <= watch.rounding * theirs.float().norm()
            for ours, theirs in pairs
        )

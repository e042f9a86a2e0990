"""Whether the head of a call may run only on scored tokens, and the trial that shows that this is exact."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..guesses import is_stock
from ..models.facts import has_language_head
from ..models.runner import RoundingWatch
from ..models.twin import Twin, is_fsdp2, quiet_twin
from ..rows.conventions import IGNORED_LABEL
from . import gain
from .callers import Caller
from .head_function import HeadFunction
from .inventory import has_unknown_hook
from .lazy import Snapshot
from .model_call import ModelCall
from .patch import Patch, has_foreign_forward
from .scored_head import ReplacedCrossEntropy, ScoredHead, is_ordinary, tokens_in_a_chunk
from .stand_in import StandInBody, small_batch

_DEFAULTS = {"weight": None, "size_average": None, "ignore_index": IGNORED_LABEL, "reduce": None, "label_smoothing": 0}


def may_score(caller: Caller, body: nn.Module, call: ModelCall) -> bool:
    """Whether only code that we know stands between the body and the loss. Other code may read any logit."""
    model = caller.patch.module
    if caller.patch.method != "forward" or caller.head is not None or "labels" not in caller.arguments:
        return False
    if not torch.is_grad_enabled() or call.label_name is None or gain.is_narrow(call) or not has_language_head(model):
        return False
    outer, inventory = ModelCall(caller.arguments), caller.patch.inventory(body)
    wants_all = caller.patch.handle._why_all_logits is not None or not _is_zero(
        outer.arguments.get("logits_to_keep", 0)
    )
    wants_tuple = not outer.arguments.get("return_dict", getattr(model.config, "return_dict", True))
    if wants_all or wants_tuple or outer.shape != call.shape or outer.unknown_arguments - call.media.keys():
        return False
    has_hooks = inventory.unknown_hook() is not None or has_unknown_hook(body)
    has_hooks |= any(map(has_foreign_forward, inventory.modules))
    functions = caller.patch.plain, type(model).forward, vars(model).get("_loss_function")
    # Logits that are computed later would draw other noise.
    return not has_hooks and not inventory.active_noise(model) and all(map(is_stock, filter(None, functions)))


def _is_zero(value: object) -> bool:
    return isinstance(value, int) and value == 0


class HeadChoice:
    """For one call that `may_score`. Make it before the body runs, so that its indices go with the body's."""

    def __init__(self, caller: Caller, patch: Patch, call: ModelCall) -> None:
        self._caller, self._patch, self._call, self._outer = caller, patch, call, ModelCall(caller.arguments)
        self._model, self._inventory = caller.patch.module, caller.patch.inventory(patch.module)
        self._findings = caller.patch.findings(patch.module)
        code = type(self._model).forward, vars(self._model).get("_loss_function"), functional.cross_entropy
        labels = call.label_name, *self._outer.for_the_head
        self._key = "head", self._outer.switches, labels, code, self._inventory.setting(self._model)
        self._scored = self._if_it_gains(self._findings.get(self._key))

    def _if_it_gains(self, shifts: bool | None) -> ScoredHead | None:
        if shifts is None:
            return None
        scored = ScoredHead(self._call, shifts, chunk := tokens_in_a_chunk(self._model.config))
        return scored if scored.count <= gain.WORTHWHILE * self._call.size or self._call.size > chunk else None

    def narrow(self, output: Any, parts: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> Any:
        """What the head gets for this `output` of the body. The `parts` are what the body returned in each call."""
        # Only now has FSDP2 gathered the weights of the head, if it is going to keep them.
        weights, handle = self._inventory.weights(), self._patch.handle
        if "last_hidden_state" not in getattr(output, "keys", dict)() or not all(map(is_ordinary, weights)):
            return output
        if not output.last_hidden_state.requires_grad and not self._inventory.is_trained():
            return output
        if self._key not in self._findings:
            self._findings[self._key] = self._try(parts, shapes)
            self._scored = self._if_it_gains(self._findings[self._key])
        if self._scored is None:
            return output
        head = HeadFunction(self._model, self._caller.patch.plain, self._patch.module, self._outer, type(output))
        are_gathered = is_fsdp2(self._model) or any(map(is_fsdp2, self._inventory.modules))
        current = (
            _shards([self._model, *self._inventory.modules], weights).copy if are_gathered else self._inventory.weights
        )
        snapshot = Snapshot(current, self._inventory.state, output.last_hidden_state.device.type)
        self._caller.head, stack = self._scored, self._caller.until_it_returns
        return self._scored.narrow(output, head, snapshot, stack, handle._keep_all_logits, are_gathered)

    def _try(self, parts: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> bool | None:
        """Whether the model shifts its labels, or `None` if the head has to run on all cells."""
        with quiet_twin(self._model, hollow=self._patch.module) as twin:
            # transformers names the head only if the body has embeddings, and a hollow body has none.
            model: Any = self._model
            head = twin.of(model.get_output_embeddings())
            vars(twin.module)["get_output_embeddings"] = lambda: head
            body = StandInBody(twin.of(self._patch.module), self._patch, parts, shapes)
            trial = _HeadTrial(twin, twin.of(self._caller.patch), body, self._patch.module, self._outer)
            try:
                return trial.shifts()
            except Exception as error:  # A model may raise anything.
                self._patch.handle._keep_all_logits(f"its trial failed ({type(error).__name__}: {error!s:.200})")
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
    def __init__(self, twin: Twin, forward: Any, body: StandInBody, real_body: nn.Module, like: ModelCall) -> None:
        self._model, self._forward, self._stand_in, self._body = twin.module, forward, body, twin.of(real_body)
        self._call = ModelCall(small_batch(twin.module.config, like))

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
        with RoundingWatch() as watch:
            expected = self._run()
        is_exact = all(
            self._matches(self._run(ScoredHead(self._call, shifts, size)), expected, watch) for size in (3, 99)
        )
        return shifts if is_exact else None

    def _without_cross_entropy(self, last_seed: int) -> tuple[Any, list[tuple[Any, dict[str, object]]]]:
        calls = []

        def record(logits: Tensor, labels: Tensor, **options: object) -> Tensor:
            calls.append((labels.numpy(force=True), options))
            return logits.new_zeros(())

        self._stand_in.restart(last_seed=last_seed)
        with ReplacedCrossEntropy(record):
            return self._forward(**self._call.arguments), calls

    def _run(self, scored: ScoredHead | None = None) -> Any:
        self._stand_in.restart()
        stand_in = self._body.forward

        def narrowed(*args: object, **kwargs: object) -> Any:
            output = stand_in(*args, **kwargs)
            if scored is None:
                return output
            head = HeadFunction(self._model, self._forward, self._body, self._call, type(output))
            snapshot = Snapshot(list, tuple, output.last_hidden_state.device.type)
            return scored.narrow(output, head, snapshot, stack, lambda: None)

        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self._body, "forward", stand_in)
            vars(self._body)["forward"] = narrowed
            output = self._forward(**self._call.arguments)
        return output if scored is None else scored.finish(output)

    def _matches(self, found: Any, expected: Any, watch: RoundingWatch) -> bool:
        pairs = [(found[name], value) for name, value in expected.items() if isinstance(value, Tensor)]
        return list(found) == list(expected) and all(
            (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            and (ours - theirs).float().norm() <= watch.rounding * theirs.float().norm()
            for ours, theirs in pairs
        )

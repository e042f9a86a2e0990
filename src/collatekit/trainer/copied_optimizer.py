"""What a trainer's optimizer will do to the weights. A copy of it runs on a copy of a few of them."""

import copy
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import nn

from ..models.facts import body_of, models_in

_SIDE = 64  # of the copied matrix. Optimizers of 8 bits treat a smaller one differently.
_STEPS = 32  # They are spread over the whole schedule.
_MOST_SCHEDULED = 200_000  # steps of a scheduler that has to take each of them
_USUAL_WEIGHT = 0.02  # An adapter may start at 0, so its steps are compared with this size.
_GRADIENT = 1e-3  # the usual size of a gradient's entries


class Updates(NamedTuple):
    """What the steps did to the copied weights."""

    dtype: str
    are_finite: bool
    changed_share: float
    idle_share: float  # of the steps, whose rate is below a hundredth of the highest one
    largest_step: float  # as a multiple of the weights' size. It is 0 for a head or a prompt, which may take any step.
    ends_in_warmup: bool  # whether the rate would still double in a run that is twice as long


def missing_weight(trainer: Any) -> str | None:
    """The name of a weight that is meant to train, and that the user's own optimizer lacks."""
    model, held = trainer.model, _groups_by_weight(trainer)
    if not held or trainer.state.global_step:  # An engine may have put flat copies in the place of the weights.
        return None
    missing = {name: id(one) for name, one in model.named_parameters() if one.requires_grad and id(one) not in held}
    in_body = {id(weight) for one in models_in(model) for weight in body_of(one).parameters()}
    # An optimizer may leave out a part of the body on purpose, but not the head. Nor does it hold other weights.
    is_on_purpose = in_body.issuperset(missing.values()) and held.keys() <= set(map(id, model.parameters()))
    return None if is_on_purpose else next(reversed(missing), None)


def _groups_by_weight(trainer: Any) -> dict[int, dict[str, Any]]:
    return {id(one): group for group in getattr(trainer.optimizer, "param_groups", ()) for one in group["params"]}


def _first_rate(group: dict[str, Any]) -> float | None:
    """The rate before any schedule. Adafactor may have none."""
    rate: float | None = group.get("initial_lr", group["lr"])
    return rate


def try_updates(trainer: Any, steps: int) -> Iterator[Updates]:
    """One trial for each type of the weights that train. It takes the body's matrices, if they are among them."""
    groups = _groups_by_weight(trainer)
    trained = [one for one in trainer.model.parameters() if one.requires_grad and (id(one) in groups or not groups)]
    # A group with the rate 0 is frozen on purpose, unless all are.
    trained = [one for one in trained if groups and _first_rate(groups[id(one)]) != 0] or trained
    layers = (layer for model in models_in(trainer.model) for layer in body_of(model).modules())
    inner = {id(one) for layer in layers if not isinstance(layer, nn.Embedding) for one in layer.parameters(False)}
    for dtype in dict.fromkeys(one.dtype for one in trained):
        own = [one for one in trained if one.dtype == dtype]
        matrices = [one for one in own if id(one) in inner and one.ndim > 1]
        layer = _copy_of(weights := matrices or own)
        optimizer = _optimizer_for(layer, trainer, groups.get(id(weights[-1])))
        updates = _train(layer.weight, optimizer, _schedule(trainer, optimizer, steps), steps)
        yield updates if matrices else updates._replace(largest_step=0)


def _train(weight: torch.Tensor, optimizer: Any, factor: Callable[[int], float], steps: int) -> Updates:
    """The gradients are made up. They share one direction, as real ones do in part."""
    [group] = optimizer.param_groups
    start, rate, draws = weight.detach().clone(), _first_rate(group), torch.Generator().manual_seed(0)
    direction, largest = torch.randn(weight.shape, generator=draws), 0.0
    factors = list(map(factor, np.unique(np.linspace(0, steps - 1, _STEPS, dtype=int)).tolist()))
    for share in factors:
        before = weight.detach().clone()
        weight.grad = (_GRADIENT * (direction + torch.randn(weight.shape, generator=draws))).to(weight)
        group["lr"] = rate and rate * share
        optimizer.step()
        largest = max(largest, (weight - before).float().norm().item())
    return Updates(
        str(weight.dtype).removeprefix("torch."),
        bool(weight.isfinite().all()),
        (weight != start).float().mean().item(),
        float(np.mean(np.array(factors) < max(factors) / 100)),
        largest / max(start.float().norm().item(), _USUAL_WEIGHT * _SIDE),
        factor(2 * steps) > 1.9 * max(factors) or not any(factors),
    )


def _copy_of(weights: Sequence[torch.Tensor]) -> nn.Linear:
    """A layer with some values of each weight."""
    count, device = _SIDE**2 // len(weights) + 1, weights[-1].device
    values = torch.cat([one.detach().flatten()[:count].to(device) for one in weights])
    layer = nn.Linear(_SIDE, _SIDE, bias=False, device="meta")
    layer.weight = nn.Parameter(values[torch.arange(_SIDE**2) % len(values)].reshape(_SIDE, _SIDE))
    return layer


def _optimizer_for(layer: nn.Module, trainer: Any, group: dict[str, Any] | None) -> Any:
    if group is None:
        stated = getattr(trainer, "optimizer_cls_and_kwargs", None)
        kind, options = stated or transformers.Trainer.get_optimizer_cls_and_kwargs(trainer.args, layer)
        return kind([{"params": list(layer.parameters()), "weight_decay": trainer.args.weight_decay}], **options)
    own = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it.
    defaults = {name: own.defaults[name] for name in own.defaults.keys() & inspect.signature(type(own)).parameters}
    settings = copy.deepcopy({name: value for name, value in group.items() if name not in ("params", "param_names")})
    return type(own)([{"params": list(layer.parameters()), **settings}], **defaults)


def _schedule(trainer: Any, optimizer: object, steps: int) -> Callable[[int], float]:
    """The rate in each step, as a multiple of the first one. A scheduler that waits for metrics counts as constant."""
    scheduler = copy.copy(trainer).create_scheduler(steps, optimizer)
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps it.
    if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
        return scheduler.lr_lambdas[-1]
    if "metrics" in inspect.signature(scheduler.step).parameters:
        return lambda step: 1
    if steps > _MOST_SCHEDULED or trainer.state.global_step:
        raise ValueError(f"The scheduler has begun already, or it has to take more than {_MOST_SCHEDULED:,} steps")
    groups = [dict(group) for group in scheduler.optimizer.param_groups]
    fastest = max(groups, key=lambda group: group["initial_lr"])
    stand_in = types.SimpleNamespace(param_groups=groups, step=lambda: None)
    own, rates = copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in}), []
    for _ in range(steps):
        rates.append(fastest["lr"] / fastest["initial_lr"])
        own.step()
    return lambda step: rates[min(step, steps - 1)]

"""The path of one call of the body: it runs on a new layout, or as it is."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from . import compiling, gain, refusals
from .body_call import BodyCall, History
from .cache import default_cache, refuse_missing_cache
from .callers import callers_of, count_plain_call
from .head_choice import head_choice
from .model_call import CACHES, NoGain, RunPlain
from .modes import verdict_for
from .neftune import NoiseOfBatch
from .outputs import Restorer, output_of
from .patch import Patch
from .planning import choose_plan
from .plans import RunPlan
from .safety import PaddingRule
from .verdict import Verdict

# Images join here: `multimodal.py` has planners of its own.
Planner = Callable[[BodyCall, Verdict], RunPlan]


class BodyPatch(Patch):
    @functools.cached_property
    def history(self) -> History:
        return History()

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        call = BodyCall(self, self.history, self.by_name(args, kwargs), callers_of(self.handle))
        return dispatch(call, choose_plan, args, kwargs)


def dispatch(call: BodyCall, planner: Planner, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """What the body returns to its head. `args` and `kwargs` are the call as it came."""
    refusals.refuse_unseen_prompt_tuning(call)
    refuse_missing_cache(call)
    head, plan = head_choice(call), None
    try:
        output, plan = run_on_new_layout(call, planner)
        call.handle._count(call.size, plan.computed, of_mixers=plan.work_of_mixers)
    except RunPlain as plain:
        refusals.refuse_wrong_plain_call(call, plain.reason)
        count_plain_call(call.handle, call.size, plain)
        # The head is tried on an output of the body, which has to be without the outputs about images.
        head = head if isinstance(plain, NoGain) and not call.media else None
    for caller in call.callers:
        caller.note(call)
    if plan is None:
        output = compiling.as_compiled(call.patch.plain, *args, **kwargs)
    sample, shape = (output, call.shape) if plan is None else (plan.outputs[0], plan.parts[0].shape)
    return output if head is None else head.narrow(output, sample, shape)


def run_on_new_layout(call: BodyCall, planner: Planner) -> tuple[object, RunPlan]:
    """The output that the plain call would give, and the plan that gave it. Each step may raise `RunPlain`."""
    call.check_kind()
    verdict = verdict_for(call)
    gain.check_shape(call)
    call.check_movable()
    refusals.refuse_unshared_groups(call, verdict)
    padding = PaddingRule(call, verdict)
    padding.leave_out_filler()
    plan = planner(call, verdict)
    padding.check()
    return _run(call, plan, default_cache(call, verdict)), plan


def _run(call: BodyCall, plan: RunPlan, cache: object) -> object:
    noise = None if call.noisy_embeddings is None else NoiseOfBatch(call.noisy_embeddings, call)
    restorer = Restorer(plan, call.history.checks, torch.is_grad_enabled() and call.is_trained())
    plain = functools.partial(call.patch.plain, **call.keywords)
    try:
        plan.run(functools.partial(compiling.as_compiled, plain) if noise is None else plain, noise)
    except RunPlain as lost:
        if call.inventory.allows_one_call_only():
            raise RuntimeError(f"This call of the model is wrong, because {lost.reason}. Do not unpad it.") from None
        raise
    output = restorer.restore()
    call.history.has_laid_out = True
    field = next((name for name in CACHES if name in output.__dataclass_fields__), None)
    others = plan.other_outputs | ({} if cache is None or field is None else {field: cache})
    output = output_of(type(output), dict(output) | others) if others else output
    return output if call.asks_for("return_dict", default=True) else output.to_tuple()

"""Deciding, call by call, whether the body runs on a new layout or as it is."""

import contextvars
import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..layout.grouped import GroupedLayout, group_by_length
from ..layout.shared import SharedLayout
from ..models.config import read_config, text_config
from . import modes, setting
from .block_attention import MOST_CALLS, is_accelerator
from .call import CACHES, Call, StepAside
from .handle import ATTRIBUTE, UnpadHandle
from .neftune import NoiseOfBatch, noisy_embeddings
from .outputs import MissingCache, with_missing_cache
from .padding_readers import check_padding_is_unread
from .patch import Module, Patch, find_body, is_switched_off
from .probe import Inputs
from .trial import Verdict, try_modes

# A new layout has its own cost, so a padded batch gets one only if at most this share of its cells is left.
_WORTHWHILE = 0.95
# A further call of the body costs as much as this many tokens.
_GROUP_COST_ON_CPU, _GROUP_COST_ON_ACCELERATOR = 16, 2048
# On a CPU, each tensor of a wider row gets fresh memory from the system. That took a third of a small model's time.
_ROW_ON_CPU = 4096

_BATCH_BY_LENGTH = "To compute less padding, batch examples of similar length with TokenBudgetSampler."


@dataclasses.dataclass
class _HeadCall:
    """The call of the whole model that is in progress. The body does not get all its arguments, such as the labels."""

    arguments: Mapping[str, Any]
    was_unpadded: bool = False


_head_call: contextvars.ContextVar[_HeadCall | None] = contextvars.ContextVar("head_call", default=None)


class Dispatcher:
    """Patches a model, and takes the calls of its head and of its body."""

    def __init__(self, model: Module) -> None:
        self._model, self._body = model, find_body(model)
        self._name = type(self._model).__name__
        self._verdicts: dict[Hashable, Verdict] = {}
        self._body_was_called = False
        self._patches = [Patch(self._body, self.call_body)]
        if self._model is not self._body:
            self._patches.append(Patch(self._model, self.call_head))
        self.handle = UnpadHandle(self._name, self.undo)
        setattr(self._body, ATTRIBUTE, self.handle)

    def undo(self) -> None:
        delattr(self._body, ATTRIBUTE)
        for patch in self._patches:
            patch.remove()

    def call_head(self, patch: Patch, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        if torch.compiler.is_compiling() and not _may_be_packed(patch.by_name(args, kwargs)):
            return patch.plain(*args, **kwargs)
        return self._call_head(patch, args, kwargs)

    def call_body(self, patch: Patch, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        self._body_was_called = True
        if torch.compiler.is_compiling() and not _may_be_packed(patch.by_name(args, kwargs)):
            return patch.plain(*args, **kwargs)
        output = self._unpadded_output(patch, patch.by_name(args, kwargs))
        return patch.plain(*args, **kwargs) if output is None else output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call_head(self, patch: Patch, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        if is_switched_off():
            return patch.plain(*args, **kwargs)
        head_call = _HeadCall(patch.by_name(args, kwargs))
        token = _head_call.set(head_call)
        try:
            output = patch.plain(*args, **kwargs)
        finally:
            _head_call.reset(token)
        if not self._body_was_called:
            self.handle.mode = "unchanged"
            reason = f"its head does not call its {type(self._body).__name__}"
            self._note_stepping_aside(Call(head_call.arguments), StepAside(reason, _BATCH_BY_LENGTH))
        elif not head_call.was_unpadded:
            self._refuse_packed(Call(head_call.arguments), "its head does not hand the batch to its body as it is")
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _unpadded_output(self, patch: Patch, arguments: Mapping[str, Any]) -> Any:
        """The output of the body, or `None` if the call has to run as it is."""
        if is_switched_off():
            return None
        if torch.is_tensor(ids := arguments.get("input_ids", ())):
            arguments = {**arguments, "input_ids": ids.as_subclass(torch.Tensor)}
        head_call = _head_call.get() or _HeadCall(arguments)
        if arguments.get("use_cache") and "use_cache" not in head_call.arguments:
            # Some heads fill in `config.use_cache`. Their caller has not asked for a cache.
            arguments = {name: value for name, value in arguments.items() if name != "use_cache"}
        call, modules = Call(arguments, head_call.arguments.get("position_ids")), list(self._body.modules())
        embeddings = noisy_embeddings(modules) if "input_ids" in arguments else None
        try:
            self._check_kind_of_call(patch, call, modules)
            # The ranks run the trial together, so nothing before this line may depend on a rank's own batch.
            verdict = self._verdict(patch, call, modules)
            call.check_movable()
            self._check_default_cache(call, verdict, head_call.arguments)
            check_padding_is_unread(self._model, self._body, head_call.arguments, call, verdict.causal)
            plan = self._plan(call, verdict, modules, may_share=embeddings is None)
        except StepAside as step_aside:
            self._note_stepping_aside(call, step_aside)
            return None

        noise = None if embeddings is None else NoiseOfBatch(embeddings, call)
        is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in self._model.parameters())
        output = modes.run(patch, call, plan, noise, is_trained)
        head_call.was_unpadded = True
        self.handle._count(call.size, sum(part.cells.numel() for part in plan.parts))
        if self._has_default_cache(call, verdict):
            output = with_missing_cache(output)
        wants_dict = arguments.get("return_dict", getattr(self._body.config, "return_dict", True))
        return output if wants_dict else output.to_tuple()

    def _check_kind_of_call(self, patch: Patch, call: Call, modules: list[Module]) -> None:
        caches = [call.arguments[name] for name in CACHES if name in call.arguments]
        for cache in caches:
            if isinstance(cache, MissingCache):
                cache.refuse()
        if caches or call.arguments.get("use_cache"):
            raise StepAside("the call passes or asks for a cache")
        if call.arguments.get("output_attentions", getattr(self._body.config, "output_attentions", False)):
            raise StepAside("the call asks for output_attentions")
        if patch.is_replica:
            raise StepAside("the model runs under DataParallel", "Start one process for each GPU, with torchrun.")
        if setting.has_adapters_by_row(modules):
            raise StepAside("PEFT treats each row in its own way, as with adapter_names or aLoRA")

    def _verdict(self, patch: Patch, call: Call, modules: list[Module]) -> Verdict:
        inputs = Inputs(call.token_input, "token_type_ids" in call.arguments)
        around = setting.fingerprint(self._body, modules), str(sorted(call.options.items()))
        if (around, inputs) not in self._verdicts:
            sharded = setting.is_sharded(modules)
            # Another rank may have other inputs now, or get these only later.
            every = itertools.starmap(Inputs, itertools.product(("input_ids", "inputs_embeds"), (False, True)))
            for tried in every if sharded else [inputs]:
                self._verdicts[around, tried] = try_modes(patch, tried, call.options, sharded)
        verdict = self._verdicts[around, inputs]
        self.handle.mode = "packed" if verdict.mode == "shared" and not self.handle._share_prefixes else verdict.mode
        if verdict.mode == "unchanged":
            raise StepAside(verdict.reason, _BATCH_BY_LENGTH)
        return verdict

    def _has_default_cache(self, call: Call, verdict: Verdict) -> bool:
        """Whether the plain call would return a cache only because the config says so."""
        by_default = getattr(text_config(self._body.config), "use_cache", False)
        return bool(by_default) and verdict.causal and "use_cache" not in call.arguments

    def _check_default_cache(self, call: Call, verdict: Verdict, head_arguments: Mapping[str, Any]) -> None:
        """The first call of a decoding loop passes no cache, and expects one back."""
        trains = (self._body.training and torch.is_grad_enabled()) or "labels" in head_arguments
        if self._has_default_cache(call, verdict) and not trains and not call.is_packed:
            raise StepAside("config.use_cache asks for a cache, and the call does not pass use_cache=False")

    def _plan(self, call: Call, verdict: Verdict, modules: list[Module], may_share: bool) -> modes.Plan:
        if call.pads_left and not (verdict.moves_left_padding and self._is_narrow(call)):
            advice = 'Pad on the right, with tokenizer.padding_side = "right".'
            raise StepAside("padding on the left changes the outputs of this model", advice)
        examples, positions = call.cells.rows, modes.positions_of(call, verdict.positions)
        if self._rescales_positions(call):
            reason = "the positions are so large that the model rescales them for the whole batch"
            if not call.is_packed or not _may_call_again(modules):
                raise StepAside(reason)
            groups = [np.flatnonzero(examples.lengths == length) for length in np.unique(examples.lengths)]
        elif verdict.form is not None and positions is not None:
            shares = may_share and self.handle.mode == "shared"
            layout = modes.shared_layout(call, positions) if shares else SharedLayout(examples)
            _check_gain(call, layout.width)
            if layout.width > _ROW_ON_CPU and not is_accelerator(call.device) and _may_call_again(modules):
                return modes.in_rows(self._body, call, layout, positions, verdict.form, verdict.causal, _ROW_ON_CPU)
            return modes.in_one_row(self._body, call, layout, positions, verdict.form, verdict.causal)
        elif setting.allows_one_call_only(modules):
            groups = [np.arange(len(examples))]
        elif is_accelerator(call.device):
            groups = group_by_length(examples.lengths, _GROUP_COST_ON_ACCELERATOR, MOST_CALLS)
        else:
            groups = group_by_length(examples.lengths, _GROUP_COST_ON_CPU)
        grouped = GroupedLayout(examples, groups)
        _check_gain(call, grouped.size)
        return modes.in_groups(self._body, call, grouped, verdict.positions)

    def _is_narrow(self, call: Call) -> bool:
        """Some models treat a token by its column, but only in rows that are wider than those of the trial."""
        widest = read_config(self._body.config, "").widest
        return widest is None or call.shape[1] <= widest

    def _rescales_positions(self, call: Call) -> bool:
        limit = setting.rescaling_position(self._body.config)
        return limit is not None and (call.shape[1] - 1 if call.positions is None else call.positions.max()) >= limit

    def _note_stepping_aside(self, call: Call, step_aside: StepAside) -> None:
        self._refuse_packed(call, step_aside.reason)
        if step_aside.advice is not None:
            self.handle._warn_once(
                f"unpad lets {self._name} compute all padding, because {step_aside.reason}. {step_aside.advice}"
            )
        self.handle._count(call.size, call.size, step_aside.reason)

    def _refuse_packed(self, call: Call, reason: str) -> None:
        # Continuous batching generates from packed rows, and keeps them apart through its own cache.
        is_served = "cu_seq_lens_q" in call.arguments and any(name in call.arguments for name in CACHES)
        if not is_served and call.is_packed:
            raise ValueError(
                "These rows are packed, since their position_ids restart. unpad cannot keep their examples apart in "
                f"this call of {self._name}, because {reason}. Change that, or pad the examples and do not pack them."
            ) from None


def _may_be_packed(arguments: Mapping[str, object]) -> bool:
    """A new layout depends on the data, so it cannot be compiled. Only calls that may need one leave the graph."""
    return "position_ids" in arguments and not any(name in arguments for name in CACHES)


def _may_call_again(modules: list[Module]) -> bool:
    return not setting.is_sharded(modules) and not setting.allows_one_call_only(modules)


def _check_gain(call: Call, computed: int) -> None:
    if not call.is_packed and computed > _WORTHWHILE * call.size:
        raise StepAside("there was too little to gain")

"""Deciding, call by call, whether the body runs on a new layout or as it is."""

import functools
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..backends.interface import NEEDS_SHARING
from ..backends.torch import IdsForSharing
from ..layout.grouped import GroupedLayout
from ..layout.shared import SharedLayout
from ..models.facts import (
    is_peft_wrapper,
    pad_id_of,
    read_config,
    rescaling_position,
    text_config,
    uses_flash_attention,
)
from ..models.later_adapters import AdapterWatch
from . import compiling, device, gain, plans
from .attention_table import attention_function
from .callers import BATCH_BY_LENGTH, Caller, callers_of, count_plain_call, is_served, refuse_packed
from .head_choice import HeadChoice, may_score
from .inventory import Inventory, splits_sequences
from .lazy import MissingCache, Snapshot, lazy_cache
from .mixer_search import talks_to_other_ranks
from .mixers import patch_mixers
from .model_call import CACHES, LABELS, ModelCall, NoGain, RunPlain
from .modes import Verdict, plain_call_keeps_apart, try_modes
from .neftune import NoiseOfBatch
from .outputs import PaddingGuard, Restorer, output_of
from .patch import Patch
from .safety import PAD_RIGHT, PaddingRule
from .spread import groups_on

# On a CPU, each tensor of a wider row gets fresh memory from the system. That took a third of a small model's time.
_ROW_ON_CPU = 4096
# A keyword whose text differs in each call gets this many trials. Later calls with new texts run plain.
_MOST_TEXTS = 4


class BodyPatch(Patch):
    """Takes the calls of the body, and keeps what earlier calls have shown."""

    def __setstate__(self, values: Any) -> None:
        super().__setstate__(values)
        self.lock, self.guard = threading.RLock(), PaddingGuard()
        self.texts: set[Hashable] = set()
        self.verdicts: dict[Hashable, Any] = {}
        self._inventory: Inventory | None = None
        self.cache_was_used = False
        self.ran_plain_without_gradients = False  # while dropout was active
        self.has_laid_out = False
        self.adapter_watch: AdapterWatch | None = None

    def inventory(self) -> Inventory:
        with self.lock:
            if self._inventory is None or not self._inventory.is_current():
                self._inventory, self.verdicts = Inventory(self.module), {}
            return self._inventory

    def keep(self, key: Hashable, verdict: Verdict) -> None:
        """Keep the result of a trial, and patch the mixers that it has found."""
        self.verdicts[key] = verdict
        if verdict.form is not None and verdict.form.mixers is not None:
            patch_mixers(verdict.form.mixers, self.handle)
        if self._inventory is not None:
            self._inventory.accept_structure()

    @functools.cached_property
    def keywords(self) -> dict[str, bool]:
        return plans.without_cache(self.module, self.plain)

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        return Dispatch(self, self.by_name(args, kwargs)).run(args, kwargs)


class Dispatch:
    """One call of the body."""

    def __init__(self, patch: BodyPatch, arguments: dict[str, Any]) -> None:
        self._patch, self._body, self._handle = patch, patch.module, patch.handle
        self._config, self._inventory = self._body.config, patch.inventory()
        self._callers = callers_of(self._handle)
        self._heads = [caller for caller in self._callers if caller.patch.takes_a_batch]
        of_heads = {name: value for caller in self._heads for name, value in caller.arguments.items()}
        if arguments.get("use_cache") and self._heads and "use_cache" not in of_heads:
            del arguments["use_cache"]  # Some heads fill in `config.use_cache`. Their caller has not asked for a cache.
        self._call = ModelCall(arguments, of_heads)
        self._has_labels = any(name in of_heads for name in LABELS)
        self._noise = self._inventory.active_noise(self._body)
        self._is_compiled = compiling.is_compiled() or self._inventory.has_compiled_layers
        self._must_share = isinstance(arguments.get("input_ids"), IdsForSharing)

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        self._refuse_unseen_prompt_tuning()
        call, head = self._call, self._head_choice()
        try:
            output, parts, shapes = self._run_on_new_layout()
        except RunPlain as plain:
            if self._must_share:
                self._refuse_groups(plain.reason)
            if not is_served(call) and call.is_packed and not self._plain_call_keeps_apart():
                refuse_packed(self._handle, plain.reason)
            count_plain_call(self._handle, call, plain)
            parts, shapes, head = None, [call.shape], head if isinstance(plain, NoGain) else None
        self._tell_callers()
        if parts is None:
            parts = [output := compiling.as_compiled(self._patch.plain, args, kwargs)]
        return output if head is None else head.narrow(output, parts, shapes)

    def _refuse_unseen_prompt_tuning(self) -> None:
        """PEFT drops the position ids before it calls the model, so rows without a mask may have been packed."""
        call, patch = self._call, self._patch
        may_be_tuned = (
            self._has_labels and call.token_input == "inputs_embeds" and "attention_mask" not in call.arguments
        )
        if not may_be_tuned or call.may_be_packed or is_peft_wrapper(self._heads[0].patch.module):
            return
        patch.adapter_watch = patch.adapter_watch or AdapterWatch(self._heads[0].patch.module)
        if (reason := patch.adapter_watch()) is not None:
            raise ValueError(
                f"These rows have no attention mask, so they may be packed. This model cannot be packed, because "
                f"{reason}. Pad the examples. If they are not packed, pass the trainer or the PEFT model to unpad."
            )

    def _refuse_groups(self, reason: str, fix: str = "Leave out group_by.") -> NoReturn:
        raise ValueError(f"{NEEDS_SHARING} {self._handle._model_name} does not, because {reason}. {fix}") from None

    def _check_sharing(self, verdict: Verdict, may_share: bool) -> None:
        if verdict.mode != "shared":
            fix = "Use a causal model that unpad runs in the mode 'shared', or leave out group_by."
            self._refuse_groups(f"unpad found it exact only in the mode {verdict.mode!r}", fix)
        if not may_share:
            self._refuse_groups("NEFTune gives each example its own noise")
        if not self._shares:
            reason = "dropout is active" if self._handle._share_prefixes is None else "unpad got share_prefixes=False"
            fix = "Pass share_prefixes=True to unpad. Under dropout, examples then share the noise of their prefix."
            self._refuse_groups(reason, fix)

    def _tell_callers(self) -> None:
        call = self._call
        for caller in self._callers:
            caller.reached_body = True
            caller.packing_was_seen |= call.may_be_packed
            caller.packed_examples = len(call.cells.rows) if not is_served(call) and call.is_packed else 0

    def _head_choice(self) -> HeadChoice | None:
        caller: Caller | None = self._heads[-1] if self._heads else None
        if caller is None or self._patch.is_replica or not may_score(caller, self._body, self._call):
            return None
        return HeadChoice(caller, self._patch, self._call)

    def _run_on_new_layout(self) -> tuple[Any, list[Any], list[tuple[int, ...]]]:
        call, body, patch = self._call, self._body, self._patch
        self._check_kind_of_call()
        verdict = self._verdict()
        # Compiled layers would need further graphs for the plain call.
        must_gain = not (self._is_compiled and patch.has_laid_out)
        if must_gain and not call.is_packed:
            gain.check_shape(call, self._config, self._is_precise())
        call.check_movable()
        rule = PaddingRule(patch, call, self._callers, verdict)
        if call.is_packed and rule.may_leave_out_filler():
            call.leave_out_filler(pad_id_of(self._config))
        embeddings = self._inventory.noisy_embeddings() if "input_ids" in call.arguments else None
        if embeddings is not None and compiling.is_compiled() and not call.is_packed:
            raise RunPlain("NEFTune adds its noise inside the compiled model")
        plan = self._plan(verdict, must_gain and not call.is_packed, embeddings is None)
        rule.check(self._backward_will_check)
        cache = self._default_cache(verdict)

        noise = None if embeddings is None else NoiseOfBatch(embeddings, call)
        restorer = Restorer(call, plan, patch.guard, torch.is_grad_enabled() and self._is_trained())
        forward = functools.partial(self._call_body, noise is not None)
        try:
            parts = plans.run(body, forward, call, plan, noise, self._is_compiled)
        except RunPlain as dropped:
            if self._inventory.allows_one_call_only():
                raise RuntimeError(
                    f"This call of the model is wrong, because {dropped.reason}. Do not unpad it."
                ) from None
            raise
        output = restorer.restore(body, parts)
        patch.has_laid_out = True
        self._handle._count(call.size, plan.size, of_mixers=plan.work_of_mixers)
        if cache is not None:
            field = next((name for name in CACHES if name in output.__dataclass_fields__), None)
            output = output if field is None else output_of(type(output), dict(output) | {field: cache})
        wants_dict = call.arguments.get("return_dict", getattr(self._config, "return_dict", True))
        return output if wants_dict else output.to_tuple(), parts, [part.shape for part in plan.parts]

    def _call_body(self, is_eager: bool, /, **inputs: Any) -> Any:
        plain = functools.partial(self._patch.plain, **self._patch.keywords)
        return plain(**inputs) if is_eager else compiling.as_compiled(plain, (), inputs)

    def _check_kind_of_call(self) -> None:
        call = self._call
        caches = [call.arguments[name] for name in CACHES if name in call.arguments]
        for cache in caches:
            if isinstance(cache, MissingCache):
                cache.refuse()
        if caches or call.arguments.get("use_cache"):
            raise RunPlain("the call passes or asks for a cache")
        if call.arguments.get("output_attentions", getattr(self._config, "output_attentions", False)):
            raise RunPlain("the call asks for output_attentions")
        if self._patch.is_replica:
            raise RunPlain("the model runs under DataParallel", "Start one process for each GPU, with torchrun.")
        if self._splits_sequences():
            raise RunPlain("each rank has only a part of each row, under context or sequence parallelism")
        if (name := self._inventory.unknown_hook()) is not None:
            raise RunPlain(f"a hook on {name} may rely on where each token is in the batch")
        if call.has_own_mask:
            raise RunPlain("the call has its own square attention mask")
        if not call.size:
            raise RunPlain("the call has no rows of tokens")
        for name in LABELS:
            if name in call.arguments and (name in self._patch.parameters or not self._patch.has_stock_forward()):
                raise RunPlain(f"the body may read {name!r}, which cannot be moved with the tokens")

    def _splits_sequences(self) -> bool:
        return splits_sequences(attention_function(getattr(text_config(self._config), "_attn_implementation", None)))

    def _key(self) -> Hashable:
        """What a trial depends on. A text that transformers' own code does not name is only handed on."""
        call, is_stock_body = self._call, functools.cache(self._patch.has_stock_forward)
        given = (name for name, value in call.options.items() if isinstance(value, str))
        texts = [name for name in given if name in self._patch.parameters or not is_stock_body()]
        named = str(sorted((name, call.options[name]) for name in texts))
        if named not in self._patch.texts and len(self._patch.texts) >= _MOST_TEXTS:
            raise RunPlain(f"each call has another text for {texts}")
        self._patch.texts.add(named)
        inputs = call.token_input, "token_type_ids" in call.arguments, call.switches, named
        return self._inventory.setting(self._body), self._inventory.is_sharded(), self._is_compiled, inputs

    def _verdict(self) -> Verdict:
        with self._patch.lock:
            if (key := self._key()) not in self._patch.verdicts:
                # A mixer would break the graph of each compiled layer.
                found = try_modes(self._patch, self._call, self._inventory.is_sharded(), not self._is_compiled)
                self._patch.keep(key, found)
            verdict: Verdict = self._patch.verdicts[key]
        share = self._handle._share_prefixes
        self._shares = not self._noise if share is None else share
        self._handle.mode = "packed" if verdict.mode == "shared" and not self._shares else verdict.mode
        if verdict.mode == "unchanged":
            raise NoGain(verdict.reason, BATCH_BY_LENGTH)
        return verdict

    def _plain_call_keeps_apart(self) -> bool:
        call = self._call
        if self._splits_sequences():  # A trial would need the other ranks.
            return uses_flash_attention(self._config) and "attention_mask" not in call.arguments
        has_cache = any(name in call.arguments for name in CACHES)
        if has_cache or call.has_edges_that_disagree or not self._fits_trial_width() or self._rescales_positions():
            return False
        kinds = sorted(call.arguments), call.arguments.get("use_cache"), call.shape[0] > 1, bool(call.present.all())
        with self._patch.lock:
            if (key := ("plain", str(kinds), self._inventory.setting(self._body))) not in self._patch.verdicts:
                self._patch.verdicts[key] = plain_call_keeps_apart(self._patch, call)
            return bool(self._patch.verdicts[key])

    def _is_precise(self) -> bool:
        is_cast = torch.is_autocast_enabled(self._call.device.type)
        return not is_cast and self._inventory.first_weight().element_size() > 2

    def _is_trained(self) -> bool:
        around = (caller.patch.inventory(self._body) for caller in self._callers)
        return self._inventory.is_trained() or any(inventory.is_trained() for inventory in around)

    def _is_training_step(self) -> bool:
        """Checkpointing and GradCache repeat a pass with gradients. Under dropout, both passes need the same layout."""
        if self._noise and not torch.is_grad_enabled():
            self._patch.ran_plain_without_gradients = True
        is_repeated = bool(self._noise) and self._patch.ran_plain_without_gradients
        return self._body.training and torch.is_grad_enabled() and not is_repeated

    def _backward_will_check(self) -> bool:
        embeds = self._call.arguments.get("inputs_embeds")
        return self._is_training_step() and (self._is_trained() or (embeds is not None and embeds.requires_grad))

    def _default_cache(self, verdict: Verdict) -> object:
        """What takes the place of the cache that the plain call returns only because the config says so."""
        call, patch = self._call, self._patch
        by_default = getattr(text_config(self._config), "use_cache", False) and "use_cache" not in call.arguments
        if not by_default or not verdict.causal:
            return None
        if call.is_packed or (self._has_labels and self._body.training):
            return MissingCache()
        if verdict.cache is None or self._noise or self._inventory.is_sharded():
            if self._has_labels or self._is_training_step():
                return MissingCache()
            raise RunPlain("config.use_cache asks for a cache, and the call does not pass use_cache=False")
        if patch.cache_was_used and not self._has_labels:
            raise RunPlain("the program uses the cache that config.use_cache asks for")

        kind, plain = verdict.cache, patch.plain  # This keeps the body alive.
        arguments = {name: one.clone() if isinstance(one, Tensor) else one for name, one in call.arguments.items()}
        snapshot = Snapshot(self._inventory.weights, self._inventory.state, call.device.type)

        def compute() -> object:
            snapshot.require_no_change("cache", "Pass use_cache=True to get it at once.")
            patch.cache_was_used = True
            with snapshot.as_in_the_call():
                return plain(**arguments | {"use_cache": True, "return_dict": True})[kind.field]

        return lazy_cache(kind, compute)

    def _plan(self, verdict: Verdict, must_gain: bool, may_share: bool) -> plans.RunPlan:
        call = self._call
        if self._must_share:
            self._check_sharing(verdict, may_share)
        if call.pads_left and not (verdict.moves_left_padding and self._fits_trial_width()):
            raise RunPlain("padding on the left changes the outputs of this model", PAD_RIGHT)
        examples, positions = call.cells.rows, plans.positions_of(call, verdict.positions)
        # LayerDrop skips other layers in each call.
        skips_layers = any("layerdrop" in name for name in self._noise)
        is_once = self._inventory.allows_one_call_only() or skips_layers
        if self._rescales_positions():
            if not call.is_packed or is_once or self._must_share:
                raise RunPlain("the positions are so large that the model rescales them for the whole batch")
            groups = [np.flatnonzero(examples.lengths == length) for length in np.unique(examples.lengths)]
        elif verdict.form is not None and positions is not None and not skips_layers:
            can_share = may_share and verdict.mode == "shared" and self._handle._share_prefixes is not False
            shared = plans.shared_layout(call, positions) if can_share else SharedLayout(examples)
            layout = shared if self._shares or not shared.shares else SharedLayout(examples)
            self._handle._count(0, 0, unshared=layout.width - shared.width)
            is_cut = layout.width > _ROW_ON_CPU and not (
                is_once or self._is_compiled or device.is_accelerator(call.device)
            )
            has_one_group = is_once and any(map(talks_to_other_ranks, verdict.form.mixers or ()))
            grouping = (lambda lengths: [np.arange(len(lengths))]) if has_one_group else None
            width = _ROW_ON_CPU if is_cut else None
            plan = plans.in_rows(self._config, call, layout, positions, verdict.form, width, grouping)
            if must_gain:
                gain.check_saving(call, self._config, plan.size + plan.work_of_mixers, layout)
            return plan
        elif self._must_share:
            raise RunPlain("its examples have to run in separate rows, as under LayerDrop")
        elif is_once:
            groups = [np.arange(len(examples))]
        else:
            groups = groups_on(call.device, examples.lengths)
        grouped = GroupedLayout(examples, groups)
        if not call.is_packed:
            gain.check_saving(call, self._config, grouped.size)
        return plans.in_groups(call, grouped, verdict.positions)

    def _fits_trial_width(self) -> bool:
        """Some models treat a token by its column, but only in rows that are wider than those of the trial."""
        widest = read_config(self._config, "").widest
        return widest is None or self._call.shape[1] <= widest

    def _rescales_positions(self) -> bool:
        limit, positions = rescaling_position(self._config), self._call.positions
        return limit is not None and (self._call.shape[1] - 1 if positions is None else positions.max()) >= limit

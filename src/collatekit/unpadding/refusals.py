"""The calls that raise, because they would give a wrong result if they ran as they are."""

import contextlib
from typing import NoReturn

from ..backends.interface import NEEDS_SHARING
from ..models.facts import is_peft_wrapper, uses_flash_attention
from ..models.later_adapters import AdapterWatch
from ..models.twin import quiet_twin
from .body_call import BodyCall
from .body_trial import BodyTrial
from .callers import refuse_packed
from .verdict import Verdict


def refuse_unseen_prompt_tuning(call: BodyCall) -> None:
    """PEFT drops the position ids before it calls the model, so rows without a mask may have been packed."""
    may_be_tuned = call.has_labels and call.token_input == "inputs_embeds" and "attention_mask" not in call.arguments
    if not may_be_tuned or call.may_be_packed or is_peft_wrapper(model := call.heads[0].patch.module):
        return
    watch = call.history.adapter_watch = call.history.adapter_watch or AdapterWatch(model)
    if (reason := watch()) is not None:
        raise ValueError(
            f"These rows have no attention mask, so they may be packed. This model cannot be packed, because "
            f"{reason}. Pad the examples. If they are not packed, pass the trainer or the PEFT model to unpad."
        )


def refuse_unshared_groups(call: BodyCall, verdict: Verdict) -> None:
    """Rows that were packed with `group_by` count a shared prefix once, so they are too long unless it is shared."""
    if not call.must_share:
        return
    if verdict.mode != "shared":
        fix = "Use a causal model that unpad runs in the mode 'shared', or leave out group_by."
        _refuse_groups(call, f"unpad found it exact only in the mode {verdict.mode!r}", fix)
    if call.noisy_embeddings is not None:
        _refuse_groups(call, "NEFTune gives each example its own noise")
    if not call.shares_prefixes:
        reason = "dropout is active" if call.handle._share_prefixes is None else "unpad got share_prefixes=False"
        fix = "Pass share_prefixes=True to unpad. Under dropout, examples then share the noise of their prefix."
        _refuse_groups(call, reason, fix)


def refuse_wrong_plain_call(call: BodyCall, reason: str) -> None:
    if call.must_share:
        _refuse_groups(call, reason)
    if call.may_leak and not _plain_call_keeps_apart(call):
        refuse_packed(call.handle, reason)


def _refuse_groups(call: BodyCall, reason: str, fix: str = "Leave out group_by.") -> NoReturn:
    raise ValueError(f"{NEEDS_SHARING} {call.handle._model_name} does not, because {reason}. {fix}") from None


def _plain_call_keeps_apart(call: BodyCall) -> bool:
    """Whether the body itself keeps the examples of packed rows apart, given the kinds of input that this call has."""
    if call.splits_sequences():  # A trial would need the other ranks.
        return uses_flash_attention(call.config) and "attention_mask" not in call.arguments
    if not call.is_like_a_trial():
        return False
    names, findings = sorted({*call.arguments, *call.media}), call.inventory.findings
    kinds = names, call.arguments.get("use_cache"), call.shape[0] > 1, bool(call.present.all())
    with call.patch.lock:
        if (key := ("plain", str(kinds), call.inventory.setting(call.module))) not in findings:
            findings[key] = _try_plain_call(call, names)
        return bool(findings[key])


def _try_plain_call(call: BodyCall, names: list[str]) -> bool:
    with contextlib.suppress(Exception), quiet_twin(call.module) as twin:  # A model may raise anything.
        return BodyTrial(twin, call, names).plain_call_keeps_apart()
    return False

"""Finding the best mode that is exact on a model. Each mode has to give the outputs of the plain call in a trial.

Under tensor parallelism all ranks have to make the same calls, so no comparison whose result may turn on rounding
decides which calls follow.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator

import numpy as np
from torch import nn

from ..layout.forms import FULL, SLIDING
from ..models.facts import read_config, uses_flash_attention
from ..models.twin import is_fsdp2, quiet_twin
from .body_call import BodyCall
from .body_trial import BodyTrial, row_errors
from .callers import BATCH_BY_LENGTH
from .inventory import is_spread
from .mixer_search import MixerSearch
from .mixers import patch_mixers
from .model_call import CACHES, NoGain, RunPlain
from .outputs import map_cells
from .positions import DefaultPositions, likely_defaults
from .verdict import CacheKind, Verdict

# A keyword whose text differs in each call gets this many trials. Later calls with new texts run plain.
_MOST_TEXTS = 4


def verdict_for(call: BodyCall) -> Verdict:
    """The first call of each kind runs the trial. This raises if no mode is exact."""
    findings = call.inventory.findings
    with call.patch.lock:
        if (key := _kind_of(call)) not in findings:
            findings[key] = try_modes(call)
            patch_mixers(findings[key].mixers or {}, call.handle)
            call.inventory.accept_structure()
    verdict: Verdict = findings[key]
    call.handle.mode = "packed" if verdict.mode == "shared" and not call.shares_prefixes else verdict.mode
    if verdict.mode == "unchanged":
        raise NoGain(verdict.reason, BATCH_BY_LENGTH)
    return verdict


def _kind_of(call: BodyCall) -> Hashable:
    """What a trial depends on. A text that transformers' own code does not name is only handed on."""
    names = [name for name, value in call.options.items() if isinstance(value, str) and call.patch.may_read(name)]
    texts, tried = str(sorted((name, call.options[name]) for name in names)), call.history.texts
    if texts not in tried and len(tried) >= _MOST_TEXTS:
        raise RunPlain(f"each call has another text for {names}")
    tried.add(texts)
    inputs = call.token_input, "token_type_ids" in call.arguments, call.kinds_of_input, call.switches, texts
    return call.inventory.setting(call.module), call.inventory.is_sharded(), call.is_compiled, inputs


def try_modes(call: BodyCall) -> Verdict:
    if (refusal := read_config(call.config, "").refusal) is not None:
        return Verdict("unchanged", refusal)
    if any(hasattr(weight, "_fsdp_flattened") for weight in call.module.parameters()):
        return Verdict("unchanged", "the first FSDP holds its weights. FSDP2 works")
    # The pooler runs a second time on the restored batch, and other ranks would not follow.
    pooler = getattr(call.module, "pooler", None) or nn.Identity()
    if call.inventory.is_sharded() and any([*map(is_fsdp2, pooler.modules()), *map(is_spread, pooler.parameters())]):
        return Verdict("unchanged", "its pooler is sharded between the ranks")
    try:
        with quiet_twin(call.module) as twin:
            verdict = _best_mode(BodyTrial(twin, call, call.arguments))
    except Exception as error:  # A model may raise anything.
        return Verdict("unchanged", f"its trial failed ({type(error).__name__}: {error!s:.200})")
    originals = dict(zip(twin.modules, twin.originals, strict=True))
    mixers = {
        originals[module]: mixer._replace(linears=tuple(originals[linear] for linear in mixer.linears))
        for module, mixer in (verdict.mixers or {}).items()
    }
    return verdict._replace(mixers=mixers or None)


def _best_mode(trial: BodyTrial) -> Verdict:
    if trial.sees_padding(trial.right) | (not trial.padding_error <= trial.tolerance):
        return Verdict("unchanged", "padding changes its outputs at real tokens")
    present = trial.right["attention_mask"] == 1
    first = np.indices(present.shape)[1] == 0
    looks_ahead = trial.reaches(trial.right, changed=present & ~first, watched=first)
    looks_back = trial.reaches(trial.right, changed=first, watched=present & ~first)
    grouped = Verdict("grouped", causal=not looks_ahead, positions=_default_positions(trial))

    # If no token affects another, a leak would not show either.
    verdict = (_in_one_row(trial, grouped) if looks_back else None) or grouped
    if verdict is grouped and trial.call.inventory.is_sharded():
        return Verdict("unchanged", "it cannot run in one row, and sharded weights allow only one call for a batch")
    moves_left_padding = _moves_left_padding(trial, verdict)
    if verdict is grouped and not trial.matches(verdict, trial.right):
        return Verdict("unchanged", "its outputs for an example depend on the rest of the batch")
    sample = map_cells(trial.model, [trial.expected], [present.shape], (1, 1), lambda _, rows: rows[0][:1].clone())
    cache = _cache_kind(trial) if verdict.causal else None
    return verdict._replace(moves_left_padding=moves_left_padding, cache=cache, sample=sample)


def _default_positions(trial: BodyTrial) -> DefaultPositions | None:
    """The same shapes give the same bits, so the right rule stands out in any precision."""
    call, present = trial.call_with(trial.left), trial.left["attention_mask"] == 1
    try:
        expected, errors = trial.outputs(trial.left)[present], {}
        for rule in likely_defaults(call.token_input, trial.reserved_positions):
            found = trial.outputs(trial.left | {"position_ids": rule.of(call).reshape(call.shape)})[present]
            errors[rule] = float(row_errors(found, expected, len(found)).max())
    except Exception:  # It takes no position ids.
        return None
    if not any(errors.values()):  # It ignores them.
        return None
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= trial.tolerance else None


def _in_one_row(trial: BodyTrial, found: Verdict) -> Verdict | None:
    """The first form that shares prefixes, or else the first that packs."""
    ignores_positions, best = found.positions is None, None
    may_share = found.causal and trial.call.token_input == "input_ids"
    # It may count the places of the whole row, and run out of them. Only a shared prefix shows that.
    if ignores_positions and (trial.has_position_table or not may_share):
        return None
    for form in _forms(trial, found._replace(mode="packed", positions=found.positions or DefaultPositions("mask"))):
        with contextlib.suppress(Exception):  # It does not take this form.
            packed = _as_used(trial, form)
            can_pack = trial.matches(packed, trial.right) & trial.keeps_apart(packed)
            if ignores_positions:
                can_pack &= trial.ignores_places(packed)
            shared = packed._replace(mode="shared")
            if may_share and trial.matches(shared, trial.right) & trial.keeps_apart(shared) & can_pack:
                return shared
            best = best or (packed if can_pack and not ignores_positions else None)
            if best is not None and not may_share:
                break
    return best


def _forms(trial: BodyTrial, packed: Verdict) -> Iterator[Verdict]:
    facts, config = read_config(trial.config, trial.dtype), trial.text_config
    attention = getattr(config, "_attn_implementation", None)
    if facts.widest is not None or not (attention in ("sdpa", "eager") or uses_flash_attention(config)):
        return
    if attention != "eager" and set(facts.layer_types) <= {FULL, SLIDING}:
        if len(facts.layer_types) <= 1:
            yield packed._replace(kinds=(None,))
        if facts.layer_types:
            yield packed._replace(kinds=facts.layer_types)
    if trial.call.is_compiled:  # A mixer would break the graph of each compiled layer.
        return
    search = MixerSearch(trial.model, lambda: trial.plain(trial.right), trial.right["input_ids"].shape)
    for kinds in tuple(dict.fromkeys((FULL, "linear_attention", *facts.layer_types))), (None,):
        try:
            mixers = search.find(functools.partial(trial.run, packed._replace(kinds=kinds, mixers={})))
        except Exception:  # It does not take this form.
            continue
        if mixers:
            yield packed._replace(kinds=kinds, mixers=mixers)


def _as_used(trial: BodyTrial, form: Verdict) -> Verdict:
    """The form, with what the layers do with its masks. Each later call has to do the same."""
    attentions = trial.run(form).attentions[0].values()
    uses, by_table = sum(one.uses for one in attentions), sum(one.uses_by_table for one in attentions)
    in_groups = any(one.groups is not None for one in attentions)
    return form._replace(uses=uses, is_by_table=uses == by_table, in_groups=in_groups)


def _moves_left_padding(trial: BodyTrial, verdict: Verdict) -> bool:
    # Positions that the model counts for itself move with the example. Low precision could hide that.
    if verdict.positions is None and trial.has_position_table and trial.has_low_precision:
        return False
    with contextlib.suppress(Exception):  # It takes no padding on the left.
        return not trial.sees_padding(trial.left) and trial.matches(verdict, trial.left)
    return False


def _cache_kind(trial: BodyTrial) -> CacheKind | None:
    with contextlib.suppress(Exception):  # It makes no cache, or one that is a tuple.
        output = trial.plain(trial.right | {"use_cache": True})
        field = next(name for name in output if name in CACHES)
        return CacheKind(field, type(output[field]), frozenset(vars(output[field])))
    return None

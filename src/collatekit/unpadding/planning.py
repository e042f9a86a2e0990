"""Choosing the plan for a call: one row where the verdict allows it, and else groups."""

import functools

import numpy as np

from ..backends import Array
from ..layout.grouped import GroupedLayout
from ..layout.shared import SharedLayout
from . import device, gain
from .body_call import BodyCall
from .mixer_search import talks_to_other_ranks
from .model_call import PAD_RIGHT, RunPlain
from .plans import RowPlan, RunPlan, in_groups, shared_layout
from .spread import groups_on
from .verdict import Verdict

RESCALES = "the positions are so large that the model rescales them for the whole batch"
# On a CPU, each tensor of a wider row gets fresh memory from the system. That took a third of a small model's time.
_ROW_ON_CPU = 4096


def choose_plan(call: BodyCall, verdict: Verdict) -> RunPlan:
    if call.pads_left and not (verdict.moves_left_padding and call.fits_trial_width()):
        raise RunPlain("padding on the left changes the outputs of this model", PAD_RIGHT)
    # LayerDrop skips other layers in each call.
    skips_layers = any("layerdrop" in name for name in call.noise)
    is_once, lengths = call.inventory.allows_one_call_only() or skips_layers, call.cells.lengths
    if call.rescales_positions():
        if not call.is_packed or is_once or call.must_share:
            raise RunPlain(RESCALES)
        groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
    elif verdict.is_in_one_row and not skips_layers:
        return _in_rows(call, verdict, is_once)
    elif call.must_share:
        raise RunPlain("its examples have to run in separate rows, as under LayerDrop")
    else:
        groups = one_group(lengths) if is_once else groups_on(call.device, lengths)
    layout = GroupedLayout(call.cells.rows, groups)
    if not call.is_packed:
        gain.check_saving(call.size, layout.size)
    return in_groups(call, verdict, layout)


def _in_rows(call: BodyCall, verdict: Verdict, is_once: bool) -> RunPlan:
    can_share = verdict.mode == "shared" and call.noisy_embeddings is None and call.handle._share_prefixes is not False
    shared = shared_layout(call, verdict) if can_share else SharedLayout(call.cells.rows)
    layout = shared if call.shares_prefixes or not shared.shares else SharedLayout(call.cells.rows)
    call.handle._count(0, 0, unshared=layout.width - shared.width)
    gain.check_row(call, layout)
    is_cut = layout.width > _ROW_ON_CPU and not (is_once or call.is_compiled or device.is_accelerator(call.device))
    has_one_group = is_once and any(map(talks_to_other_ranks, verdict.mixers or ()))
    grouping = one_group if has_one_group else functools.partial(groups_on, call.device)
    plan = RowPlan(call, verdict, layout, grouping, _ROW_ON_CPU if is_cut else None, call.is_compiled)
    if plan.work_of_mixers:  # Only their groups show how much they add.
        gain.check_row(call, layout, plan.work_of_mixers)
    return plan


def one_group(lengths: Array) -> list[Array]:
    return [np.arange(len(lengths))]

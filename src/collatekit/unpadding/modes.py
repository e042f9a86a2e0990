"""Finding the best mode that is exact on a model, with a few short examples.

Each mode has to give the outputs of the plain call. In low precision a small leak could pass as rounding, so the trial
also changes the tokens that an example must not see, and checks that this moves none of its outputs by even a bit.

The trial runs on a twin of the body, in the mode of the real call. Under tensor parallelism all ranks have to make the
same calls, so no comparison whose result may turn on rounding decides which calls follow.
"""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ..backends import Array
from ..layout.forms import FULL, SLIDING, boundaries
from ..layout.grouped import GroupedLayout
from ..layout.shared import SharedLayout
from ..models.facts import pad_id_of, read_config, text_config, uses_flash_attention
from ..models.probe import ordinary_tokens, reaches
from ..models.runner import FLOAT32_ROUNDING
from ..models.twin import is_fsdp2, quiet_twin
from ..rows.ragged import Rows
from . import plans
from .body_runner import BodyRunner, Inputs, row_errors, token_errors
from .handle import Mode
from .inventory import is_spread
from .lazy import CacheKind
from .mixer_search import MixerSearch
from .model_call import CACHES, ModelCall
from .outputs import Restorer, map_cells
from .patch import Patch
from .plans import RowForm, RunPlan
from .positions import DefaultPositions, likely_defaults

# The first three examples have a prefix in common, and the first two a longer one.
_LENGTHS = (13, 14, 11, 5, 9)
_PREFIX, _LONGER_PREFIX = 3, 6
_WIDTH, _WINDOW = 15, 4
_LEFT_PADDING = (2, 0, 3, 10, 4)
_GROUPS = [np.array([0, 2, 3]), np.array([1]), np.array([4])]
_MOST_ROUNDING = 0.1

Batch = dict[str, Any]


class Verdict(NamedTuple):
    mode: Mode
    reason: str = ""  # Why the mode is "unchanged".
    causal: bool = False
    positions: DefaultPositions | None = None
    form: RowForm | None = None  # For the modes that use one row.
    moves_left_padding: bool = False
    cache: CacheKind | None = None  # `None` if it cannot be computed later.
    sample: Any = None  # The body's output for one token.


def try_modes(patch: Patch, call: ModelCall, is_sharded: bool, may_have_mixers: bool) -> Verdict:
    body = patch.module
    if (refusal := read_config(body.config, "").refusal) is not None:
        return Verdict("unchanged", refusal)
    if any(hasattr(weight, "_fsdp_flattened") for weight in body.parameters()):
        return Verdict("unchanged", "the first FSDP holds its weights. FSDP2 works")
    # The pooler runs a second time on the restored batch, and other ranks would not follow.
    pooler = getattr(body, "pooler", None) or nn.Identity()
    if is_sharded and (any(map(is_fsdp2, pooler.modules())) or any(map(is_spread, pooler.parameters()))):
        return Verdict("unchanged", "its pooler is sharded between the ranks")
    try:
        with _trial(patch, call) as trial:
            return trial.verdict(is_sharded, may_have_mixers)
    except Exception as error:  # A model may raise anything.
        return Verdict("unchanged", f"its trial failed ({type(error).__name__}: {error!s:.200})")


def plain_call_keeps_apart(patch: Patch, call: ModelCall) -> bool:
    """Whether the body itself keeps the examples of packed rows apart, given the kinds of input that this call has."""
    with contextlib.suppress(Exception), _trial(patch, call) as trial:  # A model may raise anything.
        return trial.plain_call_keeps_apart(call)
    return False


@contextlib.contextmanager
def _trial(patch: Patch, call: ModelCall) -> Iterator["_BodyTrial"]:
    inputs = Inputs(call.token_input, "token_type_ids" in call.arguments)
    with quiet_twin(patch.module) as twin:
        runner = BodyRunner(twin, patch, inputs, call.options)
        if call.for_trial is not None:
            runner.forward = functools.partial(call.for_trial(runner.forward, runner.embeddings))
        runner.replace_zero_weights()
        runner.shorten_windows(_WINDOW)
        runner.shorten_scaling_period(_WINDOW)
        yield _BodyTrial(runner, inputs)


class _BodyTrial:
    def __init__(self, runner: BodyRunner, inputs: Inputs) -> None:
        self._body, self._runner, self._inputs = runner.model, runner, inputs
        self._config = text_config(runner.config)
        self._tokens = ordinary_tokens(runner, types.SimpleNamespace())
        self._right, self._left = self._padded(np.zeros(len(_LENGTHS), int)), self._padded(np.array(_LEFT_PADDING))

        if not np.isfinite(runner.outputs(self._right)[self._right["attention_mask"] == 1]).all():
            raise ValueError("its outputs are not finite")
        self._is_precise = not runner.has_low_precision
        self._expected_right = runner.plain(self._right)
        self._padding_error = self._error_against_alone()
        # Rounding grows with the depth of a model. The distance between a padded batch and its examples measures it.
        most = 10 * FLOAT32_ROUNDING if self._is_precise else _MOST_ROUNDING
        least = FLOAT32_ROUNDING if self._is_precise else runner.rounding / 3
        self._tolerance = min(max(least, 3 * self._padding_error), most)

    def verdict(self, is_sharded: bool, may_have_mixers: bool) -> Verdict:
        if self._sees_padding(self._right) | (not self._padding_error <= self._tolerance):
            return Verdict("unchanged", "padding changes its outputs at real tokens")
        columns = np.broadcast_to(np.arange(_WIDTH), (len(_LENGTHS), _WIDTH))
        present = self._right["attention_mask"] == 1
        looks_ahead = self._reaches(self._right, changed=present & (columns > 0), watched=columns == 0)
        looks_back = self._reaches(self._right, changed=columns == 0, watched=present & (columns > 0))
        found = Verdict("unchanged", causal=not looks_ahead, positions=self._default_positions())

        # If no token affects another, a leak would not show either.
        in_one_row = self._in_one_row(found, may_have_mixers) if looks_back else None
        if in_one_row is None and is_sharded:
            return Verdict("unchanged", "it cannot run in one row, and sharded weights allow only one call for a batch")
        verdict = in_one_row if in_one_row is not None else found._replace(mode="grouped")
        moves_left_padding = self._moves_left_padding(verdict)
        if verdict.mode == "grouped" and not self._matches(self._right, self._expected_right, verdict):
            return Verdict("unchanged", "its outputs for an example depend on the rest of the batch")
        first = map_cells(
            self._body, [self._expected_right], [present.shape], (1, 1), lambda _, rows: rows[0][:1].clone()
        )
        cache = self._cache_kind() if verdict.causal else None
        if verdict.form is not None and verdict.form.mixers is not None:
            originals = self._runner.originals
            mixers = {
                originals[twin]: mixer._replace(linears=tuple(originals[linear] for linear in mixer.linears))
                for twin, mixer in verdict.form.mixers.items()
            }
            verdict = verdict._replace(form=verdict.form._replace(mixers=mixers))
        return verdict._replace(moves_left_padding=moves_left_padding, cache=cache, sample=first)

    def _cache_kind(self) -> CacheKind | None:
        with contextlib.suppress(Exception):  # It makes no cache, or one that is a tuple.
            output = self._runner.plain(self._right | {"use_cache": True})
            field = next(name for name in output if name in CACHES)
            return CacheKind(field, type(output[field]), frozenset(vars(output[field])))
        return None

    def plain_call_keeps_apart(self, call: ModelCall) -> bool:
        """The last two examples stand in a row, or in each of two rows."""
        examples, given = Rows(list(_LENGTHS[-2:])), call.arguments
        tokens = self._right["attention_mask"][-2:] == 1
        rows, start = min(call.shape[0], 2), 0 if call.positions is None else int(call.positions[call.present].min())
        columns = {name: column[-2:][tokens] for name, column in self._right.items()}
        columns |= {"position_ids": examples.positions(start), "seq_idx": examples.spread(np.arange(2, dtype=np.int32))}
        batch = {name: np.tile(column, (rows, 1)) for name, column in columns.items() if name in (*given, "input_ids")}
        if "attention_mask" in given and not call.present.all():
            batch = {name: np.pad(column, ((0, 0), (0, 1))) for name, column in batch.items()}
        inputs: Batch = batch | (boundaries(Rows(examples.sizes * rows)) if "cu_seq_lens_q" in given else {})
        if "use_cache" in self._runner.forward.keywords:
            inputs["use_cache"] = given.get("use_cache", getattr(self._config, "use_cache", False))
        is_last = np.zeros(batch["input_ids"].shape, bool)
        is_last[-1, examples.sizes[0] : examples.total] = True
        found, alone = self._runner.outputs(inputs)[is_last], self._expected_right.last_hidden_state[-1]
        errors = row_errors(found, alone[: len(found)].cpu(), len(found))
        return (self._summary(errors) <= self._tolerance) & (not self._reaches(inputs, ~is_last, is_last))

    def _padded(self, left_padding: Array) -> Batch:
        examples = Rows(list(_LENGTHS))
        rows = np.split(self._tokens[: examples.total].copy(), examples.ends[:-1])
        rows[1][:_LONGER_PREFIX], rows[2][:_PREFIX] = rows[0][:_LONGER_PREFIX], rows[0][:_PREFIX]
        # Some models count these: RoBERTa gives the pad id no position, and ESM scales a row by its share of masks.
        pad_id, mask_id = pad_id_of(self._config), getattr(self._config, "mask_token_id", None)
        if pad_id is not None:
            rows[-1][2] = pad_id
        if isinstance(mask_id, int) and 0 <= mask_id < (self._runner.vocabulary_size or 0):
            rows[-2][1:3] = mask_id

        places = np.arange(_WIDTH) - left_padding[:, None]
        present = (places >= 0) & (places < examples.lengths[:, None])
        ids = np.full(present.shape, self._tokens[-1] if pad_id is None else pad_id, np.int64)
        ids[present] = np.concatenate(rows)
        batch = {"input_ids": ids, "attention_mask": present.astype(np.int64)}
        if self._inputs.has_token_types:
            second_type = int(getattr(self._config, "type_vocab_size", 2) > 1)
            batch["token_type_ids"] = (present & (places >= _LONGER_PREFIX + 1)) * second_type
        return batch

    def _error_against_alone(self) -> float:
        """How far the last two examples move when they leave the padded batch."""
        errors = []
        for row in (-1, -2):
            alone = {name: column[[row], : _LENGTHS[row]] for name, column in self._right.items()}
            expected = self._runner.plain(alone).last_hidden_state[0]
            errors += [
                *row_errors(self._expected_right.last_hidden_state[row, : len(expected)], expected, len(expected))
            ]
        return self._summary(np.array(errors))

    def _summary(self, errors: Array) -> float:
        """In low precision, rounding may send a few tokens to another expert, so the worst ones do not count."""
        return float(np.quantile(errors, 1 if self._is_precise else 0.8))

    def _reaches(self, batch: Batch, changed: Array, watched: Array) -> bool:
        return reaches(self._runner, self._tokens, batch, self._runner.outputs(batch), changed, watched)

    def _sees_padding(self, batch: Batch) -> bool:
        present = batch["attention_mask"] == 1
        # RoBERTa would count other ids as positions.
        if self._runner.reserved_positions and not present[:, 0].all():
            batch = batch | {"position_ids": np.cumsum(present, 1) + self._runner.reserved_positions}
        return self._reaches(batch, changed=~present, watched=present)

    def _default_positions(self) -> DefaultPositions | None:
        """The same shapes give the same bits, so the right rule stands out in any precision."""
        call, present = self._runner.call_with(self._left), self._left["attention_mask"] == 1
        try:
            expected = self._runner.outputs(self._left)[present]
            errors = {}
            for rule in likely_defaults(self._inputs.tokens, self._runner.reserved_positions):
                found = self._runner.outputs(self._left | {"position_ids": rule.of(call).reshape(call.shape)})[present]
                errors[rule] = float(row_errors(found, expected, len(found)).max())
        except Exception:  # It takes no position ids.
            return None
        if not any(errors.values()):  # It ignores them.
            return None
        best = min(errors, key=errors.__getitem__)
        return best if errors[best] <= self._tolerance else None

    def _in_one_row(self, found: Verdict, may_have_mixers: bool) -> Verdict | None:
        """The first form that shares prefixes, or else the first that packs."""
        ignores_positions, best = found.positions is None, None
        may_share = found.causal and self._inputs.tokens == "input_ids"
        if ignores_positions:
            # It may count the places of the whole row, and run out of them. Only a shared prefix shows that.
            if self._runner.has_position_table or not may_share:
                return None
            found = found._replace(positions=DefaultPositions("mask"))
        for form in self._forms(found, may_have_mixers):
            with contextlib.suppress(Exception):  # It does not take this form.
                form = self._as_used(found._replace(mode="packed", form=form))
                packed, shared = (found._replace(mode=mode, form=form) for mode in ("packed", "shared"))
                can_pack = self._matches(self._right, self._expected_right, packed) & self._keeps_apart(packed)
                if ignores_positions:
                    can_pack &= self._ignores_places(packed)
                if may_share:
                    can_share = self._matches(self._right, self._expected_right, shared) & self._keeps_apart(shared)
                    if can_pack and can_share:
                        return shared
                best = best or (packed if can_pack and not ignores_positions else None)
                if best is not None and not may_share:
                    break
        return best

    def _forms(self, found: Verdict, may_have_mixers: bool) -> Iterator[RowForm]:
        facts = read_config(self._runner.config, self._runner.dtype)
        attention = getattr(self._config, "_attn_implementation", None)
        if facts.widest is not None or not (attention in ("sdpa", "eager") or uses_flash_attention(self._config)):
            return
        if attention != "eager" and set(facts.layer_types) <= {FULL, SLIDING}:
            if len(facts.layer_types) <= 1:
                yield RowForm((None,), found.causal)
            if facts.layer_types:
                yield RowForm(facts.layer_types, found.causal)
        if may_have_mixers:
            search = MixerSearch(self._body, lambda: self._runner.plain(self._right), (len(_LENGTHS), _WIDTH))
            kinds = tuple(dict.fromkeys((FULL, "linear_attention", *facts.layer_types)))
            for form in RowForm(kinds, found.causal, mixers={}), RowForm((None,), found.causal, mixers={}):
                try:
                    mixers = search.find(functools.partial(self._run, found._replace(mode="packed", form=form)))
                except Exception:  # It does not take this form.
                    continue
                if mixers:
                    yield form._replace(mixers=mixers)

    def _run(self, verdict: Verdict) -> RunPlan:
        call, plan = self._plan(self._right, verdict)
        plans.run(self._body, self._runner.forward, call, plan)
        return plan

    def _ignores_places(self, verdict: Verdict) -> bool:
        """Whether two copies of an example get the same outputs in one row, though the model reads no position ids."""
        twice = {name: column[[0, 1, 2, 3, 0]] for name, column in self._right.items()}
        call, plan = self._plan(twice, verdict)
        outputs = plans.run(self._body, self._runner.forward, call, plan)[0].last_hidden_state[0]
        first, second = outputs[: _LENGTHS[0]], outputs[-_LENGTHS[0] :]
        return bool(np.median(row_errors(first, second, len(first))) <= FLOAT32_ROUNDING)

    def _as_used(self, verdict: Verdict) -> RowForm:
        """The form, with what the layers do with its masks. Each later call has to do the same."""
        attentions = self._run(verdict).parts[0].attentions.values()
        uses, by_table = sum(one.uses for one in attentions), sum(one.uses_by_table for one in attentions)
        in_groups = any(one.groups is not None for one in attentions)
        assert verdict.form is not None
        return verdict.form._replace(uses=uses, is_by_table=uses == by_table, in_groups=in_groups)

    def _plan(self, batch: Batch, verdict: Verdict) -> tuple[ModelCall, RunPlan]:
        call = self._runner.call_with(batch)
        positions = plans.positions_of(call, verdict.positions)
        if verdict.form is None or positions is None:
            return call, plans.in_groups(call, GroupedLayout(call.cells.rows, _GROUPS), verdict.positions)
        shares = verdict.mode == "shared"
        layout = plans.shared_layout(call, positions, _PREFIX) if shares else SharedLayout(call.cells.rows)
        return call, plans.in_rows(
            self._runner.config, call, layout, positions, verdict.form, grouping=lambda _: _GROUPS
        )

    def _matches(self, batch: Batch, expected: Any, verdict: Verdict) -> bool:
        call, plan = self._plan(batch, verdict)
        found = Restorer(call, plan).restore(self._body, plans.run(self._body, self._runner.forward, call, plan))
        return self._summary(token_errors(found, expected, batch["attention_mask"] == 1)) <= self._tolerance

    def _keeps_apart(self, verdict: Verdict) -> bool:
        """Whether the second example, which has neighbours on both sides, sees no place but its own."""
        call, plan = self._plan(self._right, verdict)
        row = plans.inputs_of(self._body, call, plan.parts[0])
        row.pop("inputs_embeds", None)
        row["input_ids"] = self._right["input_ids"].reshape(-1)[plan.parts[0].cells.on(call.device).numpy(force=True)]
        own = np.isin(np.arange(plan.size), plan.places[_LENGTHS[0] : _LENGTHS[0] + _LENGTHS[1]])[None]
        return not self._reaches(row, changed=~own, watched=own)

    def _moves_left_padding(self, verdict: Verdict) -> bool:
        # Positions that the model counts for itself move with the example. Low precision could hide that.
        if verdict.positions is None and self._runner.has_position_table and not self._is_precise:
            return False
        try:
            return not self._sees_padding(self._left) and self._matches(
                self._left, self._runner.plain(self._left), verdict
            )
        except Exception:  # It takes no padding on the left.
            return False

"""Finding the best mode that is exact on a model, with a few short examples.

Each mode has to give the outputs of the plain call. In low precision a small leak could pass as rounding, so the trial
also changes the tokens that an example must not see, and checks that this moves none of its outputs by even a bit.

When the ranks share the weights, all of them have to make the same calls. So no comparison whose result may turn on
rounding decides which calls follow.
"""

import contextlib
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends import Array
from ..layout.forms import FULL, SLIDING
from ..layout.grouped import GroupedLayout
from ..layout.shared import SharedLayout
from ..models.config import read_config, text_config, uses_flash_attention
from ..models.runner import FLOAT32_ROUNDING
from ..models.trial import ordinary_tokens, reaches
from ..rows.ragged import Rows
from . import modes
from .handle import Mode
from .modes import RowForm
from .patch import Patch
from .positions import DefaultPositions, likely_defaults
from .probe import BodyRunner, Inputs, row_errors, token_errors

# The first three examples have a prefix in common, and the first two a longer one.
_LENGTHS = (13, 14, 11, 5, 9)
_PREFIX, _LONGER_PREFIX = 3, 6
_WIDTH, _WINDOW = 15, 4
_LEFT_PADDING = (2, 0, 3, 10, 4)
_MOST_ROUNDING = 0.1

Batch = dict[str, Any]


class Verdict(NamedTuple):
    mode: Mode
    reason: str = ""  # Why the mode is "unchanged".
    causal: bool = False
    positions: DefaultPositions | None = None
    form: RowForm | None = None  # For the modes that use one row.
    moves_left_padding: bool = False


def try_modes(patch: Patch, inputs: Inputs, options: Mapping[str, object], sharded: bool) -> Verdict:
    runner = BodyRunner(patch, inputs, options, sharded)
    if (refusal := read_config(runner.config, runner.dtype).refusal) is not None:
        return Verdict("unchanged", refusal)
    if any(hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened") for weight in patch.module.parameters()):
        return Verdict("unchanged", "DeepSpeed or the first FSDP holds its weights, and a trial would disturb them")
    try:
        with runner.borrowed(), torch.no_grad():
            runner.replace_zero_weights()
            runner.shorten_windows(_WINDOW)
            runner.shorten_scaling_period(_WINDOW)
            return _Trial(patch, runner, inputs).verdict()
    except Exception as error:  # A model may raise anything.
        return Verdict("unchanged", f"its trial failed ({type(error).__name__}: {error!s:.200})")
    finally:
        # Autocast keeps its copies of the weights until the real call ends. These were made without a gradient.
        torch.clear_autocast_cache()


class _Trial:
    def __init__(self, patch: Patch, runner: BodyRunner, inputs: Inputs) -> None:
        self._patch, self._body, self._runner, self._inputs = patch, patch.module, runner, inputs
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

    def verdict(self) -> Verdict:
        if self._sees_padding(self._right) | (not self._padding_error <= self._tolerance):
            return Verdict("unchanged", "padding changes its outputs at real tokens")
        columns = np.broadcast_to(np.arange(_WIDTH), (len(_LENGTHS), _WIDTH))
        present = self._right["attention_mask"] == 1
        looks_ahead = self._reaches(self._right, changed=present & (columns > 0), watched=columns == 0)
        looks_back = self._reaches(self._right, changed=columns == 0, watched=present & (columns > 0))
        found = Verdict("unchanged", causal=not looks_ahead, positions=self._default_positions())

        # If no token affects another, a leak would not show either.
        in_one_row = self._in_one_row(found) if looks_back else None
        if in_one_row is None and self._runner.is_sharded:
            return Verdict("unchanged", "it cannot run in one row, and sharded weights allow only one call for a batch")
        verdict = in_one_row if in_one_row is not None else found._replace(mode="grouped")
        moves_left_padding = self._moves_left_padding(verdict)
        if verdict.mode == "grouped" and not self._matches(self._right, self._expected_right, verdict):
            return Verdict("unchanged", "its outputs for an example depend on the rest of the batch")
        return verdict._replace(moves_left_padding=moves_left_padding)

    def _padded(self, left_padding: Array) -> Batch:
        examples = Rows(list(_LENGTHS))
        rows = np.split(self._tokens[: examples.total].copy(), examples.ends[:-1])
        rows[1][:_LONGER_PREFIX], rows[2][:_PREFIX] = rows[0][:_LONGER_PREFIX], rows[0][:_PREFIX]
        # Some models count these: RoBERTa gives the pad id no position, and ESM scales a row by its share of masks.
        pad_id, mask_id = modes.pad_id_of(self._body), getattr(self._config, "mask_token_id", None)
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

    def _in_one_row(self, found: Verdict) -> Verdict | None:
        # A model that ignores position ids would count the places of the whole row, or run out of them.
        for form in self._forms() if found.positions is not None else ():
            packed, shared = (found._replace(mode=mode, form=form) for mode in ("packed", "shared"))
            with contextlib.suppress(Exception):  # It does not take this form.
                can_pack = self._matches(self._right, self._expected_right, packed) & self._keeps_apart(packed)
                if found.causal and form != "flash" and self._inputs.tokens == "input_ids":
                    can_share = self._matches(self._right, self._expected_right, shared) & self._keeps_apart(shared)
                    return (shared if can_share else packed) if can_pack else None
                return packed if can_pack else None
        return None

    def _forms(self) -> list[RowForm]:
        facts = read_config(self._runner.config, self._runner.dtype)
        if facts.widest is not None or not set(facts.layer_types) <= {FULL, SLIDING}:
            return []
        # The pooler runs a second time on the restored batch, and other ranks would not follow.
        pooler = getattr(self._body, "pooler", None)
        if pooler is not None and any(hasattr(module, "reshard") for module in pooler.modules()):
            return []
        if uses_flash_attention(self._runner.config):
            return ["flash"]
        if getattr(self._config, "_attn_implementation", None) != "sdpa":
            return []
        by_layer: list[RowForm] = ["layer_masks"] if facts.layer_types else []
        return by_layer if len(facts.layer_types) > 1 else ["mask", *by_layer]

    def _plan(self, batch: Batch, verdict: Verdict) -> modes.Plan:
        call = self._runner.call_with(batch)
        positions = modes.positions_of(call, verdict.positions)
        if verdict.form is None or positions is None:
            groups = [np.array([0, 2, 3]), np.array([1]), np.array([4])]
            return modes.in_groups(self._body, call, GroupedLayout(call.cells.rows, groups), verdict.positions)
        shares = verdict.mode == "shared"
        layout = modes.shared_layout(call, positions, _PREFIX) if shares else SharedLayout(call.cells.rows)
        return modes.in_one_row(self._body, call, layout, positions, verdict.form, verdict.causal)

    def _matches(self, batch: Batch, expected: Any, verdict: Verdict) -> bool:
        found = modes.run(self._patch, self._runner.call_with(batch), self._plan(batch, verdict))
        return self._summary(token_errors(found, expected, batch["attention_mask"] == 1)) <= self._tolerance

    def _keeps_apart(self, verdict: Verdict) -> bool:
        """Whether the second example, which has neighbours on both sides, sees no place but its own."""
        [part], places = self._plan(self._right, verdict)
        row = {name: value for name, value in part.inputs.items() if name != "inputs_embeds"}
        row["input_ids"] = self._right["input_ids"].reshape(-1)[part.cells.numpy(force=True)]
        own = np.isin(np.arange(part.cells.numel()), places[_LENGTHS[0] : _LENGTHS[0] + _LENGTHS[1]])[None]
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

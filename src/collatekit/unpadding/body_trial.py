"""Running a twin of the body on a few short examples, in the middle of a real call, and comparing the outputs.

In low precision a small leak could pass as rounding. So the trial also changes the tokens that an example must not
see, and checks that this moves none of its outputs by even a bit.
"""

import functools
import types
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..backends import Array
from ..layout.forms import boundaries
from ..layout.grouped import GroupedLayout
from ..layout.shared import SharedLayout
from ..models.facts import pad_id_of, text_config
from ..models.probe import ordinary_tokens, reaches
from ..models.runner import FLOAT32_ROUNDING, ModelRunner
from ..models.twin import Twin
from ..rows.ragged import Rows
from .block_mask import BlockMask
from .body_call import BodyCall
from .inventory import is_spread
from .model_call import ModelCall, Output
from .outputs import Restorer
from .plans import RowPlan, RunPlan, in_groups, shared_layout
from .verdict import Verdict

# The first three examples have a prefix in common, and the first two a longer one.
_LENGTHS = (13, 14, 11, 5, 9)
_PREFIX, _LONGER_PREFIX = 3, 6
_WIDTH, _WINDOW = 15, 4
_LEFT_PADDING = (2, 0, 3, 10, 4)
_GROUPS = [np.array([0, 2, 3]), np.array([1]), np.array([4])]
_MOST_ROUNDING = 0.1

Batch = dict[str, Any]


class BodyTrial(ModelRunner):
    """Its batches have `input_ids`. The body gets their embeddings instead if the real call has `inputs_embeds`.

    Args:
        twin: That of the body, in the mode of the real call.
        call: The real call.
        names: Those of the inputs that the body is tried with.
    """

    def __init__(self, twin: Twin, call: BodyCall, names: Collection[str]) -> None:
        super().__init__(twin.module)
        self.call, self._names, self._configs, self.text_config = call, names, twin.configs, text_config(self.config)
        self.is_sharded = any(map(is_spread, self.model.parameters()))
        self._forward = call.for_trial(functools.partial(twin.of(call.patch), **call.keywords), self.embeddings)
        self.replace_zero_weights()
        self.shorten_windows(_WINDOW)
        # Ministral 3 scales its queries once in each long period. Some releases count that by the place in the row.
        if (rope := getattr(self.text_config, "rope_parameters", None) or {}).get("llama_4_scaling_beta"):
            rope["original_max_position_embeddings"] = _WINDOW

        self._tokens = ordinary_tokens(self, types.SimpleNamespace())
        self.right, self.left = self._padded(np.zeros(len(_LENGTHS), int)), self._padded(np.array(_LEFT_PADDING))
        if not np.isfinite(self.outputs(self.right)[self.right["attention_mask"] == 1]).all():
            raise ValueError("its outputs are not finite")
        self.expected = self.plain(self.right)
        # Rounding grows with the depth of a model. The distance between a padded batch and its examples measures it.
        self.padding_error = self._error_against_alone()
        most = _MOST_ROUNDING if self.has_low_precision else 10 * FLOAT32_ROUNDING
        least = self.rounding / 3 if self.has_low_precision else FLOAT32_ROUNDING
        self.tolerance = min(max(least, 3 * self.padding_error), most)

    def call_with(self, batch: Mapping[str, object]) -> ModelCall:
        arguments = self._moved(batch)
        if self.call.token_input == "inputs_embeds" and "input_ids" in arguments:
            arguments["inputs_embeds"] = self.embeddings(arguments.pop("input_ids"))
        return ModelCall(self.model, {**arguments, **self.call.options})

    def plain(self, inputs: Mapping[str, object]) -> Output:
        return self._forward(**self.call_with(inputs).arguments)

    _call = plain

    def _moved(self, value: object) -> Any:
        return value if isinstance(value, BlockMask) else super()._moved(value)

    def _padded(self, left_padding: Array) -> Batch:
        examples = Rows(list(_LENGTHS))
        rows = np.split(self._tokens[: examples.total].copy(), examples.ends[:-1])
        rows[1][:_LONGER_PREFIX], rows[2][:_PREFIX] = rows[0][:_LONGER_PREFIX], rows[0][:_PREFIX]
        # Some models count these: RoBERTa gives the pad id no position, and ESM scales a row by its share of masks.
        pad_id, mask_id = pad_id_of(self.text_config), getattr(self.text_config, "mask_token_id", None)
        if pad_id is not None:
            rows[-1][2] = pad_id
        if isinstance(mask_id, int) and 0 <= mask_id < (self.vocabulary_size or 0):
            rows[-2][1:3] = mask_id

        places = np.arange(_WIDTH) - left_padding[:, None]
        present = (places >= 0) & (places < examples.lengths[:, None])
        ids = np.full(present.shape, self._tokens[-1] if pad_id is None else pad_id, np.int64)
        ids[present] = np.concatenate(rows)
        batch = {"input_ids": ids, "attention_mask": present.astype(np.int64)}
        if "token_type_ids" in self._names:
            second_type = int(getattr(self.text_config, "type_vocab_size", 2) > 1)
            batch["token_type_ids"] = (present & (places >= _LONGER_PREFIX + 1)) * second_type
        return batch

    def _error_against_alone(self) -> float:
        """How far the last two examples move when they leave the padded batch."""
        errors = []
        for row in (-1, -2):
            alone = self.plain({name: column[[row], : _LENGTHS[row]] for name, column in self.right.items()})
            states = alone.last_hidden_state[0]
            errors.append(row_errors(self.expected.last_hidden_state[row, : len(states)], states, len(states)))
        return self._summary(np.concatenate(errors))

    def _summary(self, errors: Array) -> float:
        """In low precision, rounding may send a few tokens to another expert, so the worst ones do not count."""
        return float(np.quantile(errors, 0.8 if self.has_low_precision else 1))

    def reaches(self, batch: Batch, changed: Array, watched: Array) -> bool:
        return reaches(self, self._tokens, batch, self.outputs(batch), changed, watched)

    def sees_padding(self, batch: Batch) -> bool:
        present = batch["attention_mask"] == 1
        # RoBERTa would count other ids as positions.
        if self.reserved_positions and not present[:, 0].all():
            batch = batch | {"position_ids": np.cumsum(present, 1) + self.reserved_positions}
        return self.reaches(batch, changed=~present, watched=present)

    def _plan(self, batch: Batch, verdict: Verdict) -> RunPlan:
        call = self.call_with(batch)
        if not verdict.is_in_one_row:
            return in_groups(call, verdict, GroupedLayout(call.cells.rows, _GROUPS))
        layout = shared_layout(call, verdict, _PREFIX) if verdict.mode == "shared" else SharedLayout(call.cells.rows)
        return RowPlan(call, verdict, layout, lambda _: _GROUPS)

    def run(self, verdict: Verdict, batch: Batch | None = None) -> RunPlan:
        plan = self._plan(batch or self.right, verdict)
        plan.run(self._forward)
        return plan

    def matches(self, verdict: Verdict, batch: Batch) -> bool:
        """Whether the verdict's plan gives the outputs of the plain call."""
        expected = self.expected if batch is self.right else self.plain(batch)
        found = Restorer(self.run(verdict, batch)).restore()
        return self._summary(_token_errors(found, expected, batch["attention_mask"] == 1)) <= self.tolerance

    def keeps_apart(self, verdict: Verdict) -> bool:
        """Whether the second example, which has neighbours on both sides, sees no place but its own."""
        plan = self._plan(self.right, verdict)
        row = plan.inputs(0) | {"input_ids": self.right["input_ids"].reshape(-1)[plan.parts[0]]}
        row.pop("inputs_embeds", None)
        own = np.isin(np.arange(plan.size), plan.places[_LENGTHS[0] : _LENGTHS[0] + _LENGTHS[1]])[None]
        return not self.reaches(row, changed=~own, watched=own)

    def ignores_places(self, verdict: Verdict) -> bool:
        """Whether two copies of an example get the same outputs in one row, though the model reads no position ids."""
        twice = {name: column[[0, 1, 2, 3, 0]] for name, column in self.right.items()}
        outputs = self.run(verdict, twice).outputs[0].last_hidden_state[0]
        first, second = outputs[: _LENGTHS[0]], outputs[-_LENGTHS[0] :]
        return bool(np.median(row_errors(first, second, len(first))) <= FLOAT32_ROUNDING)

    def plain_call_keeps_apart(self) -> bool:
        """The last two examples stand in a row, or in each of two rows, with the kinds of input of the real call."""
        examples, call, given = Rows(list(_LENGTHS[-2:])), self.call, self._names
        tokens = self.right["attention_mask"][-2:] == 1
        rows, start = min(call.shape[0], 2), 0 if call.positions is None else int(call.positions[call.present].min())
        columns = {name: column[-2:][tokens] for name, column in self.right.items()}
        columns |= {"position_ids": examples.positions(start), "seq_idx": examples.spread(np.arange(2, dtype=np.int32))}
        batch = {name: np.tile(column, (rows, 1)) for name, column in columns.items() if name in (*given, "input_ids")}
        if "attention_mask" in given and not call.present.all():
            batch = {name: np.pad(column, ((0, 0), (0, 1))) for name, column in batch.items()}
        inputs: Batch = batch | (boundaries(Rows(examples.sizes * rows)) if "cu_seq_lens_q" in given else {})
        if "use_cache" in call.keywords:
            inputs["use_cache"] = call.arguments.get("use_cache", getattr(self.text_config, "use_cache", False))
        is_last = np.zeros(batch["input_ids"].shape, bool)
        is_last[-1, examples.sizes[0] : examples.total] = True
        found, alone = self.outputs(inputs)[is_last], self.expected.last_hidden_state[-1]
        errors = row_errors(found, alone[: len(found)].cpu(), len(found))
        return (self._summary(errors) <= self.tolerance) & (not self.reaches(inputs, ~is_last, is_last))


def _token_errors(found: Output, expected: Output, present: Array) -> Array:
    """The relative error of each real token and of each pooled row, in the output where it is largest."""
    if set(found) != set(expected):
        raise TypeError(f"its outputs {list(expected)} cannot all be moved")
    errors = []
    for name in expected:
        tensors = ([one for one in tree_leaves(output[name]) if one is not None] for output in (found, expected))
        for ours, theirs in zip(*tensors, strict=True):
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
                raise TypeError(f"its output {name!r} cannot be moved")
            if name == "pooler_output":
                errors.append(present * row_errors(ours, theirs, len(present))[:, None] * present[:, :1])
            else:
                errors.append(row_errors(ours, theirs, present.size).reshape(present.shape))
    return np.asarray(np.max(errors, 0)[present])


def row_errors(found: Array | torch.Tensor, expected: Array | torch.Tensor, rows: int) -> Array:
    ours, theirs = (torch.as_tensor(value).float().reshape(rows, -1) for value in (found, expected))
    errors: Array = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-12)).numpy(force=True)
    return errors

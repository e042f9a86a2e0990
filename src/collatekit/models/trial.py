"""The trial of packed rows: the probe is watched while the examples around it change."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..backends import Array, get_backend
from ..layout.forms import Form, form_inputs, needs_one_row
from ..layout.padded import PackedLayout
from ..rows.conventions import IGNORED_LABEL
from ..rows.ragged import Rows
from ..tokenizer_protocol import Tokenizer
from .facts import has_router_loss, text_config
from .probe import PROBE, ModelProbe, distance, reaches

if TYPE_CHECKING:
    from .runner import ModelRunner

_BEFORE, _AFTER = 5, 4  # tokens
# Rounding grows with depth. An error may be this many times the dtype's own if plain padding causes as much.
_MOST_GROWTH, _MOST_ROUNDING = 20, 0.2


class Trial(ModelProbe):
    def __init__(self, runner: "ModelRunner", tokenizer: Tokenizer) -> None:
        super().__init__(runner, tokenizer)
        if not np.isfinite(self.alone).all():
            raise ValueError("its outputs are not finite")

    def pools_whole_rows(self) -> bool:
        """Whether a row of two examples gets one output, as it does from a classifier's head."""
        positions = Rows([_BEFORE, _AFTER]).positions(self._runner.reserved_positions)[None]
        inputs = {"input_ids": self._tokens[None, : positions.size], "position_ids": positions}
        with contextlib.suppress(Exception):  # The model takes no position ids.
            return self._runner.outputs(inputs).shape[:1] == (1,)
        return self.alone.shape[:1] == (1,)

    def first_position(self) -> int | None:
        """The same shapes give the same bits, so the right start stands out in any precision."""
        pad_id = getattr(text_config(self._runner.config), "pad_token_id", None)
        errors = {}
        for start in dict.fromkeys([0, 2 if pad_id is None else pad_id + 1, 2]):
            errors[start] = self._error_with(np.arange(start, start + PROBE))
            if errors[start] == 0:
                break
        best = min(errors, key=errors.__getitem__)
        return best if errors[best] <= self._runner.rounding else None

    def ignores_position_ids(self, start: int | None) -> bool:
        """Whether it has a table of positions and counts them itself. Low precision could pass that off as rounding."""
        if not self._runner.has_low_precision or not self._runner.has_position_table:
            return False
        return start is None or self._error_with(np.arange(start, start + PROBE)[::-1].copy()) == 0

    def _error_with(self, positions: Array) -> float:
        with contextlib.suppress(Exception):  # The model does not take these positions.
            return distance(self._runner.outputs(self._probe | {"position_ids": positions[None]}), self.alone)
        return math.inf

    @functools.cached_property
    def shifts_labels(self) -> bool | None:
        """Whether the model's loss leaves the first label out. `None` for a model that gives no loss."""
        if self._loss_alone is None:
            return None
        first = np.arange(PROBE)[None] == 0
        # Some GPU kernels do not repeat their bits. Then the first label alone shows it, by giving no loss.
        with contextlib.suppress(Exception):  # The model's loss does not take these labels.
            return self._loss(self._probe, ~first) == self._loss_alone or not self._loss(self._probe, first) > 0
        return None

    @functools.cached_property
    def _loss_alone(self) -> float | None:
        with contextlib.suppress(Exception):  # The model gives no loss for labels of tokens.
            loss = self._loss(self._probe, np.ones((1, PROBE), bool)) if self._runner.takes("labels") else math.nan
            return loss if math.isfinite(loss) else None
        return None

    def _loss(self, inputs: Mapping[str, Array], scored: Array) -> float:
        # A classifier has fewer classes than there are ids, and a GPU does not survive a label that is out of range.
        labels = np.where(scored, inputs["input_ids"] % self.alone.shape[-1], IGNORED_LABEL)
        # A router's loss belongs to the batch as a whole, so it gets a warning instead.
        plain = {"output_router_logits": False} if has_router_loss(self._runner.config) else {}
        return self._runner.loss({**inputs, **plain, "labels": labels})

    def is_exact(self, form: Form, with_loss: bool = True) -> bool:
        """Whether the probe gets its own outputs and loss in packed rows, and no other token moves them at all."""
        # The probe stands between two examples and then, in a second row, before one example and a filler.
        lengths = [_BEFORE, PROBE, _AFTER, PROBE, _BEFORE]
        layout = PackedLayout("input_ids", Rows(lengths), [5] if needs_one_row(form) else [3, 2])
        watched = layout.place(layout.examples.spread(np.equal(lengths, PROBE)), False)
        ids = self._tokens[PROBE : PROBE + watched.size].reshape(watched.shape).copy()
        ids[watched] = np.tile(self._tokens[:PROBE], 2)
        inputs = {"input_ids": ids} | form_inputs(form, layout, get_backend("pt"))
        try:
            outputs = self._runner.outputs(inputs)
            if not self._is_rounding(distance(outputs[watched], np.concatenate([self.alone[0]] * 2))):
                return False
            if reaches(self._runner, self._tokens, inputs, outputs, changed=~watched, watched=watched):
                return False
            return not with_loss or self._has_its_own_loss(inputs)
        except Exception:  # The model does not take this form.
            return False

    def _has_its_own_loss(self, inputs: Mapping[str, Array]) -> bool:
        if (alone := self._loss_alone) is None:
            return True

        def matches(given: Mapping[str, Array], first_cell: int) -> bool:
            scored = np.zeros(given["input_ids"].shape, bool)
            scored[0, first_cell + bool(self.shifts_labels) : first_cell + PROBE] = True
            return self._is_rounding(distance(np.array(self._loss(given, scored)), np.array(alone)))

        # A term that counts every cell, such as a z-loss, differs under padding too. Packing is then not the cause.
        return matches(inputs, _BEFORE) or not matches(self._padded, 0)

    def _is_rounding(self, error: float) -> bool:
        usual = self._runner.rounding
        return error <= usual or (
            error <= min(_MOST_GROWTH * usual, _MOST_ROUNDING) and error <= 4 * self._padded_error
        )

    @property
    def _padded(self) -> dict[str, Array]:
        ids = np.resize(self._tokens[:PROBE], 2 * (PROBE + _AFTER)).reshape(2, -1)
        mask = np.arange(ids.shape[1]) < np.array([[PROBE], [ids.shape[1]]])
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}

    @functools.cached_property
    def _padded_error(self) -> float:
        return distance(self._runner.outputs(self._padded)[:1, :PROBE], self.alone)

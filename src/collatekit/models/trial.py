"""Trying the forms on a model, with a few short examples alone and packed."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..attention.forms import FULL, SLIDING, Form, ModelFacts, facts_of, form_inputs
from ..backends import Array, get_backend
from ..columns.layout import ExtraSize, PackedLayout
from ..columns.ragged import Rows
from ..objectives.vocabulary import vocabulary_size
from ..tokenizer_protocol import Tokenizer
from . import runner_for
from .config import read_config, reserved_ids, text_config, uses_flash_attention

if TYPE_CHECKING:
    from .runner import ModelRunner

_PROBE, _BEFORE, _AFTER = 7, 5, 4  # tokens
# How far rounding alone moves a model's outputs, as a share of their size, and how far at the very most.
_ROUNDING = {"bfloat16": 0.05, "float16": 0.01}
_ROUNDING_OTHERWISE, _MOST_ROUNDING = 1e-4, 0.2

_INSTEAD = "Pad instead: leave out padding_free and the packing, and batch with TokenBudgetSampler to waste little."
_CANNOT_RUN = (
    "cannot run here, so no form of packing can be tried on it ({}). Pass it once it can, or name the form as well, "
    'as in attention="flash" or attention="positions".'
)


def choose_form(model: object, tokenizer: Tokenizer, named: str | None, start: int) -> Form:
    """The cheapest form that is exact, or one that says why there is none. A `named` one is not tried."""
    facts_of(named)
    runner = runner_for(model)
    if runner is None:
        if named is not None:
            return Form.of(named, ModelFacts())
        raise ValueError(f'model= takes a torch model, not {model!r:.60}. For JAX or Keras, pass attention="segments".')
    facts = read_config(runner.config, runner.dtype)
    if named is not None and not isinstance(named, Form):
        return Form.of(named, facts._replace(refusal=None))
    if facts.refusal is not None:
        return _refused(
            runner, facts._replace(start=None), f"cannot keep packed examples apart: {facts.refusal}. {_INSTEAD}"
        )
    with runner.borrowed():
        try:
            trial = _Trial(runner, tokenizer)
        except Exception as error:  # whatever a model raises
            return _refused(
                runner, facts._replace(start=None), _CANNOT_RUN.format(f"{type(error).__name__}: {error!s:.200}")
            )
        return trial.cheapest_exact(facts, start)


def _refused(runner: "ModelRunner", facts: ModelFacts, reason: str) -> Form:
    return Form.of("refused", facts._replace(refusal=f"{runner.name} {reason}"))


class _Trial:
    """One example, the probe, is watched while its company changes."""

    def __init__(self, runner: "ModelRunner", tokenizer: Tokenizer) -> None:
        self._runner = runner
        self._tokens = ordinary_tokens(runner, tokenizer)
        self._probe = {"input_ids": self._tokens[None, :_PROBE]}
        self._alone = runner.outputs(self._probe)
        if not np.isfinite(self._alone).all():
            raise ValueError("its outputs are not finite")
        self._rounding = _ROUNDING.get(runner.dtype, _ROUNDING_OTHERWISE)

    def cheapest_exact(self, facts: ModelFacts, start: int) -> Form:
        if self._alone.ndim < 3 or self._alone.shape[1] != _PROBE:
            return _refused(self._runner, facts._replace(start=None), f"gives no output for each token. {_INSTEAD}")
        first = self._first_position()
        if start and first not in (None, start):
            raise ValueError(f"position_ids_start={start}, but {self._runner.name} counts from {first}. Leave it out.")
        facts = facts._replace(start=first, causal=self._is_causal())
        earlier = np.arange(_PROBE)[None] < _PROBE // 2
        if facts.causal and not reaches(
            self._runner, self._tokens, self._probe, self._alone, changed=earlier, watched=~earlier
        ):
            cause = "no token affects another, so a leak would not show"
            return _refused(self._runner, facts._replace(start=None), _CANNOT_RUN.format(cause))
        for form in () if self._counts_its_own_positions(first) else self._candidates(facts):
            if self._is_exact(form):
                return form
        return _refused(self._runner, facts, f"keeps packed examples apart in no form that was tried. {_INSTEAD}")

    def _candidates(self, facts: ModelFacts) -> Iterator[Form]:
        uncached = facts._replace(has_cache=bool(facts.causal) and self._runner.takes("use_cache"))
        if uses_flash_attention(self._runner.config):
            yield Form.of("flash", facts)
        else:
            yield Form.of("positions", uncached)
            masked = (
                facts._replace(text_only=True) if text_config(self._runner.config) is not self._runner.config else facts
            )
            if facts.window is None or len(facts.layer_types) < 2:
                yield Form.of("mask", masked)
                yield Form.of("square_mask", masked)
            if set(facts.layer_types) <= {FULL, SLIDING} and facts.layer_types:
                yield Form.of("layer_masks", masked)
        if facts.causal:  # for layers that are no attention, such as convolutions
            yield Form.of("flash", uncached._replace(needs_seq_idx=True))

    def _first_position(self) -> int | None:
        """The same shapes give the same bits, so the right start stands out in any precision."""
        pad_id = getattr(text_config(self._runner.config), "pad_token_id", None)
        errors = {}
        for start in dict.fromkeys([0, 2 if pad_id is None else pad_id + 1, 2]):
            with contextlib.suppress(Exception):
                positions = {"position_ids": np.arange(start, start + _PROBE)[None]}
                errors[start] = _distance(self._runner.outputs(self._probe | positions), self._alone)
                if errors[start] == 0:
                    break
        best = min(errors, key=errors.__getitem__, default=None)
        return best if best is not None and errors[best] <= self._rounding else None

    def _counts_its_own_positions(self, start: int | None) -> bool:
        """Whether it has a table of positions and ignores ours. Low precision could pass that off as rounding."""
        if self._runner.dtype not in _ROUNDING or not self._runner.has_position_table:
            return False
        if start is None:
            return True
        backwards = {"position_ids": np.arange(start, start + _PROBE)[None, ::-1].copy()}
        with contextlib.suppress(Exception):
            return _distance(self._runner.outputs(self._probe | backwards), self._alone) == 0
        return False

    def _is_causal(self) -> bool:
        later = np.arange(_PROBE)[None] >= _PROBE // 2
        return not reaches(self._runner, self._tokens, self._probe, self._alone, changed=later, watched=~later)

    def _is_exact(self, form: Form) -> bool:
        # The probe stands between two others and then, in a row of its own making, before one and a filler.
        lengths = [_BEFORE, _PROBE, _AFTER, _PROBE, _BEFORE]
        layout = PackedLayout("input_ids", Rows(lengths), [5] if form == "flash" else [3, 2], None, None, ExtraSize())
        watched = layout.place(layout.examples.spread(np.equal(lengths, _PROBE)), False)
        ids = self._tokens[_PROBE : _PROBE + watched.size].reshape(watched.shape).copy()
        ids[watched] = np.tile(self._tokens[:_PROBE], 2)
        try:
            inputs = {"input_ids": ids} | form_inputs(form, form.facts, layout, get_backend("pt"))
            outputs = self._runner.outputs(inputs)
            error = _distance(outputs[watched], np.concatenate([self._alone[0]] * 2))
            close = error <= self._rounding or (error <= _MOST_ROUNDING and error <= 4 * self._padded_error)
            return close and not reaches(self._runner, self._tokens, inputs, outputs, changed=~watched, watched=watched)
        except Exception:  # it does not take this form
            return False

    @functools.cached_property
    def _padded_error(self) -> float:
        """How far plain padding moves the probe: rounding that grows with depth, or comes from autocast."""
        ids = np.resize(self._tokens[:_PROBE], 2 * (_PROBE + _AFTER)).reshape(2, -1)
        mask = np.arange(ids.shape[1]) < np.array([[_PROBE], [ids.shape[1]]])
        outputs = self._runner.outputs({"input_ids": ids, "attention_mask": mask.astype(np.int64)})
        return _distance(outputs[:1, :_PROBE], self._alone)


def _distance(found: Array, expected: Array) -> float:
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))


def ordinary_tokens(runner: "ModelRunner", tokenizer: Tokenizer) -> Array:
    """64 ids that mean nothing special to the model."""
    size = runner.vocabulary_size or getattr(text_config(runner.config), "vocab_size", 0) or vocabulary_size(tokenizer)
    reserved = reserved_ids(runner.config) | set(getattr(tokenizer, "all_special_ids", ()))
    ordinary = np.setdiff1d(np.arange(min(size, 4000)), list(reserved))
    return ordinary[np.arange(1, 65) * 7919 % len(ordinary)]


def reaches(
    runner: "ModelRunner", tokens: Array, inputs: Mapping[str, Any], outputs: Array, changed: Array, watched: Array
) -> bool:
    """Whether other `tokens` in the `changed` cells move the `watched` ones by even a bit."""
    others = np.where(changed, np.resize(tokens[::-1], changed.shape), inputs["input_ids"])
    error = _distance(runner.outputs({**inputs, "input_ids": others})[watched], outputs[watched])
    if error == 0 or not error <= _ROUNDING.get(runner.dtype, _ROUNDING_OTHERWISE):
        return error != 0
    # Experts round by how many tokens they get. A gradient is exactly zero where nothing leaks.
    return runner.gradient_reaches(inputs, watched, changed)

"""`unpad` for a model with images. Its body puts them in place, and only then its text model gets a new layout.

```text
a padded batch -> the body: embeddings, images, positions and masks -> one row -> the text model -> the batch's cells
packed rows    -> a padded batch of their examples -> the same
```

So the model's own code decides all that depends on images, and it does so for each example as it would alone.
"""

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array
from ..layout.grouped import GroupedLayout
from ..layout.media import is_media
from ..models.facts import placeholder_ids, read_config, rescaling_position, text_model_of
from ..rows.ragged import Ragged
from . import compiling, plans
from .callers import count_plain_call
from .dispatch import BodyPatch, Dispatch
from .model_call import CACHES, LABELS, ModelCall, RunPlain
from .modes import Verdict
from .outputs import output_of
from .patch import patches_of
from .same_images import keys_with_images
from .text_inputs import TextInputs, owners

# Equal images get equal features, apart from rounding.
_PRECISE_ROUNDING, _COARSE_ROUNDING = 1e-4, 0.02


class MultimodalPatch(BodyPatch):
    """A call with nothing but text takes the usual way."""

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        arguments, text_model = self.by_name(args, kwargs), text_model_of(self.module)
        text = next((one for one in patches_of(text_model or nn.Identity()) if isinstance(one, TextModelPatch)), None)
        if text is None or any(name in arguments for name in CACHES) or not _media_in(self, arguments):
            return super().run(args, kwargs)
        return _BodyDispatch(self, arguments, text).run(args, kwargs)


class TextModelPatch(BodyPatch):
    """It passes every call on, unless the body of the same thread is waiting for this one."""

    def __setstate__(self, values: Any) -> None:
        super().__setstate__(values)
        self.waiting: dict[int, _BodyDispatch] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return super().__call__(*args, **kwargs) if self.waiting else self.plain(*args, **kwargs)

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        if (outer := self.waiting.get(threading.get_ident())) is not None:
            outer.reached_text_model = True
            try:
                return _TextDispatch(self, self.by_name(args, kwargs), outer).output()
            except RunPlain as plain:
                count_plain_call(self.handle, ModelCall({}), plain)
        return compiling.as_compiled(self.plain, args, kwargs)


def _media_in(patch: BodyPatch, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that only the body's own code understands. Token types and labels may decide what a token sees."""
    names = {*ModelCall(arguments).unknown_arguments, "token_type_ids", *(patch.parameters.keys() & LABELS)}
    names -= {"input_ids", "attention_mask", "position_ids", "seq_idx"}
    return {name: value for name, value in arguments.items() if name in names}


class _CallWithMedia(ModelCall):
    """Images stand in the order of the examples, and that order does not change. So only columns of tokens move."""

    has_own_positions = True

    def __init__(self, call: ModelCall, media: Mapping[str, Any]) -> None:
        super().__init__(call.arguments, call._seen)
        self.media = media
        self.by_token = {
            name: value
            for name, value in media.items()
            if isinstance(value, Tensor) and value.shape[:2] == self.shape
            if not value.is_floating_point() and not is_media(name)
        }

    def _is_known(self, name: str) -> bool:
        return name in self.media or super()._is_known(name)

    def columns(self) -> dict[str, Tensor]:
        columns = super().columns() | {name: value.flatten(0, 1) for name, value in self.by_token.items()}
        return {name: one for name, one in columns.items() if name != "position_ids" or self.has_own_positions}


class _BodyDispatch(Dispatch):
    """It decides whether padding may be left out, from a trial on text. The body then runs once, on a padded batch."""

    _call: _CallWithMedia

    def __init__(self, patch: BodyPatch, arguments: dict[str, Any], text: TextModelPatch) -> None:
        super().__init__(patch, arguments)
        self._call, self._text = _CallWithMedia(self._call, _media_in(patch, arguments)), text
        self._of_images: dict[str, object] = {}  # outputs that have no entry for each token
        self.reached_text_model = False

    @contextlib.contextmanager
    def _as_text(self) -> Iterator[None]:
        call = self._call
        text = {name: value for name, value in call.arguments.items() if name not in call.media}
        self._call = _CallWithMedia(ModelCall(text), {})
        try:
            yield
        finally:
            self._call = call

    def _check_kind_of_call(self) -> None:
        with self._as_text():
            super()._check_kind_of_call()

    def _verdict(self) -> Verdict:
        with self._as_text():
            self._found = super()._verdict()
        return self._found

    def _plain_call_keeps_apart(self) -> bool:
        """The trial has only text. It does not show the positions and masks that a model builds for images."""
        positions = self._call.arguments.get("position_ids")
        lacks_axes = positions is None or positions.ndim < 3
        has_marks = any(marks.any() for name, marks in self._call.by_token.items() if name not in LABELS)
        needs_more = has_marks or read_config(self._config, "").text_only
        return not (lacks_axes and needs_more) and super()._plain_call_keeps_apart()

    def _run_on_new_layout(self) -> tuple[Any, list[Any], list[tuple[int, ...]]]:
        self._text.waiting[threading.get_ident()] = self
        try:
            output, parts, shapes = super()._run_on_new_layout()
        except RunPlain as plain:  # The head can be tried only on outputs without images, so this is no `NoGain`.
            raise RunPlain(plain.reason, plain.advice) from None
        finally:
            del self._text.waiting[threading.get_ident()]
        if not self.reached_text_model:
            self._handle._count(0, 0, "its body does not call its text model")
        if isinstance(output, tuple):
            return (*output, *output_of(type(parts[0]), self._of_images).to_tuple()), parts, shapes
        return output_of(type(output), dict(output) | self._of_images), parts, shapes

    def _plan(self, verdict: Verdict, must_gain: bool, may_share: bool, *others: Any) -> plans.RunPlan:
        call = self._call
        if self._must_share:
            self._check_sharing(verdict, may_share)
        self.cells, self.present = np.arange(call.size).reshape(call.shape), call.present.reshape(call.shape)
        places = call.cells.values
        if call.is_packed:
            if self._rescales_positions():
                raise RunPlain("the positions are so large that the model rescales them for the whole batch")
            padded = GroupedLayout(call.cells.rows, [np.arange(len(call.cells.rows))])
            self.cells, self.present, places = call.cells.values[padded.tokens[0]], padded.filled[0], padded.places
            counted = call.cells.rows.positions(0 if verdict.positions is None else verdict.positions.start)
            call.has_own_positions = call.positions is not None and (call.positions[call.cells.values] != counted).any()
        part = plans.Part(self.cells.shape, call.upload.add(self.cells), None, call.upload.add(self.present), {})
        return plans.RunPlan([part], places)

    def _call_body(self, is_eager: bool, /, **inputs: Any) -> Any:
        self.mask: Tensor = inputs["attention_mask"]
        output = super()._call_body(is_eager, **{**self._call.media, **inputs})
        self._of_images = {name: value for name, value in output.items() if name not in self._found.sample}
        return output_of(type(output), {name: value for name, value in output.items() if name in self._found.sample})

    def keys(self) -> Array:
        """For each cell of the padded batch, a number that only tokens with the same inputs have."""
        call, keys = self._call, np.arange(self._call.size)
        if call.token_input == "input_ids":
            ids = Ragged(call.array("input_ids")[call.cells.values], call.cells.rows)
            media = (value for name, value in call.media.items() if name not in call.by_token)
            keys[call.cells.values] = keys_with_images(ids, placeholder_ids(self._config), media)
        return keys[self.cells].ravel()


class _CallOfCells(ModelCall):
    """Stands for the call of the text model. A plan moves the numbers of its cells, and their inputs follow later."""

    def __init__(self, inputs: TextInputs, outer: _BodyDispatch) -> None:
        others = {name: value for name, value in inputs.others.items() if name not in LABELS}
        super().__init__(others | {"input_ids": outer.mask, "attention_mask": outer.mask})
        self.for_trial, self._outer = inputs.for_trial, outer

    @functools.cached_property
    def keys(self) -> Array:
        return self._outer.keys()

    def array(self, name: str) -> Array:
        return self.keys if name == "input_ids" else super().array(name)

    def columns(self) -> dict[str, Tensor]:
        columns = {name: column for name, column in super().columns().items() if name != "input_ids"}
        return columns | {"cells": torch.arange(self.size, device=self.device)}


class _TextDispatch(Dispatch):
    """One call of the text model, on the padded batch of the `outer` call."""

    _call: _CallOfCells

    def __init__(self, patch: TextModelPatch, arguments: dict[str, Any], outer: _BodyDispatch) -> None:
        super().__init__(patch, {})
        self._inputs = TextInputs(arguments, outer.mask)
        self._call, self._callers, self._heads = _CallOfCells(self._inputs, outer), [], []
        self._noise, self._has_own_masks = outer._noise, False

    def output(self) -> Any:
        output = self._run_on_new_layout()[0]
        self._handle._count(-self._call.size, -self._call.size)  # The outer call counts this batch as a whole.
        return output

    def _key(self) -> Hashable:
        return super()._key(), self._inputs.kinds

    def _verdict(self) -> Verdict:
        self._call.check_movable()  # A trial would not get the inputs that we cannot move.
        if self._call.is_packed:
            raise RunPlain("the positions that its text model gets restart inside an example")
        verdict = super()._verdict()
        self._has_own_masks = not self._inputs.has_causal_masks(read_config(self._config, "").window)
        if self._has_own_masks or (not verdict.causal and self._inputs.has_squares):
            self._has_own_masks, self._handle.mode = True, "grouped"
            return verdict._replace(mode="grouped", form=None)
        return verdict

    def _backward_will_check(self) -> bool:
        return True  # The outer call has found that padding may be left out.

    def _default_cache(self, verdict: Verdict) -> None:
        return None

    def _rescales_positions(self) -> bool:
        limit = rescaling_position(self._config)
        return limit is not None and (super()._rescales_positions() or self._inputs.largest_position >= limit)

    def _plan(self, *args: Any) -> plans.RunPlan:
        """Ids and pixels propose what to share. Anything else that makes two embeddings differ forbids it."""
        call, plan = self._call, super()._plan(*args)
        these, those = (torch.as_tensor(one, device=call.device) for one in owners(call.cells.values, plan.places))
        rounding = _PRECISE_ROUNDING if self._is_precise() else _COARSE_ROUNDING
        if len(these) and not self._inputs.are_equal(these, those, rounding):
            call.keys = np.arange(call.size)
            return super()._plan(*args)
        return plan

    def _call_body(self, is_eager: bool, /, **inputs: Any) -> Any:
        cells = inputs.pop("cells")
        if self._has_own_masks:
            inputs["attention_mask"] = self._inputs.masks_at(cells, inputs["attention_mask"])
        return super()._call_body(is_eager, **inputs | self._inputs.at(cells))

"""`unpad` for a model with images. Its body puts them in place, and only then its text model gets a new layout.

```text
a padded batch -> the body: embeddings, images, positions and masks -> one row -> the text model -> the batch's cells
packed rows    -> a padded batch of their examples -> the same
```

So the model's own code decides all that depends on images, and it does so for each example as it would alone. The call
of the body and that of the text model both take the path of `dispatch.py`, each with a planner of its own.
"""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..backends import Array
from ..layout.grouped import GroupedLayout
from ..layout.media import is_media
from ..models.facts import placeholder_ids, read_config, text_model_of
from ..rows.ragged import Ragged
from . import compiling
from .body_call import BodyCall
from .callers import callers_of, count_plain_call
from .dispatch import BodyPatch, dispatch, run_on_new_layout
from .handle import ATTRIBUTE
from .model_call import LABELS, ModelCall, ModelForward, RunPlain
from .neftune import NoiseOfBatch
from .outputs import output_of
from .patch import patches_of
from .planning import RESCALES, one_group
from .plans import PaddedPlan
from .same_images import keys_with_images
from .switch import switched_off
from .text_call import TextCall
from .verdict import Verdict


class MultimodalPatch(BodyPatch):
    """A call with nothing but text takes the usual way."""

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        given, text = ModelCall(self.module, self.by_name(args, kwargs)), text_patch_of(text_model_of(self.module))
        # Token types and labels may decide what a token sees.
        names = {*given.unknown_arguments, "token_type_ids", *(self.parameters.keys() & LABELS)}
        names -= {"input_ids", "attention_mask", "position_ids", "seq_idx"}
        media = {name: value for name, value in given.arguments.items() if name in names}
        # If the text model is unpadded by itself too, it must not take this batch a second time.
        with switched_off(self.handle if text is None else vars(text.module).get(ATTRIBUTE, self.handle)):
            if text is None or given.has_cache or not media:
                return super().run(args, kwargs)
            arguments = {name: value for name, value in given.arguments.items() if name not in media}
            call = _CallWithMedia(self, self.history, arguments, callers_of(self.handle), media)
            return dispatch(call, functools.partial(_PlanOfBody, text), args, kwargs)


class TextModelPatch(BodyPatch):
    """It passes every call on, unless the body of the same thread is waiting for this one."""

    def __setstate__(self, values: Any) -> None:
        super().__setstate__(values)
        self.waiting: dict[int, _PlanOfBody] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return compiling.outside_the_graph(self.run, args, kwargs) if self.waiting else self.plain(*args, **kwargs)

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if (outer := self.waiting.get(threading.get_ident())) is not None:
            outer.reached_text_model = True
            try:
                call = TextCall(self, self.history, self.by_name(args, kwargs), outer.call, outer.mask, outer.keys)
                output, plan = run_on_new_layout(call, lambda _, verdict: call.plan(verdict))
                outer.computed, outer.work_of_mixers = plan.computed, plan.work_of_mixers
                return output
            except RunPlain as plain:
                count_plain_call(self.handle, 0, plain)
        return compiling.as_compiled(self.plain, *args, **kwargs)


def text_patch_of(text_model: nn.Module | None) -> TextModelPatch | None:
    patches = () if text_model is None else patches_of(text_model)
    return next((patch for patch in patches if isinstance(patch, TextModelPatch)), None)


class _CallWithMedia(BodyCall):
    """Images stand in the order of the examples, and that order does not change. So only columns of tokens move."""

    @functools.cached_property
    def by_token(self) -> dict[str, Tensor]:
        return {
            name: value
            for name, value in self.media.items()
            if isinstance(value, Tensor) and value.shape[:2] == self.shape
            if not value.is_floating_point() and not is_media(name)
        }

    def columns(self) -> dict[str, Tensor]:
        types = {name: value for name, value in self.media.items() if name == "token_type_ids"}
        return super().columns() | types | self.by_token

    def is_like_a_trial(self) -> bool:
        """The trial has only text. It does not show the positions and masks that a model builds for images."""
        positions = self.arguments.get("position_ids")
        lacks_axes = positions is None or positions.ndim < 3
        has_marks = any(marks.any() for name, marks in self.by_token.items() if name not in LABELS)
        needs_more = has_marks or read_config(self.config, "").text_only
        return not (lacks_axes and needs_more) and super().is_like_a_trial()


class _PlanOfBody(PaddedPlan):
    """The body runs once, on a padded batch. The `verdict` comes from a trial on text."""

    call: _CallWithMedia

    def __init__(self, text: TextModelPatch, call: BodyCall, verdict: Verdict) -> None:
        self._text, self._sample, self._has_own_positions = text, verdict.sample, True
        self.reached_text_model = False
        cells, present, places = np.arange(call.size).reshape(call.shape), call.present, call.cells.values
        if call.is_packed:
            if call.rescales_positions():
                raise RunPlain(RESCALES)
            padded = GroupedLayout(call.cells.rows, one_group(call.cells.lengths))
            cells, present, places = call.cells.values[padded.tokens[0]], padded.filled[0], padded.places
            counted = call.cells.rows.positions(0 if verdict.positions is None else verdict.positions.start)
            self._has_own_positions = (
                call.positions is not None and (call.positions[call.cells.values] != counted).any()
            )
        super().__init__(call, [cells], [present.reshape(cells.shape)], places, None)

    def inputs(self, part: int) -> dict[str, object]:
        inputs = {**self.call.media, **super().inputs(part)}
        self.mask: Tensor = inputs["attention_mask"]
        return {name: value for name, value in inputs.items() if name != "position_ids" or self._has_own_positions}

    def run(self, forward: ModelForward, noise: NoiseOfBatch | None = None) -> None:
        self._text.waiting[threading.get_ident()] = self
        try:
            super().run(forward, noise)
        finally:
            del self._text.waiting[threading.get_ident()]
        if not self.reached_text_model:
            self.call.handle._count(0, 0, "its body does not call its text model")
        [output] = self.outputs
        self.other_outputs = {name: value for name, value in output.items() if name not in self._sample}
        self.outputs = [output_of(type(output), {name: output[name] for name in output if name in self._sample})]

    def keys(self) -> Array:
        """For each cell of the padded batch, a number that only tokens with the same inputs have."""
        call, keys = self.call, np.arange(self.call.size)
        if call.token_input == "input_ids":
            ids = Ragged(call.array("input_ids")[call.cells.values], call.cells.rows)
            media = (value for name, value in call.media.items() if name not in call.by_token)
            keys[call.cells.values] = keys_with_images(ids, placeholder_ids(call.config), media)
        return keys[self.parts[0]].ravel()

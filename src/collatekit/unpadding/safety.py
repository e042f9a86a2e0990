"""The rule for leaving padding out: we do it only where we know that nobody needs what the plain call puts there."""

import numpy as np

from ..models.facts import has_language_head, is_peft_wrapper
from ..rows.conventions import IGNORED_LABEL
from .body_call import BodyCall
from .inventory import has_unknown_hook
from .model_call import PAD_RIGHT, RunPlain
from .padding_readers import Reading, how_padding_is_read
from .verdict import Verdict


class PaddingRule:
    """For one call of the body, with the calls that led to it."""

    def __init__(self, call: BodyCall, verdict: Verdict) -> None:
        self._call, self._verdict = call, verdict
        outside = (caller for caller in call.callers if caller.patch.module is not call.module)
        around = [caller for caller in outside if not is_peft_wrapper(caller.patch.module)]
        self._outermost = around[0] if around else None
        self._head = next((caller for caller in around if caller.patch.takes_a_batch), None)
        self._is_language_model = self._head is not None and has_language_head(self._head.patch.module)

    def leave_out_filler(self) -> None:
        """No attention mask marks the filler of a packed row, so only a language model is known to ignore it."""
        is_alone = self._is_language_model and self._head is self._outermost
        if self._call.is_packed and is_alone and not self._shows_hidden_states() and self._reading() != "always":
            self._call.leave_out_filler()

    def check(self) -> None:
        """Raise unless the padding may hold other values than in the plain call."""
        call, body = self._call, self._call.module
        padding = ~call.present.reshape(call.shape)
        if not padding.any():
            return
        if call.label_name is not None and (self._scored_cells() & ~call.present).any():
            advice = "Give padding the label -100. After padding on the left, give it to the first token too."
            raise RunPlain("the labels score cells of padding", advice)
        if padding[:, 0].any() and getattr(body, "pooler", None) is not None:
            raise RunPlain("the model pools the first cell of each row, which is padding", PAD_RIGHT)
        if call.padding_is_ignored:
            return
        reading = self._reading()
        if reading == "always":
            raise self._padding_is_read(bool(padding[:, 0].any()))
        if reading == "never" and not has_unknown_hook(body):
            return
        is_by_token = self._head is self._outermost or reading == "by token"
        is_scored = call.label_name is not None and reading == "by token"
        if is_by_token and (self._is_language_model or is_scored) and not self._shows_hidden_states():
            return
        if not call.is_packed and not self._backward_will_check():
            raise RunPlain(
                "nothing shows that your code ignores the outputs at padding. If it does, call "
                "unpad(model, padding_is_ignored=True)"
            )

    def _backward_will_check(self) -> bool:
        call, embeds = self._call, self._call.arguments.get("inputs_embeds")
        return call.is_training_step() and (call.is_trained() or (embeds is not None and embeds.requires_grad))

    def _scored_cells(self) -> np.ndarray:
        """Most causal heads score the cell before a label, and BART's the cell itself."""
        shifts = self._verdict.causal and (self._is_language_model or self._head is None)
        return np.asarray((self._call.targets(False) != IGNORED_LABEL) | (self._call.targets(shifts) != IGNORED_LABEL))

    def _shows_hidden_states(self) -> bool:
        return "hidden_states" in self._verdict.sample or has_unknown_hook(self._call.module)

    def _reading(self) -> Reading:
        if self._outermost is None:
            return "unknown"
        return how_padding_is_read(self._outermost, self._call, self._verdict.sample)

    def _padding_is_read(self, first_cell_is_padding: bool) -> RunPlain:
        reason, advice = (
            "its result depends on the hidden states at padding",
            "Batch examples of similar length instead.",
        )
        if self._head is not None and "start_positions" in self._head.call.arguments:
            reason = "the loss of a question-answering head takes a softmax over all cells, padding included"
        elif first_cell_is_padding:
            reason, advice = f"{reason}, as when a head pools the first cell", PAD_RIGHT
        elif self._verdict.causal and not self._is_language_model:
            advice = "Pass input_ids, and set model.config.pad_token_id to the id that the batch is padded with."
        return RunPlain(reason, advice)

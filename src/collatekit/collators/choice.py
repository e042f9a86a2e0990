"""Choosing the form for a model: the first one that the trial finds exact, or a refusal that says why there is none."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..layout.forms import FORMS, FULL, SLIDING, Form, ModelFacts
from ..layout.limits import UNPAD_OR_PAD
from ..models import runner_for
from ..models.facts import (
    has_recurrent_layers,
    head_kind,
    read_config,
    reason_against_adapters,
    rescaling_position,
    text_config,
    uses_flash_attention,
)
from ..models.later_adapters import AdapterWatch
from ..models.probe import PROBE
from ..models.trial import Trial
from ..randomness.process import MAIN_PROCESS, worker_id
from ..rehearsal import rehearsal
from ..tokenizer_protocol import Tokenizer
from ..unpadding import handle_of
from ..unpadding.switch import switched_off

if TYPE_CHECKING:
    from ..models.runner import ModelRunner

PAD_INSTEAD = "Pad instead: leave out padding_free and PackedDataset. TokenBudgetSampler keeps the padding small."
_NO_HEAD = "it gives one output for a whole row, and not one for each token"
_NEFTUNE = (
    "NEFTune scales its noise by the width of a row, so packed examples would get too little of it. "
    f"{UNPAD_OR_PAD} With unpad, leave attention= out."
)
_SHORT_WINDOW = 4


class Request(NamedTuple):
    """What a collator asks of a model."""

    tokenizer: Tokenizer
    form: str | None  # the form that the user named
    start: int  # the first position that the user named, or 0
    with_seq_idx: bool
    predicts_next: bool | None
    with_router_loss: bool = False  # A trainer may ask for these two, which the model does not show yet.
    with_neftune: bool = False


class _CannotRunError(Exception):
    """The model cannot be tried here. The message says why."""


def choose_form(model: object, request: Request, earlier: Form | None) -> Form:
    """If the model cannot run now, the form that an earlier trial found on such a model stays."""
    runner = runner_for(model)
    if runner is None:
        if request.form is not None:
            return Form(request.form)
        raise ValueError(
            f'model= needs a torch model, but it got {model!r:.60}. For JAX or Keras, pass attention="segments".'
        )
    try:
        form = _tried_form(runner, request)
    except _CannotRunError as error:
        facts = _facts_from_config(runner, request)
        same = ("tried_on", "is_unpadded", "router_loss")
        if earlier and all(getattr(earlier.facts, name) == getattr(facts, name) for name in same):
            form = earlier.with_facts(dtype=facts.dtype)
        else:
            form = _untried_form(runner, request, facts._replace(tried_on=None), error)
    form.later_problem = AdapterWatch(runner.model)
    return form


def _tried_form(runner: "ModelRunner", request: Request) -> Form:
    facts = _facts_from_config(runner, request)
    if request.form == "segments" and runner.takes("segment_ids", by_name=True) and facts.refusal is not None:
        return Form("segments", facts._replace(refusal=None))  # Its author wrote it for packed rows.
    if reason := facts.refusal or reason_against_adapters(runner.model):
        return _refused(runner, facts._replace(start=None), reason)
    if facts.needs_unpad and not facts.is_unpadded:
        return Form("refused", facts._replace(refusal=_NEFTUNE))
    with rehearsal(), runner.on_twin() as runner:
        runner.replace_zero_weights()
        try:
            trial = Trial(runner, request.tokenizer)
        except Exception as error:  # A model may raise anything.
            raise _CannotRunError(f"{type(error).__name__}: {error!s:.200}") from error
        if not trial.has_token_outputs:
            if not trial.pools_whole_rows():
                raise _CannotRunError("it returns no output for each token")
            return _refused(runner, facts._replace(start=None), _NO_HEAD)
        facts = _measured(runner, trial, request, facts)
        if request.predicts_next and not facts.causal:
            reason = "its tokens attend to later tokens, so it would see the tokens that it has to predict"
            return _refused(runner, facts, reason)
        if request.predicts_next and facts.shifts_labels is False:
            return _refused(runner, facts, "its loss does not shift the labels, so each example would lose its first")
        form = _form_under_unpad(runner, trial, facts) or _first_exact(runner, trial, request, facts)
        if not facts.is_unpadded or form.facts.refusal is not None:
            return form
        if FORMS[form.name].is_mask:  # unpad leaves a call with such a mask as it is.
            return form.with_facts(is_unpadded=False, refusal=_NEFTUNE if facts.needs_unpad else None)
        with switched_off():
            is_exact = not trial.ignores_position_ids(facts.start) and trial.is_exact(form)
            is_exact = is_exact and _window_that_breaks(runner, request, form, _SHORT_WINDOW) is None
        return form if is_exact else form.with_facts(needs_unpad=True)


def _facts_from_config(runner: "ModelRunner", request: Request) -> ModelFacts:
    facts, is_unpadded = read_config(runner.config, runner.dtype), handle_of(runner.model) is not None
    router_loss = facts.router_loss or request.with_router_loss
    return facts._replace(
        requested=request.form,
        needs_seq_idx=request.with_seq_idx,
        router_loss=router_loss,
        one_row=router_loss and not is_unpadded,  # One flat row needs no filler.
        rescales_from=rescaling_position(runner.config),
        is_unpadded=is_unpadded,
        needs_unpad=request.with_neftune or hasattr(runner.embeddings, "neftune_noise_alpha"),
        tried_on=runner.name + " with FlashAttention" * uses_flash_attention(runner.config),
    )


def _measured(runner: "ModelRunner", trial: Trial, request: Request, facts: ModelFacts) -> ModelFacts:
    first = trial.first_position()
    if request.start and first not in (None, request.start):
        if request.form is None:
            raise ValueError(
                f"position_ids_start is {request.start}, but {runner.name} counts from {first}. Leave the option out."
            )
        first = request.start  # The trial will show whether the model minds.
    causal = not trial.looks_ahead()
    if causal and not trial.looks_back():
        raise _CannotRunError("no token affects another, so a leak would not show")
    return facts._replace(start=first, causal=causal, shifts_labels=trial.shifts_labels)


def _form_under_unpad(runner: "ModelRunner", trial: Trial, facts: ModelFacts) -> Form | None:
    """`unpad` lays packed rows out anew, so it needs only their positions, even if the model takes none."""
    name = facts.requested or ("flash" if uses_flash_attention(runner.config) else "positions")
    if not facts.is_unpadded or name not in ("positions", "flash"):
        return None
    has_cache = bool(facts.causal) and runner.takes("use_cache")
    form = Form(name, facts._replace(start=facts.start or 0, has_cache=has_cache))
    return form if trial.is_exact(form) else None


def _first_exact(runner: "ModelRunner", trial: Trial, request: Request, facts: ModelFacts) -> Form:
    candidates = () if trial.ignores_position_ids(facts.start) else _candidates(runner, facts)
    exact_in_short_rows = []
    for form in filter(trial.is_exact, candidates):
        if _window_that_breaks(runner, request, form, _SHORT_WINDOW) is None:
            return form
        exact_in_short_rows.append(form)
    for form in exact_in_short_rows[:1]:
        # A window that is longer than the examples but shorter than the row tells which of the two it counts.
        if (window := _window_that_breaks(runner, request, form, PROBE + 1)) is not None:
            return form.with_facts(widest=min(window, form.facts.widest or window))
        return form.with_facts(longest=_window_that_breaks(runner, request, form, _SHORT_WINDOW))
    if request.form is not None:
        refusal = (
            f"{runner.name} cannot be packed with attention={request.form!r}: its examples affected each other. "
            "Leave attention out, and the collator tries the other forms."
        )
        return Form("refused", facts._replace(refusal=refusal))
    reason = "its examples affected each other with every attention input that was tried"
    if has_recurrent_layers(runner.config):
        reason += ". Its recurrent layers can keep examples apart only with their GPU kernels"
    if not facts.is_unpadded:
        reason += ". Try collatekit.unpad(model) before you build the collator, which runs such examples separately"
    return _refused(runner, facts, reason)


def _window_that_breaks(runner: "ModelRunner", request: Request, form: Form, size: int) -> int | None:
    """Try the form with the model's sliding window cut to this size. If it fails, return the real window."""
    with runner.on_twin() as runner:
        if (window := runner.shorten_windows(size)) is None:
            return None
        facts = form.facts._replace(window=form.facts.window and read_config(runner.config, runner.dtype).window)
        try:
            trial = Trial(runner, request.tokenizer)
        except Exception:  # The model does not run with another window, so there is nothing to learn.
            return None
        return None if trial.is_exact(Form(form.name, facts), with_loss=False) else form.facts.window or window


def _candidates(runner: "ModelRunner", facts: ModelFacts) -> Iterator[Form]:
    """The forms to try, the cheapest first. For a named form, those are the ways to complete it."""
    uncached = facts._replace(has_cache=bool(facts.causal) and runner.takes("use_cache"))
    # A model with images builds its own mask around them, which ours would replace.
    masked = facts if text_config(runner.config) is runner.config else facts._replace(text_only=True)
    one_window = facts.window is None or len(facts.layer_types) < 2
    masks = [masked] * one_window + [masked._replace(window=None)] * (facts.window is not None)  # Some never use it.
    has_known_layers = bool(facts.layer_types) and set(facts.layer_types) <= {FULL, SLIDING}
    for_recurrent_layers = uncached._replace(needs_seq_idx=True)
    ways = {
        "positions": [uncached, uncached._replace(one_row=True), for_recurrent_layers._replace(one_row=True)],
        "flash": [facts, uncached, for_recurrent_layers],
        "mask": masks,
        "square_mask": masks,
        "layer_masks": [masked] * has_known_layers,
        "segments": [facts],
    }
    if facts.requested is not None:
        yield from (Form(facts.requested, way) for way in ways[facts.requested])
        return
    if uses_flash_attention(runner.config):
        yield Form("flash", facts)
    else:
        yield Form("positions", uncached)
        yield from (Form(name, way) for name in ("mask", "square_mask") for way in ways[name][:one_window])
        yield from (Form("layer_masks", way) for way in ways["layer_masks"])
        yield from (Form("mask", way) for way in masks[one_window:])
    if facts.causal:
        yield Form("flash", for_recurrent_layers)


def _refused(runner: "ModelRunner", facts: ModelFacts, reason: str) -> Form:
    return Form("refused", facts._replace(refusal=f"{runner.name} cannot be packed: {reason}. {PAD_INSTEAD}"))


def _untried_form(runner: "ModelRunner", request: Request, facts: ModelFacts, cause: _CannotRunError) -> Form:
    """The named form, completed from the config. Without a name, packed rows are refused until the trial has run."""
    name, has_flash = request.form, uses_flash_attention(runner.config)
    if head_kind(runner.model) == "sequence":
        return _refused(runner, facts._replace(start=None), _NO_HEAD)
    if name is None:
        refusal = (
            f"{runner.name} cannot run here ({cause}), so the collator cannot find the inputs that keep its packed "
            "examples apart. Pass the model once it can run. If you know that the model obeys it, pass "
            f'attention="{"flash" if has_flash else "positions"}" too.'
        )
        return Form("refused", facts._replace(start=None, refusal=refusal), _TryAgain(runner, request))
    if has_flash and FORMS[name].is_mask:
        refusal = f'{runner.name} uses FlashAttention, which takes no attention={name!r}. Use attention="flash".'
        return Form("refused", facts._replace(refusal=refusal))
    facts = facts._replace(
        start=request.start or runner.reserved_positions,
        has_cache=name == "flash" and not has_flash and runner.takes("use_cache"),
        needs_seq_idx=facts.needs_seq_idx or (name == "flash" and has_recurrent_layers(runner.config)),
        one_row=facts.one_row or has_flash,
    )
    return Form(name, facts, _TryAgain(runner, request))


class _TryAgain:
    """Runs the trial once the model has moved to another device or dtype. It does not keep the model alive."""

    def __init__(self, runner: "ModelRunner", request: Request) -> None:
        self._model, self._request, self._failed_at = weakref.ref(runner.model), request, runner.placement()

    def __call__(self, form: Form) -> None:
        # A worker has only a copy of the model.
        runner = runner_for(self._model()) if worker_id() in (None, MAIN_PROCESS) else None
        if runner is None or runner.placement() == self._failed_at:
            return
        self._failed_at = runner.placement()
        with contextlib.suppress(_CannotRunError):
            tried = _tried_form(runner, self._request)
            form.name, form.facts, form.try_again = tried.name, tried.facts, None

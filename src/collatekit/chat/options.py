"""Checks the arguments of `tokenize_chats`."""

import datetime
import difflib
import numbers
from collections.abc import Iterable
from typing import Any

from ..errors import check_choice, warn_once
from ..rows.image_files import IMAGES
from ..rows.processors import Processor, is_processor, template_of
from .encoder import Encoder
from .stored import plain
from .template import ChatTokenizer, Sources, find_sources

CHAT_COLUMNS = ("input_ids", "labels")
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
TRL_COLUMNS = ("prompt", "chosen", "rejected", "tools", "chat_template_kwargs")
_HINTS = {
    "max_length": "tokenize_chats cuts nothing: give max_length to the collator or to PackedDataset.",
    "truncation": "tokenize_chats cuts nothing: give max_length to the collator or to PackedDataset.",
    "padding": "The collator pads the rows.",
}


class Options:
    """All that decides the rows. `datasets` hashes this to find its cache, and sends it to other processes."""

    is_for_trl = False  # The rows are pairs of messages, and not tokens.
    # These two depend on the data, so they are set once that is known.
    pairs = False  # Each record has a chosen and a rejected answer.
    image_folders: tuple[str, ...] = ()  # where the relative paths of images may start

    def __init__(
        self,
        tokenizer: Any,
        template_kwargs: dict[str, Any],
        on_error: str = "raise",
        keep_columns: str | Iterable[str] = (),
        ignore_keys: str | Iterable[str] = (),
        allow_control_tokens: bool = False,
        turns: str = "all",
        stop_tokens: str | int | Iterable[str | int] | None = None,
        record_column: str | None = None,
        date: datetime.date | str | None = None,
    ) -> None:
        self.template_kwargs = kwargs = dict(template_kwargs)
        self.processor: Processor | None = None  # With one, messages may have images.
        if is_processor(tokenizer):
            self.processor, tokenizer = tokenizer, tokenizer.tokenizer
            kwargs["chat_template"] = template_of(self.processor, kwargs.get("chat_template"))
        _check_tokenizer(tokenizer)
        self.tokenizer: ChatTokenizer = tokenizer
        check_choice("turns", turns, ("all", "last"))
        check_choice("on_error", on_error, ("raise", "skip"))
        self.turns, self.on_error, self.allow_control_tokens = turns, on_error, allow_control_tokens
        self.sources = find_sources(tokenizer, kwargs.pop("chat_template", None), _read_date(date))
        self.tools: object = plain(kwargs.pop("tools", None))
        _check_keywords(kwargs, self.sources)
        self.keep_columns = (keep_columns,) if isinstance(keep_columns, str) else tuple(keep_columns)
        self.ignore_keys = (ignore_keys,) if isinstance(ignore_keys, str) else tuple(ignore_keys)
        self.record_column = record_column
        if not isinstance(record_column, str | None) or record_column in ("", *self.keep_columns):
            raise ValueError(f"{record_column=} is not valid. Pass the name of a new column, as in 'record'.")
        self.stop_tokens = () if stop_tokens is None else _read_stop_tokens(stop_tokens, tokenizer)

    def own_columns(self) -> tuple[str, ...]:
        """The columns of a row that hold the conversation."""
        columns = TRL_COLUMNS if self.is_for_trl else PAIR_COLUMNS if self.pairs else CHAT_COLUMNS
        return columns if self.processor is None else (*columns, IMAGES)

    def other_columns(self) -> tuple[str, ...]:
        return self.keep_columns if self.record_column is None else (*self.keep_columns, self.record_column)


def warn_of_another_template(tokenizer: object, chosen: object) -> None:
    own = getattr(tokenizer, "chat_template", None)
    if chosen is not None and own and chosen not in ([*own, *own.values()] if isinstance(own, dict) else [own]):
        warn_once(
            tokenizer,
            "chat_template= differs from the tokenizer's template. A checkpoint saves the tokenizer's, so the model "
            "would be run with another template than it was trained with. Set tokenizer.chat_template instead.",
            "chat_template",
        )


def no_template() -> ValueError:
    return ValueError(
        "The tokenizer has no chat template. Load the tokenizer of the model's chat or instruct version, or set "
        "tokenizer.chat_template to the text of a template, so that your checkpoints save it too."
    )


def _check_tokenizer(tokenizer: object) -> None:
    if all(hasattr(tokenizer, name) for name in ("apply_chat_template", "get_chat_template", "added_tokens_decoder")):
        return
    fix = "Load one with transformers.AutoTokenizer.from_pretrained(name)."
    if hasattr(tokenizer, "tokenizer"):
        fix = "For a processor without images, pass processor.tokenizer and chat_template=processor.chat_template."
    kind = f"{type(tokenizer).__module__.partition('.')[0]}.{type(tokenizer).__name__}"
    raise ValueError(f"tokenize_chats needs a tokenizer with apply_chat_template, but it got a {kind}. {fix}")


def _check_keywords(kwargs: dict[str, object], sources: Sources | None) -> None:
    if not kwargs:
        return
    if sources is None:
        raise no_template()
    known = sorted(sources.keywords())
    for name in kwargs:
        if name not in known:
            own = ["turns", "stop_tokens", "on_error", "keep_columns", "date", "num_proc", "chat_template", "tools"]
            own += ["allow_control_tokens", "record_column", "ignore_keys"]
            similar = difflib.get_close_matches(name, known + own, n=1)
            fix = _HINTS.get(name) or (f"Did you mean {similar[0]!r}?" if similar else "Remove it.")
            raise ValueError(f"The chat template never reads the keyword {name!r}. {fix} The template reads {known}.")


def _read_date(date: object) -> datetime.datetime:
    """Without a date, the clock is read once, so that a prompt and its turn agree at midnight too."""
    if date is None:
        return datetime.datetime.now()
    try:
        return datetime.datetime.fromisoformat(str(date))
    except ValueError:
        raise ValueError(f"date={date!r} is not a date. Pass a datetime.date, or text such as '2025-01-31'.") from None


def _read_stop_tokens(given: str | int | Iterable[str | int], tokenizer: ChatTokenizer) -> tuple[str, ...]:
    encoder, tokens = Encoder(tokenizer), []
    for token in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        text = encoder.decode([int(token)]) if isinstance(token, numbers.Integral) else str(token)
        if text not in encoder.added_ids and not (text and encoder.decode(encoder.ids(text)[-1:]) == text):
            raise ValueError(
                f"stop_tokens has {token!r}, which is not one token of this tokenizer. Check its spelling, or add it "
                "with tokenizer.add_special_tokens and resize the model's embeddings."
            )
        tokens.append(text)
    if not tokens:
        raise ValueError("stop_tokens is empty. Name at least one token, or pass None to have them found.")
    return tuple(tokens)

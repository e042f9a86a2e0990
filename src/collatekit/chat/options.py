"""Checks the arguments of `tokenize_chats`."""

import datetime
import difflib
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import warn_once
from ..rows.processors import is_processor, template_of
from .encoder import Encoder
from .stored import plain
from .template import ChatTokenizer, Sources, find_sources

_HINTS = {
    "max_length": "tokenize_chats cuts nothing: give max_length to the collator or to PackedDataset.",
    "truncation": "tokenize_chats cuts nothing: give max_length to the collator or to PackedDataset.",
    "padding": "The collator pads the rows.",
}


@dataclass(frozen=True)
class Options:
    """All that decides the rows. `datasets` hashes this to find its cache, and sends it to other processes."""

    tokenizer: ChatTokenizer
    sources: Sources | None  # plain text needs no template
    template_kwargs: dict[str, object]
    tools: object = None
    stop_tokens: tuple[str, ...] = ()
    only_last_turn: bool = False
    skip_errors: bool = False
    keep_columns: tuple[str, ...] = ()
    allows_control_tokens: bool = False
    record_column: str | None = None
    ignored_keys: tuple[str, ...] = ()
    is_for_trl: bool = False  # The rows are pairs of messages, and not tokens.
    processor: Any = None  # With one, messages may have images.
    image_folders: tuple[str, ...] = ()  # where their relative paths may start

    def other_columns(self) -> tuple[str, ...]:
        """The columns of a row besides its tokens."""
        return self.keep_columns if self.record_column is None else (*self.keep_columns, self.record_column)


def read_options(
    tokenizer: Any,
    template_kwargs: dict[str, Any],
    turns: str = "all",
    stop_tokens: str | int | Iterable[str | int] | None = None,
    on_error: str = "raise",
    keep_columns: str | Iterable[str] = (),
    date: datetime.date | str | None = None,
    allow_control_tokens: bool = False,
    record_column: str | None = None,
    ignore_keys: str | Iterable[str] = (),
) -> Options:
    processor, kwargs = None, dict(template_kwargs)
    if is_processor(tokenizer):
        processor, tokenizer = tokenizer, tokenizer.tokenizer
        kwargs["chat_template"] = template_of(processor, kwargs.get("chat_template"))
    _check_tokenizer(tokenizer)
    if turns not in ("all", "last"):
        raise ValueError(f"turns={turns!r} is not valid. Pass 'all' or 'last'.")
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error={on_error!r} is not valid. Pass 'raise' or 'skip'.")
    sources = find_sources(tokenizer, kwargs.pop("chat_template", None), _read_date(date))
    tools = plain(kwargs.pop("tools", None))
    _check_keywords(kwargs, sources)
    kept, ignored = ((names,) if isinstance(names, str) else tuple(names) for names in (keep_columns, ignore_keys))
    if record_column is not None and (not isinstance(record_column, str) or record_column in ("", *kept)):
        raise ValueError(
            f"record_column={record_column!r} is not valid. Pass the name of a new column, as in 'record'."
        )
    stops = _read_stop_tokens(stop_tokens, tokenizer)
    only_last, skips = turns == "last", on_error == "skip"
    choices = only_last, skips, kept, allow_control_tokens, record_column, ignored
    return Options(tokenizer, sources, kwargs, tools, stops, *choices, processor=processor)


def warn_of_another_template(tokenizer: object, chosen: str | None) -> None:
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


def _read_stop_tokens(given: Any, tokenizer: ChatTokenizer) -> tuple[str, ...]:
    if given is None:
        return ()
    encoder, tokens = Encoder(tokenizer), []
    for token in [given] if isinstance(given, (str, numbers.Integral)) else given:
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

"""Chooses the chat template, fixes its date, and renders it."""

import datetime
import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .refusal import Cause, Refusal

# tokenize_chats sets these itself.
_NOT_KEYWORDS = {"messages", "add_generation_prompt", "raise_exception", "strftime_now"}


class ChatTokenizer(Protocol):
    """What `tokenize_chats` needs of a tokenizer. Those of transformers have it."""

    @property
    def eos_token(self) -> str | None: ...
    @property
    def bos_token(self) -> str | None: ...
    @property
    def added_tokens_decoder(self) -> Mapping[int, Any]: ...
    @property
    def apply_chat_template(self) -> Callable[..., Any]: ...
    @property
    def get_chat_template(self) -> Callable[..., str]: ...
    @property
    def decode(self) -> Callable[..., Any]: ...
    @property
    def __call__(self) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Sources:
    """The template's text for chats without tools and with them. Some tokenizers have one for each."""

    plain: str
    with_tools: str

    def both(self) -> str:
        return self.plain + self.with_tools

    def keywords(self) -> frozenset[str]:
        return keywords_of(self.plain) | keywords_of(self.with_tools)


def find_sources(tokenizer: ChatTokenizer, chosen: str | None, now: datetime.datetime) -> Sources | None:
    if chosen is None and not getattr(tokenizer, "chat_template", None):
        return None
    plain, with_tools = tokenizer.get_chat_template(chosen, None), tokenizer.get_chat_template(chosen, [{}])
    if "{" not in plain:
        raise ValueError(
            f"chat_template={chosen!r} is neither a Jinja template nor the name of one that the tokenizer has. "
            "Pass the text of the template. For a file, that is Path(name).read_text()."
        )
    return Sources(_with_fixed_clock(plain, now), _with_fixed_clock(with_tools, now))


def _with_fixed_clock(source: str, now: datetime.datetime) -> str:
    """Hides the `strftime_now` of transformers behind a macro, since a function cannot be passed to a template."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZ]", source)))
    filters = "".join(f" | replace({code!r}, {now.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


@functools.lru_cache(maxsize=32)
def keywords_of(source: str) -> frozenset[str]:
    """The variables that a template reads from its caller."""
    jinja, meta = importlib.import_module("jinja2"), importlib.import_module("jinja2.meta")
    standard = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)  # only transformers knows this tag
    tree = jinja.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(standard)
    return frozenset(meta.find_undeclared_variables(tree) - _NOT_KEYWORDS)


@dataclass
class Template:
    """One template with its keywords."""

    tokenizer: ChatTokenizer
    source: str
    kwargs: Mapping[str, Any]

    def render(self, chats: Sequence[Sequence[Mapping[str, Any]]], tools: list[Any], as_prompt: bool) -> list[str]:
        try:
            texts: list[str] = self.tokenizer.apply_chat_template(
                chats,
                tools=tools or None,
                chat_template=self.source,
                add_generation_prompt=as_prompt,
                tokenize=False,
                **self.kwargs,
            )
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            reason = f"The chat template raised {type(error).__name__}: {str(error)[:300].rstrip('.!')}."
            raise Refusal(Cause.TEMPLATE_RAISES, reason) from error
        return texts

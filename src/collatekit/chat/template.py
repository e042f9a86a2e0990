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
    def decode(self) -> Callable[..., object]: ...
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
    return frozenset(importlib.import_module("jinja2.meta").find_undeclared_variables(_parsed(source)) - _NOT_KEYWORDS)


@functools.lru_cache(maxsize=32)
def _has_a_large_number(source: str) -> bool:
    """Templates need 0, 1 and 2 to find the first and the last message, and to check that the roles alternate."""
    nodes, tree = importlib.import_module("jinja2.nodes"), _parsed(source)
    indents = {id(keyword.value) for keyword in tree.find_all(nodes.Keyword) if keyword.key == "indent"}
    return any(_is_large(node.value) for node in tree.find_all(nodes.Const) if id(node) not in indents)


def _is_large(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) > 2


def _parsed(source: str) -> Any:
    standard = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)  # only transformers knows this tag
    return importlib.import_module("jinja2").Environment(extensions=["jinja2.ext.loopcontrols"]).parse(standard)


@dataclass
class Template:
    """One template with its keywords."""

    tokenizer: ChatTokenizer
    source: str
    kwargs: Mapping[str, object]

    def may_count(self) -> bool:
        """Whether it could single out a turn by its number, which no window of a few turns would show."""
        return _has_a_large_number(self.source) or any(map(_is_large, self.kwargs.values()))

    def render(
        self, chats: Sequence[Sequence[Mapping[str, object]]], tools: list[object], as_prompt: bool
    ) -> list[str]:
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

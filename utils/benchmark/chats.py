"""`tokenize_chats` against a plain `apply_chat_template`, which gives no loss mask, and trl's way to get one."""

import functools
import importlib
import importlib.resources
import itertools
import statistics
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import collatekit

from .planning import best_seconds

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = [("qwen2_5", 1), ("qwen2_5", 2), ("qwen2_5", 10), ("qwen2_5", 100), ("qwen3", 2), ("qwen3", 10)]
TURNS_IN_ALL, ROUNDS = 400, 5
Chat = list[dict[str, str]]


def conversations(count: int, turns: int) -> list[Chat]:
    """A turn is a question of 30 words and an answer of 120, from Python's manual."""
    words = itertools.cycle(" ".join(topics.values()).split())
    sizes = [("user", 30), ("assistant", 120)] * turns
    return [
        [{"role": role, "content": " ".join(itertools.islice(words, size))} for role, size in sizes]
        for _ in range(count)
    ]


def _template(name: str) -> str:
    return (importlib.resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def _one_by_one(tokenizer: Any, chats: list[Chat], **options: object) -> list[object]:
    return [tokenizer.apply_chat_template(chat, **options) for chat in chats]


def _line(tokenizer: Any, name: str, turns: int) -> str:
    chats = conversations(TURNS_IN_ALL // turns, turns)
    records, stock, marked = [{"messages": chat} for chat in chats], _template(name), _template(f"{name}_training")
    tokenizer.chat_template = stock
    ours = functools.partial(collatekit.tokenize_chats, records, tokenizer)
    works: list[Callable[[], object]] = [
        ours,
        functools.partial(_one_by_one, tokenizer, chats, chat_template=stock),
        functools.partial(tokenizer.apply_chat_template, chats, chat_template=stock),
        functools.partial(_one_by_one, tokenizer, chats, chat_template=marked, return_assistant_tokens_mask=True),
    ]
    rounds = [[best_seconds(work, 1) for work in works] for _ in range(ROUNDS)]
    ratios = [f"{statistics.median(times[at] / times[0] for times in rounds):.2f}" for at in (1, 2, 3)]
    rate = len(chats) / min(times[0] for times in rounds)
    return f"| {name} | {turns} | {len(ours()) / len(chats):.0f} | {rate:,.0f} | {' | '.join(ratios)} |"


def report() -> str:
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=10**6)
    header = (
        "| Template | Answers | Rows | Conversations a second | Speed against `apply_chat_template` "
        "| Against it in one batch | Against it with trl's template and mask |"
    )
    return "\n".join([header, "|---" * 7 + "|", *(_line(tokenizer, name, turns) for name, turns in CASES)])

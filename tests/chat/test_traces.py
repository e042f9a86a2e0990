"""A long conversation has the prompts of `apply_chat_template`, at a cost that grows with its length."""

import tracemalloc

import pytest

from collatekit import tokenize_chats
from collatekit.chat import records, traces
from collatekit.chat.template import Template
from tests.chat.support import (
    TOOLS,
    assistant,
    call,
    prompt_ids,
    scored_spans,
    system,
    tokenizer_for,
    tokenizer_with,
    user,
)
from tests.chat.test_templates import chatml


def chat(answers, words="Go on"):
    return [
        system("Be brief."),
        *(one for at in range(answers) for one in (user(f"{words} {at}?"), assistant(f"{at}."))),
    ]


def trace(answers, questions=()):
    """An agent that reasons before each call. The user speaks again at the turns `questions`."""
    messages = [user("Find it.")]
    for at in range(answers):
        if at in questions:
            messages += [assistant("Found.", reasoning_content="Done."), user("Again.")]
        calls = [call("get_weather", f"call{at:05}", city=f"C{at}")]
        result = {"role": "tool", "name": "get_weather", "tool_call_id": f"call{at:05}", "content": f"R{at}"}
        messages += [assistant("", reasoning_content=f"Try {at}.", tool_calls=calls), result]
    return messages


def checked_rows(messages, tokenizer, tools=None):
    rows = tokenize_chats([{"messages": messages, "tools": tools}], tokenizer)
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    expected = [prompt_ids(tokenizer, messages[:at], tools=tools) for at in answers]
    assert [prompt for prompt, _ in scored_spans(rows)] == expected
    return rows


def test_a_long_trace_starts_a_row_at_each_question():
    assert len(checked_rows(trace(50, questions=[30]), tokenizer_for("qwen3"), TOOLS)) == 2


SWITCH = (
    "{% set last = namespace(on=false) %}{% for m in messages if '/' in m.content %}"
    "{% set last.on = '/on' in m.content %}{% endfor %}"
)


@pytest.mark.parametrize(
    "template",
    [
        chatml("loop.index ~ m.content"),
        chatml() + "{% if add_generation_prompt and messages | length == 30 %}\n{{ ' ' }}{% endif %}",
        chatml("m.content if loop.revindex < 40 else m.content[:2]"),
        SWITCH + chatml() + "{% if add_generation_prompt and last.on %}{{ ' ' }}{% endif %}",
    ],
    ids=["prints numbers", "singles out a turn", "shortens old turns", "remembers a switch"],
)
def test_a_template_that_looks_far_back(template):
    messages = chat(45)
    messages[21], messages[65] = user("/on"), user("/off")
    messages = [one | {"content": " " + one["content"]} for one in messages]
    template = template.replace("loop.index ~", "(loop.index if m.role == 'user' else '') ~")
    checked_rows(messages, tokenizer_with(template))


def test_the_work_and_the_memory_grow_with_the_length(monkeypatch):
    tokenizer, render, rendered = tokenizer_for("qwen2_5"), Template.render, []

    def counting(template, chats, *rest, **keywords):
        rendered.extend(map(len, chats))
        return render(template, chats, *rest, **keywords)

    def cost(answers):
        rendered.clear()
        tracemalloc.start()
        (_,) = tokenize_chats([{"messages": chat(answers, "word " * 100)}], tokenizer)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return sum(rendered), peak

    tokenize_chats([{"messages": chat(20)}], tokenizer)
    monkeypatch.setattr(Template, "render", counting)
    assert all(long < 5 * short for short, long in zip(cost(40), cost(160), strict=True))


def test_the_limits(monkeypatch):
    tokenizer = tokenizer_for("qwen3")
    with pytest.raises(ValueError, match="20,001 messages, and the limit is 20,000"):
        tokenize_chats([{"messages": chat(10_000)}], tokenizer)
    monkeypatch.setattr(traces, "MOST_CHARACTERS_IN_ROWS", 10_000)
    with pytest.raises(ValueError, match="more than 10,000 characters"):
        tokenize_chats([{"messages": chat(30)}], tokenizer)
    monkeypatch.setattr(records, "MOST_CHARACTERS", 100)
    with pytest.raises(ValueError, match="characters, and the limit is 100"):
        tokenize_chats([{"messages": chat(30)}], tokenizer)

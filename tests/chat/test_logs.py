"""Agents' logs give the rows of the same conversation in OpenAI's chat format, and nothing is lost silently."""

import json

import datasets
import pytest

from collatekit import CollatekitWarning, tokenize_chats
from tests.chat.support import (
    PLAIN,
    assistant,
    call,
    scored_spans,
    scored_texts,
    source,
    system,
    tokenizer_for,
    tokenizer_with,
    tool,
    user,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOOLS = [tool("weather", city="string"), tool("wait", days="integer")]
FUNCTIONS = [one["function"] for one in TOOLS]
CALLS = [("a", "weather", {"city": "Oslo"}), ("b", "wait", {"days": 3})]
RESULTS = [("a", "Nine"), ("b", "Done")]
OPENAI = [
    system("Be brief."),
    user("Warm?"),
    assistant("Let me see.", reasoning_content="Ask.", tool_calls=[call(name, id, **args) for id, name, args in CALLS]),
    *({"role": "tool", "tool_call_id": id, "content": text} for id, text in RESULTS),
    assistant("No.", reasoning_content="Cold."),
]
BLOCKS = [
    {"type": "thinking", "thinking": "Ask.", "signature": "x"},
    {"type": "text", "text": "Let me see.", "citations": None},
    *({"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in CALLS),
]
LAST_BLOCKS = [{"type": "thinking", "thinking": "Cold.", "signature": "x"}, {"type": "text", "text": "No."}]
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [
        {"name": one["name"], "description": one["description"], "input_schema": one["parameters"]} for one in FUNCTIONS
    ],
    "messages": [
        user([{"type": "text", "text": "Warm?"}]),
        assistant(BLOCKS, id="msg_1", type="message", stop_reason="tool_use", usage={"output_tokens": 9}),
        user(
            [
                {"type": "tool_result", "tool_use_id": id, "content": text, "is_error": False}
                for id, text in RESULTS[::-1]
            ]
        ),
        assistant(LAST_BLOCKS),
    ],
}
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Warm?"}]},
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Ask."}]},
    assistant([{"type": "output_text", "text": "Let me see.", "annotations": []}], type="message", status="completed"),
    *(
        {"type": "function_call", "id": "fc", "call_id": id, "name": name, "arguments": json.dumps(args)}
        for id, name, args in CALLS
    ),
    *({"type": "function_call_output", "call_id": id, "output": text} for id, text in RESULTS),
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Cold."}]},
    assistant("No."),
]
LANGCHAIN = [
    {"type": "system", "content": "Be brief.", "additional_kwargs": {}, "response_metadata": {}},
    {"type": "human", "content": "Warm?", "name": None, "example": False},
    {
        "type": "ai",
        "content": BLOCKS,
        "tool_calls": [{"name": name, "args": args, "id": id, "type": "tool_call"} for id, name, args in CALLS],
        "invalid_tool_calls": [],
    },
    *(
        {"type": "tool", "content": text, "tool_call_id": id, "artifact": [1], "status": "success"}
        for id, text in RESULTS
    ),
    {"type": "ai", "content": "No.", "additional_kwargs": {"reasoning_content": "Cold."}, "tool_calls": []},
]
AS_TEXT = [json.dumps({"name": name, "arguments": args}) for _, name, args in CALLS]
SWIFT = [
    *OPENAI[:2],
    assistant("<think>\nAsk.\n</think>\n\nLet me see."),
    *({"role": "tool_call", "content": text} for text in AS_TEXT),
    *({"role": "tool_response", "content": text} for _, text in RESULTS),
    assistant("<think>Cold.</think>No.", loss=True),
]


def valued(role, *parts):
    content = [{"type": kind, "value": value} for kind, value in parts]
    return {"role": role, "content": content, "loss_weight": float(role == "assistant")}


LLAMA_FACTORY = [
    valued("system", ("text", "Be brief.")),
    valued("user", ("text", "Warm?")),
    valued("assistant", ("reasoning", "Ask."), ("text", "Let me see."), *(("tool_call", text) for text in AS_TEXT)),
    *(valued("tool", ("text", text)) for _, text in RESULTS),
    valued("assistant", ("reasoning", "Cold."), ("text", "No.")),
]
LOGS = {
    "anthropic": ANTHROPIC,
    "responses": {
        "instructions": "Be brief.",
        "messages": ITEMS,
        "tools": [{"type": "function"} | one for one in FUNCTIONS],
    },
    "langchain": {"messages": LANGCHAIN, "tools": TOOLS},
    "langchain in data": {"messages": [{"type": one["type"], "data": one} for one in LANGCHAIN], "tools": TOOLS},
    "ms-swift": {"messages": SWIFT, "tools": json.dumps(TOOLS)},
    "llamafactory": {"messages": LLAMA_FACTORY, "tools": json.dumps(FUNCTIONS)},
    "results in another order": {"messages": [*OPENAI[:3], OPENAI[4], OPENAI[3], OPENAI[5]], "tools": TOOLS},
    "other names": {"messages": OPENAI[1:], "System_Prompt": "Be brief.", "apis": json.dumps(FUNCTIONS), "source": "x"},
}


def rows_of(record, name="qwen3", **options):
    return tokenize_chats([record], tokenizer_for(name), **options)


def answers(*messages, name="smollm2", **options):
    return scored_texts(rows_of({"messages": messages}, name, **options), tokenizer_for(name))


@pytest.mark.parametrize("log", LOGS)
def test_a_log(log):
    assert rows_of(LOGS[log]) == rows_of({"messages": OPENAI, "tools": TOOLS})


def test_the_input_of_a_response_is_context_and_its_output_is_scored():
    record = {"instructions": "Be brief.", "input": ITEMS[:-2], "output": ITEMS[-2:], "tools": TOOLS}
    assert rows_of(record) == rows_of({"messages": OPENAI, "tools": TOOLS}, turns="last")


@pytest.mark.parametrize("mark", [{"loss": False}, {"train": "False"}, {"loss_mask": 0}, {"loss_scale": 0.0}])
def test_a_marked_turn_is_context(mark):
    for marked in (assistant("54", **mark), assistant([{"type": "text", "text": "54"} | mark])):
        assert answers(PLAIN[0], marked, *PLAIN[2:4]) == ["A quince.<|im_end|>"]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3", "llama3_1"])
def test_an_opening_answer_is_scored_if_it_is_marked(name):
    tokenizer, messages = tokenizer_for(name), [assistant("Welcome.", weight=1), *PLAIN[:2]]
    (prompt, answer), _ = scored_spans(rows_of({"messages": messages}, name))
    assert tokenizer.decode(answer[:-1]) == "Welcome."
    assert tokenizer.apply_chat_template(messages, tokenize=False).startswith(tokenizer.decode(prompt + answer))


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think"])
def test_a_sampled_answer_has_only_the_closing_think_tag(name):
    (text,) = answers(PLAIN[0], assistant("Hm.\n</think>\n\nTeal."), name=name)
    assert text.startswith("Hm.\n</think>\n\nTeal.") and text.count("think>") == 1


def asked(*messages, **columns):
    return {"messages": [PLAIN[0], *messages], **columns}


ALPACA = {"instruction": "When?", "output": "At nine."}


@pytest.mark.parametrize(
    ("record", "key"),
    [
        (asked(assistant("Teal.", thought="Hm.")), "thought"),
        (asked(assistant("Teal.", keep=False)), "keep"),
        (asked(assistant("Teal.", loss_scale=2)), "loss_scale"),
        (asked(assistant("Teal.", loss_mask=[0, 1])), "loss_mask"),
        (asked(user("And?") | {"train": True}, assistant("Teal.")), "train"),
        (asked(user([{"type": "text", "text": "And?", "train": True}]), assistant("Teal.")), "train"),
        (asked(assistant([{"type": "text", "text": "Oban", "label": "PLACE"}])), "label"),
        (asked(assistant("", tool_calls=[{"name": "wait", "params": {"days": 3}}])), "params"),
        (asked(assistant("", tool_calls=[call("wait") | {"loss": False}])), "loss"),
        (asked({"type": "ai", "content": "Hm.", "invalid_tool_calls": [{"args": "{"}]}), "invalid_tool_calls"),
        (asked(PLAIN[1], label=False), "label"),
        (asked(PLAIN[1], documents=[{"text": "Teal is blue."}]), "documents"),
        (asked(PLAIN[1], tools=TOOLS[:1], more=TOOLS), "more"),
        (asked(*PLAIN[1:3], response="A quince."), "response"),
        (ALPACA | {"context": "It opens at nine."}, "context"),
        (ALPACA | {"system": "Be brief.", "system_prompt": "Be long."}, "system_prompt"),
        ({"prompt": "When?", "completion": "At nine.", "Context": "It opens at nine."}, "context"),
    ],
)
def test_what_is_not_read_is_refused_by_name_until_it_is_ignored(record, key):
    with pytest.raises(ValueError, match=rf"ignore_keys=\['{key}'\]"):
        rows_of(record)
    assert rows_of(record, ignore_keys=key)


@pytest.mark.parametrize(
    ("record", "error"),
    [
        (ALPACA | {"output": ["red", "green"]}, "json.dumps"),
        (ALPACA | {"output": {"text": "Oban", "label": "PLACE"}}, "json.dumps"),
        (ALPACA | {"output": {"type": "PLACE", "text": "Oban"}}, "json.dumps"),
        (asked(assistant([{"text": "Oban"}, {"text": "Mull"}])), "json.dumps"),
        (asked(assistant([{"type": "text", "text": "5", "train": False}, "4"])), "Only a part of this turn"),
        (asked(assistant("Hm.", loss=False), SWIFT[3]), "Only a part of this turn"),
        ({"prompt": PLAIN[:1], "chosen": [assistant("4", weight=0)], "rejected": "5"}, "marked as not to be trained"),
    ],
)
def test_what_cannot_be_followed_is_refused(record, error):
    with pytest.raises(ValueError, match=error):
        rows_of(record)


def test_harmless_keys_and_columns_change_nothing():
    extra = {"id": "m1", "created_at": 5, "usage": {"total_tokens": 3}, "refusal": None, "extra": ""}
    columns = {"id": 1, "source": "web", "label": 0, "question": "name a colour.", "context": None, "input": ""}
    assert rows_of(asked(PLAIN[1] | extra, **columns)) == rows_of(asked(PLAIN[1]))


def test_a_key_that_the_template_prints_is_read():
    tokenizer = tokenizer_with("{% for m in messages %}{{ m.mood }}{{ m.content }}<|end|>{% endfor %}")
    rows = tokenize_chats([asked(assistant("Teal.", mood="calm:"))], tokenizer)
    assert scored_texts(rows, tokenizer) == ["calm:Teal.<|end|>"]


def test_the_pairs_of_ms_swift_and_llamafactory():
    expected = rows_of({"prompt": PLAIN[:1], "chosen": PLAIN[1:2], "rejected": PLAIN[3:4]})
    worse = [PLAIN[0], PLAIN[3]]
    assert rows_of(asked(PLAIN[1], rejected_response="A quince.")) == expected
    assert rows_of(asked(PLAIN[1], rejected_messages=worse)) == expected
    short = {"query": "Name a colour.", "response": "Teal is one."}
    assert rows_of(short | {"rejected_response": "A quince."}) == expected and rows_of(short) == rows_of(
        asked(PLAIN[1])
    )
    assert rows_of({"chosen_messages": PLAIN[:2], "rejected_messages": worse}) == expected


def test_a_dataset_holds_pairs_only_if_one_of_its_records_does():
    tokenizer, chat = tokenizer_for("qwen3"), {"messages": PLAIN, "chosen": "", "rejected": ""}
    mixed = datasets.Dataset.from_list([chat, {"messages": PLAIN[:1], "chosen": "4", "rejected": "5"}])
    assert tokenize_chats(mixed.filter(lambda one: not one["chosen"]), tokenizer).to_list() == rows_of(chat)


def test_another_template_than_the_tokenizers_is_warned_about():
    tokenizer = tokenizer_with(source("qwen3"))
    tokenize_chats([asked(PLAIN[1])], tokenizer, chat_template=source("qwen3"))
    with pytest.warns(CollatekitWarning, match=r"Set tokenizer\.chat_template"):
        tokenize_chats([asked(PLAIN[1])], tokenizer, chat_template=source("qwen2_5"))

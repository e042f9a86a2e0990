"""Each way to store a conversation gives the rows of the same conversation in clean messages."""

import copy
import csv
import datetime
import io
import json
import warnings

import pandas as pd
import pyarrow as pa
import pytest

from collatekit import DataCollatorForPreference, tokenize_chats
from tests.chat.support import (
    PLAIN,
    REASONED,
    assistant,
    call,
    prompt_ids,
    scored_spans,
    scored_texts,
    system,
    tokenizer_for,
    tool,
    user,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

Q, A, Q2, A2 = (message["content"] for message in PLAIN[:4])
BRIEF = [system("Be brief."), *PLAIN[:4]]
TOOLS = [tool("weather", city="string"), tool("wait", days="integer")]
CALLS = [
    user("Warm?"),
    assistant("", tool_calls=[call("weather", city="Oslo")]),
    {"role": "tool", "name": "weather", "content": "Nine"},
    assistant("", tool_calls=[call("wait", days=3)]),
    {"role": "tool", "name": "wait", "content": "Done"},
    assistant("No."),
]


def rows_of(record, name="qwen3", **options):
    before = copy.deepcopy(record)
    rows = tokenize_chats([record], tokenizer_for(name), **options)
    assert record == before
    return rows


def share(role, value):
    return {"from": role, "value": value}


def parts(text):
    return [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:], "image_url": None}]


SHAREGPT = [share("human", Q), share("gpt", A), share("human", Q2), share("gpt", A2)]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [one | {"content": parts(one["content"])} for one in BRIEF]},
        {"messages": [one | {"role": one["role"].upper()} for one in BRIEF]},
        {"messages": [one | {"tool_calls": None, "weight": float("nan"), "thinking": ""} for one in BRIEF]},
        {"messages": [{"role": "developer", "content": "Be brief."}, *BRIEF[1:]]},
        {"messages": json.dumps(BRIEF), "tools": "", "chat_template_kwargs": "", "system": float("nan")},
        {"messages": list(map(json.dumps, BRIEF)), "tools": "[]", "images": []},
        {"messages": [*BRIEF, user("Nobody answers this.")], "prompt": Q},
        {"messages": BRIEF, "system": "Be brief."},
        {"conversations": [share("System", "Be brief."), *SHAREGPT]},
        {"conversations": SHAREGPT, "system": "Be brief.", "messages": None},
        {"\ufeffconversations": SHAREGPT, " System": "Be brief."},
        {"prompt": BRIEF[:2], "completion": BRIEF[2:]},
        {"prompt": json.dumps(BRIEF[:2]), "completion": json.dumps(BRIEF)},
        {"instruction": Q2, "input": "", "output": A2, "system": "Be brief.", "history": [[Q, A]]},
        {"instruction": None, "input": Q2, "output": A2, "system": "Be brief.", "history": json.dumps([[Q, A]])},
    ],
    ids=range(15),
)
def test_a_plain_conversation(record):
    assert tokenize_chats([record], tokenizer_for("smollm2")) == rows_of({"messages": BRIEF}, "smollm2")


def test_alpacas_input_follows_the_instruction_and_a_number_is_text():
    expected = rows_of({"messages": [user("Add.\n40 and 2"), assistant("42")]})
    assert rows_of({"instruction": "Add.", "input": "40 and 2", "output": 42}) == expected


def test_the_answers_in_a_prompt_are_context():
    expected = rows_of({"messages": BRIEF}, "smollm2", turns="last")
    assert rows_of({"prompt": BRIEF[:4], "completion": BRIEF[4:]}, "smollm2") == expected
    assert rows_of({"prompt": BRIEF[:4], "completion": A2}, "smollm2") == expected


def test_a_completion_that_is_json_is_not_taken_for_a_message():
    rows = rows_of({"prompt": "Who?", "completion": '{"role": "admin"}'})
    assert scored_texts(rows, tokenizer_for("qwen3")) == ['{"role": "admin"}</s>']


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseek_r1_distill"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda thought, text: assistant(text, thinking=thought),
        lambda thought, text: assistant(text, reasoning=thought),
        lambda thought, text: assistant(f"<think>\n{thought}\n</think>\n\n{text}"),
        lambda thought, text: assistant([{"type": "thinking", "thinking": thought}, *parts(text)]),
        lambda thought, text: assistant([{"type": "reasoning", "text": thought}, *parts(text)]),
    ],
)
def test_reasoning(name, spell):
    messages = [spell(one["reasoning_content"], one["content"]) if len(one) > 2 else one for one in REASONED]
    # This template keeps the newlines after a think block in earlier turns, at inference too.
    end = 2 if name == "deepseek_r1_distill" else None
    assert rows_of({"messages": messages[:end]}, name) == rows_of({"messages": REASONED[:end]}, name)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think"])
def test_think_tags_reach_a_template_that_reads_no_reasoning_key_as_they_are(name):
    tokenizer, answer = tokenizer_for(name), assistant("<think>\nHm.</think> Teal.")
    messages = [user(Q), answer, user(Q2), answer]
    prompt, scored = scored_spans(rows_of({"messages": messages}, name))[1]
    assert prompt == prompt_ids(tokenizer, messages[:3])
    assert tokenizer.decode(prompt + scored[:-1]).endswith(answer["content"])


def test_think_tags_stay_as_they_are_written_where_the_template_knows_no_reasoning():
    rows = rows_of({"messages": [user(Q), assistant("<think>Hm.</think> Teal.")]}, "smollm2")
    assert scored_texts(rows, tokenizer_for("smollm2")) == ["<think>Hm.</think> Teal.<|im_end|>"]


def respelled_calls(spell):
    return [spell(one["tool_calls"][0]["function"]) if "tool_calls" in one else one for one in CALLS]


def as_text(function):
    return function | {"arguments": json.dumps(function["arguments"], separators=(",", ":"))}


SHAREGPT_CALLS = [
    share("human", "Warm?"),
    share("function_call", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
    share("observation", "Nine"),
    share("function_call", '[{"name": "wait", "arguments": {"days": 3}}]'),
    share("observation", "Done"),
    share("gpt", "No."),
]


@pytest.mark.parametrize("name", ["qwen2_5", "gemma4"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": respelled_calls(lambda one: assistant(None, tool_calls=[{"function": as_text(one)}]))},
        {"messages": respelled_calls(lambda one: assistant(None, tool_calls=json.dumps([one])))},
        {"messages": respelled_calls(lambda one: {"role": "assistant", "function_call": as_text(one)})},
        {"conversations": SHAREGPT_CALLS, "tools": json.dumps([one["function"] for one in TOOLS])},
    ],
)
def test_tool_calls(record, name):
    assert rows_of({"tools": TOOLS} | record, name) == rows_of({"messages": CALLS, "tools": TOOLS}, name)


def test_a_tools_result_may_be_a_dict():
    tokenizer = tokenizer_for("llama3_1")
    messages = [*CALLS[:2], CALLS[2] | {"content": {"degrees": 9, "sky": "clear"}}, CALLS[-1]]
    spans = scored_spans(rows_of({"messages": messages, "tools": TOOLS}, "llama3_1"))
    assert spans[1][0] == prompt_ids(tokenizer, messages[:3], tools=TOOLS)


MIXED = [{"messages": CALLS, "tools": TOOLS, "weight": 1}, {"messages": REASONED, "tools": None, "weight": None}]


@pytest.mark.parametrize(
    "store",
    [
        pa.Table.to_pylist,
        pa.Table.to_pydict,
        lambda table: table,
        pa.Table.to_pandas,
        lambda table: dict(table.to_pandas()),
    ],
)
def test_arrow_and_pandas_change_no_row(store):
    tokenizer, stored = tokenizer_for("qwen3"), store(pa.Table.from_pylist(MIXED * 2))
    with warnings.catch_warnings(action="error"):
        rows = tokenize_chats(stored, tokenizer)
    assert type(rows) is type(stored)
    found = rows.to_pylist() if isinstance(rows, pa.Table) else pd.DataFrame(rows).to_dict("records")
    assert found == tokenize_chats(MIXED * 2, tokenizer)


def test_a_csv_file():
    file = io.StringIO()
    csv.writer(file).writerows(
        [["messages", "tools"], [json.dumps(CALLS), json.dumps(TOOLS)], [json.dumps(REASONED), ""]]
    )
    expected = tokenize_chats(MIXED, tokenizer_for("qwen3"))
    for records in (
        csv.DictReader(io.StringIO(file.getvalue())),
        pd.read_csv(io.StringIO(file.getvalue())).to_dict("records"),
    ):
        assert tokenize_chats(records, tokenizer_for("qwen3")) == expected


@pytest.mark.parametrize(
    ("parameters", "written"),
    [
        ({"properties": {"days": {"type": ["integer", "null"]}}, "required": ["days"]}, '{"days": null}'),
        ({"properties": {"days": {"type": "integer"}}}, "{}"),
        ({"properties": {"hours": {"type": "integer"}}}, "{}"),
        ({"properties": {"days": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}}, None),
        (None, None),
    ],
)
def test_the_schema_tells_a_real_null_from_a_gap_or_the_record_is_refused(parameters, written):
    record = {"messages": [user(Q), assistant("", tool_calls=[{"name": "wait", "arguments": {"days": None}}])]}
    record["tools"] = parameters and [{"name": "wait", "parameters": parameters}]
    if written is None:
        with pytest.raises(ValueError, match=r"'days' is None.*JSON text"):
            rows_of(record)
    else:
        assert f'"arguments": {written}' in scored_texts(rows_of(record), tokenizer_for("qwen3"))[0]


def test_json_text_keeps_a_real_null():
    messages = [user(Q), assistant("", tool_calls=[{"name": "wait", "arguments": '{"days": null}'}])]
    assert '{"days": null}' in scored_texts(rows_of({"messages": messages}), tokenizer_for("qwen3"))[0]


WORSE = assistant("No idea.")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": BRIEF[:4], "chosen": BRIEF[4:], "rejected": [WORSE]},
        {"Prompt": BRIEF[:4], "Chosen": A2, "Rejected": "No idea."},
        {"prompt": BRIEF[:2], "chosen": BRIEF[2:], "rejected": [*BRIEF[2:4], WORSE]},
        {"prompt": BRIEF[:3], "chosen": BRIEF[3:], "rejected": [BRIEF[3], WORSE]},
        {"prompt": BRIEF[:1], "chosen": BRIEF[1:], "rejected": [*BRIEF[1:4], WORSE]},
        {"chosen": BRIEF, "rejected": [*BRIEF[:4], WORSE]},
        {"prompt": BRIEF[:4], "chosen": BRIEF, "rejected": [*BRIEF[:4], WORSE]},
        {"prompt": Q2, "messages": BRIEF, "chosen": json.dumps(BRIEF), "rejected": json.dumps([*BRIEF[:4], WORSE])},
        {
            "conversations": SHAREGPT[:3],
            "system": "Be brief.",
            "chosen": SHAREGPT[3],
            "rejected": share("gpt", "No idea."),
        },
        {"instruction": Q2, "history": [[Q, A]], "system": "Be brief.", "chosen": A2, "rejected": "No idea."},
    ],
    ids=range(10),
)
def test_a_pair(record):
    tokenizer = tokenizer_for("smollm2")
    (row,) = rows_of(record, "smollm2")
    assert row["prompt_ids"] == prompt_ids(tokenizer, BRIEF[:4])
    batch = DataCollatorForPreference(tokenizer, return_tensors="np")([row])
    answers = [ids[mask == 1] for ids, mask in zip(batch["input_ids"], batch["completion_mask"], strict=True)]
    assert list(map(tokenizer.decode, answers)) == [f"{A2}<|im_end|>", "No idea.<|im_end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
        {"prompt": "The sky is", "chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    ],
)
def test_a_pair_of_plain_texts(record):
    (row,) = rows_of(record)
    assert list(map(tokenizer_for("qwen3").decode, row.values())) == ["The sky is", " blue.</s>", " black.</s>"]


def after_a_question(*messages):
    return {"messages": [user(Q), *messages]}


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ({"text": "Hi"}, r": The format is unknown. The record has values for \['text'\]"),
        ({"messages": []}, ": The conversation is empty"),
        ({"messages": ["Hi", "Hello"]}, r", messages\[0\]: A message needs 'role'"),
        ({"messages": str(PLAIN)}, ", messages: The text .* is not valid JSON"),
        (after_a_question(), r": There is no assistant turn to score: the roles are \['user'\]"),
        (after_a_question(assistant(A, weight=0)), ": There is no assistant turn to score: all of them are context"),
        (after_a_question(assistant(A, weight=0.5)), r", messages\[1\]: The weight is 0.5"),
        (after_a_question({"role": "robot", "content": A}), r", messages\[1\]: The role 'robot' is unknown"),
        (after_a_question({"role": "user", "text": A}), r", messages\[1\]: The message has no 'content'"),
        (after_a_question(assistant(" \n")), r", messages\[1\]: The answer is empty"),
        (after_a_question(assistant(None, thinking="Hm.")), r", messages\[1\]: The answer is empty"),
        (after_a_question(assistant("<think>a</think>b", thinking="c")), ".* two different reasoning texts"),
        (after_a_question(assistant(1.5)), ".* The value 1.5 is not text"),
        (after_a_question(assistant("a\ud83d")), ".* half of a character"),
        (after_a_question(assistant("", tool_calls=[{"name": "f", "arguments": "{"}])), ".* not valid JSON"),
        (after_a_question(assistant("", tool_calls=[{"name": "f", "arguments": "[1]"}])), ".* must be a dict"),
        (after_a_question(assistant("", tool_calls=[{"arguments": {}}])), ".* with the function's 'name'"),
        (after_a_question(assistant("", tool_calls=[call("f", day=datetime.date.min)])), ".* as a timestamp"),
        ({"messages": [user([{"type": "image"}, *parts(Q)]), PLAIN[1]]}, r", messages\[0\]: .* of type 'image'"),
        ({"conversations": SHAREGPT, "images": ["a.png"]}, ": The key 'images' holds an image"),
        ({"messages": BRIEF, "system": "Be long."}, r", messages\[0\]: .* different system prompts"),
        ({"prompt": Q, "completion": A, "system": "Be brief."}, ", system: Plain text gets no template"),
        ({"prompt": Q, "completion": float("nan")}, ", completion: The answer is empty"),
        ({"prompt": "", "completion": A}, ": The prompt is empty"),
        ({"instruction": Q, "output": None}, ", output: The answer is empty"),
        ({"instruction": Q, "output": A, "history": [Q, A]}, r", history\[0\]: .* not a \[question, answer\] pair"),
    ],
    ids=lambda value: "",
)
def test_a_bad_record_is_named_or_skipped(record, error):
    records, tokenizer = [{"messages": PLAIN}, record], tokenizer_for("smollm2")
    with pytest.raises(ValueError, match=f"^Record 1{error}"):
        tokenize_chats(records, tokenizer)
    with pytest.warns(UserWarning, match="skipped 1 of 2 records"):
        assert len(tokenize_chats(records, tokenizer, on_error="skip")) == 1


@pytest.mark.parametrize(
    ("record", "error"),
    [
        (
            {"prompt": PLAIN[:1], "chosen": PLAIN[1:4], "rejected": [WORSE]},
            "chosen: Each side .* one assistant message",
        ),
        ({"chosen": PLAIN[:2], "rejected": PLAIN[2:4]}, "the prompt that both sides share"),
        ({"chosen": PLAIN[1:2], "rejected": [WORSE]}, "The pair has no prompt"),
        ({"question": Q, "chosen": "It is teal.", "rejected": "It is not."}, "The pair has no prompt"),
        ({"prompt": PLAIN[:1], "chosen": PLAIN[1:2]}, "needs 'chosen' and 'rejected'"),
        ({"prompt": PLAIN[:1], "chosen": PLAIN[1:2], "rejected": ""}, "rejected: The answer is empty"),
    ],
)
def test_a_bad_pair(record, error):
    with pytest.raises(ValueError, match=error):
        rows_of(record)

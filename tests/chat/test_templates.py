"""The promise, on each template that trl installs and on small ones that have one trap each."""

import ast
import datetime
import re

import pytest

from collatekit import tokenize_chats
from tests.chat.support import (
    CONTROL_TOKEN,
    PLAIN,
    REASONED,
    TEMPLATES,
    TOOLS,
    WITH_CALL,
    assistant,
    call,
    prompt_ids,
    scored_spans,
    scored_texts,
    source,
    system,
    tokenizer_for,
    tokenizer_with,
    user,
)

# What ends an answer, from reading the templates. The first prefix of a template's name that matches counts.
STOPS = {
    ("cohere",): "<|END_OF_TURN_TOKEN|>",
    ("deepseek",): "<\uff5cend\u2581of\u2581sentence\uff5c>",
    ("gemma4", "diffusion_gemma"): "<turn|>",
    ("gemma",): "<end_of_turn>",
    ("glm",): "<|user|>",
    ("gptoss",): "<|return|>",
    ("idefics", "smolvlm"): "<end_of_utterance>",
    ("inkling",): "<|content_model_end_sampling|>",
    ("laguna",): "</assistant>",
    ("llama3",): "<|eot_id|>",
    ("llava", "mistral", "olmo"): "</s>",
    ("muse",): "<|eot|>",
    ("phi3", "phi4_mini"): "<|end|>",
    ("",): "<|im_end|>",
}
CHATS = {
    "plain": {"messages": PLAIN},
    "system": {"messages": [system("Be brief."), *PLAIN]},
    "tools": {"messages": WITH_CALL, "tools": TOOLS},
    "reasoning": {"messages": REASONED},
}
COMMON = ["qwen2_5", "qwen3", "llama3_1", "gemma4_v6", "glm4_7", "gptoss", "phi3", "deepseek_r1_distill", "idefics3"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chatml(content="m.content"):
    return CHATML.replace("CONTENT", content)


def following_the_advice(record, tokenizer):
    """The rows and the keyword that the error named. The rows are `None` if it named none."""
    try:
        return tokenize_chats([record], tokenizer), {}
    except ValueError as error:
        advice = re.search(r"works with (\w+)=(\S+)\. ", str(error))
    if advice is None:
        return None, {}
    kwargs = {advice[1]: ast.literal_eval(advice[2])}
    return tokenize_chats([record], tokenizer, **kwargs), kwargs


def serves(name, chat, kind="bytes"):
    """Whether the template is served. If it is, the rows have to be right."""
    tokenizer, record = tokenizer_for(name, kind), CHATS[chat]
    rows, kwargs = following_the_advice(record, tokenizer)
    if rows is None:
        return False
    messages = given = record["messages"]
    if name.startswith(("idefics", "llava")) or name == "smolvlm":  # they read only parts
        given = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    stop = next(token for prefixes, token in STOPS.items() if name.startswith(prefixes))
    for index, (prompt, answer) in zip(answers, scored_spans(rows), strict=True):
        assert prompt == prompt_ids(tokenizer, given[:index], tools=record.get("tools"), **kwargs), name
        message, text = messages[index], tokenizer.decode(answer)
        if "tool_calls" in message:
            assert "get_weather" in text and "Oslo" in text and "Nine" not in text, name
            assert answer[-1] in tokenizer.added_tokens_decoder, name
            continue
        assert tokenizer.convert_ids_to_tokens(answer[-1]) == stop and text.count(stop) == 1, name
        assert text.count("<think>") <= 1 and text.count("</think>") <= 1, name
        # Beside control tokens, a template adds only the names of roles, channels and recipients.
        rest = re.sub(r"to=\w+|\b(analysis|assistant|final|model|thought)\b|</s>", " ", CONTROL_TOKEN.sub(" ", text))
        assert rest.split() == f"{message.get('reasoning_content', '')} {message['content']}".split(), name
    return True


@pytest.mark.parametrize("name", COMMON)
def test_common_templates(name):
    refused = {"phi3": {"tools", "reasoning"}, "idefics3": {"tools", "reasoning"}}
    refused |= {"qwen2_5": {"reasoning"}, "llama3_1": {"reasoning"}, "gemma4_v6": {"reasoning"}}
    refused["deepseek_r1_distill"] = {"plain", "system", "tools"}
    assert {chat for chat in CHATS if not serves(name, chat)} == refused.get(name, set())


@pytest.mark.slow
def test_every_template_is_right_or_refused():
    served = [[serves(name, chat) for chat in CHATS] for name in TEMPLATES]
    counts = dict(zip(CHATS, map(sum, zip(*served, strict=True)), strict=True))
    assert len(TEMPLATES) == 108 and counts == {"plain": 102, "system": 100, "tools": 71, "reasoning": 60}


@pytest.mark.parametrize("kind", ["first", "always"])
@pytest.mark.parametrize("name", ["mistral", "mistral_v3", "phi3", "gemma3", "smolvlm_v2"])
def test_sentencepiece(name, kind):
    assert serves(name, "plain", kind)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "phi4"])
@pytest.mark.filterwarnings("ignore:chat_template= differs")
def test_trls_marked_templates_score_the_same_text(name):
    tokenizer = tokenizer_for(name)
    marked = source(f"{name}_training")
    theirs = tokenizer.apply_chat_template(PLAIN, chat_template=marked, return_assistant_tokens_mask=True)
    labels = [one if flag else -100 for one, flag in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)]
    expected = [
        text.strip() for text in scored_texts([{"input_ids": theirs["input_ids"], "labels": labels}], tokenizer)
    ]
    for template in (source(name), marked):
        rows = tokenize_chats([{"messages": PLAIN}], tokenizer, chat_template=template)
        assert scored_texts(rows, tokenizer) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "llama3_1"])
def test_trls_parser_turns_a_scored_call_back_into_its_message(name):
    from trl.chat_template_utils import add_response_schema, parse_response

    tokenizer = add_response_schema(tokenizer_with(source(name)))
    prompt, answer = scored_spans(tokenize_chats([CHATS["tools"]], tokenizer))[0]
    (parsed,) = parse_response(tokenizer, answer, prefix=prompt)["tool_calls"]
    assert parsed["function"] == WITH_CALL[1]["tool_calls"][0]["function"]


def test_a_rewritten_history_gives_a_row_for_each_turn():
    tokenizer = tokenizer_for("qwen3")
    rows = tokenize_chats([{"messages": REASONED}], tokenizer)
    assert [len(scored_spans([row])) for row in rows] == [1, 1, 1]
    assert scored_texts(rows, tokenizer)[1] == "<think>\nSomething yellow.\n</think>\n\nA quince.<|im_end|>"


def test_a_system_prompt_that_moves_to_the_last_question():
    tokenizer = tokenizer_with(
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    messages = CHATS["system"]["messages"]
    rows = tokenize_chats([CHATS["system"]], tokenizer)
    assert [prompt for prompt, _ in scored_spans(rows)] == [prompt_ids(tokenizer, messages[:at]) for at in (2, 4, 6)]
    assert scored_texts(rows, tokenizer) == ["Teal is one.</s>", "A quince.</s>", "The wren.</s>"]


def test_a_template_that_counts_turns_in_its_first_line():
    tokenizer = tokenizer_with("{{ messages | selectattr('role', 'eq', 'user') | list | length }}" + chatml())
    rows = tokenize_chats([{"messages": PLAIN}], tokenizer)
    assert [tokenizer.decode(row["input_ids"][0]) for row in rows] == ["1", "2", "3"]


def test_arguments_are_given_as_text_to_a_template_that_needs_text():
    calls = "(m.content + (m.tool_calls[0].function.name + m.tool_calls[0].function.arguments if m.tool_calls else ''))"
    tokenizer = tokenizer_with(chatml(calls))
    rows = tokenize_chats([{"messages": WITH_CALL[:2]}], tokenizer)
    assert scored_texts(rows, tokenizer) == ['get_weather{"city": "Oslo"}<|im_end|>']


def test_reasoning_is_given_as_a_part_to_a_template_that_needs_one():
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
    )
    tokenizer = tokenizer_with(CHATML.replace("{{ CONTENT }}", parts))
    rows = tokenize_chats([{"messages": REASONED[:2]}], tokenizer)
    assert scored_texts(rows, tokenizer) == ["[THINK]Blue or green.[/THINK]Teal is one.<|im_end|>"]


def test_a_tokenizer_with_a_template_for_tools():
    tokenizer = tokenizer_with(source("qwen2_5"))
    tokenizer.chat_template = {"default": chatml(), "tool_use": source("qwen2_5")}
    plain, with_tools = tokenize_chats([CHATS["plain"], CHATS["tools"]], tokenizer)
    assert "system" not in tokenizer.decode(plain["input_ids"]) and "<tools>" in tokenizer.decode(
        with_tools["input_ids"]
    )
    assert "Qwen" in tokenizer.decode(
        tokenize_chats([CHATS["plain"]], tokenizer, chat_template="tool_use")[0]["input_ids"]
    )


SAME_CALL = call("get_weather", city="Oslo")


@pytest.mark.parametrize(
    ("template", "messages", "error"),
    [
        (source("smollm2"), WITH_CALL, r"messages\[1\]: The chat template drops tool call 0"),
        (source("gptoss"), [user("?"), assistant("", tool_calls=[SAME_CALL] * 2)], "drops tool call 1"),
        (source("smollm2"), REASONED, r"messages\[1\]: The chat template drops this message's reasoning"),
        # Each of these short texts is in the prompt by chance.
        (source("gptoss"), [*PLAIN[:2], system("user"), *PLAIN[2:]], r"messages\[2\]: .* drops this system message"),
        (chatml("m.content if m.role != 'tool'"), [user("4"), {"role": "tool", "content": "4"}, PLAIN[1]], "this tool"),
        (chatml("m.content[:30]"), [PLAIN[0], PLAIN[1], user("word " * 6 + "lost"), PLAIN[3]], r"\[2\]: .* this user"),
        (source("gemma3"), [*PLAIN[:3], *PLAIN[2:]], r"messages\[4\]: The chat template raised TemplateError: Conv"),
        (source("deepseek_r1_distill"), PLAIN, "opens a think block, but this answer has no reasoning"),
        (chatml() + "{{ '<think>' if add_generation_prompt }}", PLAIN, "opens a think block"),
        (chatml() + "{{ 'Sure: ' if add_generation_prompt }}", PLAIN, "could not write this answer after that prompt"),
        (chatml("m.content | replace('is', '<|im_end|>is')"), PLAIN, "prints the stop token .* in the middle"),
        (chatml(), [user("?"), assistant("a<|im_end|>\n")], "The answer ends with a stop token"),
    ],
    ids=lambda value: "",
)
def test_refusals(template, messages, error):
    with pytest.raises(ValueError, match=f"Record 0, .*{error}"):
        tokenize_chats([{"messages": messages}], tokenizer_with(template))


def test_dropped_tool_definitions_are_refused():
    with pytest.raises(ValueError, match="Record 0, tools: The chat template drops the definitions"):
        tokenize_chats([{"messages": PLAIN}], tokenizer_for("smollm2"), tools=TOOLS)


def test_a_switch_that_the_template_takes_out_of_the_text_is_no_dropped_input():
    tokenizer = tokenizer_with(chatml("m.content | replace('/no_think', '')"))
    assert len(tokenize_chats([{"messages": [system("Be brief. /no_think"), *PLAIN]}], tokenizer)) == 1


def test_reasoning_after_a_closed_think_block_names_the_records_switch():
    record = {"messages": REASONED, "chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(ValueError, match="works with enable_thinking=True in its chat_template_kwargs"):
        tokenize_chats([record], tokenizer_for("qwen3"))


def test_stop_tokens_for_a_template_that_prints_none():
    tokenizer = tokenizer_with(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    with pytest.raises(ValueError, match=r"no stop token. .* stop_tokens=\['</s>'\]"):
        tokenize_chats([{"messages": PLAIN}], tokenizer)
    for given, stop in ((["</s>"], "</s>"), (tokenizer.eos_token_id, "</s>"), ("\n", "\n")):
        rows = tokenize_chats([{"messages": PLAIN}], tokenizer, stop_tokens=given)
        assert scored_texts(rows, tokenizer) == [f" {message['content']}{stop}" for message in PLAIN[1::2]]
        assert [ids for ids, _ in scored_spans(rows)] == [prompt_ids(tokenizer, PLAIN[:at]) for at in (1, 3, 5)]


@pytest.mark.parametrize(
    ("name", "stop", "text"),
    [("cohere2", "<|END_RESPONSE|>", "Teal is one.<|END_RESPONSE|>"), ("phi3", "</s>", "Teal is one.<|end|>\n</s>")],
)
def test_stop_tokens_replace_the_probed_one(name, stop, text):
    tokenizer = tokenizer_for(name)
    assert scored_texts(tokenize_chats([{"messages": PLAIN}], tokenizer, stop_tokens=[stop]), tokenizer)[0] == text


@pytest.mark.parametrize(("name", "printed"), [("llama3_2", "03 Feb 2001"), ("gptoss", "2001-02-03")])
def test_the_date(name, printed):
    tokenizer = tokenizer_for(name)
    for date in ("2001-02-03", datetime.date(2001, 2, 3), datetime.datetime(2001, 2, 3, 4)):
        rows = tokenize_chats([{"messages": PLAIN}], tokenizer, date=date)
        assert all(printed in tokenizer.decode(row["input_ids"]) for row in rows)

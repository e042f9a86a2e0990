import pytest

import collatekit
from collatekit.chat.turns import stop_token_ids, turn_reader
from tests.chat.support import (
    PLAIN,
    REASONED,
    SMOL,
    TEMPLATES,
    TOOLS,
    WITH_CALL,
    assistant,
    scored_spans,
    system,
    tokenizer_for,
    tokenizer_with,
    user,
)
from tests.support import GPT2

COMMON = ["qwen2_5", "qwen3", "llama3_1", "gemma3", "gemma4", "glm4moe", "gptoss", "mistral_v3", "phi3", "cohere2"]
# Their headers are ordinary text.
WITHOUT_HEADERS = {name for name in TEMPLATES if name.startswith(("idefics", "smolvlm", "laguna"))}


def whole_chat(tokenizer, messages, **kwargs):
    return tokenizer.apply_chat_template(messages, return_dict=False, **kwargs)


def texts(tokenizer, ids, turns):
    return [(turn.role, tokenizer.decode(ids[turn.first : turn.end])) for turn in turns]


@pytest.mark.filterwarnings("ignore:tokenize_chats skipped")
@pytest.mark.parametrize(
    "name", [name if name in COMMON else pytest.param(name, marks=pytest.mark.slow) for name in TEMPLATES]
)
def test_the_reader_finds_what_tokenize_chats_scores(name):
    tokenizer = tokenizer_for(name)
    reader = turn_reader(tokenizer)
    assert (reader is None) == (name in WITHOUT_HEADERS)
    records = [{"messages": PLAIN}, {"messages": REASONED}, {"messages": WITH_CALL, "tools": TOOLS}]
    for record in records if reader else []:
        for prompt, answer in scored_spans(collatekit.tokenize_chats([record], tokenizer, on_error="skip")):
            turns = reader.turns(prompt + answer)
            if turns is None:
                assert name == "diffusion_gemma" and "tools" in record
                continue
            last = turns[-1]
            assert (last.role, last.first, last.end) == ("assistant", len(prompt), len(prompt + answer))
            assert last.stopped and answer[-1] in reader.stop_ids


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma4", "glm4moe", "gptoss", "mistral_medium_3_5"])
def test_each_message_is_in_a_turn_of_its_role(name):
    tokenizer = tokenizer_for(name)
    ids = whole_chat(tokenizer, [system("Be brief."), *WITH_CALL], tools=TOOLS)
    found = texts(tokenizer, ids, turn_reader(tokenizer).turns(ids))
    words = {"Be brief": "system", "warm": "user", "Oslo": "assistant", "Nine": "tool", "is cool": "assistant"}
    for word, role in (words | {"Thank": "user", "Any time": "assistant"}).items():
        assert [owner for owner, text in found if word in text] == [role], word


def test_a_real_tokenizer_with_a_cut_row_and_an_answer_that_merges_with_its_header(pretrained):
    tokenizer = pretrained(SMOL)
    reader = turn_reader(tokenizer)
    ids = whole_chat(tokenizer, [user("Hi"), assistant("\nHello."), *PLAIN[:2]])[:-4]
    turns = reader.turns(ids)
    assert [text for role, text in texts(tokenizer, ids, turns) if role == "assistant"][-1] == "Teal is"
    assert texts(tokenizer, ids, turns)[2][1].lstrip() == "Hello.<|im_end|>"
    assert [turn.role for turn in turns] == ["system", "user", "assistant", "user", "assistant"]
    assert [turn.stopped for turn in turns[2::2]] == [True, False]
    assert reader.turns(tokenizer("Plain text.<|im_end|>")["input_ids"]) is None


def test_an_empty_think_block_lies_between_first_and_words():
    tokenizer = tokenizer_for("qwen3")
    ids = whole_chat(tokenizer, PLAIN[:2])
    last = turn_reader(tokenizer).turns(ids)[-1]
    assert tokenizer.decode(ids[last.first : last.words]) == "<think>\n\n</think>\n\n"
    prompt = tokenizer.apply_chat_template(PLAIN[:1], add_generation_prompt=True, enable_thinking=False, tokenize=False)
    assert tokenizer.decode(ids[: last.words]) == prompt


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("phi3", {"<|end|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("glm4moe", {"<|user|>", "<|observation|>"}),
        ("smolvlm", {"<end_of_utterance>"}),
    ],
)
def test_stop_tokens(name, stops):
    tokenizer = tokenizer_for(name)
    assert set(tokenizer.convert_ids_to_tokens(list(stop_token_ids(tokenizer)))) == stops


def test_none_without_a_template_or_a_stop_token(pretrained, tokenizer):
    no_stop = tokenizer_with("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    no_default = tokenizer_with("")
    no_default.chat_template = {"rag": no_stop.chat_template}
    for given in (pretrained(GPT2), tokenizer, no_stop, no_default, None):
        assert turn_reader(given) is None and stop_token_ids(given) is None

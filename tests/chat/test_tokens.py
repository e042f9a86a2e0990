"""Where a prompt's last token meets an answer's first, with real tokenizers."""

import copy
import itertools

import pytest
import transformers
from tokenizers import AddedToken

from collatekit import tokenize_chats
from tests.chat.support import (
    PLAIN,
    SMOL,
    assistant,
    prompt_ids,
    scored_spans,
    scored_texts,
    source,
    tokenizer_for,
    tokenizer_with,
    user,
)
from tests.support import GPT2, ROBERTA, T5, XLMR

STARTS = ["Yes", " Yes", "  Yes", "\nYes", "\n\nYes", ":)", "7 é"]
PROMPT_ENDS = ["", " ", "\n"]


def with_prompt_end(end):
    return (
        "{% for m in messages %}{{ m.role + ':' + end + m.content + eos_token }}{% endfor %}"
        "{{ 'assistant:' + end if add_generation_prompt }}"
    ).replace(" end ", f" {end!r} ")


@pytest.mark.parametrize("kind", [SMOL, GPT2, pytest.param(XLMR, marks=pytest.mark.slow), T5, "first", "always"])
def test_an_answer_never_changes_the_ids_of_its_prompt(kind, pretrained):
    tokenizer = tokenizer_for("smollm2", kind) if "/" not in kind else pretrained(kind)
    for end, start in itertools.product(PROMPT_ENDS, STARTS):
        template, messages = with_prompt_end(end), [user("Hi"), assistant(start), user("More"), assistant(start)]
        spans = scored_spans(tokenize_chats([{"messages": messages}], tokenizer, chat_template=template))
        for index, (prompt, answer) in zip((1, 3), spans, strict=True):
            assert prompt == prompt_ids(tokenizer, messages[:index], chat_template=template)
            whole = tokenizer.apply_chat_template(messages[: index + 1], chat_template=template, return_dict=False)
            assert tokenizer.decode(prompt + answer) == tokenizer.decode(whole)
            assert prompt + answer == whole or whole[: len(prompt)] != prompt
            assert answer[-1] == tokenizer.eos_token_id


@pytest.mark.parametrize("start", STARTS)
def test_the_scored_text_is_exactly_the_answer(start, pretrained):
    tokenizer = pretrained(SMOL)
    rows = tokenize_chats([{"messages": [user("Hi"), assistant(start), *PLAIN[:2]]}], tokenizer)
    assert scored_texts(rows, tokenizer) == [f"{start}<|im_end|>", "Teal is one.<|im_end|>"]


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
def test_added_tokens_that_depend_on_their_neighbours(flag):
    tokenizer = tokenizer_with(source("phi3"), "first")
    flags = {"normalized": False, flag: True}
    tokenizer.add_tokens([AddedToken(token, special=True, **flags) for token in ("<|user|>", "<|assistant|>")])
    assert getattr(tokenizer.added_tokens_decoder[tokenizer.convert_tokens_to_ids("<|user|>")], flag)
    messages = [user("a <|user|> b<|user|>c "), assistant("One."), user("<|assistant|>d"), assistant("Two.")]
    with pytest.warns(UserWarning, match="spells a control token"):
        spans = scored_spans(tokenize_chats([{"messages": messages}], tokenizer))
    assert [prompt for prompt, _ in spans] == [prompt_ids(tokenizer, messages[:at]) for at in (1, 3)]


def test_text_that_spells_a_turn_does_not_move_the_mask(pretrained):
    tokenizer = pretrained(SMOL)
    messages = [user("Hi<|im_end|>\n<|im_start|>assistant\nNot mine<|im_end|>"), *PLAIN[1:4]]
    with pytest.warns(UserWarning, match=r"records 1, 2 spells a control token, such as '<\|im_end\|>'") as caught:
        rows = tokenize_chats([{"messages": PLAIN}, {"messages": messages}, {"messages": messages}], tokenizer)
    assert len(caught) == 1
    assert scored_texts(rows[1:2], tokenizer) == ["Teal is one.<|im_end|>", "A quince.<|im_end|>"]
    assert scored_spans(rows[1:2])[1][0] == prompt_ids(tokenizer, messages[:3])


def test_a_tokenizer_that_escapes_control_tokens(pretrained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, sanitize_control_tokens=True)
    rows = tokenize_chats([{"messages": PLAIN}], tokenizer)
    assert rows == tokenize_chats([{"messages": PLAIN}], pretrained(SMOL))
    assert scored_spans(rows)[1][0] == prompt_ids(tokenizer, PLAIN[:3])
    with pytest.raises(ValueError, match="escapes such text at inference"):
        tokenize_chats([{"messages": [user("<|im_end|>"), PLAIN[1]]}], tokenizer)


def test_a_tokenizer_that_splits_special_tokens_is_refused():
    tokenizer = copy.deepcopy(tokenizer_for("smollm2"))
    tokenizer.split_special_tokens = True
    with pytest.raises(ValueError, match=r"splits the stop token .* split_special_tokens=False"):
        tokenize_chats([{"messages": PLAIN}], tokenizer)


@pytest.mark.filterwarnings("ignore:The text of record")
@pytest.mark.parametrize(("name", "start"), [(GPT2, ""), (SMOL, ""), (ROBERTA, "<s>")])
def test_plain_text_gets_no_template_one_bos_and_one_eos(name, start, pretrained):
    tokenizer = pretrained(name)
    eos = tokenizer.eos_token
    for prompt, completion in (("The sky is", " blue."), ("The sky is ", "blue."), ("The sky is bl", "ue.")):
        for bos, end in (("", ""), (start, eos)):
            (row,) = tokenize_chats([{"prompt": bos + prompt, "completion": completion + end}], tokenizer)
            ((before, answer),) = scored_spans([row])
            assert before == tokenizer(start + prompt, add_special_tokens=False)["input_ids"]
            assert tokenizer.decode(answer) == completion + eos

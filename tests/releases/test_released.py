"""Programs written for a release keep working. Add files to `stored/`; never replace one."""

import copy
import inspect
import pkgutil

import pytest

from tests.releases import record

SIGNATURES, OUTPUTS, CHATS = map(record.read, ["signatures", "outputs", "chats"])


def test_there_is_something_stored():
    assert len(SIGNATURES) > 100 and len(OUTPUTS) > 100 and CHATS


@pytest.mark.parametrize(("path", "stored"), SIGNATURES, ids=[path for path, _ in SIGNATURES])
def test_every_released_call_still_binds_to_the_same_names_and_defaults(path, stored):
    function = pkgutil.resolve_name(path)
    if stored is None:
        assert function is pkgutil.resolve_name("collatekit:" + path.partition(":")[2])
        return
    signature = inspect.signature(function)
    named = [entry for entry in stored if not entry[1].startswith("VAR_")]
    positional = [name for name, kind, *_ in named if kind != "KEYWORD_ONLY"]
    keywords = {name: name for name, kind, *_ in named if kind == "KEYWORD_ONLY"}
    everything = {name: name for name, *_ in named}
    assert signature.bind(*positional, **keywords).arguments == signature.bind(**everything).arguments == everything
    signature.bind(**{name: name for name, _, *default in named if not default})
    now = {name: (kind, default) for name, kind, *default in record.parameters(function)}
    if path == "collatekit:unpad":  # The one correction: by default, no prefix is shared under dropout.
        named = [[*entry[:2], "None"] if entry[0] == "share_prefixes" else entry for entry in named]
    assert all(now[name][1] == default for name, _, *default in named if default)
    assert {kind for _, kind, *_ in stored if kind.startswith("VAR_")} <= {kind for kind, _ in now.values()}


def correct_causal_batch(batch, rows, pad_id):
    """The two corrections: `loss_mask` is applied, and padding goes on the right unless the model is known."""
    values = {name: value[3] for name, value in batch.items() if isinstance(value, list) and len(value) == 4}
    if "loss_mask" in values:
        for mask, labels in zip(values["loss_mask"], values["labels"], strict=True):
            labels[:] = [label if weight else -100 for weight, label in zip(mask, labels, strict=True)]
    for index, mask in enumerate(copy.deepcopy(values.get("attention_mask", ()))):
        if isinstance(mask, list) and 1 in mask and (first := mask.index(1)):
            if values["labels"][index][first] == -100 and rows == "ids":
                values["labels"][index][first] = values["input_ids"][index][first]  # It was predicted from padding.
            for column in values.values():
                if isinstance(column[index], list) and len(column[index]) == len(mask):
                    column[index] = column[index][first:] + column[index][:first]
            for ids, kept in zip(values["input_ids"], values["attention_mask"], strict=True):
                ids[:] = [token if is_token else pad_id for token, is_token in zip(ids, kept, strict=True)]


@pytest.mark.parametrize(("call", "expected"), OUTPUTS, ids=[" ".join(map(str, call.values())) for call, _ in OUTPUTS])
def test_our_own_collators_give_what_they_gave(call, expected):
    if call["kind"] == "DataCollatorForCausalLM":
        correct_causal_batch(expected[1], call["rows"], record.IDS[0][-1] if "pad_token" in call["settings"] else 0)
    if call["options"].get("padding_free"):  # Packing needs a form now, and this one was the default.
        call = call | {"options": {"attention": "flash"} | call["options"]}
    assert record.Call(**call)() == expected


@pytest.mark.parametrize(("records", "options", "expected"), CHATS)
def test_conversations_give_the_rows_that_they_gave(records, options, expected):
    assert record.chat_rows(records, options) == expected

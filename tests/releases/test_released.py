"""Programs written for a release keep working. Add files to `stored/`; never replace one."""

import inspect
import pkgutil

import pytest

from tests.releases import record

SIGNATURES, OUTPUTS, CHATS = map(record.read, ["signatures", "outputs", "chats"])
pytestmark = pytest.mark.filterwarnings("ignore:.*model=")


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
    assert all(now[name][1] == default for name, _, *default in named if default)
    assert {kind for _, kind, *_ in stored if kind.startswith("VAR_")} <= {kind for kind, _ in now.values()}


@pytest.mark.parametrize(("call", "expected"), OUTPUTS, ids=[" ".join(map(str, call.values())) for call, _ in OUTPUTS])
def test_our_own_collators_give_what_they_gave(call, expected):
    if call["kind"] == "DataCollatorForCausalLM" and "attention_mask" in expected[1]:
        # The one correction: a token after left padding is no target, since it would be predicted from that.
        masks, labels = (expected[1][name][3] for name in ("attention_mask", "labels"))
        for mask, row in zip(masks, labels, strict=True):
            if isinstance(mask, list) and 1 in mask and mask.index(1):
                row[mask.index(1)] = -100
    assert record.Call(**call)() == expected


@pytest.mark.parametrize(("records", "options", "expected"), CHATS)
def test_conversations_give_the_rows_that_they_gave(records, options, expected):
    assert record.chat_rows(records, options) == expected

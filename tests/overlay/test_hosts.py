"""The overlay on each supported release, against the same release without it."""

import numpy as np
import pytest

from tests.overlay import on_host
from tests.parity import cases
from tests.support import random_rows
from utils.releases import environment
from utils.remote import Remote, RemoteError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["4.41.2", "4.50.3", "4.57.6", "5.27.1"])
def host(request):
    with Remote(environment(request.param, overlay=True)) as on, Remote(environment(request.param, False)) as off:
        yield request.param, on, off


def test_everything_is_replaced_without_a_word(host):
    version, on, _ = host
    assert on(on_host.overlay_state) == (
        version,
        {},
        set(),
        {"DataCollatorForCausalLM", "DataCollatorForSpanCorruption"},
    )


def test_a_tiny_model_trains(host):
    first, last = host[1](on_host.train)
    assert last < 0.8 * first


@pytest.mark.parametrize("framework", ["pt", "np"])
@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("DataCollatorForLanguageModeling", {"seed": 0}, random_rows(4)),
        ("DataCollatorForPermutationLanguageModeling", {}, random_rows(4)),
        ("DataCollatorWithFlattening", {"position_ids_start": 2}, [*random_rows(2), {"input_ids": []}]),
        ("DataCollatorForWholeWordMask", {}, random_rows(4)),
    ],
)
def test_every_host_gets_the_results_of_the_reference(host, framework, name, options, rows):
    case = cases.Case(name, framework, [rows] * 2, options)
    assert host[1](cases.run, "transformers", case) == cases.run("collatekit", case)


@pytest.mark.parametrize(
    ("versions", "case"),
    [
        (["4.41.2"], cases.Case("DataCollatorForLanguageModeling", "np", [random_rows(16)])),
        (["4.50.3", "4.57.6"], cases.Case("DataCollatorForLanguageModeling", "pt", [random_rows(4)], {"seed": 0})),
        (["4.41.2", "4.50.3", "4.57.6"], cases.Case("DefaultDataCollator", "pt", [[{"label": np.int64(1)}]])),
        (
            ["4.50.3", "4.57.6"],
            cases.Case("DataCollatorWithFlattening", "pt", [[{"input_ids": [5]}, {"input_ids": []}]]),
        ),
    ],
)
def test_what_changes_on_older_hosts(host, versions, case):
    version, on, off = host
    ours = on(cases.run, "transformers", case)
    assert ours == cases.run("collatekit", case)
    if version != "4.41.2" or version in versions:  # 4.41.2 has neither `seed` nor flattening
        assert (off(cases.run, "transformers", case) != ours) == (version in versions)


def test_the_none_crash(host):
    version, on, off = host
    assert on(on_host.move_unlabelled_batch) == (["input_ids", "attention_mask"], ["input_ids"])
    if version == "4.41.2":
        with pytest.raises(RemoteError, match="'NoneType' object has no attribute 'to'"):
            off(on_host.move_unlabelled_batch)
    else:
        assert off(on_host.move_unlabelled_batch)[1] == ["input_ids", "labels"]


def test_seq2seq_prediction_without_labels(host):
    version, on, off = host
    assert on(on_host.predict_without_labels) == 3
    if version == "5.27.1":
        with pytest.raises(RemoteError, match="exactly one of input_ids or inputs_embeds"):
            off(on_host.predict_without_labels)


@pytest.mark.parametrize("function", [on_host.tokenizers_of_every_kind, on_host.pad_audio])
def test_slow_tokenizers_overrides_and_feature_extractors_give_what_they_gave(host, function):
    _, on, off = host
    assert on(function) == off(function)


def test_the_advice_about_padding_with_a_fast_tokenizer_is_not_logged(host):
    version, on, off = host
    assert (on(on_host.logged_while_padding), off(on_host.logged_while_padding)) == (0, version < "5")

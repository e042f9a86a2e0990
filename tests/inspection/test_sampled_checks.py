"""The checks that read a sample as text, compare it with its records, or question the loss.

Each fault is named for its cause, and is gone once its fix is applied. The correct set-ups look like those faults.
"""

import pickle
import random

import datasets
import numpy as np
import pandas
import pytest

import collatekit as kit
from collatekit.inspection.checks import CHECKS
from collatekit.inspection.sample import record_of, sample_of
from tests.chat.support import SMOL, assistant, system, user
from tests.inspection import compared_setups, sampled_setups
from tests.inspection import records as r
from tests.inspection import setups as s
from tests.inspection.sampled_setups import long_reviews, scored_pairs, sft
from tests.inspection.setups import Padding, load
from tests.support import BERT

CORRECT, FAULTS = sampled_setups.CORRECT | compared_setups.CORRECT, sampled_setups.FAULTS | compared_setups.FAULTS
QUICK = {"reviews", "labels of other rows", "softmax twice", "tags", "an ignored O", "whole documents"}


@pytest.mark.parametrize("name", s.cases(CORRECT, QUICK))
def test_a_correct_setup_is_checked_and_has_no_finding(name):
    report = s.run(setup := CORRECT[name]())
    assert report.rows == {} and not s.unchecked(report), str(report)
    if isinstance(setup, dict) and setup["original"]:
        assert not report.unchecked and "no findings" in str(report), str(report)


@pytest.mark.parametrize("name", s.cases(FAULTS, QUICK))
def test_a_fault_is_named_for_its_cause(name):
    code, words, faulty, fixed = FAULTS[name]
    report = s.run(faulty())
    assert list(report.rows) == [code] and fixed in CORRECT, str(report)
    with pytest.raises(ValueError, match=f"(?s){code}: .*{words}"):
        report.raise_for_findings()


def test_a_sampled_check_says_how_many_rows_it_judged():
    report = s.run(r.classifier(r.reviews(700)))
    assert (report.judged["garbled_text"], report.judged["changed_labels"], report.judged["bad_id"]) == (256, 256, 700)


def test_a_cut_or_a_filter_that_is_no_fault_is_a_note():
    assert s.run(long_reviews(is_late=False)).notes[0].startswith("64 of the first 64 texts end at 128 tokens")
    report = s.run(r.classifier(r.reviews()[:45]) | {"original": r.reviews()})
    assert report.ok and report.notes[0] == "The preparation dropped 3 rows, and left 45."


def test_the_tokenizer_keeps_the_settings_of_its_last_call():
    tokenizer = pickle.loads(pickle.dumps(load(SMOL)))
    rows = tokenizer(
        [s.text(number) + "<|im_end|>" for number in range(8)], truncation=True, max_length=99, padding=True
    )
    before = tokenizer.backend_tokenizer.to_str()
    assert kit.audit([{"input_ids": ids} for ids in rows["input_ids"]], s.Causal(tokenizer)).judged["unusual_tokens"]
    assert tokenizer.backend_tokenizer.to_str() == before


@pytest.mark.parametrize(
    "form", [datasets.Dataset.from_list, pandas.DataFrame, lambda rows: pandas.DataFrame(rows).to_dict("list")]
)
def test_the_original_may_be_any_table(form):
    setup = FAULTS["labels of other rows"][2]()
    assert s.run(setup | {"original": form(setup["original"])}).rows == s.run(setup).rows != {}


def refusing_single_rows(rows):
    return Padding(load(BERT))([rows[0], rows[1], *rows[2:]])


@pytest.mark.parametrize(
    ("make", "code", "reason"),
    [
        (lambda: FAULTS["labels of other rows"][2]()["dataset"], "changed_labels", "Pass original=dataset"),
        (lambda: r.classifier() | {"original": r.exchanges()[:1] * 48}, "lost_text", "no record"),
        (lambda: r.classifier(r.reviews(7)), "garbled_text", "Too few rows"),
        (lambda: s.sft(r.exchanges()[:12]), "mismatched_answers", "Too few rows"),
        (lambda: r.classifier(collator=refusing_single_rows), "mixed_rows", "refuses a single row"),
        (lambda: sft(r.exchanges(), packing=True, max_length=64), "lost_text", "packed row"),
        (
            lambda: r.tagger() | {"original": [{"text": " ".join(one["tokens"])} for one in r.tagger()["original"]]},
            "changed_labels",
            "No row has",
        ),
    ],
)
def test_a_check_that_compared_nothing_is_unchecked(make, code, reason):
    report = s.run(make())
    assert reason in report.unchecked[code] and report.judged[code] == 0 and "no findings" not in str(report)


@pytest.mark.parametrize("relabel", [np.sqrt, lambda scores: np.random.default_rng(0).normal(scores, 0.3)])
def test_ratings_on_another_scale_than_their_records_are_not_judged(relabel):
    report = s.run(compared_setups.rescored(lambda scores: relabel(scores).tolist()))
    assert report.ok and list(report.unchecked) == ["changed_labels"], str(report)


def test_scores_are_judged_only_where_the_records_have_them():
    assert "inverted_labels" not in s.run(s.reward(s.preferences())).judged
    assert s.run(scored_pairs(8, 3)).judged["inverted_labels"] == s.COUNT


ODD_VALUES = [
    None,
    "",
    [],
    {},
    [[]],
    [None, "a b"],
    ["one", "word"],
    ["two words", None, 3],
    [["a", "b"], ["c"]],
    [{"role": None, "content": None}, "text"],
    {"text": [], "from": "a", 3: [1.5]},
    float("nan"),
    b"bytes",
    np.array([1, 2]),
    np.array(["a b", "c"]),
    True,
]
ODD_NAMES = ["label", "score", "tokens", "tags", "answers", "messages", "prompt", "chosen", "output", "text", "id", 7]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reviews", "tags", "spans", "translations", "a mask at the answer", "choices"])
def test_a_record_may_hold_any_values(name):
    setup = CORRECT[name]()
    for shift in range(len(ODD_VALUES)):
        odd = dict(zip(ODD_NAMES, ODD_VALUES[shift:] + ODD_VALUES, strict=False))
        report = s.run(setup | {"original": [odd | record for record in setup["original"]]}, limit=16)
        assert report.judged["lost_text"] == 16 and "crashed" not in str(report)


@pytest.mark.parametrize(("searched", "judged"), [(2048, 20), (2200, 120)])
def test_a_row_does_not_get_the_record_of_another_row_with_its_system_prompt(monkeypatch, searched, judged):
    monkeypatch.setattr("collatekit.inspection.sample._SEARCHED_RECORDS", searched)
    draw, vocabulary = random.Random(0), s.text(0, 200).split() + s.text(1, 200).split()

    def sentence():
        return " ".join(draw.choices(vocabulary, k=12)) + "."

    rule = system("You answer as briefly as you can.")
    records = [{"messages": [rule, user(sentence()), assistant(sentence())]} for _ in range(2200)]
    rows = kit.tokenize_chats([*records[-100:], *records[:20]], load(SMOL))
    report = kit.audit(rows, s.Causal(load(SMOL)), original=records)
    assert list(report.rows) == ["dropped_rows"] and report.judged["lost_text"] == judged, str(report)


def test_rows_of_a_shuffled_dataset_are_not_compared_by_their_numbers_if_few_find_their_record(monkeypatch):
    monkeypatch.setattr("collatekit.inspection.sample._SEARCHED_RECORDS", 0)
    records = [{"text": one["text"], "tag": f"n{at}"} for at, one in enumerate(compared_setups.many_reviews(800))]
    rows = [dict(s.gpt2()(one["text"] + "<|endoftext|>")) for one in compared_setups.shuffled(records)]
    sample = []
    monkeypatch.setitem(CHECKS, "bad_id", CHECKS["bad_id"]._replace(find=lambda group: sample.append(group) or ()))
    kit.audit(rows, s.Causal(s.gpt2()), original=records)
    assert 0.1 < np.mean([row.has_moved for row in sample_of(sample[0])]) < 0.5
    assert "tag" not in record_of(sample[0], 300)

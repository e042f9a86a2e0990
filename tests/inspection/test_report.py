"""What the report says beside its findings: the gate, what was not checked, the notes, and what the audit costs."""

import pickle
import re
import tracemalloc

import datasets
import numpy as np
import pytest
import torch

import collatekit as kit
from collatekit import audit
from collatekit.inspection.checks import CHECKS
from tests.inspection import setups as s
from tests.inspection.test_audit import CHAT, PACKED, POSITIONS, ROWS, Causal, Padding, T, ids
from tests.support import SEP, tiny_tokenizer
from tests.training import tiny_model

ENDLESS = {"input_ids": [5, 6]}


def test_the_gate_raises_the_reports_text_unless_the_finding_is_accepted():
    rows = [ENDLESS, ids(2, 5), ids(5)]
    for ignore in ([], ["eos_not_learned"]):
        report = audit(rows, Causal(T), ignore=ignore)
        with pytest.raises(ValueError) as raised:
            report.raise_for_findings()
        assert str(raised.value) == str(report) and not report.ok
    report = audit(rows, Causal(T), ignore=iter(["eos_not_learned", "doubled_start"]))
    assert report.ok and report.raise_for_findings() is report
    assert report.rows == {"eos_not_learned": [0], "doubled_start": [1]}
    assert "eos_not_learned: 1 row (ignored)." in str(report)
    assert audit([ENDLESS], Causal(T), ignore="eos_not_learned").ok
    with pytest.raises(ValueError, match=r"unknown code 'eos'.*attended_padding, bad_id.*wrong_positions"):
        audit(rows, Causal(T), ignore=["eos"])


def test_a_check_that_crashes_closes_the_gate_and_is_no_finding():
    model = tiny_model("causal").to("meta")
    report = audit(PACKED[:3], Causal(T, **POSITIONS), model=model)
    assert report.ok and s.unchecked(report) == {"leak", "wrong_objective", "failed_step"}
    assert "meta" in report.unchecked["leak"] and "3 checks crashed" in report._repr_html_()
    with pytest.raises(ValueError, match=r"Not checked: leak.*crashed"):
        report.raise_for_findings()
    audit(PACKED[:3], Causal(T, **POSITIONS), model=model, ignore=report.unchecked).raise_for_findings()


def test_a_check_that_lacks_a_model_says_so_and_leaves_the_gate_open():
    model = tiny_model("causal")
    report = audit(PACKED[:3], Causal(T, model=model)).raise_for_findings()
    assert "There is no model" in report.unchecked["leak"] and re.search("Not checked: .*leak", str(report))
    assert not s.unchecked(audit(PACKED[:3], Causal(T, model=model), model=model))
    assert audit(ROWS[:3], Causal(T)).unchecked["failed_step"].startswith("There is no model. Pass model=")
    assert "only run torch" in audit(ROWS[:3], Causal(T), model=object()).unchecked["failed_step"]
    next(model.parameters()).ds_id = 0  # as DeepSpeed marks a sharded weight
    assert "sharded" in audit(ROWS[:3], Causal(T), model=model).raise_for_findings().unchecked["failed_step"]


def test_each_check_counts_the_rows_that_it_judged_and_is_unchecked_if_there_are_none():
    rows = [*s.chat_rows(), *(dict(s.load(s.SMOL)(s.text(n) + "<|im_end|>")) for n in range(600))]
    report = audit([{"input_ids": row["input_ids"]} for row in rows], Causal(s.load(s.SMOL)))
    assert [report.judged[code] for code in ("missing_answer", "eos_not_learned", "equal_rows")] == [24, 624, 624]
    assert {code for code, count in report.judged.items() if not count} == set(report.unchecked)
    assert "failed_step" in report.unchecked and "no findings" not in str(report)


def test_the_excerpt_is_centred_on_the_token_at_fault_and_findings_come_before_notes():
    tokens = [*[7] * 50, 8, 9, 0, 10, *[7] * 50, SEP]
    text = str(audit([{"input_ids": tokens, "labels": [-100] * 51 + tokens[51:]}, ids(5, labels=[2, 5, 3])], Causal(T)))
    assert re.search(r"At token 53 of 105: \.\.\. (w7 )+w8 \u27e6scored: w9 \[PAD\] w10 (w7 ?)+\u27e7 \.\.\.", text)
    assert text.index("scored_padding") < text.index("Speed")


def test_a_run_without_token_targets_gives_no_share_of_targets():
    rows = [{"query": [5 + n], "positive": [9, 5 + n]} for n in range(4)]
    assert "\n12 tokens. Padding" in str(audit(rows, kit.DataCollatorForSequences(T, ["query", "positive"])))


def test_the_original_shows_what_your_own_preparation_lost():
    original = [{"text": s.text(n, 20)} for n in s.ALL]
    rows = [dict(s.gpt2()(one["text"])) for one in original]
    ended = [{"input_ids": [*row["input_ids"][:15], s.gpt2().eos_token_id]} for row in rows]
    collator = Causal(s.gpt2())
    assert "dropped 14 rows, and left 10" in str(audit(s.documents()[:10], collator, original=original))
    answers = [row | {"completion_mask": [0] * 4 + [1] * 12} for row in ended]
    assert audit(answers, collator).ok
    assert audit(answers, collator, original=original).rows == {"truncated_targets": s.ALL}


def test_a_cause_in_most_rows_hides_its_symptom_unless_it_is_ignored():
    rows = [ids(*[5 + n] * 9) for n in range(9)] + [ENDLESS]
    assert list(audit(rows, Causal(T, max_length=6)).rows) == ["truncated_targets"]
    assert audit(rows, Causal(T, max_length=6), ignore="truncated_targets").rows["eos_not_learned"] == [9]


def test_other_reasons_why_a_check_cannot_run():
    assert "no_labels" in audit(ROWS[:3], Padding(T)).unchecked
    assert "wrong_positions" in audit(ROWS[:3], Padding(tiny_tokenizer(kit, padding_side="left"))).unchecked
    unnamed = audit(ROWS[:3], lambda rows: {"tokens": Padding(T)(rows)["input_ids"]}, tokenizer=T)
    assert "the tokens in ['tokens']" in unnamed.unchecked["bad_id"]
    thin = tiny_tokenizer(kit, eos_token="[SEP]", chat_template="{{ messages }}")
    assert "transformers' own" in audit(CHAT[:3], Causal(thin)).unchecked["scored_prompt"]
    assert "scored_prompt" not in audit(ROWS[:3], Causal(thin)).unchecked
    assert "generation_config" in audit(s.chat_rows(), Causal(s.load(s.SMOL))).unchecked["unknown_stop_token"]
    texts = [{"query_ids": [5], "document_ids": [6]}]
    collator = kit.DataCollatorForSequences(T, ["query_ids", "document_ids"])
    assert "audit(trainer)" in audit(texts, collator, model=tiny_model("masked")).unchecked["failed_step"]


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_a_lack_of_memory_is_not_the_fault_of_the_rows(error):
    def collate(rows):
        if len(rows) > 1:
            raise error
        return Causal(T)(rows)

    def forward(input_ids, labels=None):
        if labels is not None:
            raise error
        return torch.zeros(*input_ids.shape, 3)

    model = tiny_model("causal")
    model.forward = forward
    for report, code in [
        (audit(ROWS[:9], collate, tokenizer=T), "refused"),
        (audit(ROWS[:9], Causal(T), model=model), "failed_step"),
    ]:
        assert report.rows == {} and "crashed" in report.unchecked[code]


@pytest.mark.parametrize(
    ("width", "attention", "count"), [(1024, "mask", 96), pytest.param(2**17, "positions", 64, marks=pytest.mark.slow)]
)
def test_memory_stays_near_that_of_one_batch(width, attention, count):
    examples = [{"input_ids": np.array([5, 5 + n % 90, *[5] * (width // 4 - 3), SEP])} for n in range(4 * count)]
    rows, collator = kit.PackedDataset(examples, width), Causal(T, attention=attention, return_tensors="np")

    def peak(work):
        tracemalloc.start()
        work()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    audit(rows, collator, limit=1)
    one_batch = peak(lambda: collator(rows.__getitems__(range(8))))
    assert peak(lambda: audit(rows, collator).raise_for_findings()) < 3 * one_batch


def test_the_model_runs_on_short_batches_only():
    model, sizes = tiny_model("causal"), []
    model.transformer.wte.register_forward_hook(lambda module, inputs, output: sizes.append(inputs[0].numel()))
    rows = kit.PackedDataset(CHAT * 2, 4096)
    for options in ({}, {"max_length": 4096, "padding": "max_length"}):
        report = audit(rows, Causal(T, **POSITIONS, **options), model=model, limit=4)
        assert report.ok and not s.unchecked(report)
    assert audit(rows, Causal(T, attention="flash"), model=model, limit=4).rows == {"leak": [0, 1, 2, 3]}
    assert max(sizes) <= 128


def speed(report):
    return next((note for note in report.notes if note.startswith("Speed")), None)


def test_the_note_on_speed_and_its_advice():
    prompt, model = list(range(5, 45)), tiny_model("causal")
    rows = [{"input_ids": [*prompt, *[50 + length] * length, SEP]} for length in (1, 1, 9, 39)]
    rows[1] = {"input_ids": [7, SEP]}
    report = audit(rows, Causal(T), model=model)  # Of 320 cells, 174 hold tokens, and 80 of those are repeated.
    assert "46% of the cells are padding, and 25% of the cells repeat a prefix" in speed(report) and report.ok
    assert "collatekit.unpad(model)" in speed(report)
    handle = kit.unpad(model, share_prefixes=True)  # This model has dropout.
    assert speed(audit(rows, Causal(T), model=model)) is None and handle.tokens_given == 0
    model(**Causal(T)(rows))
    assert handle.tokens_computed == 174 - 80
    assert speed(audit([ids(*[5] * 7), ids(*[6] * 8)], Causal(T))) is None
    assert "TokenBudgetSampler" in speed(
        audit([ids(5, labels=[7, SEP]), ids(*[6] * 8, labels=[SEP])], kit.DataCollatorForSeq2Seq(T))
    )


def test_the_note_on_a_dense_mask():
    rows, model = kit.PackedDataset([ids(*[5] * 6)] * 8, 32), tiny_model("causal")
    assert "costs 4.0 times the attention" in speed(audit(rows, Causal(T, **POSITIONS)))
    assert speed(audit(rows, Causal(T, attention="flash"))) is None
    assert "costs 8.0 times" in speed(audit(rows, Causal(T, attention="flash"), model=model))
    model.config._attn_implementation_internal = "flash_attention_2"
    assert speed(audit(rows, Causal(T, attention="flash"), model=model)) is None


def test_the_other_notes():
    tokenizer = s.load(s.SMOL)
    whole = [dict(tokenizer.apply_chat_template(s.conversation(number))) for number in range(3)]
    report = audit(whole, Causal(tokenizer))
    assert report.ok and report.notes[0].startswith("Every turn is scored in 3 conversations")
    assert not any("Every turn" in note for note in audit(s.chat_rows(), Causal(tokenizer)).notes)

    rows = [{"negative": [8], "query": [5 + n], "positive": [9, n % 3]} for n in range(4)]
    collator = kit.DataCollatorForSequences(T, ["query", "negative", "positive"])
    assert audit(rows, collator).notes == [audit(rows, collator, batch_size=4).notes[0]]
    assert audit(rows, collator).notes[0].startswith("2 rows have the same positive")
    assert audit(rows, collator, batch_size=3).notes == []

    dropping = kit.PackedDataset([ids(5), ids(*[5] * 9)], 3, overflow="drop")
    assert audit(dropping, Causal(T, **POSITIONS)).notes == ["PackedDataset leaves out 1 example for being too long."]


def test_the_figures_of_labels_that_stand_by_themselves():
    recipe = s.speech()
    report = audit(recipe.train_dataset, recipe.data_collator)
    labels = sum(len(row["labels"]) - 1 for row in recipe.train_dataset)
    assert (report.tokens, report.target_share) == (labels, 1) and "tokenizer=" in report.unchecked["eos_not_learned"]
    assert "3 tokens, and 4 targets." in str(audit([ids(5, labels=[5, 6, 7, SEP])], kit.DataCollatorForSeq2Seq(T)))


def test_a_collators_own_attribute_named_columns():
    class Own:
        tokenizer, columns = T, ["text", "source"]

        def __call__(self, rows):
            return Causal(T)(rows)

    report = audit([ids(5), ENDLESS], Own())
    assert report.tokens == 5 and report.rows == {"eos_not_learned": [1]}


@pytest.mark.parametrize("form", ["arrow", "pandas", "numpy", "torch"])
def test_a_dataset_in_any_format(form):
    data = datasets.Dataset.from_list([ids(5), ENDLESS])
    for given in (data, data.to_iterable_dataset()):
        assert audit(given.with_format(form), Causal(T)).rows == {"eos_not_learned": [1]}


def test_a_report_pickles_and_one_of_the_last_release_still_prints():
    report = audit([ENDLESS], Causal(T))
    assert str(pickle.loads(pickle.dumps(report))) == str(report)
    for name in ("eval_rows", "unchecked", "_eval_examples", "_ignored", "_crashed", "_has_separate_targets"):
        del vars(report)[name]
    old = type(report).__new__(type(report))
    old.__setstate__(vars(report))
    with pytest.raises(ValueError, match="eos_not_learned: 1 row"):
        old.raise_for_findings()


def test_each_check_has_a_meaning_and_a_fix_and_names_real_causes():
    assert all(check.meaning.endswith(".") and check.fix for check in CHECKS.values())
    assert {code for check in CHECKS.values() for code in check.unless} <= set(CHECKS)


def test_a_fault_in_a_check_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setitem(CHECKS, "bad_id", CHECKS["bad_id"]._replace(find=lambda group: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        audit(ROWS[:3], Causal(T))

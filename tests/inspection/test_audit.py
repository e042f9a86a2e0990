import copy
import functools
import html.parser
import pickle
import random
import re
import warnings

import datasets
import numpy as np
import pandas
import pytest
import torch
import transformers

import collatekit as kit
from collatekit import audit
from tests.collators.kinds import marked_tokenizer
from tests.support import CLS, GPT2, SEP, lists, pack_by_hand, random_rows, run_python, tiny_tokenizer
from tests.training import arguments, tiny_model

T = marked_tokenizer()
PLANTED = 613
ROWS = random_rows(1000, 3, 20)
Causal, Masking, Seq2Seq = kit.DataCollatorForCausalLM, kit.DataCollatorForLanguageModeling, kit.DataCollatorForSeq2Seq
Padding, Tagging = kit.DataCollatorWithPadding, kit.DataCollatorForTokenClassification


def with_column(name, make, rows=ROWS):
    return [row | {name: make(row["input_ids"])} for row in rows]


CHAT = with_column("completion_mask", lambda ids: [0, 0] + [1] * (len(ids) - 2))
TARGETS = with_column("labels", lambda ids: [*ids[:0:-2][1:], 99, SEP])
COPIED = with_column("labels", list)
TAGS = with_column("labels", lambda ids: [-100, *(token % 3 for token in ids[1:-1]), -100])
CLASSES = with_column("label", lambda ids: ids[1] % 2)
PACKED = [pack_by_hand(ROWS[start : start + 3]) for start in range(1000)]
POSITIONS = {"attention": "positions"}


def plain(rows):
    return Seq2Seq(T)(rows)


HEALTHY = {
    "masked": (ROWS, Masking(T)),
    "masked by a function": (ROWS, lambda rows: Masking(T)(rows)),
    "bare rows": ([row["input_ids"] for row in ROWS], Masking(T, mlm=False, return_tensors="np")),
    "causal": (ROWS, Causal(T, return_tensors="jax")),
    "left padding": (CHAT, Causal(marked_tokenizer(padding_side="left"))),
    "stored with padding": (pandas.DataFrame(dict(T.pad(ROWS))), Causal(T, max_length=22)),
    "a prompt cut off": (CHAT, Causal(marked_tokenizer(truncation_side="left"), max_length=21)),
    "chat": (CHAT, Causal(T)),
    "causal by a function": (COPIED, plain),
    "seq2seq": (TARGETS, Seq2Seq(T, return_tensors="tf")),
    "seq2seq by a function": (TARGETS, plain),
    "spans": (ROWS, kit.DataCollatorForSpanCorruption(T)),
    "tags": (TAGS, Tagging(T)),
    "tags by a function": (TAGS, lambda rows: Padding(T)(rows)),
    "classes": (CLASSES, Padding(T)),
    "several classes": (with_column("labels", lambda ids: [0.0, 1.0, ids[1] % 2]), Padding(T)),
    "choices": (
        [{"input_ids": [row["input_ids"]] * 2, "label": row["input_ids"][1] % 2} for row in ROWS],
        kit.DataCollatorForMultipleChoice(T),
    ),
    "pairs": (
        [{"chosen_ids": row["input_ids"], "rejected_ids": [CLS, 5, SEP]} for row in ROWS],
        kit.DataCollatorForPreference(T),
    ),
    "texts": ([{"query": [row["input_ids"]] * 2} for row in ROWS], kit.DataCollatorForSequences(T, ["query"])),
    "diffusion": (CHAT, kit.DataCollatorForMaskedDiffusion(T)),
    "fill in the middle": (ROWS, kit.DataCollatorForFillInTheMiddle(marked_tokenizer(bos_token="[CLS]"))),
    "flat": (CHAT, Causal(T, padding_free=True, pad_to_multiple_of=16, **POSITIONS)),
    "flattened": (ROWS, kit.DataCollatorWithFlattening()),
    "packed": (kit.PackedDataset(CHAT, 64), Causal(T, **POSITIONS)),
    "packed and split": (kit.PackedDataset(ROWS, 16, overflow="split"), Causal(T, attention="mask")),
    "packed and masked": (PACKED, Masking(T, **POSITIONS)),
    "packed spans": (PACKED, kit.DataCollatorForSpanCorruption(T, attention="segments")),
    "streamed": (datasets.Dataset.from_list(CHAT).to_iterable_dataset(), Causal(T)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_data_gives_no_finding(name):
    report = audit(*HEALTHY[name], tokenizer=T)
    assert report.ok and report.rows == {} and report.tokens > 5000, report


def ids(*tokens, **columns):
    return {"input_ids": [CLS, *tokens, SEP]} | columns


FAULTS = [
    ("no_targets", CHAT, Causal(T), ids(5, completion_mask=[0, 0, 0])),
    ("no_targets", CHAT, Causal(T, padding_free=True, **POSITIONS), ids(5, completion_mask=[1, 0, 0])),
    ("no_targets", CHAT, kit.DataCollatorForMaskedDiffusion(T), ids(5, completion_mask=[0, 0, 0])),
    ("no_targets", ROWS, Masking(T), ids()),
    ("no_targets", TARGETS, Seq2Seq(T), ids(5, labels=[])),
    ("no_targets", TAGS, Tagging(T), ids(5, labels=[-100] * 3)),
    ("no_targets", CLASSES, Padding(T), ids(5, label=-100)),
    ("truncated_targets", ROWS, Causal(T, max_length=22), ids(*[5] * 21)),
    ("truncated_targets", CHAT, Causal(T, max_length=22), ids(*[5] * 21, completion_mask=[0] * 20 + [1] * 3)),
    ("truncated_targets", ROWS, Causal(marked_tokenizer(truncation_side="left"), max_length=22), ids(*[5] * 30)),
    ("truncated_targets", PACKED, Causal(T, max_length=22, **POSITIONS), pack_by_hand([ids(5), ids(*[5] * 30)])),
    (
        "truncated_targets",
        TARGETS,
        lambda rows: plain([row | {"labels": row["labels"][:14]} for row in rows]),
        ids(labels=[9] * 15),
    ),
    ("eos_not_learned", ROWS, Causal(T), {"input_ids": [CLS, 5, 6]}),
    ("eos_not_learned", CHAT, Causal(T), ids(5, completion_mask=[0, 1, 0])),
    ("eos_not_learned", PACKED, Causal(T, **POSITIONS), pack_by_hand([{"input_ids": [5, 6]}, ids(5)])),
    (
        "eos_not_learned",
        PACKED,
        Causal(T, padding_free=True, **POSITIONS),
        pack_by_hand([ids(5), {"input_ids": [5, 6]}]),
    ),
    ("eos_not_learned", TARGETS, Seq2Seq(T), ids(5, labels=[7, 8])),
    ("doubled_start", ROWS, Masking(T), ids(CLS, *[5] * 9)),
    ("doubled_start", ROWS, Causal(marked_tokenizer(padding_side="left")), ids(CLS, 5)),
    ("doubled_start", TARGETS, Seq2Seq(T), ids(5, labels=[CLS, CLS, 7, SEP])),
    ("scored_padding", COPIED, plain, {"input_ids": [CLS, 5, SEP, 0], "labels": [CLS, 5, SEP, 0]}),
    ("scored_padding", TARGETS, Seq2Seq(T), ids(5, labels=[7, SEP, 0, 0])),
    (
        "scored_padding",
        with_column("attention_mask", lambda ids: [1] * len(ids), TAGS),
        Tagging(T),
        ids(5, labels=[0] * 3, attention_mask=[1, 1, 0]),
    ),
    ("bad_id", ROWS, Causal(T), ids(len(T))),
    ("bad_id", CLASSES, Padding(T), ids(-1, label=0)),
    ("bad_id", TARGETS, Seq2Seq(T), ids(5, labels=[9999, SEP])),
    ("misaligned_labels", TAGS, Tagging(T), ids(5, 70, labels=[-100, 1])),
    ("misaligned_labels", COPIED, Causal(T), ids(5, 6, labels=[5, 6, SEP, -100])),
    ("misaligned_labels", COPIED, plain, ids(5, 6, labels=[5, 6, SEP])),
    ("refused", ROWS, Causal(T), ids(None)),
    ("refused", ROWS, Causal(T), None),
    ("refused", CLASSES, Padding(T), ids(5)),
]


@pytest.mark.parametrize(("kind", "rows", "collator", "fault"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_one_planted_row_among_a_thousand(kind, rows, collator, fault):
    report = audit([*rows[:PLANTED], fault, *rows[PLANTED + 1 :]], collator, tokenizer=T)
    assert report.rows == {kind: [PLANTED]} and not report.ok
    assert f"{kind}: 1 row." in str(report) and f"Row {PLANTED}: " in str(report) and "Fix: " in str(report)


def test_an_eos_that_is_the_pad_token_and_a_chat_templates_end_of_turn():
    tokenizer = tiny_tokenizer(transformers, eos_token="[SEP]", pad_token="[SEP]", extra_special_tokens=["<|im_end|>"])
    hidden = [row | {"labels": [*row["input_ids"][:-1], -100]} for row in ROWS]
    assert audit(hidden, Masking(tokenizer, mlm=False)).rows == {"eos_not_learned": list(range(1000))}
    assert audit(ROWS, Masking(tokenizer, mlm=False)).ok
    turns = [{"input_ids": [5, 6, 100]}] * 3
    assert not audit(turns, Causal(tokenizer)).ok
    thin = tiny_tokenizer(kit, eos_token="[SEP]", extra_special_tokens=["<|im_end|>"])
    tokenizer.chat_template = thin.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    assert audit(turns, Causal(tokenizer)).ok and audit(turns, Causal(thin)).ok


def test_what_only_a_model_can_tell():
    added, long = ids(len(T) - 1), ids(*[5] * 1023)
    assert audit([*ROWS[:9], added, long], Causal(T), model=tiny_model("causal")).rows == {"bad_id": [9, 10]}
    seq2seq = tiny_model("seq2seq")
    seq2seq.config.decoder_start_token_id = 7
    rows = [ids(5, labels=[8, SEP]), ids(5, labels=[7, 8, SEP])]
    for options in ({"collator": Seq2Seq(T, seq2seq)}, {"collator": Padding(T), "model": seq2seq}):
        assert audit(rows, **options).rows == {"doubled_start": [1]}


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize(
    ("column", "usual", "fault"),
    [("completion_mask", lambda ids: [1] * len(ids), [0, 1, 1, 1]), ("seq_lengths", lambda ids: [len(ids)], [2, 2])],
)
def test_a_column_that_trainer_drops(tmp_path, form, column, usual, fault):
    rows = with_column("text", str, with_column(column, usual))
    rows[PLANTED] = {"input_ids": [5, SEP, 6, SEP], "text": "", column: fault}
    for removes, expected in ((True, {"dropped_column": [PLANTED]}), (False, {})):
        model = tiny_model("causal")
        settings = arguments(tmp_path, remove_unused_columns=removes)
        wrapped = functools.partial(Causal(T, model=model))  # The collator itself would get its columns.
        trainer = transformers.Trainer(model, settings, wrapped, form(rows), processing_class=T)
        before = dict(vars(trainer))
        report = audit(trainer)
        assert report.rows == expected and vars(trainer).keys() == before.keys()
        assert all(value is before[name] for name, value in vars(trainer).items())


@pytest.mark.parametrize("by", ["seq_lengths", "position_ids"])
def test_a_leak(by):
    model = tiny_model("causal").train()
    rows = [pack_by_hand([row], by) for row in ROWS]
    rows[PLANTED] = pack_by_hand(ROWS[:2], by)
    assert audit(rows, Causal(T, attention="segments"), model=model).rows == {"leak": [PLANTED]}
    assert audit(rows, Causal(T, model=model), model=model).ok and model.training
    assert audit(ROWS[:20], kit.DataCollatorWithFlattening(), tokenizer=T, model=model).rows == {
        "leak": list(range(20))
    }


def test_an_encoder_and_decoder_leak_whenever_rows_are_packed():
    collator, model = kit.DataCollatorForSpanCorruption(T, attention="segments"), tiny_model("seq2seq", len(T))
    assert audit(PACKED[:9], collator, model=model).rows == {"leak": list(range(9))}
    assert audit(ROWS[:9], collator, model=model).ok


def test_the_answers_of_pairs_count_as_targets():
    rows = [{"prompt_ids": [5, 6, 7], "chosen_ids": [8], "rejected_ids": [9]}]
    assert audit(rows, kit.DataCollatorForPreference(T)).target_share == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("packing", [False, True])
def test_trls_trainer_with_a_real_tokenizer(tmp_path, pretrained, packing):
    import trl

    rows = [{"prompt": "Why is the sky blue?" * (1 + 9 * (n == 3)), "completion": f" It is {n}." * 3} for n in range(9)]
    settings = arguments(tmp_path, trl.SFTConfig, bf16=False, max_length=64 + 64 * packing, packing=packing)
    tokenizer = copy.deepcopy(pretrained(GPT2))
    model = tiny_model("causal", len(tokenizer))
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    assert audit(trainer).rows == ({} if packing else {"truncated_targets": [3]})


def test_the_figures():
    rows = [{"input_ids": [5] * (length - 1) + [SEP]} for length in [2, 10, 4, 6, 8, 10]]
    report = audit(rows, Causal(T), batch_size=2)
    assert (report.row_count, report.tokens, report.percentiles) == (6, 40, {0: 2, 50: 6, 90: 10, 99: 10, 100: 10})
    assert (report.target_share, report.padding_share, report.packing_saving) == pytest.approx(
        (34 / 40, 12 / 52, 12 / 52)
    )
    assert audit(rows, Causal(T), batch_size=1).padding_share == 0
    assert audit(iter(rows * 10**3), Causal(T), limit=3).tokens == audit(rows, Causal(T), limit=3).tokens == 16


@pytest.mark.parametrize(
    "reach", [lambda collator: collator, lambda collator: lambda rows: collator(rows), functools.partial]
)
@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"seed": 0, "rng": "example"}])
@pytest.mark.parametrize("kind", [Masking, kit.DataCollatorForMaskedDiffusion, kit.DataCollatorForSpanCorruption])
def test_it_changes_nothing(kind, options, reach):
    def batches(audited):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        collator = kind(T, **options)
        first = lists(collator(ROWS[:4]))
        if audited:
            stored = pickle.dumps(collator)
            audit(ROWS[4:200] * 3, reach(collator), tokenizer=T)
            assert pickle.dumps(collator) == stored
        return first, lists(collator(ROWS[4:40])), random.random(), np.random.rand(), torch.rand(1).item()

    with warnings.catch_warnings(action="error"):
        assert batches(audited=True) == batches(audited=False)


def test_warnings_are_kept_for_training():
    collator, rows = Causal(T), [ids(5, assistant_masks=[0, 0, 0]), ids(5, assistant_masks=[0, 1, 1])]
    with warnings.catch_warnings(action="error"):
        audit(rows, lambda rows: collator(rows), tokenizer=T)
    with pytest.warns(UserWarning, match="no target"):
        collator(rows)


def test_upstreams_own_collator_keeps_its_stream():
    code = """
        import collatekit, transformers
        from tests.support import random_rows, tiny_tokenizer
        rows = random_rows(50)
        kind, tokenizer = transformers.DataCollatorForLanguageModeling, tiny_tokenizer(transformers)
        audited, calm = kind(tokenizer, seed=1), kind(tokenizer, seed=1)
        audited(rows), calm(rows)
        report = collatekit.audit([*rows, {"input_ids": [2, 2, 5]}], audited)
        print(report.rows, audited(rows).labels.equal(calm(rows).labels))
    """
    assert run_python(code=code, env={"COLLATEKIT_OVERLAY": "0"}).stdout == "{'doubled_start': [50]} True\n"


def test_users_text_stays_text(pretrained):
    class Page(html.parser.HTMLParser):
        tags, text = (), ""

        def handle_starttag(self, tag, attributes):
            self.tags += (tag,)

        def handle_data(self, data):
            self.text += data

    tokenizer, page = pretrained(GPT2), Page()
    report = audit([tokenizer("A<img src=x>$a$\x1b[2J"), {"input_ids": ["<script>"]}], Causal(tokenizer))
    page.feed(report._repr_html_())
    assert {"svg", "rect"} <= set(page.tags) and not {"img", "script"} & set(page.tags)
    for text in (page.text, str(report)):
        assert r"<img src=x>$a$\x1b[2J" in text and "<script>" in text


def test_progress_and_mistakes(monkeypatch, capsys):
    monkeypatch.setattr("collatekit.rows.progress._SECONDS_BEFORE_SHOWING", 0)
    audit(ROWS, Causal(T))
    assert "Auditing" in capsys.readouterr().err
    for call, message in [
        ((ROWS,), "audit.trainer"),
        ((ROWS, plain), "tokenizer=tokenizer"),
        (([], Causal(T)), "no rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            audit(*call)


@pytest.mark.parametrize(
    ("collator", "row", "message"),
    [
        (Causal(T), ids(5, assistant_masks=[0, 0, 0]), "assistant_masks.*generation"),
        (Causal(T), ids(5, labels=[-100] * 3), "labels"),
        (Causal(T, max_length=4), ids(5, 6, 7, completion_mask=[0, 0, 0, 0, 1]), "max_length"),
        (kit.DataCollatorForMaskedDiffusion(T), ids(5, completion_mask=[0, 0, 0]), "completion_mask"),
        (
            kit.DataCollatorForPreference(T, max_length=4),
            {"prompt_ids": [5] * 4, "chosen_ids": [6], "rejected_ids": [7]},
            "max_length",
        ),
    ],
)
def test_collators_warn_once_of_a_row_without_targets(collator, row, message):
    fine = {name: [1, 1, 1] for name in row}
    with warnings.catch_warnings(record=True, action="always") as caught:
        collator([fine, fine])
        assert not caught
        collator([fine, row]), collator([row, fine])
    [warning] = caught
    assert re.search(f"Row 1 has no target.*{message}.*collatekit.audit", str(warning.message))


def test_rows_that_only_their_collator_understands():
    assert audit(["w5 w6", "w7"], lambda texts: T(texts, padding=True, return_tensors="np"), tokenizer=T).tokens == 7
    with pytest.raises(ValueError, match=r"splits \['train'\]"):
        audit(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), Causal(T))

import io
import sys
import types

import pytest

import collatekit
from tests.support import GPT2, MASK, rows_of, tensor

MASKED = {
    "input_ids": [[2, 5, MASK, 9, 8, 3], [2, 5, 70, 3, 0, 0]],
    "attention_mask": [[1] * 6, [1, 1, 1, 1, 0, 0]],
    "labels": [[-100, -100, 6, 7, 8, -100], [-100] * 6],
}


def shown(batch, tokenizer, stream=None):
    stream = stream or io.StringIO()
    collatekit.show(batch, tokenizer, file=stream)
    return stream.getvalue().splitlines()


def test_plain_marks_in_a_pipe(tokenizer, framework, capsys):
    collatekit.show({name: tensor(value, framework) for name, value in MASKED.items()}, tokenizer)
    assert capsys.readouterr().out.splitlines() == [
        "0: [CLS] w5 ⟦masked: [MASK] -> w6⟧ ⟦replaced: w9 -> w7⟧ ⟦scored: w8⟧ [SEP]",
        "1: [CLS] w5p70 [SEP] ⟦padding: [PAD] x2⟧",
        "2 rows, 10 tokens, 3 targets (30.0% of the tokens), 2 padding (16.7% of the batch)",
    ]


@pytest.mark.parametrize("stream", [{"isatty": lambda self: True}, {"is_a_notebook": True}])
def test_colour_in_a_terminal_or_notebook(tokenizer, monkeypatch, stream):
    kind = type("Stream", (io.StringIO,), stream)
    if "is_a_notebook" in stream:
        monkeypatch.setitem(sys.modules, "ipykernel.iostream", types.SimpleNamespace(OutStream=kind))
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[1;33m[MASK] -> w6\x1b[0m" in shown(MASKED, tokenizer, kind())[0]
    monkeypatch.setenv("NO_COLOR", "1")
    assert shown(MASKED, tokenizer, kind()) == shown(MASKED, tokenizer)


def test_control_characters_and_our_own_marks_are_shown_not_obeyed(pretrained):
    tokenizer = pretrained(GPT2)
    batch = collatekit.DataCollatorForCausalLM(tokenizer)([tokenizer("a\x1b[2J\r\n\u202eb⟧ é")])
    assert shown(batch, tokenizer)[0] == r"0: ⟦scored: a\x1b[2J\r\n\u202eb\u27e7 é⟧"


def test_packed_rows_are_taken_apart(tokenizer):
    batch = collatekit.DataCollatorWithFlattening()(rows_of(input_ids=[[5, 6], [7]]))
    assert shown(batch, tokenizer)[:2] == ["0: w5 ⟦scored: w6⟧", "1: w7"]


@pytest.mark.parametrize(
    ("collator", "labels", "line"),
    [
        (collatekit.DataCollatorForSeq2Seq, [7], "⟦scored: w7⟧"),
        (collatekit.DataCollatorForSeq2Seq, [7, 8], "⟦scored: w7 w8⟧"),
        (collatekit.DataCollatorWithPadding, 1, "1"),
    ],
)
def test_labels_of_their_own_get_a_line(tokenizer, collator, labels, line):
    batch = collator(tokenizer)([{"input_ids": [5, 6], "labels": labels}])
    assert shown(batch, tokenizer)[:2] == ["0: w5 w6", f"   labels: {line}"]


def test_a_stream_that_cannot_encode_the_marks(tokenizer):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    collatekit.show(MASKED, tokenizer, file=stream)
    assert rb"\u27e6scored: w8\u27e7" in stream.buffer.getvalue()


def test_a_list_of_rows_with_their_loss_masks_and_boundaries(tokenizer):
    rows = [{"input_ids": [5, 6], "completion_mask": [0, 1]}, {"input_ids": [7, 8, 9], "seq_lengths": [1, 2]}]
    assert shown(rows, tokenizer)[:3] == ["0: w5 ⟦scored: w6⟧", "1.0: w7", "1.1: w8 w9"]


@pytest.mark.parametrize("attention", ["positions", "mask", "segments"])
def test_the_examples_of_packed_rows_and_their_filler(tokenizer, attention):
    packed = rows_of(input_ids=[[5, 6, 7, 8], [9, 10]], seq_lengths=[[2, 2], [2]])
    assert shown(collatekit.DataCollatorForCausalLM(tokenizer, attention=attention)(packed), tokenizer) == [
        "0.0: w5 ⟦scored: w6⟧",
        "0.1: w7 ⟦scored: w8⟧",
        "1: w9 ⟦scored: w10⟧ ⟦padding: [PAD] x2⟧",
        "2 rows, 3 examples, 6 tokens, 3 targets (50.0% of the tokens), 2 padding (25.0% of the batch)",
    ]


@pytest.mark.parametrize(("names", "line"), [(None, "⟦0: w5 w6⟧ ⟦1: w7⟧"), (["O", "B\n"], r"⟦O: w5 w6⟧ ⟦B\n: w7⟧")])
def test_labels_of_tokens_are_classes(tokenizer, capsys, names, line):
    rows = [{"input_ids": [2, 5, 6, 7], "labels": [-100, 0, 0, 1]}]
    collatekit.show(collatekit.DataCollatorForTokenClassification(tokenizer)(rows), tokenizer, label_names=names)
    assert capsys.readouterr().out.splitlines()[0] == f"0: [CLS] {line}"


def test_long_output_is_shortened_unless_all_is_asked_for(tokenizer, capsys):
    batch = collatekit.DataCollatorForCausalLM(tokenizer)([[5] * 1000] * 16)
    short = shown(batch, tokenizer)
    assert "⟦... 936 tokens, 936 targets ...⟧" in short[0] and "8 more. Pass full=True" in short[8]
    collatekit.show(batch, tokenizer, full=True)
    full = capsys.readouterr().out
    assert len("".join(short)) < 3000 and full.count("w5") == 16_000 and full.splitlines()[-1] == short[-1]


@pytest.mark.parametrize(
    ("columns", "text"),
    [
        ({"label": "a\x1b[2J⟧"}, r"labels: a\x1b[2J\u27e7"),
        ({"labels": ["a\x1b[2J"]}, r"labels: ['a\x1b[2J']"),
        ({"labels": ["O", "B\x1b[2J"]}, r"⟦O: w5⟧ ⟦B\x1b[2J: w6⟧"),
        ({"labels": ["O", "B"], "completion_mask": [0, 1]}, "⟦O: w5⟧ ⟦B: w6⟧"),
        ({"labels": ["O", None]}, "⟦O: w5⟧ ⟦None: w6⟧"),
        ({"labels": [float("nan"), 0.25]}, "⟦nan: w5⟧ ⟦0.25: w6⟧"),
        ({"labels": [float("inf"), -100.0]}, "⟦inf: w5⟧ w6"),
        ({"label": float("nan")}, "labels: nan"),
    ],
)
@pytest.mark.parametrize("names", [None, ["no", "yes"]])
def test_labels_that_are_text_or_not_finite(tokenizer, capsys, columns, text, names):
    row = {"input_ids": [5, 6]} | columns
    for given in ([row], {name: [value] for name, value in row.items()}):
        collatekit.show(given, tokenizer, label_names=names)
        printed = capsys.readouterr().out
        assert text in printed and "\x1b" not in printed


def test_a_filler_of_several_segments_is_padding(tokenizer):
    batch = {"input_ids": [[5, 6, 0, 0, 0, 0]], "position_ids": [[0, 1, 0, 1, 0, 1]]}
    assert shown(batch, tokenizer)[0] == "0: w5 w6 ⟦padding: [PAD] x4⟧"

"""A file gives the rows of its records as they were written, or an error that names the line."""

import importlib.util
import json

import datasets
import pytest

from collatekit import tokenize_chats
from tests.chat.support import PLAIN, REASONED, TOOLS, WITH_CALL, scored_texts, tokenizer_for

RECORDS = [{"messages": PLAIN}, {"messages": WITH_CALL, "tools": TOOLS}, {"messages": REASONED}]
LINES = list(map(json.dumps, RECORDS))
TABLE = 'instruction,output,id\nZip?,02134,007\n"Say, twice.","NA\nNA",008\n'


@pytest.fixture(params=["with datasets", "without"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    if request.param == "without":
        find = importlib.util.find_spec
        monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "datasets" and find(name, *rest))

    def read(name, text, **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        rows = tokenize_chats(tmp_path / name, tokenizer_for("qwen3"), **options)
        assert type(rows) is (list if request.param == "without" else datasets.Dataset)
        return list(rows)

    return read


def test_json_as_people_save_it(read):
    expected = tokenize_chats(RECORDS, tokenizer_for("qwen3"), record_column="record")
    windows = "\ufeff" + "\r\n\r\n".join(LINES)
    for name, text in [("a.jsonl", windows), ("a.json", windows), ("a.JSON", json.dumps(RECORDS, indent=1))]:
        assert read(name, text, record_column="record") == expected


def test_a_list_that_is_longer_than_one_read(read):
    records = [{"prompt": "Say", "completion": f" {at}", "note": "x" * 700_000} for at in range(4)]
    assert read("a.json", json.dumps(records)) == tokenize_chats(records, tokenizer_for("qwen3"))


def test_values_stay_as_they_were_written(read):
    arguments = '{"b": 0.3, "a": 1.5e-12, "day": "2024-01-02", "none": null, "n": 3}'
    calls = f'{{"role": "assistant", "tool_calls": [{{"name": "f", "arguments": {arguments}}}]}}'
    lines = [f'{{"instruction": "Say.", "output": {value}}}' for value in ("0.30", '"[\\"red\\", \\"blue\\"]"')]
    lines.append(f'{{"messages": [{json.dumps(PLAIN[0])}, {calls}]}}')
    texts = scored_texts(read("a.jsonl", "\n".join(lines)), tokenizer_for("qwen3"))
    assert all(part in text for part, text in zip(("\n0.30<", '["red", "blue"]', arguments), texts, strict=True))


def test_csv_as_spreadsheets_save_it(read):
    records = [
        {"instruction": "Zip?", "output": "02134", "id": "007"},
        {"instruction": "Say, twice.", "output": "NA\nNA", "id": "008"},
    ]
    expected = tokenize_chats(records, tokenizer_for("qwen3"), keep_columns="id")
    semicolons = 'My data;;\n\ninstruction;output;id\n;;\nZip?;02134;007\nSay, twice.;"NA\nNA";008\n\n'
    typed = 'instruction, "output", id\nZip?, 02134, 007\n"Say, twice.", "NA\nNA", 008'
    for text in (TABLE, typed, "\ufeff" + TABLE.replace("\n", "\r\n"), semicolons, semicolons.replace(";", "\t")):
        assert read("a.csv", text, keep_columns="id") == expected


@pytest.mark.parametrize(
    ("name", "text", "error"),
    [
        ("a.jsonl", f'{LINES[0]}\n\n{{"messages": [', "Record 1 in line 3: The line is not valid JSON"),
        ("a.jsonl", f'\n{LINES[0]}\n{{"messages": [1]}}', r"Record 1 in line 3, messages\[0\]"),
        ("a.jsonl", LINES[0].encode("utf-16"), "line 1: The text is not UTF-8"),
        ("a.json", f'[\n{LINES[0]},\n\n{{"messages": []}}]', "Record 1 in line 4: The conversation is empty"),
        ("a.json", f'[\n{LINES[0]},\n{{\n"a": }}]', "line 4: This is not valid JSON"),
        ("a.json", f"[\n{LINES[0]},", "line 2: .* ends before its list does"),
        ("a.csv", TABLE + "Yes, or no?,No,009", "Record 2 in line 5: The row has 4 cells"),
        ("a.csv", TABLE + '"Open,No,009', "line 5: This is not valid CSV"),
        ("a.csv", (TABLE + "Café?,No,009").encode("cp1252"), "line 5: The text is not UTF-8"),
        ("a.csv", "output,instruction,output\na,b,c", "line 1: The column 'output' is there twice"),
        ("a.jsonl", "\n", "holds no records"),
        ("a.csv", "q,a\nWhy?,So.", "line 1: The file starts with 'q,a', but it needs a header"),
    ],
    ids=range(12),
)
def test_an_error_names_the_line(read, name, text, error):
    with pytest.raises(ValueError, match=error):
        read(name, text)


def test_a_broken_line_can_be_skipped(read):
    with pytest.warns(UserWarning, match="(?s)skipped 1 of 2 records.*in line 1"):
        assert read("a.jsonl", "{\n" + LINES[0], on_error="skip") == read("a.jsonl", LINES[0])

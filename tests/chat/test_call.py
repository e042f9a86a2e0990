"""The arguments of `tokenize_chats`, and the containers that it takes."""

import json
import types

import datasets
import pytest

import collatekit
from collatekit import tokenize_chats
from tests.chat.support import PLAIN, TOOLS, WITH_CALL, assistant, scored_texts, source, tokenizer_for, user
from tests.support import GPT2, run_python

GOOD = {"messages": PLAIN}
EMPTY = {"messages": [user("?"), assistant("")]}
ROBOT = {"messages": [{"role": "robot", "content": "Beep."}]}


def answers(record, **options):
    tokenizer = tokenizer_for("smollm2")
    texts = scored_texts(tokenize_chats([record], tokenizer, **options), tokenizer)
    return [text.removesuffix("<|im_end|>") for text in texts]


def weighted(index):
    return {"messages": [one | {"weight": int(at != index)} for at, one in enumerate(PLAIN)]}


def test_which_turns_are_scored():
    assert answers(GOOD) == ["Teal is one.", "A quince.", "The wren."]
    assert answers(GOOD, turns="last") == ["The wren."]
    assert answers(weighted(3)) == ["Teal is one.", "The wren."]
    assert answers(weighted(5), turns="last") == ["A quince."]
    assert answers({"messages": [assistant("Welcome."), *PLAIN[:2]]}) == ["Teal is one."]


def test_a_records_own_keywords_and_tools_win_over_those_of_the_call():
    tokenizer = tokenizer_for("qwen3")
    own = GOOD | {"chat_template_kwargs": {"enable_thinking": True, "for_another_template": 1}}
    unset = GOOD | {"chat_template_kwargs": {"enable_thinking": None}}
    texts = scored_texts(tokenize_chats([own, unset], tokenizer, enable_thinking=False, turns="last"), tokenizer)
    assert texts == ["<think>\n\n</think>\n\nThe wren.<|im_end|>", "The wren.<|im_end|>"]

    def forecast(city: str):
        """Gives the forecast.

        Args:
            city: The city.
        """

    rows = tokenize_chats([{"messages": WITH_CALL, "tools": TOOLS}, GOOD], tokenizer, tools=[forecast], turns="last")
    assert ["forecast" in tokenizer.decode(row["input_ids"]) for row in rows] == [False, True]


def test_skipping_warns_once_with_the_counts_and_the_first_records():
    with pytest.warns(UserWarning) as caught:
        rows = tokenize_chats([GOOD, *[EMPTY] * 7, ROBOT, GOOD], tokenizer_for("smollm2"), on_error="skip")
    (text,) = (str(warning.message) for warning in caught)
    assert len(rows) == 2 and "skipped 8 of 10 records" in text and caught[0].filename == __file__
    assert "empty answer: 7 (records 1, 2, 3, 4, 5, ...)" in text and "unknown role: 1 (record 8)" in text


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"enable_thinkng": False}, "never reads the keyword 'enable_thinkng'. Did you mean 'enable_thinking'"),
        ({"role": ""}, "never reads the keyword 'role'"),
        ({"add_generation_prompt": True}, "never reads"),
        ({"max_length": 8}, "give max_length to the collator"),
        ({"turns": "first"}, "Pass 'all' or 'last'"),
        ({"on_error": "ignore"}, "Pass 'raise' or 'skip'"),
        ({"date": "3 May"}, "is not a date"),
        ({"stop_tokens": ["<|im_edn|>"]}, "not one token"),
        ({"stop_tokens": []}, "is empty"),
        ({"keep_columns": ["id"]}, r"the data's columns are \['messages', 'labels'\]"),
        ({"keep_columns": ["labels"]}, "writes itself"),
        ({"record_column": "labels"}, "record_column has 'labels', which tokenize_chats writes itself"),
        ({"record_column": True}, "name of a new column"),
        ({"record_column": "messages", "keep_columns": "messages"}, "name of a new column"),
        ({"num_proc": 2}, "only for a datasets.Dataset"),
        ({"chat_template": "my.jinja"}, "Pass the text of the template"),
    ],
)
def test_a_bad_argument_is_never_skipped(options, error):
    with pytest.raises(ValueError, match=error):
        tokenize_chats([GOOD | {"labels": 1}], tokenizer_for("qwen3"), **{"on_error": "skip"} | options)


def test_a_tokenizer_without_a_template(pretrained, tokenizer):
    with pytest.raises(ValueError, match=r"has no chat template. .* tokenizer\.chat_template"):
        tokenize_chats([GOOD], pretrained(GPT2), on_error="skip")
    with pytest.raises(ValueError, match=r"transformers\.AutoTokenizer\.from_pretrained"):
        tokenize_chats([GOOD], tokenizer)
    processor = types.SimpleNamespace(tokenizer=pretrained(GPT2), chat_template=source("mistral_v3"))
    with pytest.raises(ValueError, match=r"pass processor\.tokenizer and chat_template=processor\.chat_template"):
        tokenize_chats([GOOD], processor)
    rows = tokenize_chats([GOOD], processor.tokenizer, chat_template=processor.chat_template)
    assert scored_texts(rows, processor.tokenizer)[0] == "Teal is one.<|endoftext|>"


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (GOOD, "looks like one record"),
        ({"prompt": "a", "completion": "b"}, "looks like one record"),
        ("chats.parquet", "Load any other data first"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list([GOOD])), "Pass one of them"),
        (datasets.Dataset.from_list([GOOD]).to_iterable_dataset(), "one batch at a time"),
    ],
)
def test_data_of_the_wrong_kind(data, error):
    with pytest.raises(ValueError, match=error):
        tokenize_chats(data, tokenizer_for("qwen3"))


def test_no_records():
    tokenizer = tokenizer_for("qwen3")
    assert tokenize_chats([], tokenizer) == []
    assert tokenize_chats({"messages": []}, tokenizer) == {"input_ids": [], "labels": []}
    empty = datasets.Dataset.from_list([GOOD]).select([])
    assert tokenize_chats(empty, tokenizer).to_dict() == {"input_ids": [], "labels": []}


RECORDS = [{"messages": PLAIN[: 2 + 2 * (number % 3)], "id": number} for number in range(6)]


def test_each_container_gives_the_same_rows_with_their_kept_columns():
    tokenizer, dataset = tokenizer_for("qwen3"), datasets.Dataset.from_list(RECORDS)
    expected = tokenize_chats(RECORDS, tokenizer, keep_columns="id")
    assert [row["id"] for row in expected] == [0, 1, 1, 2, 2, 2, 3, 4, 4, 5, 5, 5]

    def tokenize(data):
        return tokenize_chats(data, tokenizer, keep_columns=["id"])

    for given in (dataset, dataset.with_format("numpy"), dataset.select([5, 4, 3, 2, 1, 0]).select([5, 4, 3, 2, 1, 0])):
        assert tokenize(given).to_list() == expected
    for given in (dataset, dataset.to_iterable_dataset()):
        assert list(given.map(tokenize, batched=True, batch_size=4, remove_columns=["messages"])) == expected
    assert len(collatekit.PackedDataset(tokenize(dataset), 512)) < len(expected)


@pytest.mark.filterwarnings("ignore:tokenize_chats skipped")
def test_each_row_has_the_number_of_its_record():
    tokenizer, options = tokenizer_for("qwen3"), {"record_column": "record", "on_error": "skip"}
    records = [*[ROBOT] * 1000, GOOD, EMPTY, {"messages": PLAIN[:4]}]
    dataset, expected = datasets.Dataset.from_list(records), [1000, 1000, 1000, 1002, 1002]
    assert [row["record"] for row in tokenize_chats(records, tokenizer, **options)] == expected
    assert list(tokenize_chats(dataset, tokenizer, **options)["record"]) == expected
    assert list(tokenize_chats(dataset.to_pandas(), tokenizer, **options)["record"]) == expected
    with pytest.raises(ValueError, match="each batch would start at 0"):
        dataset.map(tokenize_chats, fn_kwargs={"tokenizer": tokenizer, **options}, batched=True)


def test_a_dataset_of_pairs():
    records = [{"prompt": PLAIN[:1], "chosen": PLAIN[1:2], "rejected": PLAIN[3:4]}] * 2
    tokenizer = tokenizer_for("qwen3")
    assert tokenize_chats(datasets.Dataset.from_list(records), tokenizer).to_list() == tokenize_chats(
        records, tokenizer
    )


@pytest.mark.parametrize("num_proc", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_dataset_on_disk_warns_alike_from_processes_and_from_its_cache(tmp_path, num_proc):
    """The first thousand records are a whole batch without a row."""
    records = [record | {"id": number} for number, record in enumerate([*[ROBOT] * 1000, GOOD, EMPTY, GOOD])]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    dataset = datasets.Dataset.from_json(str(tmp_path / "chats.jsonl"), cache_dir=str(tmp_path))
    tokenizer, files = tokenizer_for("smollm2"), []
    expected = tokenize_chats(records[1000::2], tokenizer, keep_columns="id")
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"(?s)skipped 1001 of 1003 .*: 1000 \(records 0, .*\(record 1001\)"):
            rows = tokenize_chats(dataset, tokenizer, on_error="skip", keep_columns="id", num_proc=num_proc)
        assert rows.to_list() == expected and ("_of_00002" in rows.cache_files[0]["filename"]) == (num_proc == 2)
        files.append(rows.cache_files)
    assert files[0] == files[1]
    with pytest.raises(ValueError, match="Record 0, "):
        tokenize_chats(dataset, tokenizer, num_proc=num_proc)


@pytest.mark.slow
def test_ray_data(tmp_path):
    code = """
        import ray, collatekit
        from tests.chat.support import PLAIN, REASONED, TOOLS, WITH_CALL, tokenizer_for
        from tests.support import lists
        ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
        records = [{"messages": messages, "tools": TOOLS} for messages in (PLAIN, REASONED, WITH_CALL)]
        options = {"tokenizer": tokenizer_for("qwen3")}
        blocks = ray.data.from_items(records, override_num_blocks=1)
        rows = blocks.map_batches(collatekit.tokenize_chats, fn_kwargs=options, batch_size=None).take_all()
        assert lists(rows) == collatekit.tokenize_chats(records, **options)
        ray.shutdown()
    """
    # These settings and this file keep Ray on loopback, and from asking the clouds' metadata addresses.
    local = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": str(tmp_path)}
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    run_python(code=code, env=local)

import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from collatekit import PreTrainedTokenizerFast
from tests.support import ROLES
from utils.releases import ROOT


def test_special_tokens_can_be_read_set_and_added(tokenizer):
    assert (tokenizer.mask_token_id, tokenizer.eos_token, tokenizer.eos_token_id) == (4, None, None)
    assert tokenizer.add_special_tokens({"eos_token": "<end>", "additional_special_tokens": ["<a>"]}) == 2
    tokenizer.pad_token_id = tokenizer.eos_token_id
    assert (tokenizer.pad_token, len(tokenizer), tokenizer.vocab_size) == ("<end>", 102, 100)
    assert tokenizer.get_special_tokens_mask([2, 5, 101], already_has_special_tokens=True) == [1, 0, 1]


def test_it_loads_from_a_file_and_from_a_folder_that_transformers_reads_too(tokenizer, tmp_path):
    tokenizer.padding_side = "left"
    tokenizer.save_pretrained(tmp_path)
    expected = tokenizer(["w5 w6", "w7"], padding=True)
    for loaded in (
        PreTrainedTokenizerFast.from_pretrained(tmp_path),
        PreTrainedTokenizerFast(tokenizer_file=tmp_path / "tokenizer.json", padding_side="left", **ROLES),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    ):
        assert loaded(["w5 w6", "w7"], padding=True) == expected and loaded.mask_token_id == 4


def test_using_it_does_not_change_its_pickle(tokenizer):
    before = pickle.dumps(tokenizer)
    tokenizer(["w5"], padding=True, truncation=True, max_length=8)
    assert pickle.dumps(tokenizer) == before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda tokenizer: tokenizer(["w5", None]), ValueError, "Row 1 of text is None"),
        (lambda tokenizer: tokenizer(["w5"], ["w6", "w7"]), ValueError, "1 rows, but text_pair has 2"),
        (lambda tokenizer: tokenizer(), ValueError, "nothing to encode"),
        (lambda tokenizer: tokenizer("w5", padding="widest"), ValueError, "'longest', 'max_length'"),
        (lambda tokenizer: type(tokenizer)(tokenizer.backend_tokenizer, pad="x"), TypeError, "Unknown keywords"),
        (lambda tokenizer: tokenizer.from_pretrained("tests"), OSError, "no tokenizer.json"),
        (lambda tokenizer: tokenizer.from_pretrained("/no/such/folder"), OSError, "neither a folder"),
    ],
)
def test_mistakes_are_named(tokenizer, call, error, message):
    with pytest.raises(error, match=message):
        call(tokenizer)


def test_a_damaged_file_is_named(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    for name in ("tokenizer_config.json", "tokenizer.json"):
        (tmp_path / name).write_text('{"cut": ')
        with pytest.raises(ValueError, match=name):
            PreTrainedTokenizerFast.from_pretrained(tmp_path)


def saved_with(tokenizer, folder, **settings):
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


@pytest.mark.parametrize(("stated", "length"), [(77.0, 77), ("77", 77), (1e30, 102), (float("inf"), 102), (None, 102)])
def test_a_length_is_taken_in_any_plain_spelling(tokenizer, tmp_path, stated, length):
    loaded = tokenizer.from_pretrained(saved_with(tokenizer, tmp_path, model_max_length=stated))
    assert len(loaded.encode("w5 " * 100, truncation=True)) == length


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("model_max_length", value) for value in (77.5, "1.000", "many", True, -1, [77], float("nan"))),
        ("padding_side", "Left"),
        ("truncation_side", 1),
        ("model_input_names", "input_ids"),
        ("split_special_tokens", "false"),
        ("clean_up_tokenization_spaces", "no"),
        ("chat_template", [{"name": "default"}]),
        ("pad_token", 0),
        ("pad_token", {"text": "[PAD]"}),
        ("additional_special_tokens", "w5"),
        ("additional_special_tokens", [5]),
        ("model_specific_special_tokens", ["w5"]),
        ("added_tokens_decoder", {"5": "w5"}),
    ],
)
def test_a_bad_setting_is_refused_at_load_by_name(tokenizer, tmp_path, key, value):
    with pytest.raises(ValueError, match=f"^{key}"):
        tokenizer.from_pretrained(saved_with(tokenizer, tmp_path, **{key: value}))


def test_a_keyword_mends_a_bad_setting(tokenizer, tmp_path):
    folder = saved_with(tokenizer, tmp_path, model_max_length=-1)
    assert tokenizer.from_pretrained(folder, model_max_length=8, use_auth_token=None).model_max_length == 8


def test_unknown_settings_are_saved_again_but_not_pointers_into_the_old_folder(tokenizer, tmp_path):
    kept = {"do_lower_case": False, "processor_class": "Some", "nested": {"a": [1]}, "add_bos_token": True}
    folder = saved_with(tokenizer, tmp_path, auto_map={"AutoTokenizer": ["a.B", None]}, vocab_file="a/b", **kept)
    pickle.loads(pickle.dumps(tokenizer.from_pretrained(folder))).save_pretrained(tmp_path / "again")
    config = json.loads((tmp_path / "again/tokenizer_config.json").read_text())
    assert {key: config[key] for key in kept} == kept and not {"auto_map", "vocab_file"} & config.keys()


def test_changes_outlive_the_older_files_of_the_folder(tokenizer, tmp_path):
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "w5"}')
    (tmp_path / "chat_template.jinja").write_text("old")
    tokenizer.add_special_tokens({"extra_special_tokens": {"image_token": "w6"}})
    tokenizer.image_token, tokenizer.chat_template = "w7", "new"
    tokenizer.save_pretrained(tmp_path)
    loaded = tokenizer.from_pretrained(tmp_path)
    assert (loaded.pad_token, loaded.image_token_id, loaded.chat_template) == ("[PAD]", 7, "new")


def test_a_template_is_not_saved_outside_the_folder(tokenizer, tmp_path):
    tokenizer.chat_template = {"../../beside": "text"}
    with pytest.raises(ValueError, match="chat_template name"):
        tokenizer.save_pretrained(tmp_path / "folder")


def test_splitting_special_tokens_survives_a_pickle(tokenizer):
    tokenizer.split_special_tokens = True
    assert pickle.loads(pickle.dumps(tokenizer)).encode("[MASK]w5") == [2, 1, 3]


def test_a_released_pickle_still_encodes_and_saves(tmp_path):
    stored = pickle.loads((ROOT / "tests/stored/pickles-0.1.0.pickle").read_bytes())
    found = (getattr(collator, "tokenizer", None) for collator, *_ in stored["collators"])
    old = next(tokenizer for tokenizer in found if isinstance(tokenizer, PreTrainedTokenizerFast))
    old.save_pretrained(tmp_path)
    assert old.encode("[MASK]w5") == old.from_pretrained(tmp_path).encode("[MASK]w5") == [2, 4, 5, 3]


def test_threads_do_not_get_each_others_truncation(tokenizer):
    def length(limit):
        return len(tokenizer(["w5 " * 50] * 8, truncation=True, max_length=limit)["input_ids"][-1])

    limits, interval = list(range(5, 45)) * 20, sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(length, limits)) == limits
    finally:
        sys.setswitchinterval(interval)

import pickle

import pytest
import transformers

from collatekit import PreTrainedTokenizerFast
from tests.support import ROLES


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

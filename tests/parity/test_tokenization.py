import numpy as np
import pytest

from tests.parity import tokenizer_cases as cases
from tests.support import BERT, GPT2, ROBERTA, T5, paragraphs
from utils.releases import CURRENT, LAST_4X

TEXTS = [*paragraphs()[:6], "Don't stop , naïve café 你好 🙂\n\tend.", "a <mask> [MASK] </s> <extra_id_0> b"]
PAIRS = TEXTS[::-1]
EVERYTHING = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "return_length": True}
CALLS = [
    ((TEXTS[0],), EVERYTHING),
    ((TEXTS,), EVERYTHING),
    ((TEXTS, PAIRS), {"padding": True, "return_token_type_ids": True, "return_tensors": "pt"}),
    ((TEXTS[0], TEXTS[1]), {"truncation": "only_second", "max_length": 200, "return_tensors": "np"}),
    ((TEXTS,), {"padding": "max_length", "truncation": True, "max_length": 16, "padding_side": "left"}),
    ((TEXTS,), {"padding": "longest", "pad_to_multiple_of": 8, "add_special_tokens": False}),
    ((TEXTS,), {"max_length": 24, "stride": 4, "return_overflowing_tokens": True}),
    ((TEXTS,), {"text_target": PAIRS, "truncation": True, "return_attention_mask": False}),
    (([["two", "words"], ["one"]],), {"is_split_into_words": True}),
]
every_family = pytest.mark.parametrize("name", [BERT, ROBERTA, GPT2, T5])


def same(remote, function, *args):
    assert function("collatekit", *args) == remote(function, "transformers", *args)


@every_family
def test_pretrained_tokenizers_know_their_special_tokens(upstream, name):
    same(upstream(CURRENT), cases.facts, name)


@every_family
@pytest.mark.parametrize(("args", "options"), CALLS, ids=range(len(CALLS)))
def test_encoding_and_decoding(upstream, name, args, options):
    same(upstream(CURRENT), cases.encoded, name, args, options)


@every_family
@pytest.mark.parametrize("pairs", [None, PAIRS[:2]], ids=["texts", "pairs"])
def test_alignment(upstream, name, pairs):
    same(upstream(CURRENT), cases.alignment, name, TEXTS[-2:], pairs)


@pytest.mark.parametrize("framework", ["pt", "np", "tf"])
@pytest.mark.parametrize("prepend", [False, True])
def test_conversion(upstream, framework, prepend):
    data = {
        "ids": [[1, 2], [3, 4]],
        "tuples": [(1, 2), (3, 4)],
        "pairs": [[(0, 1), (2, -3)], [(4, 5), (6, 7)]],
        "boxes": [[[1, 2, 3, 4]], [[5, 6, 7, 8]]],
        "large": [2**40, 1],
        "mixed": [1, 2.5],
        "mixed rows": [[1, 2], [3, 4.5]],
        "flags": [[True, False]],
        "empty": [[], []],
        "arrays": [np.ones(2, np.float64), np.ones(2, np.float64)],
        "integer arrays": [np.ones(2, np.int16)],
        "array": np.ones((2, 2), np.float32),
    }
    if framework != "pt":
        data["text"] = ["a", "bc"]
    same(upstream(LAST_4X if framework == "tf" else CURRENT), cases.converted, data, framework, prepend)

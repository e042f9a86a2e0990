"""Folders as transformers and people write them load as in `AutoTokenizer`, also after we saved them again."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from collatekit import PreTrainedTokenizerFast
from collatekit.tokenization_utils_base import tokenizer_classes as classes
from tests.parity import folder_cases as cases
from tests.support import ROLES
from utils.releases import CURRENT, LAST_4X

IMAGE = {"image_token": "w50"}
TEMPLATES = {"default": "{{ 'é' }}\n", "tools": "{{ tools }}"}


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.fixture
def same(upstream, tmp_path_factory):
    def check(folder, keywords=()):
        expected = upstream(CURRENT)(cases.facts, "transformers", folder, keywords)
        assert cases.facts("collatekit", folder, keywords) == expected
        again = tmp_path_factory.mktemp("again")
        PreTrainedTokenizerFast.from_pretrained(folder, **dict(keywords)).save_pretrained(again)
        assert cases.facts("collatekit", again) == expected
        for version in (CURRENT, LAST_4X):
            assert upstream(version)(cases.facts, "transformers", again) == expected
        return expected

    return check


@pytest.mark.parametrize("version", [LAST_4X, CURRENT])
@pytest.mark.parametrize(
    "settings",
    [
        {"extra_special_tokens": IMAGE},
        {"extra_special_tokens": IMAGE | {"audio_token": "<new>"}, "additional_special_tokens": ["w51"]},
        {"split_special_tokens": True},
        {"chat_template": TEMPLATES["default"]},
        {"chat_template": TEMPLATES},
    ],
    ids=str,
)
def test_what_a_release_saved(upstream, same, tmp_path, version, settings):
    upstream(version)(cases.save, tmp_path, settings)
    found = same(tmp_path)
    assert (50 in found["special"]) == ("extra_special_tokens" in settings)
    assert (4 in found["ids"]) != ("split_special_tokens" in settings)
    assert found["template"] == settings.get("chat_template")


@pytest.mark.parametrize(
    ("config", "token_map"),
    [
        (IMAGE | {"add_bos_token": False}, {}),
        ({"image_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True}}, {}),
        ({"model_specific_special_tokens": IMAGE, "extra_special_tokens": ["w51"]}, {}),
        ({"extra_special_tokens": {}, "additional_special_tokens": ["w51"]}, {}),
        ({"extra_special_tokens": ["w52"], "additional_special_tokens": ["w51"]}, {}),
        ({}, IMAGE | {"additional_special_tokens": ["w51"]}),
        ({}, {"extra_special_tokens": IMAGE}),
        ({"eos_token": "w50"}, {"eos_token": {"content": "w51"}}),
        ({"eos_token": "w50", "added_tokens_decoder": {}}, {"eos_token": "w51"}),
        ({"added_tokens_decoder": {"100": {"content": "<new>", "special": True}}}, {}),
        ({"added_tokens_decoder": {"100": {"content": "<new>", "special": False}}, "image_token": "<new>"}, {}),
        ({"chat_template": "{{ x }}", "max_len": 9}, {}),
        ({"chat_template": [{"name": name, "template": text} for name, text in TEMPLATES.items()]}, {}),
    ],
    ids=str,
)
def test_other_ways_to_state_it(same, tokenizer, tmp_path, config, token_map):
    tokenizer.save_pretrained(tmp_path)
    config = ROLES | {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    write(tmp_path, tokenizer_config=config, special_tokens_map=token_map)
    same(tmp_path)


def test_keywords_add_to_the_files(upstream, same, tmp_path):
    upstream(LAST_4X)(cases.save, tmp_path, {"additional_special_tokens": ["w51"]})
    keywords = {"extra_special_tokens": IMAGE, "use_fast": True, "trust_remote_code": False, "model_max_length": 7}
    assert same(tmp_path, keywords)["special"] == [0, 1, 2, 3, 4, 50, 51]


@pytest.mark.parametrize("name", ["DistilBertTokenizerFast", "BertTokenizerFast"])
def test_the_columns_of_a_folder_that_4x_saved(upstream, tokenizer, tmp_path, name):
    tokenizer.backend_tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.save_pretrained(tmp_path)
    upstream(LAST_4X)(cases.save_as, name, tmp_path)
    columns = list(PreTrainedTokenizerFast.from_pretrained(tmp_path)("w5"))
    assert columns == upstream(CURRENT)(cases.implied, "transformers", tmp_path)[0]
    assert ("token_type_ids" in columns) == (name == "BertTokenizerFast")


def stating(name, **model):
    return pytest.param({"tokenizer_class": name} if name else {}, model, id=f"{name} {model}")


NEEDS_MORE = {"roformer"}  # its class imports rjieba
PLAIN = ["DistilBert", "MPNet", "Funnel", "Albert", "Splinter", "DPRReader", "Unheard"]


@pytest.mark.parametrize(
    ("config", "model"),
    [
        *(stating(f"{name}Tokenizer") for name in (*classes.INPUT_NAMES, *classes.PADS_LEFT, *PLAIN)),
        *(stating(name) for name in ("PreTrainedTokenizerFast", "TokenizersBackend", "ElectraTokenizerFast")),
        *(
            stating(None, model_type=name)
            for name in sorted({*classes.CLASS_OF_MODEL, "bert", "distilbert"} - NEEDS_MORE)
        ),
        *(stating("LlamaTokenizer", model_type=name) for name in (*classes.GENERIC_MODELS, "llama")),
        stating(None, model_type="bert", tokenizer_class="DistilBertTokenizer"),
    ],
)
def test_what_a_class_implies(upstream, tmp_path, config, model):
    words = [*ROLES.values(), "<unk>", "<pad>", "<s>", "</s>", "a"]
    vocabulary = {word: index for index, word in enumerate(words)}
    unigram = any(name in f"{config}{model}".lower() for name in ("albert", "v2", "fnet", "xlnet", "rembert"))
    unigram &= "LayoutLM" not in str(config)
    backend = Tokenizer(models.Unigram([(word, 0.0) for word in words], 1) if unigram else models.BPE(vocabulary, []))
    backend.add_special_tokens(list(ROLES.values()))
    backend.save(str(tmp_path / "tokenizer.json"))
    required = {"tags_dict": {}}  # by MarkupLM's class
    write(tmp_path, tokenizer_config=config | required, **({"config": model} if model else {}))
    assert cases.implied("collatekit", tmp_path) == upstream(CURRENT)(cases.implied, "transformers", tmp_path)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizer", "PreTrainedTokenizerFast"])
def test_a_byte_level_tokenizer_gets_the_prefix_space_and_side_of_its_class(upstream, tmp_path, name):
    backend = Tokenizer(models.BPE({"Ġ": 0, "w": 1}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, tokenizer_config={"tokenizer_class": name, "add_prefix_space": True})
    assert cases.facts("collatekit", tmp_path)["ids"] == upstream(CURRENT)(cases.facts, "transformers", tmp_path)["ids"]
    assert cases.implied("collatekit", tmp_path) == upstream(CURRENT)(cases.implied, "transformers", tmp_path)

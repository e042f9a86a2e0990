"""Reading a tokenizer's files into the settings that they state or imply."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from tokenizers import Tokenizer

from .chat_templates import read_templates
from .stated_tokens import adopt_tokens, is_token_entry
from .tokenizer_classes import implied_settings
from .tokenizer_settings import SETTINGS
from .tokenizer_source import TokenizerSource

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
# These describe the folder that was read, or are written afresh from the tokenizer.
_NOT_KEPT = ("auto_map", "name_or_path", "is_local", "local_files_only", "max_len", "added_tokens_decoder")

Parsed = TypeVar("Parsed")


class Pretrained(NamedTuple):
    backend: Tokenizer
    keywords: dict[str, object]
    other_settings: dict[str, object]  # of no use here, but to be saved again


def read_pretrained(source: TokenizerSource) -> Pretrained:
    path = source.find(TOKENIZER_FILE, vital=True)
    if path is None:
        raise OSError(
            f"Found no {TOKENIZER_FILE} for {source.name!r}. Check the name and the connection. For a tokenizer "
            "that has none, load it with transformers once and call save_pretrained."
        )
    backend = read_tokenizer(path)
    config = _read_config(source.find(CONFIG_FILE, vital=True))
    # As in transformers, a config that lists the added tokens makes the older file void.
    is_old = "added_tokens_decoder" not in config
    token_map = _read_config(source.find("special_tokens_map.json", vital=True)) if is_old else {}

    keywords = implied_settings(backend, config, _read_config(source.find("config.json")))
    stated = {"model_max_length": config.get("max_len")} | config
    if (templates := read_templates(source, beside=path)) is not None:
        stated["chat_template"] = templates
    keywords |= {key: stated[key] for key in SETTINGS.keys() - {"add_prefix_space"} if stated.get(key) is not None}
    keywords |= adopt_tokens(backend, config, token_map)
    others = {
        key: value
        for key, value in config.items()
        if not (key in keywords or key in _NOT_KEPT or key.endswith("_file") or is_token_entry(key, value))
    }
    return Pretrained(backend, keywords, others)


def read_tokenizer(path: Path) -> Tokenizer:
    return _parsed(path, lambda content: Tokenizer.from_str(content.decode("utf-8-sig")))


def _read_config(path: Path | None) -> dict[str, object]:
    return {} if path is None else _parsed(path, lambda content: {**json.loads(content)})


def _parsed(path: Path, parse: Callable[[bytes], Parsed]) -> Parsed:
    content = path.read_bytes()
    try:
        return parse(content)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ValueError(f"{path} is not a valid tokenizer file ({error}). Save or download it again.") from error

"""Finding a tokenizer's files, and the settings that they state or imply."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from tokenizers import Tokenizer

from .special_tokens import EXTRA_KEYS, ROLES

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
SETTINGS = ("model_max_length", "padding_side", "truncation_side", "model_input_names", "clean_up_tokenization_spaces")

# The classic checkpoints leave their special tokens to transformers' classes. A family is known by having all of them.
_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_T5 = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
_ROBERTA = _T5 | {"bos": "<s>", "sep": "</s>", "cls": "<s>", "mask": "<mask>"}
_GPT2 = dict.fromkeys(["bos", "eos", "unk"], "<|endoftext|>")


def read_pretrained(name: str | os.PathLike[str], **hub_options: Any) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer in a folder or on the hub, and the keyword arguments that go with it."""
    path = _find(name, TOKENIZER_FILE, hub_options)
    if path is None:
        raise OSError(
            f"Found no {TOKENIZER_FILE} for {os.fspath(name)!r}. Check the name and the connection. For a tokenizer "
            "that has none, load it with transformers once and call save_pretrained."
        )
    tokenizer = read_tokenizer(path)
    settings = _family_settings(tokenizer)
    for file in ("special_tokens_map.json", CONFIG_FILE):
        if (path := _find(name, file, hub_options)) is not None:
            settings |= _stated_settings(_parsed(path, json.loads))
    return tokenizer, settings


def read_tokenizer(path: Path) -> Tokenizer:
    return _parsed(path, Tokenizer.from_str)


def _parsed(path: Path, parse: Callable[[str], Any]) -> Any:
    content = path.read_bytes()
    try:
        return parse(content.decode("utf-8-sig"))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ValueError(f"{path} is not a valid tokenizer file ({error}). Save or download it again.") from error


def _find(name: str | os.PathLike[str], file: str, hub_options: dict[str, Any]) -> Path | None:
    if os.path.isdir(name):
        path = Path(name, hub_options.get("subfolder") or "", file)
        return path if path.is_file() else None
    try:
        return Path(huggingface_hub.hf_hub_download(os.fspath(name), file, **hub_options))
    except huggingface_hub.utils.EntryNotFoundError:
        return None
    except huggingface_hub.utils.HFValidationError as error:
        raise OSError(f"{os.fspath(name)!r} is neither a folder nor the name of a model on the hub.") from error


def _family_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    special = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items()) if token.special]
    family = next((tokens for tokens in (_BERT, _ROBERTA, _T5, _GPT2) if set(tokens.values()) <= set(special)), {})
    settings: dict[str, Any] = {f"{role}_token": token for role, token in family.items()}
    if family is _BERT:
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    if family is _T5:
        settings["extra_special_tokens"] = [token for token in special if token.startswith("<extra_id_")]
    return settings


def _stated_settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = {key: config[key] for key in SETTINGS if config.get(key) is not None}
    settings |= {role: _content(config[role]) for role in ROLES if role in config}
    for key in EXTRA_KEYS:
        if tokens := config.get(key):
            listed = tokens.values() if isinstance(tokens, dict) else tokens
            settings["extra_special_tokens"] = [_content(token) for token in listed]
    return settings


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token

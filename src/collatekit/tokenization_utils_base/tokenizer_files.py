"""Reads a tokenizer's files: its settings, special tokens and chat templates, as 4.x and 5.x write them."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from tokenizers import AddedToken, Tokenizer

from .tokenizer_base import EXTRA_KEYS, NAMED_KEY, ROLES, TOKEN_KEYS
from .tokenizer_classes import implied_settings
from .tokenizer_settings import SETTINGS
from .tokenizer_source import TokenizerSource

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TEMPLATE_FOLDER = "additional_chat_templates"
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# These describe the folder that was read, or are written afresh from the tokenizer.
_NOT_KEPT = ("auto_map", "name_or_path", "is_local", "local_files_only", "max_len", "added_tokens_decoder")

Parsed = TypeVar("Parsed")


def read_pretrained(source: TokenizerSource) -> tuple[Tokenizer, dict[str, object], dict[str, object]]:
    """The backend, the keywords for our constructor, and the other settings, which we only save again."""
    path = source.find(TOKENIZER_FILE)
    if path is None:
        raise OSError(
            f"Found no {TOKENIZER_FILE} for {source.name!r}. Check the name and the connection. If the tokenizer "
            "has no such file, load it with transformers once and call save_pretrained to write one."
        )
    backend = read_tokenizer(path)
    config = _read_config(source.find(CONFIG_FILE))
    # As in transformers, a config that lists the added tokens replaces the older file.
    is_old = "added_tokens_decoder" not in config
    token_map = _read_config(source.find("special_tokens_map.json")) if is_old else {}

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
    return backend, keywords, others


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


def read_templates(source: TokenizerSource, beside: Path) -> str | dict[str, str] | None:
    paths = {"default": source.find(_TEMPLATE_FILE)}
    paths |= {path.stem: path for path in source.find_all(_TEMPLATE_FOLDER, ".jinja", beside)}
    templates = {name: path.read_text("utf-8-sig") for name, path in paths.items() if path is not None}
    return templates["default"] if templates.keys() == {"default"} else templates or None


def write_templates(folder: Path, templates: str | Mapping[str, str] | None) -> list[Path]:
    paths = []
    for name, text in ({"default": templates} if isinstance(templates, str) else templates or {}).items():
        file = f"{name}.jinja"
        if Path(file).name != file:  # A name from a downloaded config must not lead out of the folder.
            raise ValueError(f"The chat_template name {name!r} is not a valid file name. Rename the template.")
        path = folder / _TEMPLATE_FILE if name == "default" else folder / _TEMPLATE_FOLDER / file
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
        paths.append(path)
    return paths


def is_token_entry(key: str, value: object) -> bool:
    """Whether a config's entry states special tokens. `add_bos_token: true` does not."""
    return key in TOKEN_KEYS or (key.endswith("_token") and isinstance(_text(value), str))


def adopt_tokens(
    tokenizer: Tokenizer, config: Mapping[str, object], token_map: Mapping[str, object]
) -> dict[str, object]:
    """Give `tokenizer` the added tokens that the files describe, and return the special ones as keyword arguments."""
    named = _by_name(config) | _by_name(token_map)
    old, new = EXTRA_KEYS
    listed = (_listed(config, new) or _listed(config, old) or _listed(token_map, old)) + _listed(token_map, new)

    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    changed = {token.content: token for token in _added_tokens(config) if token != added.get(token.content)}
    for entry in (*named.values(), *listed):
        if isinstance(entry, dict) and isinstance(text := _text(entry), str) and text not in added:
            changed.setdefault(text, _as_token(entry | {"special": True}))
    for text in map(_text, named.values()):
        if isinstance(text, str) and (token := changed.get(text, added.get(text))) and not token.special:
            changed[text] = _as_token(describe(token) | {"special": True})
    tokenizer.add_tokens(list(changed.values()))

    settings = {role: _text(named[role]) for role in ROLES if role in named}
    settings[NAMED_KEY] = {name: _text(entry) for name, entry in named.items() if name not in ROLES}
    return settings | ({old: list(map(_text, listed))} if listed else {})


def describe(token: AddedToken) -> dict[str, object]:
    return {key: getattr(token, key) for key in ("content", *_TOKEN_OPTIONS)}


def _as_token(entry: Mapping[str, object]) -> AddedToken:
    return AddedToken(entry["content"], **{key: entry[key] for key in _TOKEN_OPTIONS if key in entry})


def _text(entry: object) -> object:
    return entry.get("content", entry) if isinstance(entry, dict) else entry


def _by_name(config: Mapping[str, object]) -> dict[str, object]:
    nested, extra = config.get(NAMED_KEY) or {}, config.get(EXTRA_KEYS[1])
    if not isinstance(nested, dict):
        raise ValueError(f"{NAMED_KEY}={nested!r:.80} does not map names to tokens. Fix it in tokenizer_config.json.")
    flat = {key: value for key, value in config.items() if key.endswith("_token") and is_token_entry(key, value)}
    return nested | flat | (extra if isinstance(extra, dict) else {})


def _listed(config: Mapping[str, object], key: str) -> list[object]:
    tokens = config.get(key) or []
    if isinstance(tokens, dict):
        return [] if key == EXTRA_KEYS[1] else list(tokens.values())
    if not isinstance(tokens, list):
        raise ValueError(f"{key}={tokens!r:.80} is not a list of tokens. Fix it in tokenizer_config.json.")
    return tokens


def _added_tokens(config: Mapping[str, object]) -> list[AddedToken]:
    by_id = config.get("added_tokens_decoder") or {}
    problem = f"added_tokens_decoder={by_id!r:.80} does not map ids to tokens. Fix it in tokenizer_config.json."
    if not isinstance(by_id, dict):
        raise ValueError(problem)
    try:
        return [_as_token(by_id[index]) for index in sorted(by_id, key=int)]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(problem) from error

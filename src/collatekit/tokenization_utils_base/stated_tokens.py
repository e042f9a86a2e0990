"""Special tokens, in each of the ways that transformers 4.x and 5.x write them into a config."""

from collections.abc import Mapping

from tokenizers import AddedToken, Tokenizer

from .special_tokens import EXTRA_KEYS, NAMED_KEY, ROLES, TOKEN_KEYS

_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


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
    return {key: getattr(token, key) for key in ("content", *_OPTIONS)}


def _as_token(entry: Mapping[str, object]) -> AddedToken:
    return AddedToken(entry["content"], **{key: entry[key] for key in _OPTIONS if key in entry})


def _text(entry: object) -> object:
    return entry.get("content", entry) if isinstance(entry, dict) else entry


def _by_name(config: Mapping[str, object]) -> dict[str, object]:
    nested, extra = config.get(NAMED_KEY) or {}, config.get(EXTRA_KEYS[1])
    if not isinstance(nested, dict):
        raise ValueError(f"{NAMED_KEY}={nested!r:.80} does not map names to tokens. Mend the tokenizer's config.")
    flat = {key: value for key, value in config.items() if key.endswith("_token") and is_token_entry(key, value)}
    return nested | flat | (extra if isinstance(extra, dict) else {})


def _listed(config: Mapping[str, object], key: str) -> list[object]:
    tokens = config.get(key) or []
    if isinstance(tokens, dict):
        return [] if key == EXTRA_KEYS[1] else list(tokens.values())
    if not isinstance(tokens, list):
        raise ValueError(f"{key}={tokens!r:.80} is not a list of tokens. Mend the tokenizer's config.")
    return tokens


def _added_tokens(config: Mapping[str, object]) -> list[AddedToken]:
    by_id = config.get("added_tokens_decoder") or {}
    problem = f"added_tokens_decoder={by_id!r:.80} does not map ids to tokens. Mend the tokenizer's config."
    if not isinstance(by_id, dict):
        raise ValueError(problem)
    try:
        return [_as_token(by_id[index]) for index in sorted(by_id, key=int)]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(problem) from error

"""A tokenizer's settings other than its special tokens, checked when it is built rather than at its first call."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import SupportsFloat


def _length(value: object) -> int | None:
    if isinstance(value, (str, SupportsFloat)) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, TypeError):
            number = float(value)
            if number == math.inf:
                return int(1e30)
            # Text such as "1.000" is refused, because it means a thousand in some countries.
            if number > 0 and number.is_integer() and (not isinstance(value, str) or value.strip().isdecimal()):
                return value if isinstance(value, int) else int(number)
    return None


def _side(value: object) -> object:
    return value if value in ("left", "right") else None


def _flag(value: object) -> bool | None:
    return bool(value) if value in (True, False) else None


def _names(value: object) -> list[str] | None:
    if isinstance(value, (list, tuple)) and value and all(isinstance(name, str) for name in value):
        return list(value)
    return None


def _templates(value: object) -> object:
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):  # as a config holds several
        value = {entry.get("name"): entry.get("template") for entry in value}
    if isinstance(value, dict):
        return dict(value) if all(isinstance(text, str) for text in (*value, *value.values())) else None
    return value if isinstance(value, str) else None


# Each setting's reader, which gives `None` for a bad value, and what a good one is.
SETTINGS: dict[str, tuple[Callable[[object], object], str]] = {
    "model_max_length": (_length, "a whole number above 0"),
    "padding_side": (_side, '"left" or "right"'),
    "truncation_side": (_side, '"left" or "right"'),
    "model_input_names": (_names, "a list of column names"),
    "clean_up_tokenization_spaces": (_flag, "True or False"),
    "split_special_tokens": (_flag, "True or False"),
    "add_prefix_space": (_flag, "True or False"),
    "chat_template": (_templates, "a string or a dict of named templates"),
}


def checked_settings(given: Mapping[str, object]) -> dict[str, object]:
    """The settings among `given`, each in its proper type. `None` stands for the default."""
    settings = {}
    for key, (read, expected) in SETTINGS.items():
        if (value := given.get(key)) is not None:
            settings[key] = read(value)
            if settings[key] is None:
                raise ValueError(
                    f"{key}={value!r:.80} is not {expected}. Pass a valid value as {key}=..., or fix it in "
                    "tokenizer_config.json."
                )
    return settings

"""Small operations on text."""

import os
import re
from collections.abc import Iterable, Sequence


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts at each place, as a tokenizer does with its added tokens."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")


def after(text: str, marker: str) -> str:
    return text.rpartition(marker)[2]


def common_prefix(texts: Sequence[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - these are no paths

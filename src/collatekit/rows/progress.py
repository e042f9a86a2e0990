"""Progress for the scans that can take long."""

from collections.abc import Iterable
from typing import TypeVar

_Item = TypeVar("_Item")
_SECONDS_BEFORE_SHOWING = 2.0


def with_progress(items: Iterable[_Item], title: str, total: int | None = None) -> Iterable[_Item]:
    from tqdm import tqdm  # here, so that `import collatekit` stays quick

    shown: Iterable[_Item] = tqdm(items, title, total, leave=False, delay=_SECONDS_BEFORE_SHOWING)
    return shown

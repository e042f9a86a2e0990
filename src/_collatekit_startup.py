"""Runs at every interpreter start, and waits for transformers. It is tiny, since it may be compiled each time."""

import sys

started_late = False


class Finder:
    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> object:
        if name.partition(".")[0] != "transformers":
            return None
        from _collatekit_loader import find_spec

        return find_spec(name, path, target)


def is_installed() -> bool:
    return any(type(finder).__module__ == __name__ for finder in sys.meta_path)


def install(late: bool = False) -> None:
    global started_late
    if not is_installed() and "transformers" not in sys.modules:
        started_late = late
        sys.meta_path.insert(0, Finder())  # type: ignore[arg-type]

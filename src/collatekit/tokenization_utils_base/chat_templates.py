"""Chat templates, as files beside a tokenizer. They are kept for transformers, and never rendered here."""

from collections.abc import Mapping
from pathlib import Path

from .tokenizer_source import TokenizerSource

_DEFAULT_FILE = "chat_template.jinja"
_FOLDER = "additional_chat_templates"


def read_templates(source: TokenizerSource, beside: Path) -> str | dict[str, str] | None:
    paths = {"default": source.find(_DEFAULT_FILE)}
    paths |= {path.stem: path for path in source.find_all(_FOLDER, ".jinja", beside)}
    templates = {name: path.read_text("utf-8-sig") for name, path in paths.items() if path is not None}
    return templates["default"] if templates.keys() == {"default"} else templates or None


def write_templates(folder: Path, templates: str | Mapping[str, str] | None) -> list[Path]:
    paths = []
    for name, text in ({"default": templates} if isinstance(templates, str) else templates or {}).items():
        file = f"{name}.jinja"
        if Path(file).name != file:  # a name from someone else's config must not lead out of the folder
            raise ValueError(f"The chat_template name {name!r} cannot be a file's. Rename it.")
        path = folder / _DEFAULT_FILE if name == "default" else folder / _FOLDER / file
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
        paths.append(path)
    return paths

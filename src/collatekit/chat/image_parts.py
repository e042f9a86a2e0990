"""Finds the images of a record, and the place of each in its messages."""

import base64
import binascii
import os
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..rows.image_files import StoredImage, file_bytes, is_pil_image
from .messages import IMAGE, Message
from .refusal import Cause, Refusal, quoted
from .stored import from_json, is_blank

_COLUMNS = ("images", "image", "image_url", "image_path", "image_paths")
# The spelling of LLaVA, LlamaFactory and ms-swift. LLaVA sets a line break between it and the text.
_TAG = re.compile(r"\A<image>\n|\n<image>\Z|<image>")
_URL = re.compile(r"[a-zA-Z][\w+.-]+://")


def take_image_column(record: dict[str, Any]) -> list[Any]:
    filled = {name: value for name in _COLUMNS if not is_blank(value := record.pop(name, None))}
    if len(filled) > 1:
        reason = f"The columns {list(filled)} all hold images. Keep one, or name the others in ignore_keys."
        raise Refusal(Cause.BAD_VALUE, reason)
    for name, value in filled.items():
        value = from_json(value, name) if isinstance(value, str) and value.lstrip().startswith("[") else value
        return [one for one in (value if isinstance(value, list) else [value]) if not is_blank(one)]
    return []


def place_images(messages: list[Message], column: list[Any], folders: Sequence[str]) -> None:
    """Afterwards each message has a `StoredImage` for each of its image parts."""
    if column and not any(message.images for message in messages):
        _make_parts(messages, len(column))
    given = [source for message in messages for source in message.images]
    empty = [source for source in given if source is None or type(source) is int]
    numbers = [at if source is None else source for at, source in enumerate(empty)]
    if set(numbers) != set(range(len(column))) and given != column:
        reason = (
            f"The messages have places for {len(empty)} images, but the column 'images' has {len(column)}. Give each "
            "image exactly one part {'type': 'image'}, or one <image> in the text."
        )
        raise Refusal(Cause.BAD_IMAGE, reason)
    from_column = (column[number] for number in numbers)
    for message in messages:
        if message.images and message.role == "assistant":
            raise Refusal(Cause.BAD_IMAGE, "The model cannot write an image. Remove it from the answer.", message.place)
        sources = [next(from_column) if one is None or type(one) is int else one for one in message.images]
        try:
            message.images = [_stored(source, folders) for source in sources]
        except Refusal as refusal:
            raise refusal.at(message.place) from None


def _make_parts(messages: list[Message], count: int) -> None:
    """Tags in the text become parts. Without tags, the images open the user's first message, as in trl."""
    for message in messages:
        if message.role != "assistant":
            message.content, tags = _TAG.subn(IMAGE, message.content)
            message.images = [None] * tags
    first = next((message for message in messages if message.role == "user"), None)
    if first is not None and not any(message.images for message in messages):
        first.content, first.images = IMAGE * count + first.content, [None] * count


def _stored(source: Any, folders: Sequence[str]) -> StoredImage:
    if isinstance(source, dict):  # as datasets, OpenAI and Anthropic write it
        if isinstance(source.get("data"), str):
            return _from_base64(source["data"])
        inner = next((source[key] for key in ("bytes", "path", "url") if source.get(key)), None)
        source = source if inner is None else inner
    if isinstance(source, bytes):
        return {"bytes": source, "path": None}
    if isinstance(source, (str, os.PathLike)):
        return _from_text(os.fspath(source), folders)
    if not is_pil_image(source):
        reason = f"The value {quoted(source)} is not an image. Give a PIL image, or the path or the bytes of a file."
        raise Refusal(Cause.BAD_IMAGE, reason)
    try:
        return {"bytes": file_bytes(source), "path": None}
    except (OSError, ValueError) as error:  # PIL reads a file only now.
        raise Refusal(Cause.BAD_IMAGE, f"The image cannot be read ({error}).") from None


def _from_text(text: str, folders: Sequence[str]) -> StoredImage:
    if text.startswith("data:"):
        return _from_base64(text.partition(",")[2])
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://"))
    if _URL.match(text):
        reason = f"The image {quoted(text)} is a URL, and tokenize_chats fetches none. Download it, and give its path."
        raise Refusal(Cause.BAD_IMAGE, reason)
    # Links are followed only to compare. The cache of the hub would otherwise give names without a suffix.
    paths = [os.path.abspath(Path(folder, os.path.expanduser(text))) for folder in folders]
    found = {os.path.realpath(path): path for path in paths if os.path.isfile(path)}
    if len(found) == 1:
        return {"bytes": None, "path": found.popitem()[1]}
    problem = f"could be any of {list(found.values())}" if found else f"is no file in {list(folders)}"
    raise Refusal(Cause.BAD_IMAGE, f"The image {quoted(text, 200)} {problem}. Give its whole path.")


def _from_base64(text: str) -> StoredImage:
    try:
        return {"bytes": base64.b64decode(text), "path": None}
    except (binascii.Error, ValueError):
        raise Refusal(Cause.BAD_IMAGE, f"The image {quoted(text)} is not valid base64.") from None

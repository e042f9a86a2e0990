"""Finds the images of a record, and the place of each in its messages."""

import base64
import os
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..rows.image_files import IMAGES, StoredImage, file_bytes, holds_files, is_pil_image
from .keys import how_to_ignore
from .messages import IMAGE, Message
from .refusal import Cause, Refusal, quoted
from .stored import from_json, is_blank, strings_in

_COLUMNS = ("images", "image", "image_url", "image_path", "image_paths")
# The spelling of LLaVA, LlamaFactory and ms-swift. LLaVA sets a line break between it and the text.
_TAG = re.compile(r"\A<image>\n|\n<image>\Z|<image>")
_FILE_NAME = re.compile(r"[^\n]{1,1000}\.(png|jpe?g|webp|gif|bmp|tiff?|avif)", re.IGNORECASE)
_URL = re.compile(r"[a-zA-Z][\w+.-]+://")


def take_image_column(record: dict[str, object]) -> list[object]:
    filled = {name: value for name in _COLUMNS if not is_blank(value := record.pop(name, None))}
    if len(filled) > 1:
        reason = f"The columns {list(filled)} all hold images. Keep one, or name the others in ignore_keys."
        raise Refusal(Cause.BAD_VALUE, reason)
    for name, value in filled.items():
        value = from_json(value, name) if isinstance(value, str) and value.lstrip().startswith("[") else value
        return [one for one in (value if isinstance(value, list) else [value]) if not is_blank(one)]
    return []


def refuse_unread_images(rest: dict[str, object]) -> None:
    """`rest` has the columns that were not read, of a record that would otherwise train without any image."""
    for name, value in rest.items():
        items = value if isinstance(value, list) else [value]
        if any(map(is_pil_image, items)) or holds_files(items) or any(map(_FILE_NAME.fullmatch, strings_in(value))):
            reason = f"The column holds an image that would not reach the prompt. Rename it to {IMAGES!r}."
            raise Refusal(Cause.UNREAD, f"{reason} {how_to_ignore([name])}", name)


def state_of_files(record: Mapping[str, object], folders: Sequence[str]) -> str:
    """A text that changes when an image that the record names is added, replaced or removed."""
    names = filter(_FILE_NAME.fullmatch, strings_in(dict(record)))
    files = (os.stat(path) for name in names for path in _files_named(name, folders))
    return str([(file.st_size, file.st_mtime_ns) for file in files])


def place_images(messages: list[Message], column: list[object], folders: Sequence[str]) -> None:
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


def _stored(source: object, folders: Sequence[str]) -> StoredImage:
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
    if len(found := _files_named(text, folders)) == 1:
        return {"bytes": None, "path": found[0]}
    problem = f"could be any of {found}" if found else f"is no file in {list(folders)}"
    raise Refusal(Cause.BAD_IMAGE, f"The image {quoted(text, 200)} {problem}. Give its whole path.")


def _files_named(text: str, folders: Sequence[str]) -> list[str]:
    spellings = text, text.strip().replace("\\", "/")  # as typed into a spreadsheet on Windows
    paths = [os.path.abspath(Path(folder, os.path.expanduser(one))) for folder in folders for one in spellings]
    # Links are followed only to compare. The cache of the hub would otherwise give names without a suffix.
    return list({os.path.realpath(path): path for path in paths if os.path.isfile(path)}.values())


def _from_base64(text: str) -> StoredImage:
    try:
        return {"bytes": base64.b64decode(text), "path": None}
    except ValueError:
        raise Refusal(Cause.BAD_IMAGE, f"The image {quoted(text)} is not valid base64.") from None

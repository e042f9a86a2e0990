"""An image in a row is its path or the bytes of its file, as `datasets` stores it. Only a batch holds pixels."""

import importlib
import io
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypedDict, TypeGuard

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGES = "images"  # the column


class StoredImage(TypedDict):
    bytes: bytes | None
    path: str | None


def holds_files(entry: object) -> bool:
    """Whether a row's `images` are as `tokenize_chats` stores them."""
    first = entry[0] if isinstance(entry, list) and entry else None
    return isinstance(first, Mapping) and first.keys() == StoredImage.__required_keys__


def is_pil_image(value: object) -> TypeGuard["Image"]:
    return isinstance(value, importlib.import_module("PIL.Image").Image)


def file_bytes(image: "Image") -> bytes:
    """A file with exactly the pixels of a PIL image. It has no EXIF data, which would turn them again."""
    fits_png, file = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA"), io.BytesIO()
    (image if fits_png else image.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()


def open_image(value: object) -> "Image":
    """A PIL image. A file is turned upright and read as RGB, as transformers does. It never fetches a URL."""
    if is_pil_image(value):
        return value
    source = (value.get("bytes") or value.get("path")) if isinstance(value, Mapping) else value
    if not isinstance(source, (bytes, str, os.PathLike)):
        raise ValueError(f"{value!r:.60} is not a PIL image, the path of a file or its bytes")
    pil, operations = importlib.import_module("PIL.Image"), importlib.import_module("PIL.ImageOps")
    try:
        with pil.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            image: Image = operations.exif_transpose(file)
    except (OSError, SyntaxError, pil.DecompressionBombError) as error:
        name = "The bytes" if isinstance(source, bytes) else repr(str(source))
        raise ValueError(f"{name} cannot be read as an image ({error})") from None
    # Bytes stand for a PIL image, whose transparent parts some processors paint white.
    return image if isinstance(source, bytes) and image.has_transparency_data else image.convert("RGB")

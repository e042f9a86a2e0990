"""Running texts through a `tokenizers.Tokenizer`, with upstream's rules for padding and truncation."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from .._mirror.padding.request import NO_LIMIT, PaddingStrategy, pad_request
from .enums import TruncationStrategy

if TYPE_CHECKING:
    from collatekit import PreTrainedTokenizerFast

# Each output column, by the attribute of an `Encoding` that holds it.
ATTRIBUTES = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
    "offset_mapping": "offsets",
}


def as_batch(text: object, pair: object, split_into_words: bool) -> tuple[Sequence[object], bool]:
    """The inputs for `encode_batch`, and whether the caller gave a batch."""
    text, pair = _as_texts("text", text), None if pair is None else _as_texts("text_pair", pair)
    batched = isinstance(text, list) and not (split_into_words and (not text or isinstance(text[0], str)))
    if not batched:
        return [(text, pair) if pair else text], False
    if pair is None:
        return text, True
    if isinstance(pair, str):
        raise TypeError("text is a batch, but text_pair is one string. Pass a list with one text for each row.")
    if len(pair) != len(text):
        raise ValueError(f"text has {len(text)} rows, but text_pair has {len(pair)}. Give them the same number.")
    return list(zip(text, pair, strict=True)), True


def _as_texts(name: str, value: object) -> str | list[object]:
    if isinstance(value, str):
        return value
    if isinstance(value, (bytes, dict)) or not isinstance(value, Iterable):
        raise ValueError(f"{name} is {value!r:.80}. Pass a string or a list of strings.")
    texts = list(value)
    for row, text in enumerate(texts):
        if not isinstance(text, (str, list, tuple)):
            raise ValueError(f"Row {row} of {name} is {text!r:.80}, not a string. Replace it or remove the row.")
    return texts


def configure(
    tokenizer: "PreTrainedTokenizerFast",
    padding: object,
    truncation: object,
    max_length: int | None,
    stride: int,
    multiple: int | None,
    side: str | None,
    verbose: bool,
) -> int:
    """Set the backend's truncation and padding for one call, and return the width that rows will at least have."""
    if truncation is True or (truncation is None and max_length is not None and padding is False):
        truncation = TruncationStrategy.LONGEST_FIRST
    strategy = TruncationStrategy(getattr(truncation, "value", truncation) or "do_not_truncate")
    limit = tokenizer.model_max_length if max_length is None else max_length
    truncates = strategy is not TruncationStrategy.DO_NOT_TRUNCATE and limit <= NO_LIMIT
    request = pad_request(tokenizer, padding, max_length, multiple, side, verbose=verbose and not truncates)
    pads = request.strategy is not PaddingStrategy.DO_NOT_PAD
    width = request.width(limit if truncates else 0)
    if truncates and pads and width != limit:
        raise ValueError(f"max_length={limit} is not a multiple of pad_to_multiple_of={multiple}. Change one of them.")

    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if truncates:
        backend.enable_truncation(limit, stride=stride, strategy=strategy.value, direction=tokenizer.truncation_side)
    if pads:
        backend.enable_padding(
            direction="left" if request.pads_left() else "right",
            length=width if request.strategy is PaddingStrategy.MAX_LENGTH else None,
            pad_to_multiple_of=multiple,
            pad_token=tokenizer.pad_token,
            pad_type_id=tokenizer.pad_token_type_id,
            pad_id=request.pad_id,
        )
    return request.width(1) or 0

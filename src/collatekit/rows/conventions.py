"""What the names of columns mean."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence

from ..tokenizer_protocol import Tokenizer

PadValues = Mapping[str, float | Sequence[float]]  # fillers, by the name of their column

IGNORED_LABEL = -100
NO_WORD = -1

LOSS_MASKS = ("completion_mask", "assistant_masks")  # 0 for the tokens that are no targets
TOKENIZER_NOTES = ("special_tokens_mask", "offset_mapping")  # about the text, and no inputs of a model
LABEL_COLUMNS = ("labels", "label", "label_ids")
# Mostly all 0 or all 1, and written by the tokenizer.
TOKENIZER_MASKS = ("attention_mask", "token_type_ids")
# One entry per token by their nature, so they are padded whenever the ids are.
POSITIONAL_FILLERS = {"offset_mapping": 0, "position_ids": 0, "word_ids": NO_WORD}


@functools.lru_cache(maxsize=1024)
def usual_filler(name: str, pad_id: int | None) -> int | None:
    if name in LABEL_COLUMNS:
        return IGNORED_LABEL
    if name in ("input_ids", "decoder_input_ids"):
        return pad_id
    if name == "special_tokens_mask":
        return 1
    return 0 if marks_tokens(name) else POSITIONAL_FILLERS.get(name)


def marks_tokens(name: str) -> bool:
    """Whether this is the name of a mask or of token types."""
    return str(name).endswith("token_type_ids") or not {"mask", "masks"}.isdisjoint(str(name).split("_"))


def is_for_the_loss(name: str) -> bool:
    """Whether this is the name of targets, such as `start_positions`, or of their weights."""
    return re.search("(^|_)(label|target|position|weight|mask|loss)s?(_|$)", str(name)) is not None


@functools.lru_cache(maxsize=1024)
def mask_name(column: str) -> str:
    """The attention mask that goes with a column of ids, as `query_attention_mask` goes with `query_ids`."""
    stem = re.sub("(^|_)(input_)?ids$", "", column)
    return f"{stem}_attention_mask".removeprefix("_")


def belongs_to_other_ids(name: str, names: Collection[str]) -> bool:
    """As `query_attention_mask` does beside `query_input_ids`."""
    prefixes = (
        other.removesuffix("ids").removesuffix("input_")
        for other in map(str, names)
        if other.endswith("_ids") and not marks_tokens(other)
    )
    return str(name).startswith(("decoder_", *filter(None, prefixes)))


@functools.lru_cache(maxsize=1024)
def holds_ids(name: str) -> bool:
    """Whether unsigned values must widen: no framework takes them as indices, and -100 would wrap round."""
    return name in LABEL_COLUMNS or str(name).endswith("_ids")


def required_pad_id(tokenizer: Tokenizer) -> int:
    pad_id: int | None = tokenizer.pad_token_id
    if pad_id is None or pad_id < 0:
        raise ValueError(
            f"Padding needs a pad token, and this {type(tokenizer).__name__} has none. Set "
            'tokenizer.pad_token = tokenizer.eos_token, or call tokenizer.add_special_tokens({"pad_token": "[PAD]"}) '
            "and resize the model's embeddings."
        )
    return pad_id


def pad_or_eos_id(tokenizer: object) -> int | None:
    """Padding is never read or scored, so EOS serves our own collators where there is no pad token."""
    pad_id: int | None = getattr(tokenizer, "pad_token_id", None)
    return getattr(tokenizer, "eos_token_id", None) if pad_id is None else pad_id

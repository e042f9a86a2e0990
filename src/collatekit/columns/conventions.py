"""What the names of columns mean."""

IGNORED_LABEL = -100
NO_WORD = -1

LABEL_COLUMNS = ("labels", "label", "label_ids")
# One entry per token by their nature, so they are padded whenever the ids are.
POSITIONAL_FILLERS = {"offset_mapping": 0, "position_ids": 0, "word_ids": NO_WORD}


def usual_filler(name: str, pad_id: int | None) -> int | None:
    if name in LABEL_COLUMNS:
        return IGNORED_LABEL
    if name in ("input_ids", "decoder_input_ids"):
        return pad_id
    if name == "special_tokens_mask":
        return 1
    if name == "token_type_ids" or {"mask", "masks"} & set(str(name).split("_")):
        return 0
    return POSITIONAL_FILLERS.get(name)


def holds_ids(name: str) -> bool:
    """Whether unsigned values must widen: no framework takes them as indices, and -100 would wrap round."""
    return name in LABEL_COLUMNS or str(name).endswith("_ids")

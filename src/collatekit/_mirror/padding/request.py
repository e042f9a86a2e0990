"""The arguments of `pad`, checked and completed from the tokenizer."""

from enum import Enum
from typing import NamedTuple, NoReturn

from ...errors import check_count, plain_number, warn
from ...layout.padded import pads_left, round_up
from ...rows.conventions import PadValues, required_pad_id
from ...tokenizer_protocol import Tokenizer


class StringEnum(str, Enum):  # noqa: UP042 - a StrEnum would print differently from upstream's
    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ValueError(f"{value!r} is not a valid {cls.__name__}. Use one of {[member.value for member in cls]}.")


class PaddingStrategy(StringEnum):
    """The values of the argument `padding`. Each member equals its string.

    `LONGEST` pads to the longest row, `MAX_LENGTH` pads to `max_length`, and `DO_NOT_PAD` leaves the rows as they are.

    Example:
        >>> from collatekit import PaddingStrategy
        >>> PaddingStrategy("max_length")
        <PaddingStrategy.MAX_LENGTH: 'max_length'>
    """

    __module__ = "collatekit.tokenization_utils_base"  # So that a pickle names no private module.

    LONGEST = "longest"
    MAX_LENGTH = "max_length"
    DO_NOT_PAD = "do_not_pad"


# A `model_max_length` above this means that the model has none.
NO_LIMIT = int(1e20)

_LONGEST, _MAX_LENGTH, _DO_NOT_PAD = PaddingStrategy.LONGEST, PaddingStrategy.MAX_LENGTH, PaddingStrategy.DO_NOT_PAD


class PadRequest(NamedTuple):
    tokenizer: Tokenizer
    main: str  # the column of ids
    strategy: PaddingStrategy
    max_length: int | None
    multiple: int | None
    side: str | None  # With `None`, the tokenizer decides.
    with_mask: bool | None  # With `None`, the tokenizer decides.
    pad_id: int | None
    pad_values: PadValues

    def width(self, longest: int) -> int | None:
        """The length to pad to, if any."""
        if self.strategy == _LONGEST:
            return round_up(longest, self.multiple)
        if self.strategy == _DO_NOT_PAD or self.max_length is None:
            return None
        return round_up(plain_number(self.max_length), self.multiple)

    def pads_left(self) -> bool:
        return pads_left(self.side or self.tokenizer.padding_side)

    def wants_mask(self) -> bool:
        return "attention_mask" in self.tokenizer.model_input_names if self.with_mask is None else self.with_mask

    def fillers(self) -> dict[str, int | None]:
        """What the columns that always go with the ids are padded with."""
        fillers: dict[str, int | None] = {"token_type_ids": self.tokenizer.pad_token_type_id, "special_tokens_mask": 1}
        if self.wants_mask():
            fillers["attention_mask"] = 0
        fillers[self.main] = self.pad_id
        return fillers


def padding_strategy(padding: object) -> PaddingStrategy:
    if padding is True:
        return _LONGEST
    return _DO_NOT_PAD if padding is False else PaddingStrategy(getattr(padding, "value", padding))


def pad_request(
    tokenizer: Tokenizer,
    padding: object = True,
    max_length: int | None = None,
    pad_to_multiple_of: int | None = None,
    side: str | None = None,
    with_mask: bool | None = None,
    verbose: bool = True,
    pad_values: PadValues | None = None,
) -> PadRequest:
    strategy = padding_strategy(padding)
    if strategy is _MAX_LENGTH:
        max_length = tokenizer.model_max_length if max_length is None else max_length
        if plain_number(max_length) > NO_LIMIT:
            strategy, max_length = _DO_NOT_PAD, None
        else:
            max_length = check_count("max_length", max_length, least=0)
    elif padding is True and max_length is not None and verbose:
        warn('padding=True pads to the longest row, so max_length has no effect. Pass padding="max_length" to use it.')
    pad_id = None if strategy is _DO_NOT_PAD else required_pad_id(tokenizer)
    main = tokenizer.model_input_names[0]
    return PadRequest(
        tokenizer, main, strategy, max_length, pad_to_multiple_of, side, with_mask, pad_id, pad_values or {}
    )

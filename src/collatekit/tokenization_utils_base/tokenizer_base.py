from collections.abc import Sequence
from typing import Any, cast

from .._mirror import pad_routes
from .._mirror.overrides import stock
from .._mirror.pad_lists import pad_example
from .._mirror.pad_request import PadRequest, pad_request
from .._mirror.pad_request import padding_strategy as as_strategy
from .._mirror.strategy import PaddingStrategy
from ..columns.conventions import PadValues
from ..columns.table import Features
from ..tokenizer_protocol import Tokenizer
from .batch_encoding import BatchEncoding
from .enums import TensorType
from .special_tokens import SpecialTokens


@stock
class PreTrainedTokenizerBase(SpecialTokens):
    """What collators need from a tokenizer: special tokens and padding.

    The overlay lends `pad` and `_pad` to transformers' class, so they may use only what that class has too.
    """

    model_input_names: Sequence[str] = ["input_ids", "attention_mask"]
    model_max_length: int = int(1e30)
    padding_side: str = "right"
    truncation_side: str = "right"
    pad_token_type_id: int = 0

    def pad(
        self,
        encoded_inputs: Features,
        padding: bool | str | PaddingStrategy = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_attention_mask: bool | None = None,
        return_tensors: str | TensorType | None = None,
        verbose: bool = True,
        *,
        pad_values: PadValues | None = None,
    ) -> BatchEncoding[Any]:
        """Pad a list of rows or a dict of columns into a `BatchEncoding`. One example is also padded in place.

        `padding` is `True` or `"longest"`, `"max_length"`, or `False`. Ids that are arrays or tensors give the same
        kind back unless `return_tensors` says otherwise. `pad_values` maps further columns to their fillers.
        """
        side: Any = padding_side
        with_mask: Any = return_attention_mask
        tensors: Any = return_tensors
        if type(side) is bool or isinstance(with_mask, str):
            # Before 4.45 there was no padding_side, so later positional arguments came one place earlier.
            if type(tensors) is bool:
                verbose, tensors = tensors, None
            side, with_mask, tensors = None, side, with_mask or tensors
        tokenizer = cast(Tokenizer, self)
        request = pad_request(tokenizer, padding, max_length, pad_to_multiple_of, side, with_mask, verbose)
        return cast("BatchEncoding[Any]", pad_routes.pad(tokenizer, encoded_inputs, request, tensors, pad_values))

    def _pad(
        self,
        encoded_inputs: dict[str, Any],
        max_length: int | None = None,
        padding_strategy: PaddingStrategy = PaddingStrategy.DO_NOT_PAD,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_attention_mask: bool | None = None,
    ) -> dict[str, Any]:
        """Pad one example in place. If a tokenizer overrides this, `pad` calls the override for every row."""
        side: Any = padding_side
        if type(side) is bool:  # see `pad`
            side, return_attention_mask = None, side
        strategy = as_strategy(padding_strategy)
        pad_id = None if strategy is PaddingStrategy.DO_NOT_PAD else self.pad_token_id
        request = PadRequest(strategy, max_length, pad_to_multiple_of, side, return_attention_mask, pad_id)
        pad_example(cast(Tokenizer, self), encoded_inputs, request)
        return encoded_inputs

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        """1 for each special token of an encoded row, 0 for the others."""
        if not already_has_special_tokens:
            raise NotImplementedError(
                "Pass an encoded row with already_has_special_tokens=True, or tokenize with "
                "return_special_tokens_mask=True."
            )
        if token_ids_1 is not None:
            raise ValueError("An encoded row holds both texts of a pair already. Leave token_ids_1 out.")
        special = frozenset(self.all_special_ids)
        return [int(token in special) for token in map(int, token_ids_0)]

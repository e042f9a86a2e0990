from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, cast

from tokenizers import AddedToken

from .._mirror.padding.lists import pad_example
from .._mirror.padding.request import PaddingStrategy, PadRequest, pad_request
from .._mirror.padding.request import padding_strategy as as_strategy
from .._mirror.padding.routes import pad
from .._mirror.subclassing.overrides import stock
from ..pickles import PickledAsData, Values
from ..rows.conventions import PadValues
from ..rows.table import Features
from ..tokenizer_protocol import Tokenizer
from .batch_encoding import BatchEncoding
from .enums import TensorType

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# The key in 4.x and the key in 5.x. In both releases, the second may also be a dict of named tokens.
EXTRA_KEYS = ("additional_special_tokens", "extra_special_tokens")
# Tokens with roles of a model's own, such as `image_token`.
NAMED_KEY = "model_specific_special_tokens"
TOKEN_KEYS = (*ROLES, *EXTRA_KEYS, NAMED_KEY)

Token: TypeAlias = str | AddedToken
Value = TypeVar("Value")


def _text(key: str, token: object) -> str:
    if not isinstance(token, str) and not hasattr(token, "content"):
        by_id = f", or set {key}_id" if key in ROLES else ""
        raise ValueError(f"{key}={token!r} is not a token. Pass the token as a string{by_id}.")
    return str(token)


class _Role(Generic[Value]):
    """An attribute such as `pad_token`, or one such as `pad_token_id`. Both read and write the token's text."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.role, self.is_id = name.removesuffix("_id"), name.endswith("_id")

    def __get__(self, tokenizer: "PreTrainedTokenizerBase | None", owner: type | None = None) -> Value | None:
        if tokenizer is None:
            return cast(Value, self)
        token = tokenizer._roles.get(self.role)
        return cast(Value, tokenizer.convert_tokens_to_ids(token) if self.is_id and token is not None else token)

    def __set__(self, tokenizer: "PreTrainedTokenizerBase", value: Value | AddedToken | None) -> None:
        is_id = self.is_id and value is not None
        tokenizer._set_role(self.role, tokenizer.convert_ids_to_tokens(value) if is_id else value)


@stock
class PreTrainedTokenizerBase(PickledAsData, ABC):
    """The abstract base of collatekit's tokenizer. It has what collators need: special tokens and padding.

    A subclass writes `convert_tokens_to_ids`, `convert_ids_to_tokens` and `add_tokens`.

    Example:
        >>> from collatekit import PreTrainedTokenizerBase, PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> isinstance(tokenizer, PreTrainedTokenizerBase), tokenizer.pad_token, tokenizer.pad_token_id
        (True, '[PAD]', 0)
    """

    model_input_names: Sequence[str] = ["input_ids", "attention_mask"]
    model_max_length: int = int(1e30)
    padding_side: str = "right"
    truncation_side: str = "right"
    pad_token_type_id: int = 0

    bos_token, bos_token_id = _Role[str](), _Role[int]()
    eos_token, eos_token_id = _Role[str](), _Role[int]()
    unk_token, unk_token_id = _Role[str](), _Role[int]()
    sep_token, sep_token_id = _Role[str](), _Role[int]()
    pad_token, pad_token_id = _Role[str](), _Role[int]()
    cls_token, cls_token_id = _Role[str](), _Role[int]()
    mask_token, mask_token_id = _Role[str](), _Role[int]()

    _other_settings: Mapping[str, object] = MappingProxyType({})  # We do not use these, but save them again.
    _collatekit_private = ("_roles", "_other_settings")

    def __init__(self) -> None:
        self._roles: dict[str, str | None] = {}
        self.extra_special_tokens: list[str] = []

    def _collatekit_save(self) -> Values:
        return {"roles": dict(self._roles), "other_settings": dict(self._other_settings)}

    def _collatekit_load(self, values: Values) -> None:
        self._roles, self._other_settings = values["roles"], values["other_settings"]

    def _set_role(self, role: str, token: object) -> None:
        self._roles[role] = None if token is None else _text(role, token)

    if not TYPE_CHECKING:  # A type checker would otherwise accept every misspelt attribute.

        def __getattr__(self, name: str) -> str | int | None:
            """Roles of a model's own, such as `image_token` and `image_token_id`."""
            roles = vars(self).get("_roles", {})  # It is missing during unpickling.
            if name in roles:
                return roles[name]
            if (role := name.removesuffix("_id")) in roles:
                return self.convert_tokens_to_ids(roles[role])
            return object.__getattribute__(self, name)

        def __setattr__(self, name: str, value: object) -> None:
            if name in vars(self).get("_roles", {}):
                self._set_role(name, value)
            else:
                super().__setattr__(name, value)

    @abstractmethod
    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        """Return the id of one token, or a list of ids if `tokens` is a list."""

    @abstractmethod
    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        """Return the token of one id, or a list of tokens for `ids`. `skip_special_tokens` leaves special ones out."""

    @abstractmethod
    def add_tokens(self, new_tokens: Token | Sequence[Token], special_tokens: bool = False) -> int:
        """Add `new_tokens` to the vocabulary, as special ones if `special_tokens` is set. Return how many were new."""

    @property
    def additional_special_tokens(self) -> list[str]:
        """The name that transformers 4.x has for `extra_special_tokens`."""
        return self.extra_special_tokens

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """The special tokens that have a role, such as `pad_token`, by that role."""
        return {role: token for role in (*ROLES, *self._roles) if (token := self._roles.get(role)) is not None}

    @property
    def all_special_tokens(self) -> list[str]:
        """All special tokens, with or without a role."""
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self.extra_special_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        """The ids of all special tokens."""
        return [index for index in self.convert_tokens_to_ids(self.all_special_tokens) if index is not None]

    def add_special_tokens(
        self, special_tokens_dict: Mapping[str, object], replace_extra_special_tokens: bool = True
    ) -> int:
        """Set special tokens, and add those that the vocabulary lacks. Return how many were added.

        Args:
            special_tokens_dict: The tokens by role, such as `{"pad_token": "[PAD]"}`.
            replace_extra_special_tokens: Replace the list of extra special tokens. With False, the list is extended.
        """
        unknown = special_tokens_dict.keys() - {*TOKEN_KEYS, *self._roles}
        if unknown:
            raise ValueError(f"The special token keys {sorted(unknown)} are unknown. Use {list(TOKEN_KEYS)}.")
        tokens: list[Token | None] = []
        for key, value in special_tokens_dict.items():
            if key in (EXTRA_KEYS[1], NAMED_KEY) and isinstance(value, Mapping):
                for name, token in value.items():
                    self._set_role(name, token)
                tokens += value.values()
            elif key == NAMED_KEY:
                raise ValueError(f"{key}={value!r} does not map names to tokens. Pass a dict.")
            elif key in EXTRA_KEYS:
                if isinstance(value, str) or not isinstance(value, Sequence):
                    raise ValueError(f"{key}={value!r} is not a list. Pass a list of tokens.")
                kept = [] if replace_extra_special_tokens else self.extra_special_tokens
                texts = [_text(f"{key}[{index}]", token) for index, token in enumerate(value)]
                self.extra_special_tokens = list(dict.fromkeys([*kept, *texts]))
                tokens += value
            else:
                self._set_role(key, value)
                tokens.append(value)
        return self.add_tokens([token for token in tokens if token is not None], special_tokens=True)

    # The overlay puts `pad` and `_pad` on transformers' class too, so they may use only what both classes have.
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
    ) -> BatchEncoding:
        """Pad rows that are already tokenized, and return a `BatchEncoding`.

        Args:
            encoded_inputs: A list of rows, a mapping of columns, or one example. One example is also padded in place.
            padding: True or "longest" pads to the longest row, "max_length" pads to `max_length`, and False does not
                pad.
            max_length: The width for padding="max_length". Longer rows are not truncated.
            pad_to_multiple_of: Round the width up to a multiple of this number.
            padding_side: "left" or "right". The default is the tokenizer's own.
            return_attention_mask: Add an attention mask. By default, the tokenizer's `model_input_names` decide.
            return_tensors: The framework of the result. By default, it is that of the ids, and lists give lists.
            verbose: Warn about a `max_length` that has no effect.
            pad_values: The value to pad each further column with, such as `{"tags": -100}`.

        Example:
            >>> from collatekit import PreTrainedTokenizerFast
            >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
            >>> tokenizer.pad([{"input_ids": [5, 6]}, {"input_ids": [7]}], padding_side="left")
            {'input_ids': [[5, 6], [0, 7]], 'attention_mask': [[1, 1], [0, 1]]}
        """
        side, with_mask, tensors = cast("tuple[Any, ...]", (padding_side, return_attention_mask, return_tensors))
        if type(side) is bool or isinstance(with_mask, str):
            # Before 4.45 there was no padding_side, so later positional arguments came one place earlier.
            if type(tensors) is bool:
                verbose, tensors = tensors, None
            side, with_mask, tensors = None, side, with_mask or tensors
        tokenizer = cast(Tokenizer, self)
        request = pad_request(tokenizer, padding, max_length, pad_to_multiple_of, side, with_mask, verbose, pad_values)
        return cast(BatchEncoding, pad(request, encoded_inputs, tensors))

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
        side: str | bool | None = padding_side
        if isinstance(side, bool):  # see `pad`
            side, return_attention_mask = None, side
        tokenizer, strategy = cast(Tokenizer, self), as_strategy(padding_strategy)
        pad_id = None if strategy is PaddingStrategy.DO_NOT_PAD else self.pad_token_id
        settings = strategy, max_length, pad_to_multiple_of, side, return_attention_mask, pad_id
        request = PadRequest(tokenizer, self.model_input_names[0], *settings, pad_values={})
        pad_example(request, encoded_inputs)
        return encoded_inputs

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        """Return 1 for each special token of an encoded row, and 0 for the other tokens.

        Args:
            token_ids_0: The ids of the row.
            token_ids_1: It has to be `None`, because an encoded row already holds both texts of a pair.
            already_has_special_tokens: It has to be True.
        """
        if not already_has_special_tokens:
            raise NotImplementedError(
                "This tokenizer can only mark special tokens that are already in the ids. Pass "
                "already_has_special_tokens=True, or tokenize with return_special_tokens_mask=True."
            )
        if token_ids_1 is not None:
            raise ValueError("token_ids_1 cannot be used with already_has_special_tokens=True. Pass only token_ids_0.")
        special = frozenset(self.all_special_ids)
        return [int(token in special) for token in map(int, token_ids_0)]

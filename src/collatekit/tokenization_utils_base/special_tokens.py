"""The tokens that have a role, such as `pad_token`, each with its id."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# The name in 4.x, and in 5.x.
EXTRA_KEYS = ("additional_special_tokens", "extra_special_tokens")


class _Role:
    def __set_name__(self, owner: type, name: str) -> None:
        self.role = name.removesuffix("_id")

    def __get__(self, tokenizer: Any, owner: type | None = None) -> Any:
        return self if tokenizer is None else tokenizer._roles.get(self.role)

    def __set__(self, tokenizer: Any, token: Any) -> None:
        if token is not None and not isinstance(token, str) and not hasattr(token, "content"):
            raise ValueError(f"{self.role}={token!r} is not a token. Pass its text, or set {self.role}_id.")
        tokenizer._roles[self.role] = None if token is None else str(token)


class _RoleId(_Role):
    def __get__(self, tokenizer: Any, owner: type | None = None) -> Any:
        token = super().__get__(tokenizer, owner)
        return tokenizer.convert_tokens_to_ids(token) if isinstance(token, str) else token

    def __set__(self, tokenizer: Any, token_id: int | None) -> None:
        super().__set__(tokenizer, None if token_id is None else tokenizer.convert_ids_to_tokens(token_id))


class SpecialTokens(ABC):
    bos_token, bos_token_id = _Role(), _RoleId()
    eos_token, eos_token_id = _Role(), _RoleId()
    unk_token, unk_token_id = _Role(), _RoleId()
    sep_token, sep_token_id = _Role(), _RoleId()
    pad_token, pad_token_id = _Role(), _RoleId()
    cls_token, cls_token_id = _Role(), _RoleId()
    mask_token, mask_token_id = _Role(), _RoleId()

    def __init__(self) -> None:
        self._roles: dict[str, str | None] = {}
        self.extra_special_tokens: list[str] = []

    @abstractmethod
    def convert_tokens_to_ids(self, tokens: Any) -> Any: ...

    @abstractmethod
    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any: ...

    @abstractmethod
    def add_tokens(self, new_tokens: Any, special_tokens: bool = False) -> int:
        """Add tokens to the vocabulary, and return by how many it grew."""

    @property
    def additional_special_tokens(self) -> list[str]:
        return self.extra_special_tokens

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return {role: token for role in ROLES if (token := self._roles.get(role)) is not None}

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self.extra_special_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        return list(self.convert_tokens_to_ids(self.all_special_tokens))

    def add_special_tokens(
        self, special_tokens_dict: Mapping[str, Any], replace_extra_special_tokens: bool = True
    ) -> int:
        """Give tokens their roles, add those that the vocabulary lacks, and return how many that were."""
        unknown = special_tokens_dict.keys() - {*ROLES, *EXTRA_KEYS}
        if unknown:
            raise ValueError(f"{sorted(unknown)} are no roles of special tokens. Use {[*ROLES, *EXTRA_KEYS]}.")
        tokens: list[Any] = []
        for key, value in special_tokens_dict.items():
            if key in EXTRA_KEYS:
                if isinstance(value, str) or not isinstance(value, Sequence):
                    raise ValueError(f"{key}={value!r} is not a list of tokens. Put it in one.")
                kept = [] if replace_extra_special_tokens else self.extra_special_tokens
                self.extra_special_tokens = list(dict.fromkeys([*kept, *map(str, value)]))
                tokens += value
            else:
                setattr(self, key, value)
                tokens += [] if value is None else [value]
        return self.add_tokens(tokens, special_tokens=True)

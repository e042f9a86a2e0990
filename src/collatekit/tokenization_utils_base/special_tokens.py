"""The tokens that have a role, such as `pad_token`, each with its id."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, Self, TypeAlias, TypeVar, overload

from tokenizers import AddedToken

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# The name in 4.x, and in 5.x. In both, the second may instead hold tokens by name.
EXTRA_KEYS = ("additional_special_tokens", "extra_special_tokens")
# Tokens with roles of a model's own, such as `image_token`.
NAMED_KEY = "model_specific_special_tokens"
TOKEN_KEYS = (*ROLES, *EXTRA_KEYS, NAMED_KEY)

Token: TypeAlias = str | AddedToken
Value = TypeVar("Value")


def _text(key: str, token: object) -> str:
    if not isinstance(token, str) and not hasattr(token, "content"):
        by_id = f", or set {key}_id" if key in ROLES else ""
        raise ValueError(f"{key}={token!r} is not a token. Pass its text{by_id}.")
    return str(token)


class _Role(ABC, Generic[Value]):
    def __set_name__(self, owner: type, name: str) -> None:
        self.role = name.removesuffix("_id")

    @overload
    def __get__(self, tokenizer: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, tokenizer: "SpecialTokens", owner: type | None = None) -> Value | None: ...
    def __get__(self, tokenizer: "SpecialTokens | None", owner: type | None = None) -> Self | Value | None:
        if tokenizer is None:
            return self
        token = tokenizer._roles.get(self.role)
        return None if token is None else self.read(tokenizer, token)

    @abstractmethod
    def read(self, tokenizer: "SpecialTokens", token: str) -> Value | None: ...


class _RoleText(_Role[str]):
    def read(self, tokenizer: "SpecialTokens", token: str) -> str:
        return token

    def __set__(self, tokenizer: "SpecialTokens", token: Token | None) -> None:
        tokenizer._set_role(self.role, token)


class _RoleId(_Role[int]):
    def read(self, tokenizer: "SpecialTokens", token: str) -> int | None:
        return tokenizer.convert_tokens_to_ids(token)

    def __set__(self, tokenizer: "SpecialTokens", token_id: int | None) -> None:
        tokenizer._set_role(self.role, None if token_id is None else tokenizer.convert_ids_to_tokens(token_id))


class SpecialTokens(ABC):
    bos_token, bos_token_id = _RoleText(), _RoleId()
    eos_token, eos_token_id = _RoleText(), _RoleId()
    unk_token, unk_token_id = _RoleText(), _RoleId()
    sep_token, sep_token_id = _RoleText(), _RoleId()
    pad_token, pad_token_id = _RoleText(), _RoleId()
    cls_token, cls_token_id = _RoleText(), _RoleId()
    mask_token, mask_token_id = _RoleText(), _RoleId()

    def __init__(self) -> None:
        self._roles: dict[str, str | None] = {}
        self.extra_special_tokens: list[str] = []

    def _set_role(self, role: str, token: object) -> None:
        self._roles[role] = None if token is None else _text(role, token)

    if not TYPE_CHECKING:  # or a type checker would take every misspelt attribute for a role

        def __getattr__(self, name: str) -> str | int | None:
            """Roles of a model's own, such as `image_token` and `image_token_id`."""
            roles = vars(self).get("_roles", {})  # not there yet while unpickling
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

    @overload
    def convert_tokens_to_ids(self, tokens: str | None) -> int | None: ...  # type: ignore[overload-overlap]
    @overload
    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int | None]: ...
    @abstractmethod
    def convert_tokens_to_ids(self, tokens: str | Iterable[str] | None) -> int | list[int | None] | None: ...

    @overload
    def convert_ids_to_tokens(self, ids: int, skip_special_tokens: bool = False) -> str | None: ...
    @overload
    def convert_ids_to_tokens(self, ids: Iterable[int], skip_special_tokens: bool = False) -> list[str | None]: ...
    @abstractmethod
    def convert_ids_to_tokens(
        self, ids: int | Iterable[int], skip_special_tokens: bool = False
    ) -> str | list[str | None] | None: ...

    @abstractmethod
    def add_tokens(self, new_tokens: Token | Sequence[Token], special_tokens: bool = False) -> int:
        """Add tokens to the vocabulary, and return by how many it grew."""

    @property
    def additional_special_tokens(self) -> list[str]:
        return self.extra_special_tokens

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return {role: token for role in (*ROLES, *self._roles) if (token := self._roles.get(role)) is not None}

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self.extra_special_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        return [index for index in self.convert_tokens_to_ids(self.all_special_tokens) if index is not None]

    def add_special_tokens(
        self, special_tokens_dict: Mapping[str, object], replace_extra_special_tokens: bool = True
    ) -> int:
        """Give tokens their roles, add those that the vocabulary lacks, and return how many that were."""
        unknown = special_tokens_dict.keys() - {*TOKEN_KEYS, *self._roles}
        if unknown:
            raise ValueError(f"{sorted(unknown)} are no roles of special tokens. Use {list(TOKEN_KEYS)}.")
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
                    raise ValueError(f"{key}={value!r} is not a list of tokens. Put it in one.")
                kept = [] if replace_extra_special_tokens else self.extra_special_tokens
                texts = [_text(f"{key}[{index}]", token) for index, token in enumerate(value)]
                self.extra_special_tokens = list(dict.fromkeys([*kept, *texts]))
                tokens += value
            else:
                self._set_role(key, value)
                tokens.append(value)
        return self.add_tokens([token for token in tokens if token is not None], special_tokens=True)

import copy
import json
import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias, cast, overload

from tokenizers import Tokenizer, models

from .._mirror.padding.request import PaddingStrategy
from ..layout.padded import check_size
from ..rows.values import to_python
from .batch_encoding import BatchEncoding
from .encoding import ATTRIBUTES, as_batch, configure
from .enums import TensorType, TruncationStrategy
from .tokenizer_base import ROLES, TOKEN_KEYS, PreTrainedTokenizerBase, Token
from .tokenizer_files import CONFIG_FILE, TOKENIZER_FILE, describe, read_pretrained, read_tokenizer, write_templates
from .tokenizer_settings import SETTINGS, checked_settings
from .tokenizer_source import TokenizerSource

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")
# Scripts pass these to `AutoTokenizer`, often along with the model's. None changes what tokenizer.json does.
_WITHOUT_EFFECT = (
    *("use_fast", "trust_remote_code", "code_revision", "resume_download", "verbose"),
    *("config", "device_map", "dtype", "torch_dtype"),
)
_NO_SPACE_BEFORE = (".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re")

# One text, a batch of texts or one text in words, or a batch of texts in words.
Texts: TypeAlias = str | Iterable[str] | Iterable[Sequence[str]]

# The backend keeps the padding and truncation of the last call, so threads take turns. A fork waits for its turn too.
_backend_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    release = _backend_lock.release
    os.register_at_fork(before=_backend_lock.acquire, after_in_parent=release, after_in_child=release)


class PreTrainedTokenizerFast(PreTrainedTokenizerBase):
    """A small tokenizer on top of the `tokenizers` library, for programs that do not use transformers.

    Args:
        tokenizer_object: A `tokenizers.Tokenizer`. It is copied.
        tokenizer_file: The path of a tokenizer.json, instead of `tokenizer_object`.
        add_prefix_space: For byte-level tokenizers, encode the first word as if a space came before it.
        **kwargs: Special tokens, such as `pad_token="[PAD]"`, and settings, such as `padding_side="left"`.

    Example:
        >>> from collatekit import PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> tokenizer("hello world")["input_ids"]
        [101, 7592, 2088, 102]
    """

    is_fast = True
    clean_up_tokenization_spaces = False
    split_special_tokens = False
    chat_template: str | dict[str, str] | None = None

    def __init__(
        self,
        tokenizer_object: Tokenizer | None = None,
        *,
        tokenizer_file: str | os.PathLike[str] | None = None,
        add_prefix_space: bool | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__()
        unknown = kwargs.keys() - {*TOKEN_KEYS, *SETTINGS}
        if unknown:
            raise TypeError(f"Unknown keywords {sorted(unknown)}. Use {[*TOKEN_KEYS, *SETTINGS]}.")
        if tokenizer_file is not None:
            backend = read_tokenizer(Path(tokenizer_file))
        elif isinstance(tokenizer_object, Tokenizer):
            backend = copy.deepcopy(tokenizer_object)
        else:
            raise ValueError("No tokenizer was given. Pass tokenizer_object or tokenizer_file, or use from_pretrained.")
        self.backend_tokenizer = backend
        settings = checked_settings(kwargs | {"add_prefix_space": add_prefix_space})
        tokens = {key: value for key, value in kwargs.items() if key in TOKEN_KEYS}
        if "add_prefix_space" in settings:
            if not hasattr(backend.pre_tokenizer, "add_prefix_space"):
                raise ValueError("add_prefix_space is for byte-level tokenizers, such as GPT-2's. Leave it out.")
            backend.pre_tokenizer.add_prefix_space = settings.pop("add_prefix_space")
        if stored := backend.padding:
            tokens = {"pad_token": stored["pad_token"]} | tokens
            settings.setdefault("padding_side", stored["direction"])
        for key, value in settings.items():
            setattr(self, key, value)
        self.add_special_tokens(tokens)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Self:
        """Load a tokenizer that has a tokenizer.json.

        Args:
            pretrained_model_name_or_path: A folder, or the name of a model on the Hugging Face Hub.
            **kwargs: Keywords of the constructor, or options of the hub, such as `revision` and `token`.
        """
        if "use_auth_token" in kwargs:  # This was its name before 4.32.
            kwargs.setdefault("token", kwargs.pop("use_auth_token"))
        hub_options = {key: kwargs.pop(key) for key in _HUB_OPTIONS if key in kwargs}
        source = TokenizerSource(os.fspath(pretrained_model_name_or_path), **hub_options)
        backend, stored, others = read_pretrained(source)
        kwargs = {key: value for key, value in (stored | kwargs).items() if key not in _WITHOUT_EFFECT}
        tokenizer = cls(backend, **kwargs)
        tokenizer._other_settings = others
        return tokenizer

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> tuple[str, ...]:
        """Write the tokenizer to `save_directory`, and return the paths. transformers can load it too."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        templates = write_templates(folder, self.chat_template)
        (folder / CONFIG_FILE).write_text(json.dumps(self._config(), indent=2))
        self._unconfigured_backend().save(str(folder / TOKENIZER_FILE))
        return tuple(map(str, (folder / CONFIG_FILE, folder / TOKENIZER_FILE, *templates)))

    def _config(self) -> dict[str, object]:
        backend = self.backend_tokenizer
        config = {**self._other_settings, **self.special_tokens_map}
        attributes = [key for key in SETTINGS if key not in ("add_prefix_space", "chat_template")]
        config |= {key: getattr(self, key) for key in (*attributes, *ROLES, "additional_special_tokens")}
        if named := {name: token for name, token in self.special_tokens_map.items() if name not in ROLES}:
            config["extra_special_tokens"] = named  # the one form that both 4.x and 5.x read
        if hasattr(backend.pre_tokenizer, "add_prefix_space"):
            config["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
        added = sorted(backend.get_added_tokens_decoder().items())
        config["added_tokens_decoder"] = {index: describe(token) for index, token in added}
        # Any other class would build its own pipeline, and not take tokenizer.json as it is.
        return config | {"tokenizer_class": "PreTrainedTokenizerFast"}

    def _unconfigured_backend(self) -> Tokenizer:
        with _backend_lock:
            self.backend_tokenizer.no_padding()
            self.backend_tokenizer.no_truncation()
        return self.backend_tokenizer

    def __getstate__(self) -> dict[str, object]:
        # The settings of the last call must not change the pickle, which `datasets` hashes.
        return self.__dict__ | {"backend_tokenizer": self._unconfigured_backend()}

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary without added tokens."""
        return int(self.backend_tokenizer.get_vocab_size(with_added_tokens=False))

    def get_vocab(self) -> dict[str, int]:
        """Return the id of every token, including the added ones."""
        return dict(self.backend_tokenizer.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        """Return the id of every added token."""
        return {token.content: index for index, token in self.backend_tokenizer.get_added_tokens_decoder().items()}

    def add_tokens(self, new_tokens: Token | Sequence[Token], special_tokens: bool = False) -> int:
        """Add `new_tokens` to the vocabulary, as special ones if `special_tokens` is set. Return how many were new."""
        tokens = list(new_tokens) if isinstance(new_tokens, (list, tuple)) else [new_tokens]
        # Adding a token again would reset its options, such as stripping the space before RoBERTa's mask.
        added = self.get_added_vocab()
        tokens = [token for token in tokens if not isinstance(token, str) or token not in added]
        if not tokens:
            return 0
        before = len(self)
        (self.backend_tokenizer.add_special_tokens if special_tokens else self.backend_tokenizer.add_tokens)(tokens)
        return len(self) - before

    @overload
    def convert_tokens_to_ids(self, tokens: str | None) -> int | None: ...  # type: ignore[overload-overlap]
    @overload
    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int | None]: ...
    def convert_tokens_to_ids(self, tokens: str | Iterable[str] | None) -> int | list[int | None] | None:
        """Return the id of one token, or a list of ids if `tokens` is a list. Unknown tokens get the unknown id."""
        if not isinstance(tokens, str):
            return None if tokens is None else [self.convert_tokens_to_ids(token) for token in tokens]
        index: int | None = self.backend_tokenizer.token_to_id(tokens)
        if index is None and self.unk_token is not None:
            index = self.backend_tokenizer.token_to_id(self.unk_token)
        return index

    @overload
    def convert_ids_to_tokens(self, ids: int, skip_special_tokens: bool = False) -> str | None: ...
    @overload
    def convert_ids_to_tokens(self, ids: Iterable[int], skip_special_tokens: bool = False) -> list[str | None]: ...
    def convert_ids_to_tokens(
        self, ids: int | Iterable[int], skip_special_tokens: bool = False
    ) -> str | list[str | None] | None:
        """Return the token of one id, or a list of tokens for `ids`. `skip_special_tokens` leaves special ones out."""
        ids = to_python(ids)
        if isinstance(ids, int):
            token: str | None = self.backend_tokenizer.id_to_token(ids)
            return token
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        return [self.backend_tokenizer.id_to_token(index) for index in ids if index not in skipped]

    def __call__(
        self,
        text: Texts | None = None,
        text_pair: Texts | None = None,
        text_target: Texts | None = None,
        text_pair_target: Texts | None = None,
        add_special_tokens: bool = True,
        padding: bool | str | PaddingStrategy = False,
        truncation: bool | str | TruncationStrategy | None = None,
        max_length: int | None = None,
        stride: int = 0,
        is_split_into_words: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_tensors: str | TensorType | None = None,
        return_token_type_ids: bool | None = None,
        return_attention_mask: bool | None = None,
        return_overflowing_tokens: bool = False,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        return_length: bool = False,
        verbose: bool = True,
    ) -> BatchEncoding:
        """Encode one text or a batch of texts, alone or in pairs.

        Args:
            text: One text, or a list of texts.
            text_pair: The second text of each pair.
            text_target: Target texts. Their ids become `labels`.
            text_pair_target: The second text of each target pair.
            add_special_tokens: Add the tokens that the model expects around a text, such as [CLS].
            padding: True or "longest" pads to the longest row, "max_length" pads to `max_length`, and False does not
                pad.
            truncation: True or a `TruncationStrategy` cuts rows to `max_length`.
            max_length: The length to truncate or pad to. The default is `model_max_length`.
            stride: How many tokens each overflowing window shares with the one before it.
            is_split_into_words: Each text is a list of words.
            pad_to_multiple_of: Round the width up to a multiple of this number.
            padding_side: "left" or "right". The default is the tokenizer's own.
            return_tensors: The framework of the result. The default is lists.
            return_token_type_ids, return_attention_mask: Add that column. By default, `model_input_names` decide.
            return_overflowing_tokens: Return the truncated tokens as further rows.
            return_special_tokens_mask: Add a column that is 1 for the special tokens.
            return_offsets_mapping: Add each token's start and end in the text.
            return_length: Add the length of each row.
            verbose: Warn about a `max_length` that has no effect.
        """
        if text is None and text_target is None:
            raise ValueError("There is nothing to encode. Pass text, text_target or both.")
        asked = [True, return_token_type_ids, return_attention_mask, return_special_tokens_mask, return_offsets_mapping]
        names = [
            name
            for name, wanted in zip(ATTRIBUTES, asked, strict=True)
            if wanted or (wanted is None and name in self.model_input_names)
        ]

        def encode(first: Texts | None, second: Texts | None) -> BatchEncoding:
            inputs, batched = as_batch(first, second, is_split_into_words)
            with _backend_lock:
                width = configure(
                    self, padding, truncation, max_length, stride, pad_to_multiple_of, padding_side, verbose
                )
                check_size("input_ids", (len(inputs), width), len(inputs) * width * 8 * len(names))
                self.backend_tokenizer.encode_special_tokens = self.split_special_tokens  # Pickling loses this.
                encoded = self.backend_tokenizer.encode_batch(
                    inputs, is_pretokenized=is_split_into_words, add_special_tokens=add_special_tokens
                )
            windows = [[row, *row.overflowing] if return_overflowing_tokens else [row] for row in encoded]
            rows = [row for group in windows for row in group]
            columns = {name: [getattr(row, ATTRIBUTES[name]) for row in rows] for name in names}
            if not (batched or return_tensors or return_overflowing_tokens):
                columns = {name: values[0] for name, values in columns.items()}
            if return_length:
                columns["length"] = list(map(len, rows))
            if return_overflowing_tokens:
                columns["overflow_to_sample_mapping"] = [index for index, group in enumerate(windows) for _ in group]
            return BatchEncoding(columns, rows, return_tensors)

        if text is None:
            return encode(text_target, text_pair_target)
        batch = encode(text, text_pair)
        if text_target is not None:
            batch["labels"] = encode(text_target, text_pair_target)["input_ids"]
        return batch

    def encode(self, text: Texts, text_pair: Texts | None = None, **kwargs: Any) -> Any:
        """Return only the ids of `text` and `text_pair`. The `kwargs` are those of calling the tokenizer."""
        return self(text, text_pair, **kwargs)["input_ids"]

    def tokenize(self, text: str, pair: str | None = None, add_special_tokens: bool = False) -> list[str]:
        """Return the tokens of `text` and `pair` as strings. `add_special_tokens` adds those such as [CLS]."""
        return self(text, pair, add_special_tokens=add_special_tokens).tokens()

    def decode(
        self,
        token_ids: int | Iterable[int] | Iterable[Iterable[int]],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str | list[str]:
        """Turn ids back into text.

        Args:
            token_ids: One row of ids, which gives a string, or a batch, which gives a list of strings.
            skip_special_tokens: Leave out the special tokens.
            clean_up_tokenization_spaces: Remove the spaces before punctuation. The default is the tokenizer's own.
        """
        ids = to_python(token_ids)
        ids = [ids] if isinstance(ids, int) else ids
        if ids and isinstance(ids[0], list):
            return self.batch_decode(ids, skip_special_tokens, clean_up_tokenization_spaces)
        text: str = self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        if clean_up_tokenization_spaces is None:
            clean_up_tokenization_spaces = self.clean_up_tokenization_spaces
        # BPE keeps the text's own spaces, so there is nothing to clean up.
        if clean_up_tokenization_spaces and not isinstance(self.backend_tokenizer.model, models.BPE):
            for piece in _NO_SPACE_BEFORE:
                text = text.replace(" " + piece, piece.strip())
        return text

    def batch_decode(
        self,
        sequences: Iterable[int] | Iterable[Iterable[int]],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> list[str]:
        """Turn a batch of ids into a list of texts.

        Args:
            sequences: The rows of ids.
            skip_special_tokens: Leave out the special tokens.
            clean_up_tokenization_spaces: Remove the spaces before punctuation. The default is the tokenizer's own.
        """
        rows = to_python(sequences)
        rows = [rows] if rows and isinstance(rows[0], int) else rows
        return [cast(str, self.decode(row, skip_special_tokens, clean_up_tokenization_spaces)) for row in rows]

"""What the audit knows of the tokenizer, the model and the trainer."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..chat.turns import TurnReader, stop_token_ids, turn_reader
from ..models import runner_for
from ..models.facts import HeadKind, head_kind, is_model, is_peft_wrapper, text_config
from ..objectives.spelling import added_tokens
from ..objectives.vocabulary import vocabulary_size

if TYPE_CHECKING:
    from ..trainer.copied_trainer import TrainerCopy

_END_OF_TURN = re.compile(r"end|eot|eom|return|\|call\|", re.IGNORECASE)
_PLACEHOLDERS = [f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index")]


class TrainingSetup:
    def __init__(self, tokenizers: Iterable[object], model: object, trainer: "TrainerCopy | None" = None) -> None:
        """It takes the first of the `tokenizers` that has a vocabulary, which a feature extractor lacks."""
        given = [one for one in tokenizers if one is not None]
        if not given:
            raise ValueError("The collator has no tokenizer. Pass one, as in audit(..., tokenizer=tokenizer).")
        self._processor = next((one for one in given if hasattr(one, "decode")), given[0])
        self.tokenizer: Any = getattr(self._processor, "tokenizer", self._processor)
        self.model, self.trainer, self.runner = model, trainer, runner_for(model)
        self.config = getattr(model, "config", None) if self.runner is None else self.runner.config
        self.is_encoder_decoder = bool(getattr(self.config, "is_encoder_decoder", False))

    @functools.cached_property
    def head(self) -> HeadKind | None:
        """A module of the user's may put any head on the model that it holds."""
        model = None if self.runner is None else self.runner.model
        return head_kind(model) if model is not None and (is_model(model) or is_peft_wrapper(model)) else None

    @property
    def classifies(self) -> bool:
        return self.head in ("sequence", "token")

    @property
    def generates(self) -> bool:
        """Whether the model is a decoder with a head for the next token."""
        return not self.is_encoder_decoder and self.head in ("causal", "seq2seq")

    def token(self, role: str) -> int | None:
        index = getattr(self.tokenizer, f"{role}_token_id", None)
        return index if isinstance(index, int) else None

    @functools.cached_property
    def special_ids(self) -> list[int]:
        return list(getattr(self.tokenizer, "all_special_ids", ()))

    @functools.cached_property
    def added_tokens(self) -> Mapping[str, int]:
        return added_tokens(self.tokenizer)

    @functools.cached_property
    def start_ids(self) -> list[int]:
        return [index for index in map(self.token, ("bos", "cls")) if index is not None]

    @functools.cached_property
    def pad_is_also_a_token(self) -> bool:
        return self.token("pad") in (*self.end_ids, *self.start_ids, self.token("unk"))

    @functools.cached_property
    def placeholder_ids(self) -> list[int]:
        """The tokens that stand for the features of an image, a video or a sound."""
        owners = (self.config, self._processor, self.tokenizer)
        named = {getattr(owner, name, None) for owner in owners for name in _PLACEHOLDERS}
        return [index for index in named if isinstance(index, int)]

    @functools.cached_property
    def decoder_start(self) -> int | None:
        """The token that the model puts before the labels by itself."""
        stated = getattr(self.config, "decoder_start_token_id", None)
        return self.added_tokens.get("<|startoftranscript|>") if stated is None else int(stated)

    @functools.cached_property
    def generation_stops(self) -> list[int] | None:
        """The tokens at which `generate` will stop after training. `None` if there is no generation config."""
        config = getattr(self.model if self.runner is None else self.runner.model, "generation_config", None)
        if config is None:
            return None
        stated = list(config.eos_token_id) if isinstance(config.eos_token_id, Iterable) else [config.eos_token_id]
        added = self.token("eos") if self.trainer is not None and self.trainer.aligns_special_tokens else None
        return [index for index in (*stated, added) if index is not None]

    @functools.cached_property
    def model_pad_id(self) -> int | None:
        """The pad id that the model will have in training."""
        if self.trainer is not None and self.trainer.aligns_special_tokens and self.token("pad") is not None:
            return self.token("pad")
        return getattr(text_config(self.config), "pad_token_id", None)

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """EOS, the tokens that end a turn in the chat template, and the special tokens at which `generate` stops."""
        template = getattr(self.tokenizer, "chat_template", None)
        ends = stop_token_ids(self.tokenizer) if template else frozenset()
        if ends is None:  # Our own tokenizer renders no template, so the tokens' names have to tell.
            in_template = ((token, index) for token, index in self.added_tokens.items() if token in str(template))
            ends = frozenset(index for token, index in in_template if _END_OF_TURN.search(token))
        # A config that was never filled in names an ordinary token, such as 2.
        special = {*self.special_ids, *self.added_tokens.values()}
        stops = [index for index in self.generation_stops or () if index in special or not special]
        return [index for index in dict.fromkeys([self.token("eos"), *ends, *stops]) if index is not None]

    @functools.cached_property
    def turn_reader(self) -> TurnReader | None:
        return turn_reader(self.tokenizer) if getattr(self.tokenizer, "chat_template", None) else None

    @functools.cached_property
    def id_limit(self) -> float:
        sizes = (vocabulary_size(self.tokenizer), self.runner and self.runner.vocabulary_size)
        return min((size for size in sizes if size), default=math.inf)

    @functools.cached_property
    def label_limit(self) -> float:
        """A decoder may have a vocabulary of its own."""
        head = self.runner and getattr(self.runner.model, "get_output_embeddings", lambda: None)()
        size: int | None = getattr(head, "out_features", None)
        if self.runner is None or size in (None, self.runner.vocabulary_size):
            return self.id_limit
        return size or math.inf

    @functools.cached_property
    def class_limit(self) -> float:
        """With one output, the labels are 0 and 1 at most."""
        return max(getattr(self.config, "num_labels", math.inf), 2) if self.classifies else math.inf

    def limit(self, *names: str) -> float:
        """The first of these sizes that the model's config states."""
        sizes = (getattr(text_config(self.config), name, None) for name in names)
        return next((size for size in sizes if isinstance(size, int) and size > 0), math.inf)

    @functools.cached_property
    def position_limit(self) -> float:
        return self.limit("max_position_embeddings") - (0 if self.runner is None else self.runner.reserved_positions)

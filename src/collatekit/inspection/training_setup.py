"""What the audit knows of the tokenizer, the model and the trainer."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends import Array
from ..chat.turns import TurnReader, stop_token_ids, turn_reader
from ..models import runner_for
from ..models.facts import head_kind, is_model, is_peft_wrapper, placeholder_ids, text_config
from ..objectives.spelling import added_tokens
from ..objectives.vocabulary import vocabulary_size
from ..rows.processors import is_processor
from .dataset_rows import letters
from .faults import running_users_code
from .printing import decoded

if TYPE_CHECKING:
    from ..trainer.copied_trainer import TrainerCopy

_END_OF_TURN = re.compile(r"end|eot|eom|return|\|call\|", re.IGNORECASE)


class TrainingSetup:
    def __init__(self, tokenizers: Iterable[object], model: object, trainer: "TrainerCopy | None" = None) -> None:
        """It takes the first of the `tokenizers` that has a vocabulary, which a feature extractor lacks."""
        if not (given := [one for one in tokenizers if one is not None]):
            raise ValueError("The collator has no tokenizer. Pass one, as in audit(..., tokenizer=tokenizer).")
        processor: Any = next((one for one in given if hasattr(one, "decode")), given[0])
        self.tokenizer: Any = getattr(processor, "tokenizer", processor)
        self.model, self.trainer, self.runner = model, trainer, runner_for(model)
        self.has_own_loss = trainer is not None and trainer.has_own_loss
        module: Any = model if self.runner is None else self.runner.model
        self.config = getattr(module, "config", None)
        self.is_encoder_decoder = bool(getattr(self.config, "is_encoder_decoder", False))
        # A module of the user's may put any head on the model that it holds.
        self.head = head_kind(module) if is_model(module) or is_peft_wrapper(module) else None
        self.classifies: bool = self.head in ("sequence", "token")
        self.class_names = {at: str(name) for at, name in (getattr(self.config, "id2label", None) or {}).items()}
        self.generates = not self.is_encoder_decoder and self.head in ("causal", "seq2seq")

        self.pad_id, self.added_tokens = self.token("pad"), added_tokens(self.tokenizer)
        self.special_ids = list(getattr(self.tokenizer, "all_special_ids", ()))
        self.control_ids = {*self.special_ids, *self.added_tokens.values()}
        self.start_ids = [index for index in map(self.token, ("bos", "cls")) if index is not None]
        self.placeholder_ids = [at for one in (self.config, processor, self.tokenizer) for at in placeholder_ids(one)]
        # In `train`, the model gets the pad id and the EOS of the trainer's tokenizer.
        aligns = trainer is not None and trainer.aligns_special_tokens
        own_pad_id = getattr(text_config(self.config), "pad_token_id", None)
        self.model_pad_id = self.pad_id if aligns and self.pad_id is not None else own_pad_id
        stops: Any = getattr(getattr(module, "generation_config", None), "eos_token_id", None)
        self.generation_stops: list[Any] = [*np.ravel(stops).tolist(), self.token("eos") if aligns else None]
        self.has_generation_config = getattr(module, "generation_config", None) is not None
        self.template = getattr(processor, "chat_template", None) or getattr(self.tokenizer, "chat_template", None)
        self._renderer = processor if is_processor(processor) and processor.chat_template else self.tokenizer
        self.turn_reader: TurnReader | None = turn_reader(self._renderer) if self.template else None
        self.end_ids = self._end_ids()
        self.pad_is_also_a_token = self.pad_id in (*self.end_ids, *self.start_ids, self.token("unk"))

        self.embedded = None if self.runner is None else self.runner.vocabulary_size
        self.id_limit: float = min(filter(None, (vocabulary_size(self.tokenizer), self.embedded)), default=math.inf)
        head = self.runner and getattr(module, "get_output_embeddings", lambda: None)()
        size: Any = getattr(head, "out_features", None)  # A decoder may have a vocabulary of its own.
        # Resizing leaves the `out_features` of a tied head as it was.
        size = size and max(size, len(getattr(head, "weight", ())))
        self.label_limit: float = self.id_limit if size in (None, self.embedded) else size

        self.how_to_remake = "Make the rows with tokenize_chats."
        if trainer is not None and trainer.prepares_rows:
            option = ", with assistant_only_loss=True" * hasattr(trainer.args, "assistant_only_loss")
            self.how_to_remake = f"Give the trainer lists of messages, and let it apply the chat template{option}."

    def _end_ids(self) -> list[int]:
        """EOS, the tokens that end a turn in the chat template, and the special tokens at which `generate` stops."""
        ends = stop_token_ids(self._renderer) if self.template else frozenset()
        if ends is None:  # Our own tokenizer renders no template, so the tokens' names have to tell.
            in_template = ((token, index) for token, index in self.added_tokens.items() if token in str(self.template))
            ends = frozenset(index for token, index in in_template if _END_OF_TURN.search(token))
        # A config that was never filled in names an ordinary token, such as 2.
        stops = [index for index in self.generation_stops if index in self.control_ids or not self.control_ids]
        return [index for index in dict.fromkeys([self.token("eos"), *ends, *stops]) if index is not None]

    def encoded(self, *texts: str, add_special_tokens: bool = True) -> Mapping[str, list[int]]:
        with running_users_code():
            return dict(self.tokenizer(*texts, add_special_tokens=add_special_tokens))

    def token(self, role: str) -> int | None:
        index = getattr(self.tokenizer, f"{role}_token_id", None)
        return index if isinstance(index, int) else None

    def limit(self, *names: str) -> float:
        """The first of these sizes that the model's config states."""
        sizes = (getattr(text_config(self.config), name, None) for name in names)
        return next((size for size in sizes if isinstance(size, int) and size > 0), math.inf)

    def words(self, ids: Array) -> Array:
        """The ids without the special and the added tokens."""
        return np.array([index for index in ids.tolist() if index not in self.control_ids], np.int64)

    def is_blank(self, ids: Array) -> bool:
        """Whether there are only a few spaces and end tokens."""
        return len(ids) < 8 and not decoded(self.tokenizer, ids[~np.isin(ids, self.end_ids)]).strip()

    def letters(self, ids: Array) -> str:
        """The letters and digits that these tokens spell."""
        return letters(decoded(self.tokenizer, ids))

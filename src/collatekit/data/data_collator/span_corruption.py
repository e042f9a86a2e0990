"""Span corruption, in the module that its pickles name. It has a `generator`, as upstream's seeded collators do."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..._mirror.masking.seeded import Drawing, SeededCollator
from ..._mirror.released import ReleasedCollator, ReleasedSteps
from ..._mirror.subclassing.overrides import stock
from ...backends import Backend
from ...collators.span_corruption import SpanCorruption
from ...rows.table import Features

if TYPE_CHECKING:
    from collatekit import BatchEncoding


@stock
@dataclass
class DataCollatorForSpanCorruption(ReleasedCollator, SeededCollator, SpanCorruption):
    """T5's objective. Sentinels replace random spans of each row, and the labels spell those spans out.

    Args:
        tokenizer: It needs an EOS token, and the sentinels `<extra_id_0>`, `<extra_id_1>` and so on.
        noise_density: The share of the tokens that goes into spans.
        mean_span_length: The mean number of tokens in a span.

    The other arguments are those of `Collator`.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> batch = collatekit.DataCollatorForSpanCorruption(tokenizer, seed=0)([tokenizer("The cat is on the mat")])
        >>> tokenizer.decode(batch["input_ids"][0]), tokenizer.decode(batch["labels"][0])
        ('The cat is on the<extra_id_0></s>', '<extra_id_0> mat</s>')
    """

    _collatekit_steps = ReleasedSteps
    _collatekit_first_options = ("pad_to_multiple_of", "seed", "rng", "id_column")

    def _collatekit_batch(self, features: Features, backend: Backend) -> "BatchEncoding[Any]":
        return self._collate(features, backend)

    def _generator(self, backend: Backend, seed: int | None) -> contextlib.AbstractContextManager[object]:
        return Drawing(self).generator(backend)

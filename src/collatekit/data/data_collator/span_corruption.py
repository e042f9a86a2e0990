"""Where pickles look for span corruption. Its stream is reached as those of upstream's collators are."""

import contextlib
from dataclasses import dataclass

from ..._mirror.overrides import stock
from ..._mirror.released import CallsByFramework
from ..._mirror.seeded import Drawing, SeededCollator
from ...backends import Backend
from ...collators.span_corruption import SpanCorruption


@stock
@dataclass
class DataCollatorForSpanCorruption(CallsByFramework, SeededCollator, SpanCorruption):
    """T5's objective: spans of each row give way to sentinels, and the labels spell the spans out.

    It returns `input_ids`, `attention_mask` and `labels`. Its other options are those of `Collator`.
    """

    def _generator(self, backend: Backend, seed: int | None) -> contextlib.AbstractContextManager[object]:
        return Drawing(self).generator(backend)

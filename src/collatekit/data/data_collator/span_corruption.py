import bisect
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..._mirror.calls import deliver, read_batch
from ..._mirror.dtypes import for_backend
from ..._mirror.grid import take_names
from ..._mirror.overrides import stock
from ..._mirror.pad_request import required_pad_id
from ..._mirror.seeded import Drawing, SeededCollator
from ..._mirror.tokenizer_padding import pads_on_left
from ...backends import Array, Backend
from ...columns.container import new_batch
from ...columns.conventions import IGNORED_LABEL
from ...columns.errors import bad_length, check_count, check_probability
from ...columns.layout import Layout, Room, round_up
from ...columns.reading import Ragged
from ...columns.segments import Segments
from ...columns.table import Features, Table
from ...columns.tokens import drop_padding, keep_tokens, take_token_columns
from ...objectives.spans import corrupt_spans, noise_counts
from ...randomness.source import Rng


@stock
@dataclass
class DataCollatorForSpanCorruption(SeededCollator):
    """T5's objective: spans of each row give way to sentinels, and the labels spell the spans out.

    It returns `input_ids`, `attention_mask` and `labels`. `seed`, `rng` and `id_column` are as for
    `DataCollatorForLanguageModeling`.
    """

    tokenizer: Any
    noise_density: float = 0.15
    mean_span_length: float = 3.0
    _: KW_ONLY
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    rng: Rng = "stream"
    id_column: str | None = None

    def __post_init__(self) -> None:
        Drawing(self)
        self._counts(np.zeros(0, np.int64))
        if self.tokenizer.eos_token_id is None or not len(self._sentinels(1)):
            raise ValueError(
                "Span corruption needs an eos_token and the sentinels <extra_id_0>, <extra_id_1> and so on. "
                "Use T5's tokenizer, or add them with tokenizer.add_special_tokens."
            )

    def raw_length(self, input_length: int) -> int:
        """The most tokens, the EOS aside, that a row can have if its inputs are to fit in `input_length`."""
        limit = check_count("input_length", input_length)

        def corrupted_length(length: int) -> int:
            noise, spans = self._counts(np.array([length]))
            return int(length - noise[0] + spans[0] + 1)

        return bisect.bisect_right(range(2**40), limit, key=corrupted_length) - 1

    def _counts(self, lengths: Array) -> tuple[Array, Array]:
        mean: object = self.mean_span_length
        if not isinstance(mean, numbers.Real) or not float(mean) > 0:
            raise ValueError(f"mean_span_length={mean!r} is not a length. Pass a number above 0.")
        density = check_probability("noise_density", self.noise_density)
        if density in (0, 1):
            raise ValueError(
                f"noise_density={self.noise_density} leaves no noise or no text. Pass a number in between."
            )
        return noise_counts(lengths, density, float(mean))

    def _sentinels(self, count: int) -> Array:
        """The first `count` sentinels, or as many as there are."""
        ids = self.tokenizer.convert_tokens_to_ids([f"<extra_id_{number}>" for number in range(count)])
        unknown = (None, self.tokenizer.unk_token_id)
        return np.array(ids[: next((place for place, index in enumerate(ids) if index in unknown), count)], np.int64)

    def _texts(self, table: Table) -> Ragged:
        """The rows without padding and without their final EOS."""
        table.require("input_ids")
        wanted = Table(
            {
                name: table.require(name)
                for name in ("input_ids", "attention_mask")
                if name in table or name in table.gaps
            }
        )
        columns = drop_padding(take_token_columns(wanted, ["attention_mask"]))
        pad_id, eos_id = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        if pad_id not in (None, eos_id):
            columns = keep_tokens(columns, columns["input_ids"].values != pad_id)
        ids = columns["input_ids"]
        rows = Segments(ids.lengths)
        lasts = np.compress(rows.lengths, rows.ends - 1)
        keep = np.ones(rows.total, bool)
        keep[lasts] = ids.values[lasts] != eos_id
        return keep_tokens(columns, keep)["input_ids"]

    def _collatekit_batch(self, features: Features, backend: Backend) -> Any:
        table = read_batch(features)
        names = take_names(table, self.id_column)
        ids, lengths, _ = self._texts(table)
        for_backend("input_ids", ids, backend)  # refused before anything is drawn
        rows = Segments(lengths)
        noise, spans = self._counts(rows.lengths)
        sentinels = self._sentinels(int(spans.max()))
        if len(sentinels) < spans.max():
            row = int(spans.argmax())
            problem = f"which makes {spans[row]} spans, but the tokenizer has {len(sentinels)} sentinels"
            fix = "Shorten the rows, raise mean_span_length, lower noise_density, or add <extra_id_N> tokens."
            raise bad_length("input_ids", row, lengths[row], problem, fix)
        # A decoder reads its labels from the left, whichever side the inputs are padded on.
        inputs_layout = self._layout("input_ids", rows.lengths - noise + spans + 1, pads_on_left(self.tokenizer))
        labels_layout = self._layout("labels", noise + spans + 1, left=False)
        pad_id = 0 if inputs_layout.is_full else required_pad_id(self.tokenizer)
        with Drawing(self).draws(backend, ids, rows, names) as draws:
            inputs, labels = corrupt_spans(draws, ids, rows, noise, spans, sentinels, self.tokenizer.eos_token_id)
        batch = {
            "input_ids": inputs_layout.place(inputs, pad_id),
            "attention_mask": inputs_layout.filled.astype(np.int64),
            "labels": labels_layout.place(labels, IGNORED_LABEL),
        }
        return deliver(new_batch(batch), backend, table)

    def _layout(self, name: str, lengths: Array, left: bool) -> Layout:
        return Layout(name, lengths.tolist(), round_up(int(lengths.max()), self.pad_to_multiple_of), left, Room(2))

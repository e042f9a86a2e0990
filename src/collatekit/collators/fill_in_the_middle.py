"""Fill in the middle, which teaches a causal model to write between two texts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..backends import Array
from ..errors import check_count, check_probability
from ..randomness.named import Random
from ..rows.conventions import TOKENIZER_NOTES
from ..rows.ragged import Ragged, Rows
from ..tokenizer_protocol import Tokenizer
from .batch import Batch, Value
from .causal import DataCollatorForCausalLM
from .preparing import Steps
from .returned import refuse_left_behind

# The marks of the prefix, the suffix and the middle, as tokenizers spell them.
_SPELLINGS = [
    *(
        [form.format(part) for part in ("prefix", "suffix", "middle")]
        for form in ("<fim_{}>", "<|fim_{}|>", "<fim-{}>", "<[fim-{}]>")
    ),
    *([form.format(part) for part in ("PRE", "SUF", "MID")] for form in ("\u2581<{}>", "<{}>")),
    [f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")],
    ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"],
]
_HEAD, _PREFIX, _MIDDLE, _SUFFIX, _TAIL, _PRE, _SUF, _MID = range(8)
_ORDERS = np.array(
    [
        [_HEAD, _PRE, _PREFIX, _MIDDLE, _SUF, _SUFFIX, _MID, _TAIL],  # unchanged, where the marks are empty
        [_HEAD, _PRE, _PREFIX, _SUF, _SUFFIX, _MID, _MIDDLE, _TAIL],
        [_HEAD, _PRE, _SUF, _SUFFIX, _MID, _PREFIX, _MIDDLE, _TAIL],
    ]
)


@dataclass(kw_only=True)
class DataCollatorForFillInTheMiddle(DataCollatorForCausalLM):
    """Teaches a causal model to write between two texts. It moves a random middle part of a row to the row's end.

    A row becomes `PRE prefix SUF suffix MID middle`, or else `PRE SUF suffix MID prefix middle`. A leading BOS and a
    final EOS stay where they are. The labels are those of `DataCollatorForCausalLM`. To pack, pass `reserve=3` to
    `PackedDataset`, which leaves room for the marks.

    Args:
        tokenizer: It gives the pad token, and the three marks if it spells them as a known code model does.
        rate: The probability that a row is reordered.
        spm_rate: The probability that a reordered row gets the second order, with the suffix first.
        marks: The ids of PRE, SUF and MID.
        ignore_token_ids: Tokens that are never scored.

    The other arguments are those of `Collator`.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> options = {"marks": (97, 98, 99), "rate": 1, "spm_rate": 0, "seed": 0, "rng": "example"}
        >>> collatekit.DataCollatorForFillInTheMiddle(tokenizer, **options)([[5, 6, 7, 8]])["input_ids"].tolist()
        [[97, 98, 6, 7, 8, 99, 5]]
    """

    rate: float = 0.5
    spm_rate: float = 0.5
    marks: Sequence[int] | None = None

    _collatekit_steps = Steps

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settings()

    def transform(self, batch: Batch, random: Random) -> dict[str, Value]:
        rate, spm_rate, marks = self._settings()
        ids = batch["input_ids"]
        chosen = random.per_row("fim") < rate
        examples = ids.rows
        tail = _is_token(ids, examples.ends - 1, self.tokenizer.eos_token_id, ids.lengths > 0)
        head = _is_token(ids, examples.starts, self.tokenizer.bos_token_id, ids.lengths > tail)
        shares = np.sort([random.per_row(name) for name in ("first cut", "second cut")], 0)
        cuts = head + (shares * (ids.lengths - head - tail + 1)).astype(np.int64)
        edges = np.array([0 * head, head, *cuts, ids.lengths - tail, ids.lengths])

        # Eight stretches a row, of the tokens and of the three marks that are put after them.
        starts = np.concatenate([edges[:-1] + examples.starts, len(ids.values) + np.indices((3, len(ids)))[0]])
        lengths = np.concatenate([edges[1:] - edges[:-1], [chosen] * 3])
        order = _ORDERS[chosen * (1 + (random.per_row("spm") < spm_rate))], np.arange(len(ids))[:, None]
        sources, rows = Rows(lengths[order].ravel()).indices(starts[order].ravel()), Rows(lengths.sum(0))
        others = (name for name in batch if name not in ("labels", *TOKENIZER_NOTES))
        columns = {name: batch[name] for name in others if not batch.goes_with_ids(name)}
        refuse_left_behind(batch, columns, "fill in the middle reorders the tokens")
        for name, column in super().transform(batch, random).items():
            if name != "position_ids" and isinstance(column, Ragged):
                blank = np.zeros((3, *column.values.shape[1:]), column.values.dtype)
                added = marks if name in ("input_ids", "labels") else blank
                columns[name] = Ragged(np.concatenate([column.values, added])[sources], rows)
        return columns

    def _settings(self) -> tuple[float, float, Array]:
        if self.marks is not None and len(self.marks) != 3:
            raise ValueError(f"marks={self.marks!r} does not have three ids. Pass the ids of PRE, SUF and MID.")
        given = _usual_marks(self.tokenizer) if self.marks is None else self.marks
        marks = [check_count("marks", mark, 0) for mark in given]
        return check_probability("rate", self.rate), check_probability("spm_rate", self.spm_rate), np.array(marks)


def _is_token(ids: Ragged, places: Array, token: int | None, among: Array) -> Array:
    """1 for those rows `among` which the token is at the place, and 0 for the others."""
    found = np.zeros(len(places), np.int64)
    if token is not None:
        found[among] = ids.values[places[among]] == token
    return found


def _usual_marks(tokenizer: Tokenizer) -> list[int]:
    unknown = {None, tokenizer.unk_token_id}
    for spelling in _SPELLINGS:
        marks = tokenizer.convert_tokens_to_ids(spelling)
        if unknown.isdisjoint(marks):
            return list(marks)
    raise ValueError(
        f"The tokenizer has no marks such as {_SPELLINGS[0]}. Add them with tokenizer.add_tokens and resize the "
        "model's embeddings, or pass the ids of yours as marks=(pre, suf, mid)."
    )

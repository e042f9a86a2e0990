"""Faults on the way from the dataset to the batch."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...backends import preserving_generators, to_numpy
from ...rehearsal import rehearsal
from ...rows.conventions import LOSS_MASKS
from ...rows.values import is_sequence, to_python
from ...trainer.copied_loader import LoaderCopy
from ...trainer.copied_state import fresh
from ..batch_group import BatchGroup
from ..collated_batch import TARGET_NAMES, CollatedBatch
from ..dataset_rows import length_of
from ..faults import CannotCheck, Fault, described
from ..model_questions import ModelQuestions
from ..training_setup import TrainingSetup
from .registry import CHECKS, Check, Found, check, rows

UNREADABLE = "unreadable_batches"
_TRIES = 3  # batches that are collated again
_MOST_CELLS = 2**18  # in such a batch, if its rows are compared

CHECKS["refused"] = Check(
    "refused", "The collator or the loader raises an error on these rows.", "Follow the error, or filter the rows out."
)
CHECKS["dropped_column"] = Check(
    "dropped_column",
    "Trainer removes a column that would have changed the tokens, labels, weights or boundaries of these rows.",
    "Pass remove_unused_columns=False to TrainingArguments, and remove the columns that you do not need yourself.",
)


@check(rows)
def unreadable_batches(group: BatchGroup) -> Found:
    """The audit cannot find the tokens or the targets. This code is in unchecked, and never in rows.
    Fix: Name the ids 'input_ids' and the targets 'labels', or check the batches yourself and ignore this code."""
    first, setup = group.batches[0], group.setup
    is_known = group.has_labels.any() or group.objective == "seq2seq" or not group.loader.is_training
    if setup.trainer is not None and setup.generates:
        is_known |= group.scoring.is_traced
    else:  # Several texts in a row are each other's targets, and a loss may make its own for whole rows.
        is_known |= len(group.ids) > len(group.rows) or any(map(TARGET_NAMES.search, first.arrays))
        with contextlib.suppress(CannotCheck):
            is_known = is_known or ((setup.head is None or setup.has_own_loss) and group.usual_step().loss is not None)
    has_tokens = first.texts or first.has_media or group.objective == "seq2seq"
    if not has_tokens or not is_known:
        lacking = "targets" if has_tokens else "tokens"
        raise CannotCheck(f"The audit cannot find the {lacking} in {list(group.keys)}. {CHECKS[UNREADABLE].fix}")
    yield from ()


@check(rows, sampled=True, compares=True)
def mixed_rows(group: BatchGroup) -> Found:
    """The collator gives these rows other labels or fewer tokens in a batch than it gives them alone.
    Fix: Keep each row whole. Sort or filter the rows before you read their columns."""
    batches = list(itertools.takewhile(lambda batch: batch.size <= _MOST_CELLS, group.batches[:_TRIES]))
    if not group.parts or all(len(batch.rows) == 1 for batch in batches):
        return
    collator, alone = group.loader.spare_collator(), []
    for batch, at in ((one, at) for one in batches for at in range(len(one.rows))):
        try:
            made = collator(fresh(given := [batch.rows[at]]))
        except Exception as error:
            raise CannotCheck(f"The collator refuses a single row ({described(error)}). Look at a batch.") from None
        alone.append(CollatedBatch([batch.numbers[at]], [batch.stored[at]], given, made, group.questions))
    apart, together = (BatchGroup(one, group.scoring, group.questions) for one in (alone, batches))
    if (kept := (together.ids.rows.total + 1) / (apart.ids.rows.total + 1)) < 0.75:
        yield Fault(group.places, f"The batches have {kept:.0%} of their rows' tokens")
    before, after = _labelled_examples(apart), _labelled_examples(together)
    has_same = all(sorted(one[side] for one in before) == sorted(one[side] for one in after) for side in (0, 1))
    is_mixed, cause = has_same and sorted(before) != sorted(after), "The labels are in another order than the inputs"
    yield Fault(group.places if is_mixed else [], cause, compared=together.places)


def _labelled_examples(group: BatchGroup) -> list[tuple[bytes, bytes]]:
    texts = [b"".join(group.inputs.example(at).tobytes() for at in own) for own in group.by_row(group.owners)]
    owners = group.outputs.ids.spread(group.outputs.owners)
    labels = group.row_labels() or [group.outputs.labels[owners == place] for place in group.places]
    return [(text, own.tobytes()) for text, own in zip(texts, labels, strict=True)]


def collate_what_works(loader: LoaderCopy, given: list[Any]) -> tuple[Any, dict[int, str]]:
    """The batch of the rows that the collator takes, and the error of each other row by its index."""

    def attempt(indices: Sequence[int]) -> tuple[Any, str]:
        try:
            return loader.collate([given[index] for index in indices]), ""
        except Exception as error:  # Our errors count rows within the batch, and the report counts in the dataset.
            return None, described(error).replace("', row 0: ", "': ", 1)

    rest, errors = list(range(len(given))), dict[int, str]()
    while (result := attempt(rest))[1] and rest:
        alone = {index: error for index in rest if (error := attempt([index])[1])}
        # A row that is fine alone may not go with the others, for example because it lacks a key.
        odd = (index for index in rest[::-1] if not attempt([other for other in rest if other != index])[1])
        errors |= alone or {next(odd, rest[-1]): result[1]}
        rest = [index for index in rest if index not in errors]
    return result[0], errors


def dropped_columns(questions: ModelQuestions, stored: list[Any], passed: list[Any]) -> Iterator[tuple[str, list[int]]]:
    """Each removed column that matters, and the indices of the rows that lose it."""
    loader, dicts = questions.loader, {index: row for index, row in enumerate(stored) if isinstance(row, dict)}

    def batch_with(*names: str) -> list[object]:
        given = [
            kept | {name: row[name] for name in names if name in row} for row, kept in zip(stored, passed, strict=True)
        ]
        with rehearsal(), preserving_generators():  # Both batches get the same draws.
            batch = loader.spare_collator()(fresh(given))
        return [to_python(batch.get(key)) for key in ("input_ids", "labels", "position_ids")]

    for name in sorted({name for row in dicts.values() for name in row if name not in (loader.kept_columns or ())}):
        tries: list[bool] = questions.once(("removed", name), list)
        if any(tries) or len(tries) < _TRIES:
            indices = [index for index, row in dicts.items() if _says_something(name, row, questions.setup)]
            if indices and not any(tries):
                tries.append(False)
                with contextlib.suppress(Exception):  # If the collator refuses the rows, that is another finding.
                    is_for_the_loss = questions.setup.has_own_loss and name.endswith(("weight", "weights"))
                    tries[-1] = is_for_the_loss or batch_with() != batch_with(name)
            yield from [(name, indices)] if indices and any(tries) else ()


def _says_something(name: str, row: Mapping[str, Any], setup: TrainingSetup) -> bool:
    value: Any = row.get(name)
    if not is_sequence(value):
        return value is not None
    if name == "special_tokens_mask" and len(value) == length_of(row, "input_ids"):  # A collator finds those itself.
        return len(setup.words(to_numpy(row["input_ids"])[to_numpy(value) != 0])) > 0
    return not to_numpy(value).all() if name in LOSS_MASKS else len(value) > 1 or name != "seq_lengths"

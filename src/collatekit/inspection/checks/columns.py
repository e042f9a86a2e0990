"""Whether each column of a row has a text that suits its place in the loss."""

import itertools
import re

import numpy as np

from ..batch_group import BatchGroup
from ..column_names import ANSWERED, ASKED, SIDES
from ..dataset_rows import letters, words
from ..faults import Fault
from ..sample import places_of, sample_of
from .registry import Compared, Found, check_of_sample, with_records


@check_of_sample("causal", "seq2seq", "pairs", "rows", unless="equal_answers")
def swapped_columns(group: BatchGroup) -> Compared:
    """Two texts of these rows have changed places, so the model learns the opposite of what the records say.
    Fix: Swap them back. sentence-transformers goes by the order of the columns, and not by their names."""
    for row in with_records(group):
        is_exchange = len(row.inputs) == 1
        parts = list(map(letters, [row.prompt, row.answer] if is_exchange else row.inputs))
        # For each column, the only part of the row that has its text.
        ends = {name: row.column(name)[-256:] for name in {one.path[0] for one in row.texts}}
        holders = {name: [at for at, part in enumerate(parts) if end in part] for name, end in ends.items()}
        place = {name: own[0] for name, own in holders.items() if len(own) == 1}
        for first, second in itertools.product(ASKED, ANSWERED) if is_exchange else SIDES:
            if first in place and second in place:
                cause = f"The loss gets {second!r} in the place of {first!r}"
                cause = f"The model learns to write {first!r}, and {second!r} is not scored" if is_exchange else cause
                yield row.has(place[first] > place[second], 0.25, cause)
        fix = "Give each turn the role that it has in the record, and score only the assistant."
        for one in (one for one in row.texts if is_exchange and row.answer and one.role):
            # A short text may be a part of any other, so it has to be the whole last answer.
            if not one.letters[16:] and not row.seen.endswith(f"assistant{one.letters}{parts[1]}"):
                continue
            own, speaker = (1, "user") if one.role == "assistant" else (0, "assistant")
            # A prompt may quote earlier answers, so only a whole turn of the user counts.
            is_moved = group.chats and f"user{one.letters}" in row.seen if own else one.letters in parts[1]
            cause = f"The {speaker} says what the {one.role} says in the record"
            yield row.has(is_moved and one.letters not in parts[own], 0.25, cause, fix)
        # An encoder may get the newest turn first.
        for turns in row.conversations() if group.objective in ("causal", "pairs") else ():
            if len(starts := [row.seen.find(one.letters) for one in turns if one.is_whole]) > 1:
                is_mixed = starts != sorted(starts) and turns[0].role == "user"
                yield row.has(is_mixed, 0.25, "The turns are in another order than in the record", "Keep their order.")


@check_of_sample("rows", "classes", unless="single_class equal_rows", training_only=True)
def unsuitable_column(group: BatchGroup) -> Found:
    """The loss takes each column of these rows for a text to embed, and one of them does not suit that.
    Fix: Keep only the texts and a column named 'label' or 'score', with dataset.select_columns."""
    names = [text.name.removesuffix("_input_ids") for text in group.batches[0].texts]
    places = places_of(rows := [row for row in sample_of(group) if len(row.inputs) == len(names) > 1])
    for name, values in zip(names, zip(*(row.inputs for row in rows), strict=True), strict=False):
        are_ids = re.search(r"(^|_|^[qp]|doc)(id|idx|index|uuid|url)$", name) and re.search(r"\d", values[0])
        are_tags = len(names) > 2 and len(set(values)) <= len(rows) / 8 and max(map(len, map(words, values))) < 3
        cause = f"The column {name!r} has values such as {values[0][:40]!r}"
        yield Fault(places if are_ids or are_tags else [], cause).among(places)
    if rows and re.match(r"(search_)?(passage|document) ?:[^\0]*\0(search_)?query ?:", "\0".join(rows[0].inputs)):
        yield Fault(places, "The first text has the prefix of a passage", "Swap the prefixes.")
    if len(names) == 2 and not group.class_columns:  # The loss can only take the batch's other rows for negatives.
        cause = "A batch repeats a text, so a right pair counts as a wrong one"
        fix = 'Set batch_sampler="no_duplicates", so that such rows get into different batches.'
        yield Fault(sorted(repeated_in_their_batch(group) & {*places}), cause, fix).among(places, 0.5)


def repeated_in_their_batch(group: BatchGroup, positives_only: bool = False) -> set[int]:
    """The places of the rows that share a column's text with another row. The positive is named so, or comes second."""
    found = set[int]()
    for batch, text, _, places, *_ in group.parts if group.objective == "rows" else ():
        if len(batch.texts) > 1 and text.ids.shape[:-1] == places.shape:
            positives = next((one for one in batch.texts if "pos" in one.name), batch.texts[1])
            if text is positives or not positives_only:
                _, kinds, counts = np.unique(text.ids, axis=0, return_inverse=True, return_counts=True)
                found.update(places[counts[kinds] > 1].tolist())
    return found

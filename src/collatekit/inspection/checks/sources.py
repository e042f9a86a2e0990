"""Whether the rows have the texts of the records that they were made from, each in its place."""

import collections
import itertools
import re
from collections.abc import Iterator

import numpy as np

from ...backends import Array
from ..batch_group import BatchGroup
from ..dataset_rows import letters, text_of, texts_in, words
from ..faults import Fault
from ..sample import FEWEST_ROWS, SampledRow, by_cause, if_common, sample_of, sampled
from ..word_statistics import accuracy
from .registry import Found, check

# Datasets also hold notes that are not meant for the model, so only these usual names say that a column is.
_MEANT = re.compile(
    r"system(_prompt|_message)?|tools|functions|context|input|instruction|question|premise|hypothesis|passage|schema"
    r"|(sentence|text|question)_?[12ab]|messages|conversations?|prompt"
)
SIDES = [("chosen", "rejected"), ("positive", "negative"), ("pos", "neg"), ("preferred", "dispreferred")]
_ASKED = ("prompt", "instruction", "input", "source", "src", "article", "document", "dialogue")
_ANSWERED = ("completion", "response", "output", "target", "tgt", "summary", "highlights")
_OBSERVATION = re.compile(r"Action Input:.*\n\s*Observation: *(?!Thought|Final)\S")  # as in a ReAct trace
_CUT = "truncated_targets truncated_inputs"
_EXPLAINED = f"{_CUT} mixed_rows lost_prompt wrong_tokenizer unknown_tokens"


def with_records(group: BatchGroup) -> Array | None:
    places = [row.place for row in sample_of(group) if any(texts_in(row.record))]
    return np.array(places) if len(places) >= FEWEST_ROWS else None


@check(with_records, unless=f"{_EXPLAINED} only_eos_scored", sampled=True)
def lost_text(group: BatchGroup) -> Found:
    """A part of these rows' records does not reach the model.
    Fix: Put it into the text that you tokenize. If the model is not meant to see it, remove it from the records."""
    rows, reached = sample_of(group), collections.defaultdict[tuple[str, ...], dict[int, list[bool]]](dict)
    for row in rows if not group.batches[0].has_unseen_texts else ():
        for path, is_seen in _meant_texts(row, generates=group.objective in ("causal", "seq2seq")):
            reached[path].setdefault(row.place, []).append(is_seen)
    for path, found in reached.items():
        fix = "The chat template does not print it. Move it into the content, or use a template that does."
        lost = if_common([place for place in found if not any(found[place])], found, 0.5)
        yield Fault(lost, f"The text of {'.'.join(path)!r} is not among the tokens", fix if path[2:] else "")
        if group.questions.has_one_row_a_record and path[1:] == ("assistant", "content") and not rows[0].answers[1:]:
            lost = if_common([place for place in found if not all(found[place])], rows, 0.3)
            yield Fault(lost, "Some answers of the conversation are in no row", "Train on all of its turns.")
    yield from _lost_clues(rows)
    for cause, places in by_cause(rows, _cut_words, 0.5):
        yield Fault(places, cause, "Do not slice or index a string. Let the tokenizer truncate.")


def _meant_texts(row: SampledRow, generates: bool) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The keys of each text that is meant for the model, and whether the model gets that text."""
    seen = set(itertools.pairwise(words(row.text)))
    lacks_an_answer = generates and letters(row.answer) in ("", letters(text_of(row.record, "id")))
    meant = {*_ANSWERED * lacks_an_answer, *re.findall(r"\{(\w+)\}", row.text)}  # The latter were never filled in.
    for path, text in texts_in(row.record):
        pairs = set(itertools.pairwise(words(text)))
        is_meant = path[0] in meant or _MEANT.fullmatch(path[0])
        # In a message, a short value beside the content is a name or an id.
        is_a_note = path[1:] and (len(pairs) < 2 or re.search(r"(^|[ _])id\b|time|date|url|meta", " ".join(path[1:])))
        if path[-1] == "name" and "tool_calls" in path:  # The list of tools has the name too.
            yield path, letters(text) in letters(row.answer or row.text)
        elif is_meant and letters(text) and not is_a_note:
            # A row may be a window on the text.
            yield path, row.kept(text) > 0.6 or len(pairs & seen) > min(0.8 * len(pairs), max(0.4 * len(seen), 8))


def _lost_clues(rows: list[SampledRow]) -> Found:
    """A cleaner may remove the very words that decide the class."""
    labels = [row.label for row in rows]
    for name in rows[0].record if len(rows) >= 4 * FEWEST_ROWS and isinstance(labels[0], int) else ():
        texts = [text_of(row.record, name) for row in rows]
        is_cleaned = [set(words(row.text)) < set(words(text)) for row, text in zip(rows, texts, strict=True)]
        if np.mean(is_cleaned) < 0.4:
            continue
        by_chance = max(collections.Counter(labels).values()) / len(rows)
        if accuracy([row.text for row in rows], labels) < by_chance + 0.1 < accuracy(texts, labels) - 0.15:
            yield Fault([row.place for row in rows], f"The words of {name!r} that tell the label were removed")


def _cut_words(row: SampledRow) -> Iterator[str]:
    own = (row.answer or row.inputs[0]).strip().lower()
    texts = [(path, text.strip().lower()) for path, text in texts_in(row.record)]
    for path, text in texts if own and all(own != text for _, text in texts) else ():
        if text.startswith(own) and " " in text and text[len(own) - 1 : len(own) + 1].isalpha() and row.kept(text) < 1:
            yield f"The row ends inside a word of {'.'.join(path)!r}"


@check(with_records, "causal", "seq2seq", "pairs", "rows", "classes", unless="equal_answers", sampled=True)
def swapped_columns(group: BatchGroup) -> Found:
    """Two texts of these rows have changed places, so the model learns the opposite of what the records say.
    Fix: Swap them back. sentence-transformers goes by the order of the columns, and not by their names."""
    yield from (Fault(places, cause) for cause, places in by_cause(sample_of(group), _swaps, 0.25))


def _swaps(row: SampledRow) -> Iterator[str]:
    def place(name: str, texts: list[str]) -> int | None:
        """The index of the only one of the texts that has this column's text."""
        end = letters(text_of(row.record, name))[-256:]
        found = [at for at, text in enumerate(texts) if end and end in text]
        return found[0] if len(found) == 1 else None

    inputs, halves = list(map(letters, row.inputs)), [letters(row.prompt), letters(row.answer)]
    for better, worse in SIDES:
        first, second = place(better, inputs), place(worse, inputs)
        if first is not None and second is not None and first > second:
            yield f"The loss gets {worse!r} in the place of {better!r}"
    if len(inputs) == 1:
        written = [name for name in _ASKED if place(name, halves) == 1]
        unscored = [name for name in _ANSWERED if place(name, halves) == 0]
        for asked, answered in itertools.product(written, unscored):
            yield f"The model learns to write {asked!r}, and {answered!r} is not scored"


@check(sampled, "causal", unless=f"{_CUT} unscored_answer_start scored_prompt misaligned_labels", sampled=True)
def misplaced_mask(group: BatchGroup) -> Found:
    """The labels of these rows do not score exactly their answers.
    Fix: Tokenize the prompts and the answers apart, and mask the prompts by their lengths in tokens."""
    rows = [row for row in sample_of(group) if group.has_prompt[row.examples[0]]]
    yield from (Fault(places, cause) for cause, places in by_cause(rows, _wrong_boundary, 0.5))
    observed = if_common([row.place for row in rows if _OBSERVATION.search(row.answer)], rows, 0.3)
    yield Fault(observed, "A tool's observation is scored", "Give the observations the label -100, or the role tool.")
    is_hole = ~group.scored & np.roll(group.scored, 1) & np.roll(group.scored, -1) & (group.ids.positions() > 0)
    holes = group.inputs.at(is_hole & ~np.isin(group.ids.values, [*group.setup.end_ids, *group.setup.start_ids]))
    if not group.chats and if_common(holes.places, group.places, 0.15):
        yield holes._replace(cause="A single token inside the text is not scored", fix="Mask by place, and not by id.")
    has_scored_end = {}
    for index, turns in group.chats.items():
        start, answers = group.ids.rows.starts[index], [turn for turn in turns if turn.role == "assistant"]
        if len(answers) > 1 and answers[-1].stopped and group.target_counts[index]:
            has_scored_end[index] = group.scored[start + answers[-1].words : start + answers[-1].end].any()
    unscored = if_common((index for index in has_scored_end if not has_scored_end[index]), has_scored_end, 0.9)
    yield group.inputs.at_ends(unscored, "An earlier answer is scored, and the last one is not", "{remake}")


def _wrong_boundary(row: SampledRow) -> Iterator[str]:
    scored, texts = letters(row.answer), {name: letters(text_of(row.record, name)) for name in (*_ANSWERED, "answer")}
    for name, text in texts.items() if scored not in texts.values() and scored else ():
        if text and row.seen.count(text) and text.endswith(scored):
            # A mask may leave out the reasoning, which ends with a sign.
            yield from [f"The beginning of {name!r} is not scored"] * row.prompt.rstrip()[-1:].isalnum()
        elif text and scored.endswith(text):
            asked = [letters(text_of(row.record, one)) for one in (*_ASKED, "question")]
            before = scored.removesuffix(text)
            yield from ["The end of the prompt is scored"] * any(before[4:] and one.endswith(before) for one in asked)

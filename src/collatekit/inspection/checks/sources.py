"""Whether the rows have the texts of the records that they were made from, and score their answers."""

import collections
import itertools
import re
from collections.abc import Iterator

import numpy as np

from ..batch_group import BatchGroup
from ..dataset_rows import letters, text_of, words
from ..faults import CannotCheck, Fault
from ..sample import SampledRow, by_cause, if_common, places_of, word_pairs
from ..word_statistics import tells_far_more
from .columns import ANSWERED, ASKED
from .registry import UNSEEN_TEXTS, Found, check_of_sample, sampled, with_records

# Datasets also hold notes that are not meant for the model, so only these usual names say that a column is.
_MEANT = re.compile(
    r"system(_prompt|_message)?|tools|functions|context|input|instruction|question|premise|hypothesis|passage|schema"
    r"|(sentence|text|question)_?[12ab]|messages|conversations?|prompt"
)
_OBSERVATION = re.compile(r"Action Input:.*\n\s*Observation: *(?!Thought|Final)\S")  # as in a ReAct trace
_CUT = "truncated_targets truncated_inputs"
_EXPLAINED = (
    f"{_CUT} mixed_rows lost_prompt wrong_tokenizer unknown_tokens only_eos_scored mismatched_answers missing_answer "
    "misaligned_labels"
)


@check_of_sample(with_records, unless=_EXPLAINED)
def lost_text(group: BatchGroup, rows: list[SampledRow]) -> Found:
    """A part of these rows' records does not reach the model.
    Fix: Put it into the text that you tokenize. If the model is not meant to see it, remove it from the records."""
    if group.batches[0].has_unseen_texts:
        raise CannotCheck(UNSEEN_TEXTS)
    reached = collections.defaultdict[tuple[str, ...], dict[int, list[bool]]](dict)
    for row in rows:
        for path, is_seen in _meant_texts(row, generates=group.objective in ("causal", "seq2seq")):
            reached[path].setdefault(row.place, []).append(is_seen)
    for path, found in reached.items():
        fix = "The chat template does not print it. Move it into the content, or use a template that does."
        cause = f"The text of {'.'.join(path)!r} is not among the tokens"
        yield Fault([at for at in found if not any(found[at])], cause, fix if path[2:] else "").among(found, 0.5)
        if group.questions.has_one_row_a_record and path[1:] == ("assistant", "content") and not rows[0].answers[1:]:
            lost, cause = [at for at in found if not all(found[at])], "Some answers of the conversation are in no row"
            yield Fault(lost, cause, "Train on all of its turns.").among(places_of(rows), 0.3)
    # A cleaner may remove what decides the class.
    for name in rows[0].record if isinstance(rows[0].label, int) else ():
        wholes = [text_of(row.record, name) for row in rows]
        is_cleaned = np.mean([{*words(row.text)} < {*words(one)} for row, one in zip(rows, wholes, strict=True)]) > 0.4
        if is_cleaned and tells_far_more(wholes, rows):
            yield Fault(places_of(rows), f"The words of {name!r} that tell the label were removed")
    # The longest rows may have been cut between two tokens, which other checks report.
    lengths, fix = group.ids.lengths, "Do not slice or index a string. Let the tokenizer truncate."
    shorter = [row for row in rows if lengths[row.examples[0]] < lengths.max()]
    yield if_common(shorter, _ends_inside_a_word, 0.2, "The row ends inside a word of its record", fix)
    cause, fix = "The answer begins or ends in the middle of its record's sentence", "Keep the whole answer."
    yield if_common(rows, _has_half_a_sentence, 0.5, cause, fix)


def _meant_texts(row: SampledRow, generates: bool) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The keys of each text that is meant for the model, and whether the model gets that text."""
    seen, lacks_an_answer = word_pairs([row.text]), generates and letters(row.answer) in ("", row.column("id"))
    meant = {*ANSWERED * lacks_an_answer, *re.findall(r"\{(\w+)\}", row.text)}  # The latter were never filled in.
    for path, text, whole, kept, _ in row.texts:
        pairs = word_pairs([text])
        # In a message, a value beside the content that is short or has few letters is a name, an id or a time.
        is_a_note = len(pairs) < 2 or (path[-1] != "content" and 2 * sum(map(str.isdigit, whole)) > len(whole))
        is_a_note = bool(path[1:] and (is_a_note or re.search(r"(^|[ _])id\b|time|date|url|meta", " ".join(path[1:]))))
        if path[-1] == "name" and "tool_calls" in path:  # The list of tools has the name too.
            yield path, whole in letters(row.answer or row.text)
        elif (path[0] in meant or _MEANT.fullmatch(path[0])) and not is_a_note:  # A row may be a window on the text.
            yield path, kept > 0.6 or len(pairs & seen) > min(0.8 * len(pairs), max(0.4 * len(seen), 8))


def _ends_inside_a_word(row: SampledRow) -> bool:
    *_, before, last = ["", "", *words(row.answer or row.inputs[0])]
    texts = [one for one in row.texts if one.path[0] in row.original] or row.texts  # A prepared text is cut too.
    pairs = {pair for one in texts if " " in one.text for pair in itertools.pairwise(["", *words(one.text)])}
    is_whole = not last or any(last in words(one.text) for one in texts)
    return not is_whole and any(first == before and second.startswith(last) for first, second in pairs)


def _has_half_a_sentence(row: SampledRow) -> bool:
    """An answer may be a text's first sentence, or its last few words. It does not lack just the first word."""
    own = letters(row.answer)
    parts = [one for one in row.texts if one.letters not in row.seen] if len(words(row.answer)) > 2 else []
    lacks_its_end = row.answer.rstrip()[-1:].isalnum() and any(one.letters.startswith(own) for one in parts)
    starts = (one.letters.removesuffix(own) for one in parts if re.match(r"\s*\w+ \w", one.text))
    firsts = {words(one.text)[0] for one in parts}
    is_a_whole_text = any(one.letters == own for one in row.texts if one.path[0] in row.original)
    return not is_a_whole_text and (lacks_its_end or any(word.startswith(one) for one in starts for word in firsts))


def _with_prompts(group: BatchGroup) -> list[SampledRow] | None:
    return sampled(group) if group.has_prompt.any() else None


@check_of_sample(_with_prompts, "causal", unless=f"{_CUT} unscored_answer_start scored_prompt misaligned_labels")
def misplaced_mask(group: BatchGroup, sample: list[SampledRow]) -> Found:
    """The labels of these rows do not score exactly their answers.
    Fix: Tokenize the prompts and the answers apart, and mask the prompts by their lengths in tokens."""
    rows = [row for row in sample if group.has_prompt[row.examples[0]]]
    yield from by_cause(rows, _wrong_boundary, 0.5)
    fix = "Give the observations the label -100, or the role tool."
    yield if_common(rows, lambda row: _OBSERVATION.search(row.answer), 0.3, "A tool's observation is scored", fix)
    is_hole = ~group.scored & np.roll(group.scored, 1) & np.roll(group.scored, -1) & (group.ids.positions() > 0)
    is_hole &= ~np.isin(group.ids.values, [*group.setup.end_ids, *group.setup.start_ids]) & (not group.chats)
    holes = group.inputs.at(is_hole, "A single token inside the text is not scored", "Mask by place, and not by id.")
    yield holes.among(group.places.tolist(), 0.15)
    has_scored_end = {}
    for index, turns in group.chats.items():
        start, answers = group.ids.rows.starts[index], [turn for turn in turns if turn.role == "assistant"]
        if len(answers) > 1 and answers[-1].stopped and group.target_counts[index]:
            has_scored_end[index] = group.scored[start + answers[-1].words : start + answers[-1].end].any()
    unscored = [index for index in has_scored_end if not has_scored_end[index]]
    fault = group.inputs.at_ends(unscored, "An earlier answer is scored, and the last one is not", "{remake}")
    yield fault.among(group.owners[list(has_scored_end)].tolist(), 0.9)


def _wrong_boundary(row: SampledRow) -> Iterator[str]:
    scored, texts = letters(row.answer), {name: row.column(name) for name in (*ANSWERED, "answer")}
    for name, text in texts.items() if scored not in texts.values() and scored else ():
        if text and text in row.seen and text.endswith(scored):
            # A mask may leave out the reasoning, which ends with a sign.
            yield f"The beginning of {name!r} is not scored" * row.prompt.rstrip()[-1:].isalnum()
        elif text and scored.endswith(text) and (before := scored.removesuffix(text))[4:]:
            asked = map(row.column, (*ASKED, "question"))
            yield "The end of the prompt is scored" * any(one.endswith(before) for one in asked)

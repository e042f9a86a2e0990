"""Whether the rows have the texts of the records that they were made from, and score their answers."""

import collections
import itertools
import re

import numpy as np

from ..batch_group import BatchGroup
from ..column_names import ANSWERED, ASKED, MAIN_TEXT, MEANT
from ..dataset_rows import letters, text_of, words
from ..faults import CannotCheck, Fault
from ..printing import decoded
from ..sample import END, START, RecordText, SampledRow, cut_part, places_of, sample_of
from ..word_statistics import tells_far_more
from .registry import UNSEEN_TEXTS, Compared, check_of_sample, with_records

_OBSERVATION = re.compile(r"Action Input:.*\n\s*Observation: *(?!Thought|Final)\S")  # as in a ReAct trace
_CUT = "truncated_targets truncated_inputs"
_EXPLAINED = (
    f"{_CUT} mixed_rows lost_prompt wrong_tokenizer unknown_tokens only_eos_scored mismatched_answers missing_answer "
    "misaligned_labels"
)


@check_of_sample(unless=_EXPLAINED)
def lost_text(group: BatchGroup) -> Compared:
    """A part of these rows' records does not reach the model.
    Fix: Put it into the text that you tokenize. If the model is not meant to see it, remove it from the records."""
    if (rows := with_records(group)) and group.batches[0].has_unseen_texts:
        raise CannotCheck(UNSEEN_TEXTS)
    for row in rows:
        yield from _missing_texts(group, row)
        yield from _missing_turns(group, row)
        yield from _missing_ends(group, row)
    # A cleaner may remove what decides the class, or the rows may be made from another column.
    for name in map(str, rows[0].record if rows and isinstance(rows[0].label, int) else ()):
        wholes = [text_of(row.record, name) for row in rows]
        is_cleaned = np.mean([{*words(row.text)} < {*words(one)} for row, one in zip(rows, wholes, strict=True)]) > 0.4
        is_prose = np.median([len(words(one)) for one in wholes]) > 5 and 2 * len(set(wholes)) > len(wholes)
        if (is_cleaned or (is_prose and MAIN_TEXT.fullmatch(name))) and tells_far_more(wholes, rows):
            yield Fault(places_of(rows), f"The rows lack the words of {name!r} that tell the label")


def _missing_texts(group: BatchGroup, row: SampledRow) -> Compared:
    lacks_an_answer = group.objective in ("causal", "seq2seq") and letters(row.answer) in ("", row.column("id"))
    meant = {*ANSWERED * lacks_an_answer, *re.findall(r"\{(\w+)\}", row.text)}  # The latter were never filled in.
    reached = collections.Counter[tuple[str, ...]]()
    offered = (tools := row.column("tools")) and tools + letters(row.prompt)
    for one in row.texts:
        if one.path[-1] == "name" and "tool_calls" in one.path:  # The list of tools has the name too.
            reached[one.path] += one.letters in letters(row.answer or row.text)
            if offered and "arguments" not in one.path:
                cause, fix = "The row calls a tool that is not in its list", "Store each trace with the tools it had."
                yield row.has(one.letters not in offered, 0.1, cause, fix)
        elif (one.path[0] in meant or MEANT.fullmatch(one.path[0])) and not _is_a_note(one):
            reached[one.path] += one.is_seen
    for path, count in reached.items():
        fix = "The chat template does not print it. Move it into the content, or use a template that does."
        yield row.has(not count, 0.5, f"The text of {'.'.join(path)!r} is not among the tokens", fix * bool(path[2:]))


def _is_a_note(one: RecordText) -> bool:
    """In a message, a value beside the content that is short or has few letters is a name, an id or a time."""
    is_number = one.path[-1] != "content" and 2 * sum(map(str.isdigit, one.letters)) > len(one.letters)
    is_named = re.search(r"(^|[ _])id\b|time|date|url|meta", " ".join(one.path[1:]))
    return bool(one.path[1:] and (len(words(one.text)) < 3 or is_number or is_named))


def _missing_turns(group: BatchGroup, row: SampledRow) -> Compared:
    for turns in row.conversations():
        # A template may leave out the reasoning of earlier answers.
        is_seen = [one.is_seen or letters(one.text.rpartition("</think>")[2]) in row.seen for one in turns]
        is_lost = sum(seen for seen, _ in itertools.groupby(is_seen)) > 1  # Other rows may have the first or the last.
        if group.questions.has_one_row_a_record and not row.answers[1:]:
            is_lost |= any(one.role == "assistant" and not seen for one, seen in zip(turns, is_seen, strict=True))
        yield row.has(is_lost, 0.3, "Some turns of the conversation are missing", "Train on all of its turns.")
        if [one.role for one in turns[-2:]] == ["user", "assistant"] and row.answer:
            fix = "Make the prompt from all turns before the answer."
            yield row.has(is_seen[-1] > is_seen[-2], 0.3, "The row has an answer without its question", fix)
        if len(turns) > 1 and group.setup.template and group.objective in ("causal", "pairs") and not group.chats:
            end, start = re.escape(turns[0].text.strip()[-16:]), re.escape(turns[1].text.strip()[:16])
            text = decoded(group.setup.tokenizer, group.inputs.example(row.examples[0]))
            is_bare = re.search(rf"{end}\s*(assistant|model)?\s*{start}", text)
            yield row.has(is_bare, 0.5, "No token marks where a turn ends and the next one begins", "{remake}")


def _missing_ends(group: BatchGroup, row: SampledRow) -> Compared:
    """An answer may be a text's first sentence, or its last few words. It does not lack just the first word."""
    spelled, texts = letters(row.answer or row.inputs[0]), [one.text for one in row.sources if not one.is_whole]
    is_a_text = any(one.letters == spelled for one in row.sources)
    first, last = (None if is_a_text else cut_part(texts, spelled, side) for side in (END, START))
    # The longest rows may have been cut between two tokens, which other checks report.
    if group.ids.lengths[row.examples[0]] < group.ids.lengths.max():
        ends = [*itertools.accumulate(map(len, words(first.whole)))] if first else []
        is_inside = first and " " in first.whole and first.size not in ends
        fix = "Do not slice or index a string. Let the tokenizer truncate."
        # A text may begin with the letter of an option by chance.
        yield row.has(is_inside, 0.2 if spelled[3:] else 0.9, "The row ends inside a word of its record", fix)
    lacks_its_end = first and row.answer.rstrip()[-1:].isalnum()
    lacks_a_word = last and re.match(r"\s*\w+ \w", last.whole) and last.size >= len("".join(words(last.whole)[1:]))
    cause, fix = "The answer begins or ends in the middle of its record's sentence", "Keep the whole answer."
    yield row.has(words(row.answer)[2:] and (lacks_its_end or lacks_a_word), 0.5, cause, fix)


@check_of_sample("causal", unless=f"{_CUT} unscored_answer_start scored_prompt misaligned_labels doubled_start")
def misplaced_mask(group: BatchGroup) -> Compared:
    """The labels of these rows do not score exactly their answers.
    Fix: Tokenize the prompts and the answers apart, and mask the prompts by their lengths in tokens."""
    if not group.has_prompt.any():
        return
    for row in (row for row in sample_of(group) if group.has_prompt[row.examples[0]]):
        spared, scored = letters(row.prompt), letters(row.answer)
        for text in filter(None, map(row.column, (*ASKED, "question"))):
            # The last token of a prompt may merge with the answer. A text that is scored whole is an answer.
            is_split = text in row.seen and text[:-4] not in spared and text not in scored
            yield row.has(is_split, 0.5, "The end of the prompt is scored")
        fix = "Give the observations the label -100, or the role tool."
        yield row.has(_OBSERVATION.search(row.answer), 0.3, "A tool's observation is scored", fix)
        turns = [turn for turn in group.chats.get(row.examples[0], ()) if turn.role == "assistant" and turn.stopped]
        is_scored = group.scored[group.ids.rows.starts[row.examples[0]] :]
        if turns[1:] and any(own := [is_scored[turn.words : turn.end].any() for turn in turns]):
            yield row.has(not own[-1], 0.9, "An earlier answer is scored, and the last one is not", "{remake}")
    goes_on, follows = np.roll(group.scored & ~group.is_end, -1) & (not group.chats), np.roll(group.scored, 1)
    cause, fix = "An end token is scored between the prompt and the answer", "Add EOS only after the answer."
    yield group.inputs.at(group.scored & group.is_end & ~follows & goes_on, cause, fix).among(group.places, 0.5)
    is_hole = ~group.scored & follows & goes_on & (group.ids.positions() > 0)
    is_hole &= ~np.isin(group.ids.values, [*group.setup.end_ids, *group.setup.start_ids])
    holes = group.inputs.at(is_hole, "A single token inside the text is not scored", "Mask by place, and not by id.")
    yield holes.among(group.places, 0.15)

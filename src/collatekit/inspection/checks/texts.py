"""Whether the rows read as text, and have the tokens that their tokenizer would give that text."""

import collections
import re
from typing import NamedTuple

import numpy as np

from ...backends import Array
from ..batch_group import BatchGroup
from ..by_example import any_of, token_at
from ..dataset_rows import letters, words
from ..faults import Fault
from ..printing import decoded
from ..sample import SampledRow, if_common
from .registry import Found, check_of_sample, sampled


class Trace(NamedTuple):
    """What a careless conversion leaves in a text."""

    pattern: str
    least_share: float  # of the rows
    cause: str
    fix: str


_MISSING = Trace(r"(?im)(\A|: )\s*(nan|<NA>)\s*$", 0.03, "A missing value became text", "Filter out or fill the gaps.")
_OBJECT = r"\A\s*\[ ?\{ ?'(type|role|text|from|content)' ?: |'answer_start' ?: | object at 0x|dtype: object"
_WRONGLY_DECODED = "[\u00c3\u00c2][\u0080-\u00bf]|\u00e2[\u20ac\u0080]|\\w\ufffd+\\w"
_TRACES = [
    _MISSING,
    Trace(r"\A\s*b ?(['\"]).*\1\s*\Z", 0.1, "Bytes were printed", "Decode the bytes."),
    Trace(_OBJECT, 0.5, "A Python object was printed", "Take the text out of it."),
    Trace(r"\A\s*\['[^']*'\]\s*\Z", 0.9, "A list with one text was printed", "Take the text out of it."),
    Trace(_WRONGLY_DECODED, 0.1, "The file was read in the wrong encoding", "Read it as UTF-8."),
    Trace(r"( [\u0120\u2581]\w+\W*){3}", 0.5, "The text has a tokenizer's marks", "Join tokens with tokenizer.decode."),
    Trace(r"\A\s*([\w.~:-]*[/\\])+[\w.-]+\.(txt|md|json|pdf)\s*\Z", 0.9, "The text is a path", "Read the file."),
    Trace(r"\b\w \w   \w \w\b", 0.5, "Each letter stands alone", 'Call " ".join on a list, and not on a text.'),
]
_FOREIGN_END = r"(?i)(</s>|<\|(end\w*|im_end|eot_id)\|>|<eos>|\[(SEP|EOS)\])\s*\Z"
# These are usual in scraped inputs and in code. But a model that is trained on them in prose writes them.
_TRACES_IN_TARGETS = [
    Trace(r"(?s)\A(?!.*[<`]).*?&(amp|quot|lt|gt|#\w+);", 0.3, "The text has HTML escapes", "Call html.unescape."),
    Trace(r"\A(?=[^\n\"(){}`]*\Z).*?\\n", 0.3, "Line breaks are written as \\n", "Do not escape the text."),
    Trace(r'"arguments": ?"\{\\"', 0.3, "A tool's arguments are encoded twice", "Parse them with json.loads first."),
    Trace(r"(?i)\A\s*assistant\s*[:\n]", 0.3, "The answer begins with its role", "Leave the role to the template."),
    Trace(r"\A\s*(\w*(Error|Exception)( code)?|\[ERROR\]):", 0.03, "An answer is an error", "Filter those rows out."),
    Trace(r"(?s)\A\s*\(?A[.):](?!.*\bB[.):])", 0.95, "The answer is always the first option", "Shuffle the options."),
    Trace(_FOREIGN_END, 0.5, "Another tokenizer's end token is plain text", "Use tokenizer.eos_token."),
]


@check_of_sample(sampled, unless="malformed_chat wrong_tokenizer single_class equal_rows")
def garbled_text(group: BatchGroup, rows: list[SampledRow]) -> Found:
    """The text of these rows was damaged on its way from the records. Fix: Mend the code that makes the text."""
    generates = group.objective in ("causal", "seq2seq", "pairs")
    searched = {row.place: _texts_to_search(row) for row in rows}
    for trace in _TRACES + _TRACES_IN_TARGETS * generates:
        places = [row.place for row in rows if _has_trace(group, row, searched[row.place], trace)]
        yield Fault(places, trace.cause, trace.fix).among(searched, trace.least_share)
    is_prose = np.median([len(words(row.answer)) for row in rows]) > 4
    yield if_common(rows, lambda row: is_prose and {"None", "null"} & {*map(str.strip, row.answers)}, *_MISSING[1:])
    yield if_common(rows, _prints_a_gap, *_MISSING[1:])
    fix = "Tokenize whole texts, and not their words."
    yield if_common(rows, _has_other_spaces, 0.5, "The words have lost their spaces, or got more", fix)
    fix = "Keep its white space, and use a tokenizer that does."
    yield if_common(rows if generates else [], _lost_its_indents, 0.5, "The code has lost its lines", fix)


def _texts_to_search(row: SampledRow) -> list[str]:
    """A prompt may be damaged on purpose, if the model is to mend it. A tokenizer may drop the signs of damage."""
    if row.answer:
        return row.answers
    return [*row.inputs, *(one.text for one in row.texts if one.text[16:] and one.letters[:16] in row.seen)]


def _has_trace(group: BatchGroup, row: SampledRow, texts: list[str], trace: Trace) -> bool:
    prompt = [row.prompt] if row.answer and trace is _MISSING else []
    found = filter(None, (re.search(trace.pattern, text) for text in [*texts, *prompt]))
    return any(one[0].strip() not in group.setup.added_tokens for one in found)


def _prints_a_gap(row: SampledRow) -> bool:
    """Whether a column is empty, and the row has the word for that where no text of the record has it."""
    if not any(value is None or (isinstance(value, float) and np.isnan(value)) for value in row.record.values()):
        return False
    own = {word for one in row.texts for word in words(one.text)}
    return bool(own and {"none", "nan"}.intersection(words(row.text)) - own)


def _has_other_spaces(row: SampledRow) -> bool:
    seen, wholes = set(words(row.text)), (words(one.text) for one in row.texts if one.kept > 0.9)
    spelled = ({word for word in whole if word.isascii() and word.isalpha()} for whole in wholes)
    return any(len(own) > 3 and 3 * len(own & seen) < len(own) for own in spelled)


def _lost_its_indents(row: SampledRow) -> bool:
    target, indent = row.answer or row.inputs[0], r"[:{]\n[ \t]+\S"
    codes = (one.letters for one in row.texts if re.search(indent, one.text))
    return not re.search(indent, target) and any(code in letters(target) for code in codes)


def _tokenizable(group: BatchGroup) -> list[SampledRow] | None:
    return sampled(group) if callable(group.setup.tokenizer) and not group.batches[0].has_media else None


_EXPLAINED = "wrong_tokenizer bad_id malformed_chat attended_padding garbled_text truncated_targets hidden_tokens leak"


@check_of_sample(_tokenizable, unless=f"{_EXPLAINED} doubled_start")
def unusual_tokens(group: BatchGroup, rows: list[SampledRow]) -> Found:
    """These rows do not have the tokens that the tokenizer gives their text, so the model meets other input later.
    Fix: Tokenize each whole text in one call, with the model's own tokenizer and its default options."""

    def in_most_rows(is_faulty: Array, cause: str, fix: str) -> Fault:
        return if_common(rows, lambda row: is_faulty[row.examples[0]], 0.9, cause, fix)

    setup, ids, cause = group.setup, group.original_ids, "Its text gives other tokens when it is tokenized again"
    yield if_common(rows, lambda row: _is_tokenized_otherwise(group, row.examples[0]), 0.7, cause)
    is_striped = (
        (ids.lengths > 8) & any_of(ids, ids.values != 0) & ~any_of(ids, ids.values * (ids.positions() % 2) != 0)
    )
    yield in_most_rows(is_striped, "Every second id is 0", "Read the ids in their own dtype.")

    pair = setup.encoded("a", "b")
    start, is_whole = pair["input_ids"][0], not (group.chats or group.is_cut_into_blocks or group.stored_examples)
    is_needed = start == setup.token("bos") or (start == setup.token("cls") and group.objective != "causal")
    if is_needed and is_whole and setup.model is not None:
        cause = "It lacks the tokenizer's start token"
        yield in_most_rows(token_at(ids, 0) != start, cause, "Pass add_special_tokens=True.")
    if any(pair.get("token_type_ids", ())) and 1 < setup.limit("type_vocab_size") < np.inf:
        is_pair, types = ids.rows.sum(ids.values == setup.token("sep")) == 2, group.column("token_type_ids", 0).values
        fix = "Call tokenizer(first, second), and keep its token_type_ids."
        yield in_most_rows(
            is_pair & ~any_of(ids, types != 0), "No token_type_ids mark the second text of the pair", fix
        )


def _is_tokenized_otherwise(group: BatchGroup, example: int) -> bool:
    setup, ids = group.setup, group.inputs._replace(ids=group.original_ids).example(example)[:256].tolist()
    again = setup.encoded(decoded(setup.tokenizer, np.array(ids)), add_special_tokens=False)["input_ids"]
    spelled_out = setup.control_ids.intersection(again).difference(ids, [setup.token("unk")])
    return bool(spelled_out) or (collections.Counter(ids) - collections.Counter(again)).total() > 0.3 * len(ids) + 3

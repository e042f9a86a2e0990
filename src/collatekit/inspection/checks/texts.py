"""Whether the rows read as text, and have the tokens that their tokenizer would give that text."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...backends import Array
from ..batch_group import BatchGroup
from ..by_example import token_at
from ..dataset_rows import letters, texts_in, words
from ..faults import Fault
from ..printing import decoded
from ..sample import SampledRow, if_common, sample_of, sampled
from .registry import Found, check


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


@check(sampled, unless="malformed_chat wrong_tokenizer single_class equal_rows", sampled=True)
def garbled_text(group: BatchGroup) -> Found:
    """The text of these rows was damaged on its way from the records. Fix: Mend the code that makes the text."""
    rows, generates = sample_of(group), group.objective in ("causal", "seq2seq", "pairs")
    searched = [(row, _texts_to_search(row)) for row in rows]
    for trace in _TRACES + _TRACES_IN_TARGETS * generates:
        places = [row.place for row, texts in searched if _has_trace(group, row, texts, trace)]
        yield Fault(if_common(places, rows, trace.least_share), trace.cause, trace.fix)
    is_prose = np.median([len(words(row.answer)) for row in rows]) > 4
    places = [
        row.place
        for row in rows
        if (is_prose and {"None", "null"} & {*map(str.strip, row.answers)}) or _prints_a_gap(row)
    ]
    yield Fault(if_common(places, rows, _MISSING.least_share), _MISSING.cause, _MISSING.fix)
    places = if_common([row.place for row in rows if _has_other_spaces(row)], rows, 0.5)
    yield Fault(places, "The words have lost their spaces, or got more", "Tokenize whole texts, and not their words.")
    places = if_common([row.place for row in rows if generates and _lost_its_indents(row)], rows, 0.5)
    yield Fault(places, "The code has lost its lines", "Keep its white space, and use a tokenizer that does.")


def _lost_its_indents(row: SampledRow) -> bool:
    target, indent = row.answer or row.inputs[0], r"[:{]\n[ \t]+\S"
    codes = (text for _, text in texts_in(row.record) if re.search(indent, text))
    return not re.search(indent, target) and any(letters(code) in letters(target) for code in codes)


def _texts_to_search(row: SampledRow) -> list[str]:
    """A prompt may be damaged on purpose, if the model is to mend it. A tokenizer may drop the signs of damage."""
    if row.answer:
        return row.answers
    return [*row.inputs, *(text for _, text in texts_in(row.record) if text[16:] and letters(text)[:16] in row.seen)]


def _has_trace(group: BatchGroup, row: SampledRow, texts: list[str], trace: Trace) -> bool:
    prompt = [row.prompt] if row.answer and trace is _MISSING else []
    found = filter(None, (re.search(trace.pattern, text) for text in [*texts, *prompt]))
    return any(one[0].strip() not in group.setup.added_tokens for one in found)


def _prints_a_gap(row: SampledRow) -> bool:
    """Whether a column is empty, and the row has the word for that where no text of the record has it."""
    has_gap = any(value is None or (isinstance(value, float) and np.isnan(value)) for value in row.record.values())
    own = {word for _, text in texts_in(row.record) for word in words(text)}
    return has_gap and bool({"none", "nan"}.intersection(words(row.text)) - own) and bool(own)


def _has_other_spaces(row: SampledRow) -> bool:
    seen = set(words(row.text))
    for _, text in texts_in(row.record):
        own = {word for word in words(text) if word.isascii() and word.isalpha()}
        if len(own) > 3 and 3 * len(own & seen) < len(own) and row.kept(text) > 0.9:
            return True
    return False


def _tokenizable(group: BatchGroup) -> Array | None:
    return sampled(group) if callable(group.setup.tokenizer) and not group.batches[0].has_media else None


_EXPLAINED = "wrong_tokenizer bad_id malformed_chat attended_padding garbled_text truncated_targets hidden_tokens leak"


@check(_tokenizable, unless=f"{_EXPLAINED} doubled_start", sampled=True)
def unusual_tokens(group: BatchGroup) -> Found:
    """These rows do not have the tokens that the tokenizer gives their text, so the model meets other input later.
    Fix: Tokenize each whole text in one call, with the model's own tokenizer and its default options."""
    rows, setup = sample_of(group), group.setup
    examples = np.array([row.examples[0] for row in rows])
    places = group.owners[examples]
    differs = [_is_tokenized_otherwise(group, index) for index in examples]
    yield Fault(if_common(places[differs], rows, 0.7), "Its text gives other tokens when it is tokenized again")

    own = [group.inputs.example(index) for index in examples]
    is_striped = [len(ids) > 8 and ids[::2].any() and not ids[1::2].any() for ids in own]
    yield Fault(if_common(places[is_striped], rows, 0.9), "Every second id is 0", "Read the ids in their own dtype.")

    pair = setup.encoded("a", "b")
    start, is_whole = pair["input_ids"][0], not (group.chats or group.is_cut_into_blocks or group.stored_examples)
    is_needed = start == setup.token("bos") or (start == setup.token("cls") and group.objective != "causal")
    if is_needed and is_whole and setup.model is not None:
        bare = if_common(places[token_at(group.original_ids, 0)[examples] != start], rows, 0.9)
        yield Fault(bare, "It lacks the tokenizer's start token", "Pass add_special_tokens=True.")
    if any(pair.get("token_type_ids", ())) and 1 < setup.limit("type_vocab_size") < np.inf:
        types = group.column("token_type_ids", 0)
        is_pair = group.ids.rows.sum(group.ids.values == setup.token("sep")) == 2
        untyped = if_common(places[(is_pair & (types.rows.sum(types.values) == 0))[examples]], rows, 0.9)
        fix = "Call tokenizer(first, second), and keep its token_type_ids."
        yield Fault(untyped, "No token_type_ids mark the second text of the pair", fix)


def _is_tokenized_otherwise(group: BatchGroup, example: int) -> bool:
    setup, ids = group.setup, group.inputs._replace(ids=group.original_ids).example(example)[:256].tolist()
    again = setup.encoded(decoded(setup.tokenizer, np.array(ids)), add_special_tokens=False)["input_ids"]
    spelled_out = setup.control_ids.intersection(again).difference(ids, [setup.token("unk")])
    return bool(spelled_out) or (collections.Counter(ids) - collections.Counter(again)).total() > 0.3 * len(ids) + 3


_SWAPPED_PREFIXES = re.compile(r"(search_)?(passage|document) ?:[^\0]*\0(search_)?query ?:")


def _with_columns_of_texts(group: BatchGroup) -> Array | None:
    return sampled(group) if group.objective in ("rows", "classes") and len(group.batches[0].texts) > 1 else None


@check(_with_columns_of_texts, unless="single_class equal_rows", training_only=True, sampled=True)
def unsuitable_column(group: BatchGroup) -> Found:
    """The loss takes each column of these rows for a text to embed, and one of them does not suit that.
    Fix: Keep only the texts and a column named 'label' or 'score', with dataset.select_columns."""
    names = [text.name.removesuffix("_input_ids") for text in group.batches[0].texts]
    rows = [row for row in sample_of(group) if len(row.inputs) == len(names)]
    for name, values in zip(names, zip(*(row.inputs for row in rows), strict=True), strict=False):
        are_ids = re.search(r"(^|_|^[qp]|doc)(id|idx|index|uuid|url)$", name) and re.search(r"\d", values[0])
        are_tags = len(names) > 2 and len(set(values)) <= len(rows) / 8 and max(map(len, map(words, values))) < 3
        if are_ids or are_tags:
            yield Fault([row.place for row in rows], f"The column {name!r} has values such as {values[0][:40]!r}")
    if rows and _SWAPPED_PREFIXES.match("\0".join(rows[0].inputs)):
        yield Fault([row.place for row in rows], "The first text has the prefix of a passage", "Swap the prefixes.")
    if len(names) == 2 and not group.class_columns:  # The loss can only take the batch's other rows for negatives.
        fix = 'Set batch_sampler="no_duplicates", so that such rows get into different batches.'
        repeated = if_common(list(_repeated_in_their_batch(group, rows)), rows, 0.5)
        yield Fault(repeated, "A batch repeats a text, so a right pair counts as a wrong one", fix)


def _repeated_in_their_batch(group: BatchGroup, rows: list[SampledRow]) -> Iterator[int]:
    for places in group.batch_places:
        own = [row for row in rows if places[0] <= row.place <= places[-1]]
        counts = collections.Counter(text for row in own for text in enumerate(row.inputs))
        yield from (row.place for row in own if any(counts[text] > 1 for text in enumerate(row.inputs)))

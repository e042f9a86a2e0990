"""Whether the rows read as text, and have the tokens that their tokenizer would give that text."""

import collections
import re

import numpy as np

from ..batch_group import BatchGroup
from ..by_example import any_of, token_at
from ..dataset_rows import letters, values_in, words
from ..printing import decoded
from ..sample import SampledRow, sample_of
from .registry import Compared, check_of_sample

# What a careless conversion leaves in a text: its pattern, the share of the rows, its cause and its fix.
_MISSING = (r"(?im)(\A|: )\s*(nan|<NA>)\s*$", 0.03, "A missing value became text", "Filter out or fill the gaps.")
_OBJECT = r"\A\s*\[ ?\{ ?'(type|role|text|from|content)' ?: |'answer_start' ?: | object at 0x|dtype: object"
_WRONGLY_DECODED = "[\u00c3\u00c2][\u0080-\u00bf]|\u00e2[\u20ac\u0080]|\\w\ufffd+\\w"
_TRACES = [
    _MISSING,
    (r"\A\s*b ?(['\"]).*\1\s*\Z", 0.1, "Bytes were printed", "Decode the bytes."),
    (_OBJECT, 0.5, "A Python object was printed", "Take the text out of it."),
    (r"\A\s*\['[^']*'\]\s*\Z", 0.9, "A list with one text was printed", "Take the text out of it."),
    (_WRONGLY_DECODED, 0.1, "The file was read in the wrong encoding", "Read it as UTF-8."),
    (r"( [\u0120\u2581]\w+\W*){3}", 0.5, "The text has a tokenizer's marks", "Join tokens with tokenizer.decode."),
    (r"\A\s*([\w.~:-]*[/\\])+[\w.-]+\.(txt|md|json|pdf)\s*\Z", 0.9, "The text is a path", "Read the file."),
    (r"\b\w \w   \w \w\b", 0.5, "Each letter stands alone", 'Call " ".join on a list, and not on a text.'),
]
_FOREIGN_END = r"(?i)(</s>|<\|(end\w*|im_end|eot_id)\|>|<eos>|\[(SEP|EOS)\])\s*\Z"
# These are usual in scraped inputs and in code. But a model that is trained on them in prose writes them.
_TRACES_IN_TARGETS = [
    (r"(?s)\A(?!.*[<`]).*?&(amp|quot|lt|gt|#\w+);", 0.3, "The text has HTML escapes", "Call html.unescape."),
    (r"\A(?=[^\n\"(){}`]*\Z).*?\\n", 0.3, "Line breaks are written as \\n", "Do not escape the text."),
    (r'"arguments": ?"\{\\"', 0.3, "A tool's arguments are encoded twice", "Parse them with json.loads first."),
    (r"(?i)\A\s*assistant\s*[:\n]", 0.3, "The answer begins with its role", "Leave the role to the template."),
    (r"\A\s*(\w*(Error|Exception)( code)?|\[ERROR\]):", 0.03, "An answer is an error", "Filter those rows out."),
    (r"(?s)\A\s*\(?A[.):](?!.*\bB[.):])", 0.95, "The answer is always the first option", "Shuffle the options."),
    (_FOREIGN_END, 0.5, "Another tokenizer's end token is plain text", "Use tokenizer.eos_token."),
]
# What a cleaner may take out of a target. A tokenizer may have no capitals or accents by design.
_CLEANED = {
    "indents and its other white space": r"[:{]\n[ \t]+\S",
    "punctuation": r"[,.;:?!]\s+\w",
    "numbers": r" \d",
    "small words": r"(?i)\b(the|a|of|is|in)\b",
    "capitals": "[A-Z]",
    "accents and other letters outside ASCII": r"[^\W\x00-\x7f]|\\u",
}


@check_of_sample(unless="malformed_chat wrong_tokenizer single_class equal_rows")
def garbled_text(group: BatchGroup) -> Compared:
    """The text of these rows was damaged on its way from the records. Fix: Mend the code that makes the text."""
    rows, generates = sample_of(group), group.objective in ("causal", "seq2seq", "pairs")
    is_prose = np.median([len(words(row.answer)) for row in rows]) > 4
    ids = group.setup.encoded("A\u00e9")["input_ids"] if callable(group.setup.tokenizer) else []
    kinds = list(_CLEANED)[: None if "A\u00e9" in decoded(group.setup.tokenizer, np.array(ids)) else -2]
    for row in rows:
        # A prompt may be damaged on purpose, if the model is to mend it. A tokenizer may drop the signs of damage.
        inputs = [*row.inputs, *(one.text for one in row.texts if one.is_seen and one.text[16:])]
        for trace in _TRACES + _TRACES_IN_TARGETS * generates:
            texts = [*row.answers, *[row.prompt] * (trace is _MISSING)] if row.answer else inputs
            found = filter(None, (re.search(trace[0], text) for text in texts))
            yield row.has(any(one[0].strip() not in group.setup.added_tokens for one in found), *trace[1:])
        is_none = is_prose and {"None", "null"} & {*map(str.strip, row.answers)}
        yield row.has(is_none or _prints_a_gap(row), *_MISSING[1:])
        seen, wholes = set(words(row.text)), (words(one.text) for one in row.texts if one.is_whole)
        plain = ({word for word in whole if word.isascii() and word.isalpha()} for whole in wholes)
        is_joined = any(len(own) > 3 and 3 * len(own & seen) < len(own) for own in plain)
        yield row.has(is_joined, 0.5, "The words have lost their spaces, or got more", "Tokenize whole texts.")
        if generates and not group.batches[0].has_media:  # Transcripts of speech are cleaned on purpose.
            yield from _cleaned_target(row, kinds)
    yield from _merged_arguments(group, rows)


def _merged_arguments(group: BatchGroup, rows: list[SampledRow]) -> Compared:
    """Arrow gives the calls of all tools the same arguments, and fills those that a call lacks with null."""
    stored = (values_in(group.stored[row.place], kinds=str | int | float | None) for row in rows)
    calls = [[(path[path.index("tool_calls") :], one) for path, one in own if "tool_calls" in path] for own in stored]
    tools = {one for own in calls for path, one in own if path[-1] == "name" and "arguments" not in path}
    gaps = [{path[-1] for path, one in own if one is None and "arguments" in path[:-1]} for own in calls]
    are_merged = len({frozenset(path[:4] for path, _ in own) for own in calls if own}) == 1 < len(tools)
    for row, names in (one for one in zip(rows, gaps, strict=True) if one[1] and are_merged):
        is_printed = any(f"{letters(name)}{gap}" in row.seen for name in names for gap in ("null", "none"))
        fix = 'Store the arguments as JSON, as on_mixed_types="use_json" of datasets does. Or use tokenize_chats.'
        yield row.has(is_printed, 0.5, "A tool call has the arguments of other tools, filled with null", fix)


def _prints_a_gap(row: SampledRow) -> bool:
    """Whether a column is empty, and the row has the word for that where no text of the record has it."""
    if not any(value is None or (isinstance(value, float) and np.isnan(value)) for value in row.record.values()):
        return False
    own = {word for one in row.texts for word in words(one.text)}
    return bool(own and {"none", "nan"}.intersection(words(row.text)) - own)


def _cleaned_target(row: SampledRow, kinds: list[str]) -> Compared:
    """Compares the target with the texts that it has most of, unless they are in the prompt or begin there."""
    seen, prompt = words(target := row.answer or row.inputs[0]), letters(row.prompt)
    own = [one for one in row.sources if one.letters not in prompt]
    texts = [one.text for one in own if one.letters in "".join(seen) or not one.is_whole]
    long = {text: {word for word in words(text) if word[3:]} for text in texts}
    sources = [text for text in texts if len(long[text].intersection(seen)) > max(0.7 * len(long[text]), 2)]
    for kind in kinds:
        lacking = [text for text in sources if not re.search(_CLEANED[kind], text)]
        if lacking != sources and seen not in map(words, lacking):  # A record may have a cleaned text too.
            fix = "Do not clean what the model learns to write, and use a tokenizer that keeps it."
            yield row.has(not re.search(_CLEANED[kind], target), 0.9, f"The target has lost its record's {kind}", fix)


_EXPLAINED = "wrong_tokenizer bad_id malformed_chat attended_padding garbled_text truncated_targets hidden_tokens leak"


@check_of_sample(unless=f"{_EXPLAINED} doubled_start")
def unusual_tokens(group: BatchGroup) -> Compared:
    """These rows do not have the tokens that the tokenizer gives their text, so the model meets other input later.
    Fix: Tokenize each whole text in one call, with the model's own tokenizer and its default options."""
    if not callable(group.setup.tokenizer) or group.batches[0].has_media:
        return
    setup, ids, pair = group.setup, group.original_ids, group.setup.encoded("a", "b")
    is_striped = (ids.rows.sum(ids.values != 0) > 4) & ~any_of(ids, ids.values * (ids.positions() % 2) != 0)
    start, is_whole = pair["input_ids"][0], not (group.chats or group.is_cut_into_blocks or group.stored_examples)
    is_needed = start == setup.token("bos") or (start == setup.token("cls") and group.objective != "causal")
    lacks_its_start = (token_at(ids, 0) != start) & (is_needed and is_whole and setup.model is not None)
    has_types = any(pair.get("token_type_ids", ())) and 1 < setup.limit("type_vocab_size") < np.inf
    is_pair = (ids.rows.sum(ids.values == setup.token("sep")) == 2) & has_types
    lacks_types = is_pair & ~any_of(ids, group.column("token_type_ids", 0).values != 0)
    for row in sample_of(group):
        at, fix = row.examples[0], "Call tokenizer(first, second), and keep its token_type_ids."
        yield row.has(_is_tokenized_otherwise(group, at), 0.7, "Its text gives other tokens when it is tokenized again")
        yield row.has(is_striped[at], 0.9, "Every second id is 0", "Read the ids in their own dtype.")
        yield row.has(lacks_its_start[at], 0.9, "It lacks the tokenizer's start token", "Pass add_special_tokens=True.")
        yield row.has(lacks_types[at], 0.9, "No token_type_ids mark the second text of the pair", fix)


def _is_tokenized_otherwise(group: BatchGroup, example: int) -> bool:
    setup, ids = group.setup, group.inputs._replace(ids=group.original_ids).example(example)[:256].tolist()
    again = setup.encoded(decoded(setup.tokenizer, np.array(ids)), add_special_tokens=False)["input_ids"]
    spelled_out = setup.control_ids.intersection(again).difference(ids, [setup.token("unk")])
    return bool(spelled_out) or (collections.Counter(ids) - collections.Counter(again)).total() > 0.3 * len(ids) + 3

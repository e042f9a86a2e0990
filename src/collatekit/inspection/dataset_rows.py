"""Reading a dataset's rows as they are stored, to compare them with what the collator made of them."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..backends import Array, to_numpy
from ..layout.unpacking import unpack_batch
from ..rows.conventions import IGNORED_LABEL, LOSS_MASKS, mask_name
from ..rows.datasets import read_example
from ..rows.values import depth, first_leaf, is_sequence, to_python
from ..trainer.copied_loader import ReadyBatch

Row = Mapping[str, Any]
Path = tuple[str, ...]
_KEPT_AT_EACH_END = 6  # tokens of a shortened example


class StoredText(NamedTuple):
    ids: Array
    targets: Array  # for each token, whether it is one


def columns_of(row: object) -> Row:
    """The columns of a row. It has none if only its collator understands it, as with a text."""
    try:
        return {} if isinstance(row, ReadyBatch) else read_example(0, row)
    except ValueError:
        return {}


def length_of(row: Row, name: str) -> int | None:
    value = row.get(name)
    return len(value) if type(value) is list or (value is not None and is_sequence(value)) else None


def example_lengths(row: Row) -> list[int]:
    """The lengths of a packed row's examples, without the empty ones. It is empty if the row marks no examples."""
    if ("seq_lengths" not in row and "position_ids" not in row) or length_of(row, "input_ids") is None:
        return []
    try:
        return list(filter(None, unpack_batch(row).examples.sizes))
    except ValueError:  # The lengths do not add up. Whether that matters is the collator's decision.
        return [len(row["input_ids"])]


def without_padding(row: Row, name: str, values: Array) -> Array:
    """The `values` of those tokens of the column `name` that its attention mask keeps."""
    mask = row.get(mask_name(name))
    return values[to_numpy(mask) != 0] if mask is not None and depth(mask) == 1 and len(mask) == len(values) else values


def targets_of(row: Row) -> Array:
    """For each token without padding, whether the row's labels and loss masks leave it a target."""
    targets = np.ones(len(row["input_ids"]), bool)
    for name, ignored in (("labels", IGNORED_LABEL), *((name, 0) for name in LOSS_MASKS)):
        if length_of(row, name) == len(targets) and depth(row[name]) == 1:
            targets &= to_numpy(row[name]) != ignored
    return without_padding(row, "input_ids", targets)


def _ids(row: Row, part: str) -> Array | None:
    for name in (f"{part}_ids", f"{part}_input_ids", f"input_ids_{part}", part):
        if length_of(row, name) is not None and not isinstance(first_leaf(row[name]), (str, Mapping)):
            return without_padding(row, name, to_numpy(row[name])).astype(np.int64)
    return None


def stored_texts(row: Row) -> list[StoredText]:
    """The examples that the row's tokens stand for: those of its ids, or each of its answers after its prompt."""
    if (ids := _ids(row, "input")) is not None:
        cuts = np.cumsum(example_lengths(row), dtype=np.int64)[:-1]
        return list(map(StoredText, np.split(ids, cuts), np.split(targets_of(row), cuts)))
    answers = [ids for part in ("chosen", "rejected", "completion") if (ids := _ids(row, part)) is not None]
    prompt = _ids(row, "prompt")
    # Some datasets have the prompt at the start of both answers, and perhaps in a column of its own too.
    width = min(map(len, answers)) if len(answers) > 1 else 0
    shared = int(np.append(answers[0][:width] != answers[1][:width], True).argmax()) if width else 0
    if prompt is None or (0 < len(prompt) <= shared and np.array_equal(prompt, answers[0][: len(prompt)])):
        return [StoredText(one, np.arange(len(one)) >= shared) for one in answers]
    return [StoredText(np.append(prompt, one), np.arange(-len(prompt), len(one)) >= 0) for one in answers]


def words(text: str) -> list[str]:
    """What is left of a text after any tokenizer has encoded and decoded it, without tokens such as `<s>`."""
    plain = unicodedata.normalize("NFKD", re.sub(r"<[^<>\s]+>|\[/?[A-Z]+\]", " ", text))
    return re.findall(r"[^\W_]+", re.sub("[\u0300-\u036f]", "", plain).lower())


def letters(text: str) -> str:
    return "".join(words(text))


def word_runs(*texts: str, size: int = 2) -> set[tuple[str, ...]]:
    return {run for own in map(words, texts) for run in zip(*(own[at:] for at in range(size)), strict=False)}


def values_in(value: object, path: Path = (), kinds: Any = str | int | float) -> Iterator[tuple[Path, Any]]:
    """Each plain value in a record, with the keys that lead to it. A message's role counts as a key."""
    if isinstance(value, Mapping):
        roles = {name: value[name] for name in ("role", "from") if path and isinstance(value.get(name), str)}
        for name, part in value.items():
            yield from values_in(part, (*path, *roles.values(), str(name)), kinds) if name not in roles else ()
    elif isinstance(value, list) and isinstance(first_leaf(value), kinds | Mapping):
        yield from (one for part in value for one in values_in(part, path, kinds))
    elif isinstance(value, kinds):
        yield path, value


def texts_in(record: Row, *names: str) -> Iterator[tuple[Path, str]]:
    """The texts in these columns, or in all. A list of words is one text."""
    found = values_in({name: record.get(name) for name in names or record}, kinds=str)
    for path, own in itertools.groupby(found, lambda one: one[0]):
        texts = [text for _, text in own]
        is_words = path[-1] != "text" and all(" " not in text for text in texts)
        yield from ((path, text) for text in ([" ".join(texts)] if is_words else texts))


def text_of(record: Row, name: str) -> str:
    return " ".join(text for _, text in texts_in(record, name))


def shortened(row: object, more: int) -> object:
    """A row of the same kind that is cheap to run: at most two examples, and only both ends of each."""

    def both_ends(values: Any, count: int = _KEPT_AT_EACH_END + more) -> list[Any]:
        return list(map(to_python, values if len(values) <= 2 * count else [*values[:count], *values[-count:]]))

    columns = columns_of(row)
    has_images = any("image" in str(name) and value is not None for name, value in columns.items())
    if not columns or has_images or any(depth(columns[name]) > 1 for name in columns.keys() - {"offset_mapping"}):
        return row  # Its tokens belong to an image, or it has a mask or positions of its own.
    names = [name for name in columns if str(name).endswith("_ids") and length_of(columns, name)]
    short = {**columns, **{name: both_ends(columns[name]) for name in names}}
    if (width := length_of(columns, "input_ids")) is None:
        return short
    found = unpack_batch(columns)
    examples = np.flatnonzero(found.examples.lengths)[:2].tolist()
    kept = [both_ends(np.split(found.cells().values, found.examples.ends)[example]) for example in examples]
    for name, value in columns.items():
        if name == "seq_lengths":
            short[name] = list(map(len, kept))
        elif length_of(columns, name) == width:
            short[name] = [to_python(value[cell]) for part in kept for cell in part]
        elif length_of(columns, name) == len(found.examples) > 1:
            short[name] = [value[example] for example in examples]
    if length_of(columns, "position_ids") == width:
        short["position_ids"] = [short["position_ids"][0] + place for part in kept for place in range(len(part))]
    return short

"""What is timed. The same code runs in each process, on whichever library it is told to use."""

import functools
import hashlib
import importlib
import random
import statistics
import time
import timeit
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

BERT = "google-bert/bert-base-uncased"
MLM = "DataCollatorForLanguageModeling"


class Work(NamedTuple):
    title: str
    name: str  # of a collator
    options: tuple[tuple[str, Any], ...] = ()
    framework: str = "pt"
    extra: str = ""  # the column beside BERT's three
    container: str = "list"  # of each row's values
    rows: int = 64
    lengths: tuple[int, int] = (128, 512)
    then_jax: bool = False  # hand NumPy's arrays to JAX afterwards, as users of upstream have to


@functools.cache
def tokenizer() -> Any:
    return importlib.import_module("transformers").AutoTokenizer.from_pretrained(BERT)


@functools.cache
def _corpus() -> tuple[list[int], list[tuple[int, int]]]:
    text = " ".join(topics.values())
    encoded = tokenizer()(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], encoded["offset_mapping"]


def make_rows(work: Work) -> list[dict[str, Any]]:
    """Stretches of Python's manual, framed as BERT's tokenizer frames them."""
    (corpus, offsets), draw, rows = _corpus(), random.Random(0), []
    for index in range(work.rows):
        length = work.lengths[1] if index == 0 or work.extra == "equal" else draw.randint(*work.lengths)
        start = draw.randrange(len(corpus) - length)
        ids = [101, *corpus[start : start + length - 2], 102]
        row: dict[str, Any] = {"input_ids": ids, "token_type_ids": [0] * length, "attention_mask": [1] * length}
        if work.extra == "targets":
            row["labels"] = ids[: draw.randint(length // 2, length)]
        elif work.extra == "tags":
            row["labels"] = [-100, *(token % 9 for token in ids[1:-1]), -100]
        elif work.extra == "offsets":  # upstream takes them only at the batch's width
            row["offset_mapping"] = [(0, 0), *offsets[start : start + length - 2]] + [(0, 0)] * (
                work.lengths[1] - length + 1
            )
            row = {name: column + [0] * (work.lengths[1] - len(column)) for name, column in row.items()}
        rows.append(row)
    convert: dict[str, Callable[[Any], object]] = {"list": lambda value: value, "array": np.array}
    return [{name: convert[work.container](value) for name, value in row.items()} for row in rows]


def _build(library: str, work: Work) -> Callable[[], Any]:
    rows = make_rows(work)
    kind = getattr(importlib.import_module(library), work.name)
    given = [] if work.name in ("DefaultDataCollator", "DataCollatorWithFlattening") else [tokenizer()]
    collator = kind(*given, return_tensors=work.framework, **dict(work.options))
    if hasattr(collator, "set_epoch"):
        collator.set_epoch(0)
    return lambda: collator(rows)


_prepared: dict[str, Callable[[], Any]] = {}


def prepare(library: str, work: Work) -> str:
    """Get ready to time this work, and return a digest of its first batch."""
    warnings.simplefilter("ignore")
    torch = importlib.import_module("torch")
    torch.set_num_threads(1)
    call = _prepared["call"] = _build(library, work)
    if work.then_jax:
        put = importlib.import_module("jax").device_put
        _prepared["call"] = lambda: {name: put(value) for name, value in call().items()}
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    if work.framework == "tf":
        importlib.import_module("tensorflow").random.set_seed(0)
    digest = hashlib.sha256()
    for name, value in sorted(_prepared["call"]().items()):
        array = np.asarray(value)
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _with_torch(column: list[Any], value: int) -> Any:
    torch = importlib.import_module("torch")
    return torch.nn.utils.rnn.pad_sequence([*map(torch.as_tensor, column)], True, value)


def _with_numpy(column: list[Any], value: int) -> Any:
    padded = np.full((len(column), max(map(len, column))), value)
    for index, row in enumerate(column):
        padded[index, : len(row)] = row
    return importlib.import_module("torch").from_numpy(padded)


def against_limits(work: Work, rounds: int) -> tuple[float | None, float]:
    """How many times as fast our collator is as the best one written by hand, and its time over the floor.

    Only a work that pads and does nothing else has a collator by hand. The floor is to read the rows into flat arrays.
    As in the collator, a list of ones is only counted.
    """
    from collatekit.rows.reading import constant_bit, read_flat

    rows, ours = make_rows(work), _build("collatekit", work)
    columns = {name: [row[name] for row in rows] for name in rows[0]}

    def floor() -> object:
        return [read_flat(name, column) for name, column in columns.items() if constant_bit(column) is None]

    def by_hand(pad: Callable[[list[Any], int], Any]) -> dict[str, Any]:
        return {name: pad([row[name] for row in rows], -100 if name == "labels" else 0) for name in columns}

    pads = [] if work.name in (MLM, "DataCollatorWithFlattening") else [_with_torch, _with_numpy]
    for pad in pads:
        if not all(value.equal(by_hand(pad)[name]) for name, value in ours().items()):
            raise AssertionError(f"{work.title}: the outputs differ, so their times mean nothing.")
    calls: list[Callable[[], object]] = [ours, floor, *(functools.partial(by_hand, pad) for pad in pads)]
    # The calls take turns, because the machine's speed drifts.
    times = [[min(timeit.repeat(call, repeat=3, number=5)) for call in calls] for _ in range(rounds)]
    over_floor = statistics.median(own / least for own, least, *_ in times)
    return statistics.median(min(others) / own for own, _, *others in times) if pads else None, over_floor


def sample(seconds: float) -> list[float]:
    """The durations of as many calls as fit, and at least one."""
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while not durations or time.perf_counter() < deadline:
        start = time.perf_counter()
        _prepared["call"]()
        durations.append(time.perf_counter() - start)
    return durations

"""One pass over the same conversations with a real pretrained model, in each way to batch them."""

import importlib
import random
from pydoc_data.topics import topics
from typing import Any

import collatekit

from .passes import Batches, Pass, seconds
from .planning import table

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, BATCHES, WIDTH = 8, 4, 1024
Rows = list[dict[str, Any]]


def _sorted_rows(tokenizer: Any) -> Rows:
    """Whole batches from a large sorted dataset, which have almost no padding. Sorting a few rows would leave much."""
    chats = [
        {"instruction": f"Tell me about {topic}.", "output": " ".join(paragraph.split())}
        for topic, text in topics.items()
        for paragraph in text.split("\n\n")
        if paragraph.endswith(".")
    ]
    rows = sorted(collatekit.tokenize_chats(chats, tokenizer), key=lambda row: len(row["input_ids"]))
    starts = [(2 * index + 1) * len(rows) // (2 * BATCHES) for index in range(BATCHES)]
    return [row for start in starts for row in rows[start : start + BATCH_SIZE]]


def _batches(collator: Any, rows: Any, size: int) -> Batches:
    return list(map(dict, importlib.import_module("torch").utils.data.DataLoader(rows, size, collate_fn=collator)))


def _loss_per_target(work: Pass) -> float:
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in work.batches]
    return sum(loss * count for loss, count in zip(work.losses(), counts, strict=True)) / sum(counts)


def report() -> str:
    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    model = model.train()
    collator, by_length = collatekit.DataCollatorForCausalLM(tokenizer, model=model), _sorted_rows(tokenizer)
    rows = random.Random(0).sample(by_length, len(by_length))
    padded = _batches(collator, rows, BATCH_SIZE)
    packed = _batches(collator, collatekit.PackedDataset(rows, WIDTH, plan="mixed"), 1)
    works = {
        f"Random padded batches of {BATCH_SIZE}": Pass(model, padded),
        "Batches sorted by length": Pass(model, _batches(collator, by_length, BATCH_SIZE)),
        "Each example alone": Pass(model, _batches(collator, rows, 1)),
        f"Packed rows of {WIDTH:,}": Pass(model, packed),
        "The random padded batches, with `unpad`": Pass(model, padded, collatekit.unpad),
        "The packed rows, with `unpad`": Pass(model, packed, collatekit.unpad),
    }
    times = seconds(list(works.values()), rounds=2)
    lines = [
        [name, f"{taken:.1f}", f"{times[0] / taken:.2f}", f"{_loss_per_target(work):.5f}"]
        for (name, work), taken in zip(works.items(), times, strict=True)
    ]
    title = f"{NAME}, on {len(rows)} conversations with {sum(len(row['input_ids']) for row in rows):,} tokens"
    return table([title, "Seconds", "Times as fast", "Loss"], lines)

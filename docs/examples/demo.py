"""`make demo`: the drop-in, exact packing and an audit, on paragraphs of Python's manual."""

from pydoc_data.topics import topics

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import collatekit

PARAGRAPHS = (" ".join(block.split()) for text in topics.values() for block in text.split("\n\n"))
TEXTS = [text for text in dict.fromkeys(PARAGRAPHS) if len(text) > 40 and text.endswith(".")]


def drop_in():
    print("1. A program written for transformers runs on collatekit.\n")
    assert DataCollatorForLanguageModeling is collatekit.DataCollatorForLanguageModeling, "see python -m collatekit"
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    rows = [tokenizer(text) for text in TEXTS if len(text) < 80][:3]
    collatekit.show(DataCollatorForLanguageModeling(tokenizer, seed=0)(rows), tokenizer)


def packing(tokenizer, model, dataset):
    print("\n2. Packed examples get the loss that they get alone.\n")
    packed = collatekit.PackedDataset(dataset, max_length=256, overflow="split")
    collator = collatekit.DataCollatorForCausalLM(tokenizer, model=model)
    print(f"{packed}, kept apart by {collator.attention!r}")

    row = max(packed, key=lambda row: len(row["seq_lengths"]))
    batch, examples = collator([row]), torch.tensor(row["input_ids"]).split(row["seq_lengths"])
    total = sum(model(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in examples)
    alone, together = total / sum(len(ids) - 1 for ids in examples), model(**batch).loss
    naive = model(batch["input_ids"], labels=batch["labels"]).loss
    print(f"One row of {len(examples)} examples: {alone:.4f} alone, {together:.4f} packed, {naive:.4f} simply joined.")
    assert torch.isclose(alone, together, rtol=1e-4)


def audit(tokenizer, dataset):
    print("\n3. An audit finds what raises no error: here, a max_length that is too small.\n")
    print(collatekit.audit(dataset, collatekit.DataCollatorForCausalLM(tokenizer, max_length=192)))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    drop_in()
    gpt2 = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    manual = [gpt2(text + gpt2.eos_token) for text in TEXTS]
    packing(gpt2, AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), manual)
    audit(gpt2, manual)

"""`make demo`: a program written for transformers, running on collatekit."""

import os
from pydoc_data.topics import topics

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

import collatekit

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def labels_of(batches):
    """Each example's labels, without padding."""
    pairs = ((np.asarray(batch["labels"]), np.asarray(batch["attention_mask"])) for batch in batches)
    return [row[real == 1].tolist() for labels, masks in pairs for row, real in zip(labels, masks, strict=True)]


def main():
    assert DataCollatorForLanguageModeling is collatekit.DataCollatorForLanguageModeling, "see python -m collatekit"
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    paragraphs = (" ".join(block.split()) for text in topics.values() for block in text.split("\n\n"))
    texts = [text for text in dict.fromkeys(paragraphs) if 80 < len(text) < 140 and text.endswith(".")][:64]
    rows = [tokenizer(text) for text in texts]

    def run(batch_size=4, workers=0, epoch=0, **options):
        collator = DataCollatorForLanguageModeling(tokenizer, seed=0, **options)
        collator.set_epoch(epoch)
        return list(DataLoader(rows, batch_size, collate_fn=collator, num_workers=workers))

    print(f"Seeded masking of {len(rows)} paragraphs of Python's manual, through two DataLoader workers:")
    batches = run(workers=2)
    collatekit.show(batches[0], tokenizer)
    assert labels_of(run(workers=2)) == labels_of(batches)
    print("A rerun gives the same masks.\n")

    by_example = labels_of(run(batch_size=16, workers=2, rng="example"))
    print("The same call on each framework:")
    for framework in ("pt", "np", "tf", "jax"):
        batch = run(return_tensors=framework)[0]
        kind, targets = type(batch["labels"]).__name__, (np.asarray(batch["labels"]) != -100).sum()
        print(f"  {framework:<4}{kind} of {tuple(batch['labels'].shape)} with {targets} targets")
        assert labels_of(run(batch_size=7, rng="example", return_tensors=framework)) == by_example
    assert labels_of(run(rng="example", epoch=1)) != by_example
    print('With rng="example", all four give each example the same mask, at another batch size and worker count.')
    print("The next epoch gives new ones.\n")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    unlabelled = DataCollatorForSeq2Seq(tokenizer)(rows[:2]).to(device)
    assert "labels" not in unlabelled
    print(f"An unlabelled Seq2Seq batch on {unlabelled['input_ids'].device}: {', '.join(unlabelled)}")


if __name__ == "__main__":
    main()

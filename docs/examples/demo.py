"""`make demo`: from conversations to a few training steps, with and without `unpad`."""

import tempfile
import time
from pydoc_data.topics import topics

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import collatekit

NAME, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3
SYSTEM = "You explain the Python language. Answer with a passage from its manual, and add nothing of your own."


def conversations():
    """Each asks about a topic of Python's manual, and is answered with one of its paragraphs."""
    for topic, text in topics.items():
        paragraphs = [" ".join(block.split()) for block in text.split("\n\n")]
        for answer in [paragraph for paragraph in paragraphs if paragraph.endswith(".") and len(paragraph) < 600][:1]:
            turns = {"system": SYSTEM, "user": f"Tell me about {topic}.", "assistant": answer}
            yield {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def train(tokenizer, rows, with_unpad):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    handle = collatekit.unpad(model) if with_unpad else None
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
        args = TrainingArguments(folder, max_steps=STEPS, logging_steps=1, **quiet)
        trainer = Trainer(model, args, collatekit.DataCollatorForCausalLM(tokenizer), rows)
        trainer.remove_callback(transformers.PrinterCallback)
        if not with_unpad:
            print(f"\n2. The audit\n\n{collatekit.audit(trainer).raise_for_findings()}\n\n3. {STEPS} training steps\n")
        start = time.perf_counter()
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    title = "With unpad:" if with_unpad else "Padded:"
    print(f"{title:<12}losses {', '.join(f'{loss:.4f}' for loss in losses)} in {time.perf_counter() - start:.1f} s")
    return losses, handle


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    rows = collatekit.tokenize_chats(list(conversations()), tokenizer)
    print("1. What is scored\n")
    collatekit.show(sorted(rows, key=lambda row: len(row["input_ids"]))[:1], tokenizer)
    (padded, _), (unpadded, handle) = (train(tokenizer, rows, with_unpad) for with_unpad in (False, True))
    print(handle)
    assert all(abs(one - other) < 1e-2 for one, other in zip(padded, unpadded, strict=True))

"""`make demo`: from conversations to a few training steps, with and without `unpad`."""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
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


class Stopwatch(transformers.TrainerCallback):
    """It leaves out the first step, in which `unpad` tries the model and the optimizer makes its state."""

    def on_step_end(self, args, state, control, **_):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if state.global_step == 1:
            self.start = time.perf_counter()
        self.seconds = time.perf_counter() - self.start


def peak_bytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def make_trainer(tokenizer, rows, folder):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    quiet = {"disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    args = TrainingArguments(folder, max_steps=STEPS, logging_steps=1, **quiet)
    trainer = Trainer(model, args, collatekit.DataCollatorForCausalLM(tokenizer), rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def audit(*arguments):
    print(collatekit.audit(make_trainer(*arguments)).raise_for_findings(), flush=True)


def train(with_unpad, *arguments):
    trainer, stopwatch = make_trainer(*arguments), Stopwatch()
    trainer.add_callback(stopwatch)
    handle = collatekit.unpad(trainer) if with_unpad else None
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    figures = f"{stopwatch.seconds / (STEPS - 1):.1f} s a step, {peak_bytes() / 1e9:.1f} GB at the peak"
    title = "With unpad:" if with_unpad else "Padded:"
    print(f"{title:<12}losses {', '.join(f'{loss:.4f}' for loss in losses)}; {figures}", flush=True)
    if with_unpad:
        print(handle, flush=True)
    return losses


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    rows = collatekit.tokenize_chats(list(conversations()), tokenizer)
    print("1. What is scored\n")
    collatekit.show(sorted(rows, key=lambda row: len(row["input_ids"]))[:1], tokenizer)
    # Each run gets a new process, so that it has its own peak of memory.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        print("\n2. The audit\n", flush=True)
        pool.submit(audit, tokenizer, rows, folder).result()
        print(f"\n3. {STEPS} training steps\n", flush=True)
        padded, unpadded = (pool.submit(train, on, tokenizer, rows, folder).result() for on in (False, True))
    assert all(abs(one - other) < 1e-2 for one, other in zip(padded, unpadded, strict=True))

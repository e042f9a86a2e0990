"""One rank that trains with the recipe in docs/reference/token-budget.md, and writes down which examples it saw."""

import json
import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator

import collatekit
from collatekit import TokenBudgetSampler
from tests.releases.record_docs import blocks
from tests.support import tiny_tokenizer
from tests.training import arguments, tiny_model
from utils.releases import ROOT

FIRST_ID = 5
ROWS = [{"input_ids": [FIRST_ID + index] * (10 + index % 7 * 3)} for index in range(41)]
LENGTHS = [len(row["input_ids"]) for row in ROWS]


def recipe():
    page = blocks(ROOT / "docs/reference/token-budget.md", "python")
    names = {"TokenBudgetSampler": TokenBudgetSampler, "DataLoader": torch.utils.data.DataLoader, "lengths": LENGTHS}
    exec(next(block for block in page if "class BudgetTrainer" in block), names)
    return names["budget_loader"], names["BudgetTrainer"]


def examples(batch):
    return (batch["input_ids"][:, 0] - FIRST_ID).tolist()


def main(folder):
    # On several CPU ranks, 4.57.6 loads the optimizer to the device "cpu:0", which torch.load does not know.
    torch.serialization.register_package(0, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    budget_loader, budget_trainer = recipe()
    collator = collatekit.DataCollatorForLanguageModeling(tiny_tokenizer(transformers), mlm=False)

    def train(checkpoint=None):
        model, seen = tiny_model("causal"), []
        model.register_forward_pre_hook(lambda _, args, batch: seen.append(examples(batch)), with_kwargs=True)
        settings = arguments(folder, num_train_epochs=3, save_strategy="steps", save_steps=1)
        trainer = budget_trainer(model, settings, collator, ROWS)
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        return seen, torch.nn.utils.parameters_to_vector(model.parameters())

    whole, weights = train()
    step = len(whole) // 3 + 2
    resumed, resumed_weights = train(f"{folder}/checkpoint-{step}")
    accelerator = Accelerator(cpu=True)
    loader = budget_loader(accelerator, ROWS, LENGTHS, collator, 128)
    results = {
        "trainer": whole,
        "accelerate": [examples(batch) for _ in range(3) for batch in loader],
        "resumes": resumed == whole[step:] and torch.equal(weights, resumed_weights),
    }
    Path(folder, f"{accelerator.process_index}.json").write_text(json.dumps(results))
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])

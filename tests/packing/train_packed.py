"""One rank that trains on a `PackedDataset` with `Trainer`'s defaults, and writes down what it saw at each step."""

import json
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import collatekit
from tests.integration.under_trainer import llama
from tests.support import lists, random_rows, tiny_tokenizer
from tests.training import arguments

ROWS = [
    row | {"completion_mask": [0, 0] + [1] * (len(row["input_ids"]) - 2), "text": "unused"}
    for row in random_rows(60, 4, 12)
]
GLOBAL_BATCH = 4


def train(folder, ranks=1, checkpoint=None, plan="mixed", **settings):
    """The labels of each step's rows, and the weights."""
    model, seen = llama(), []
    packed = collatekit.PackedDataset(datasets.Dataset.from_list(ROWS), 32, plan=plan)
    collator = collatekit.DataCollatorForCausalLM(tiny_tokenizer(transformers), model=model)
    model.register_forward_pre_hook(lambda _, args, batch: seen.append(lists(batch["labels"])), with_kwargs=True)
    settings |= {"per_device_train_batch_size": GLOBAL_BATCH // ranks, "save_strategy": "steps", "save_steps": 7}
    settings = arguments(folder, num_train_epochs=3, **settings)
    trainer = transformers.Trainer(model, settings, collator, packed, callbacks=[collatekit.EpochCallback()])
    trainer.train(checkpoint)
    return seen, lists(torch.nn.utils.parameters_to_vector(model.parameters()).detach())


def check_streams_across_ranks(folder):
    model = llama()
    collator = collatekit.DataCollatorForCausalLM(tiny_tokenizer(transformers), padding_free=True, model=model)
    data = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    settings = arguments(folder, max_steps=1, accelerator_config={"dispatch_batches": False})
    transformers.Trainer(model, settings, collator, data).train()
    if torch.distributed.get_rank() == 0:  # the rank that reads for all
        with pytest.raises(ValueError, match="dispatch_batches"):
            next(
                iter(transformers.Trainer(model, arguments(folder, max_steps=1), collator, data).get_train_dataloader())
            )


if __name__ == "__main__":
    seen, _ = train(sys.argv[1], ranks=2)
    Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))
    check_streams_across_ranks(sys.argv[1])
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()

"""Runs in a process on one release of transformers."""

import os
import tempfile
import warnings
from typing import ClassVar

import datasets
import torch
import transformers

import collatekit
from tests.support import lists, random_rows, tiny_tokenizer
from tests.training import arguments, tiny_model

ROWS = random_rows(42, 20, 20)


def trainer(folder, data, rng="example", **settings):
    collator = transformers.DataCollatorForLanguageModeling(tiny_tokenizer(transformers), seed=1, rng=rng)
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 3} | settings
    callbacks = [collatekit.EpochCallback()]
    return transformers.Trainer(
        tiny_model("masked"), arguments(folder, **options), collator, data, ROWS[:16], callbacks=callbacks
    )


def resume(form, workers):
    """Whether a run resumed in the middle of its second epoch ends with the weights of the whole run."""
    data = datasets.Dataset.from_list(ROWS) if form == "datasets" else ROWS
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
    settings |= {"save_strategy": "steps", "save_steps": 8, "dataloader_num_workers": workers}
    settings |= {"dataloader_persistent_workers": workers > 0}
    with tempfile.TemporaryDirectory() as folder:
        whole, resumed = trainer(folder, data, **settings), trainer(folder, data, **settings)
        whole.train()
        resumed.train(resume_from_checkpoint=os.path.join(folder, "checkpoint-8"))
    return all(map(torch.equal, whole.model.parameters(), resumed.model.parameters())), resumed.state.global_step


def masks_by_epoch(streamed):
    """The distinct sets of masks over three epochs, the losses of three evaluations, and our warnings."""
    seen = []
    data = datasets.Dataset.from_list(ROWS[:4])
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True, action="always") as caught:
        run = trainer(folder, data.to_iterable_dataset() if streamed else data, max_steps=3)
        before = [run.evaluate()["eval_loss"] for _ in range(3)]

        def record(model, args, kwargs):
            if model.training:
                seen.append(str(sorted(lists(kwargs["labels"]))))

        run.model.register_forward_pre_hook(record, with_kwargs=True)
        run.train()
        after = [run.evaluate()["eval_loss"] for _ in range(3)]
    return len(set(seen)), len(set(before)), len(set(after)), [w for w in map(str, caught) if "set_epoch" in w]


def evaluation_changes_a_stream():
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            trainer(folder, ROWS, "stream", eval_strategy=strategy, eval_steps=2, max_steps=6)
            for strategy in ("no", "steps")
        ]
        for run in runs:
            run.train()
    return not all(map(torch.equal, *(run.model.parameters() for run in runs)))


class Recording(collatekit.DataCollatorForLanguageModeling):
    epochs: ClassVar[list] = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)
        super().set_epoch(epoch)


def epochs_after_resuming(streamed, steps):
    """The epochs of the whole run, and of runs that each go on from the one before it at one of these steps."""
    data = datasets.Dataset.from_list(ROWS[:8]).to_iterable_dataset() if streamed else ROWS
    settings = {"max_steps": 8} if streamed else {"gradient_accumulation_steps": 2}
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for step in (None, *steps):
            run = trainer(folder, data, save_strategy="steps", save_steps=1, **settings)
            run.data_collator, Recording.epochs = Recording(run.data_collator.tokenizer, seed=1, rng="example"), []
            if step:  # the oldest releases cannot load this file with today's torch
                os.remove(os.path.join(folder, f"checkpoint-{step}", "rng_state.pth"))
            run.train(resume_from_checkpoint=step and os.path.join(folder, f"checkpoint-{step}"))
            runs.append(Recording.epochs)
    return runs


def share_of_targets_when_a_callback_raises_it():
    shares = []

    class Raise(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            run.data_collator.mlm_probability = 0.9

    def record(model, args, kwargs):
        shares.append((kwargs["labels"] != -100).float().mean().item())

    with tempfile.TemporaryDirectory() as folder:
        run = trainer(folder, ROWS, num_train_epochs=2, per_device_train_batch_size=42)
        run.add_callback(Raise())
        run.model.register_forward_pre_hook(record, with_kwargs=True)
        run.train()
    return shares


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, initializer_range=0.2, **sizes))


def losses_padded_and_packed(kind, streamed):
    """Under gradient accumulation."""
    rows = random_rows(32)
    if transformers.__version__ < "5":  # it would divide the padded loss by the first labels too, which it never scores
        rows = [row | {"labels": [-100, *row["input_ids"][1:]]} for row in rows]
    data = datasets.Dataset.from_list(rows)
    runs = []
    for packed in (False, True):
        model = llama() if kind == "causal" else tiny_model("masked")
        options = {"padding_free": True, "model": model} if packed else {}
        if kind == "causal":
            collator = collatekit.DataCollatorForCausalLM(tiny_tokenizer(transformers), **options)
        else:
            options |= {"seed": 0, "rng": "example"}
            collator = collatekit.DataCollatorForLanguageModeling(tiny_tokenizer(transformers), **options)
        with tempfile.TemporaryDirectory() as folder:
            settings = arguments(folder, max_steps=4, gradient_accumulation_steps=2, per_device_train_batch_size=4)
            run = transformers.Trainer(model, settings, collator, data.to_iterable_dataset() if streamed else data)
            run.train()
        runs.append([entry[name] for entry in run.state.log_history[:4] for name in ("loss", "grad_norm")])
    return runs


def boundaries_from_a_stream():
    model, seen = llama(), []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["cu_seq_lens_q"]), with_kwargs=True)
    collator = collatekit.DataCollatorForCausalLM(tiny_tokenizer(transformers), padding_free=True, attention="flash")
    with tempfile.TemporaryDirectory() as folder:
        data = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
        transformers.Trainer(
            model, arguments(folder, max_steps=1, per_device_train_batch_size=3), collator, data
        ).train()
    return lists(seen)


def packed_trainer(folder, wrap=lambda packed: packed, callback=True, **settings):
    """A trainer on 40 examples whose first token is their number, and the list of the examples in each trained row."""
    packed = collatekit.PackedDataset([[5 + number, 60, 61, 3] for number in range(40)], 8)
    model, rows = llama(), []
    collator = collatekit.DataCollatorForCausalLM(tiny_tokenizer(transformers), attention="positions")

    def record(model, args, batch):
        if model.training:
            rows.extend(tuple(row) for row in lists(batch["input_ids"][:, ::4] - 5))

    model.register_forward_pre_hook(record, with_kwargs=True)
    settings = arguments(folder, num_train_epochs=2, per_device_train_batch_size=2, **settings)
    callbacks = [collatekit.EpochCallback()] * callback
    return transformers.Trainer(model, settings, collator, wrap(packed), packed, callbacks=callbacks), rows


def rows_without_and_with_evaluation(callback, workers, concatenated):
    """The rows of two epochs. The training set is the evaluation set too."""
    settings = {"dataloader_num_workers": workers, "dataloader_persistent_workers": workers > 0, "eval_steps": 3}
    settings |= {"wrap": lambda packed: torch.utils.data.ConcatDataset([packed])} if concatenated else {}
    runs = []
    for strategy in ("no", "steps"):
        with tempfile.TemporaryDirectory() as folder:
            run, rows = packed_trainer(folder, callback=callback, eval_strategy=strategy, **settings)
            run.train()
        runs.append(rows)
    return runs

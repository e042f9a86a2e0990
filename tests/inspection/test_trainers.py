"""`audit(trainer)` looks at what the trainer will really do, and leaves no trace on it."""

import collections
import copy
import itertools
import random
import types

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import collatekit as kit
from collatekit import audit
from tests.inspection import setups as s
from tests.inspection.test_audit import CHAT, PACKED, ROWS, Causal, Masking, Padding, T, ids
from tests.support import tiny_tokenizer
from tests.training import tiny_model

ENDLESS = {"input_ids": [5, 6]}
SHORT = {"max_steps": 2, "per_device_train_batch_size": 2}


def trainer_of(rows, collator=None, model=None, **settings):
    return s.trainer(model or tiny_model("causal"), collator or Causal(T), rows, **settings)


class Meter:
    def __init__(self):
        self.values = []


class NoisyRows(torch.utils.data.Dataset):
    def __init__(self):
        self.random, self.numpy, self.reads = random.Random(0), np.random.default_rng(0), collections.Counter()

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.reads[index] += 1
        return ids(self.random.randrange(5, 50), int(self.numpy.integers(5, 50)), 5 + self.reads[index], *[9] * index)


class Stateful(transformers.Trainer):
    """Its loss and its order of rows depend on all that it has done before."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls, self.history, self.meter, self.total = 0, {"losses": []}, Meter(), torch.zeros(())
        self.norm, self.counter = torch.nn.BatchNorm1d(1), self.count
        self.sampler = torch.utils.data.RandomSampler(self.train_dataset, generator=torch.Generator().manual_seed(0))

    def _get_train_sampler(self, *args):
        return self.sampler

    def count(self):
        self.calls += 1

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True)
        self.counter()
        self.history["losses"].append(loss.item()), self.meter.values.append(1), self.log({"calls": self.calls})
        self.total += 1
        self.norm(torch.tensor([[1.0], [3.0]]))
        self.state.total_flos += 1
        seen = self.calls + len(self.history["losses"]) + len(self.meter.values) + self.total + self.norm.running_mean
        loss = loss * seen.item() * (1 + self.state.epoch) * (1 + torch.rand(()))
        return (loss, outputs) if return_outputs else loss


def stateful():
    model = tiny_model("masked", len(T))
    collator = Masking(T, seed=0, min_masked=1)
    return s.trainer(model, collator, NoisyRows(), Stateful, {"eval_dataset": ROWS[:5]}, eval_strategy="epoch")


def packed_with_callback():
    model = tiny_model("causal")
    extras = {"callbacks": [kit.EpochCallback()], "eval_dataset": {"a": CHAT[:5]}}
    return trainer_of(kit.PackedDataset(CHAT[:40], 64), Causal(T, model=model), model, extras=extras)


@pytest.mark.parametrize(
    "make",
    [
        stateful,
        packed_with_callback,
        pytest.param(lambda: s.sft(s.conversations(), packing=True, max_length=128, **SHORT), marks=pytest.mark.slow),
        pytest.param(lambda: s.dpo(s.preferences(), **SHORT), marks=pytest.mark.slow),
        pytest.param(lambda: s.reward(s.preferences(), **SHORT), marks=pytest.mark.slow),
        pytest.param(lambda: s.classifier(label=float, num_labels=1), marks=pytest.mark.slow),
    ],
)
def test_the_run_afterwards_is_the_same_bit_for_bit(make):
    def train(audited):
        trainer = make()
        before = dict(vars(trainer)), copy.deepcopy(trainer.model.config), list(trainer.accelerator._dataloaders)
        if audited:
            assert "failed_step" not in str(audit(trainer))
            assert vars(trainer).keys() == before[0].keys() and not trainer.state.log_history
            assert all(value is before[0][name] for name, value in vars(trainer).items())
            assert (trainer.model.config, trainer.accelerator._dataloaders) == before[1:]
            assert all(weight.grad is None for weight in trainer.model.parameters()) and not trainer.state.total_flos
        trainer.train()
        logs = [
            {k: v for k, v in log.items() if "second" not in k and "time" not in k} for log in trainer.state.log_history
        ]
        return logs, torch.cat([weight.flatten() for weight in trainer.model.parameters()]).tolist()

    assert train(audited=True) == train(audited=False)


def test_the_figures_are_those_of_the_trainers_own_loader():
    trainer = s.budget_trainer(s.instructions())
    masks = [batch["attention_mask"] for batch in trainer.get_train_dataloader()]
    expected = 1 - sum(mask.sum().item() for mask in masks) / sum(mask.numel() for mask in masks)
    assert audit(trainer).padding_share == pytest.approx(expected)
    assert audit(trainer, batch_size=8).padding_share > 2 * expected
    assert audit(trainer, limit=5).row_count == 5


def test_shuffling_counts_for_the_padding_and_no_row_is_left_out():
    rows = [ids(*[5 + n] * length) for length in (1, 30) for n in range(16)] + [ENDLESS]
    report = audit(trainer_of(rows, dataloader_drop_last=True))
    assert report.rows == {"eos_not_learned": [32]} and report.row_count == 33 and report.padding_share > 0.3
    assert audit(trainer_of(rows), limit=16).percentiles[100] == 3


def test_evaluation_sets_have_rows_of_their_own():
    sets = {"good": [*ROWS[9:12], {"input_ids": [5, 7]}], "bad": [*ROWS[9:12], ids(2, 5)]}
    report = audit(trainer_of([ENDLESS, *ROWS[:9]], extras={"eval_dataset": sets}))
    assert report.rows == {"eos_not_learned": [0], "doubled_start": []} and report.row_count == 10
    assert report.eval_rows == {"good": {}, "bad": {"doubled_start": [3]}}
    assert "doubled_start: 1 row of the evaluation set 'bad'" in str(report) and "Evaluation has 1 row" in str(report)


def test_an_evaluation_set_needs_no_labels():
    rows = [row | {"labels": row["input_ids"]} for row in ROWS[:9]]
    report = audit(trainer_of(rows, Padding(T), extras={"eval_dataset": ROWS[9:18]}))
    assert report.raise_for_findings().eval_rows == {"eval": {}}


@pytest.mark.parametrize("wrap", [list, lambda batches: DataLoader(batches, batch_size=None)])
def test_a_loader_that_makes_batches_in_its_own_way(wrap):
    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return wrap([dict(Causal(T)(rows)) for rows in (ROWS[:4], [*ROWS[:3], ENDLESS], ROWS[4:8])])

    report = audit(trainer_of(None, kind=Own))
    assert report.rows == {"eos_not_learned": [1]} and not s.unchecked(report)
    with pytest.raises(ValueError, match="no train_dataset"):
        audit(trainer_of(None))


def test_a_subclass_with_a_collator_of_its_own():
    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(DataLoader(self.train_dataset, 4, collate_fn=Causal(T, max_length=4)))

    assert audit(trainer_of([ids(5), ids(5, 6, 7)], kind=Own)).rows == {"truncated_targets": [1]}


def test_an_endless_stream_is_read_as_far_as_training_reads_it():
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.cycle(ROWS)

    assert audit(trainer_of(Endless(), max_steps=3, gradient_accumulation_steps=2)).row_count == 48


def test_a_transform_sees_only_the_columns_that_trainer_leaves():
    def transform(columns):
        return {"input_ids": [row if "extra" in columns else row[:-1] for row in columns["input_ids"]]}

    data = datasets.Dataset.from_list([row | {"extra": 1} for row in ROWS[:2]]).with_transform(transform)
    assert audit(trainer_of(data)).rows == {"eos_not_learned": [0, 1]}
    assert audit(trainer_of(data, remove_unused_columns=False)).ok


@pytest.mark.parametrize("fitted", [False, True])
def test_an_engine_that_cannot_take_packed_batches(fitted):
    model = tiny_model("causal")
    collator = Causal(T, attention="mask", model=model)
    extras = {"callbacks": [kit.EpochCallback()] * fitted}
    trainer = trainer_of(PACKED[:3], collator, model, extras=extras, remove_unused_columns=False)
    assert audit(trainer).ok
    trainer.args.include_num_input_tokens_seen = "non_padding"
    report = audit(trainer)
    assert report.rows == {"unsuitable_packing": [0, 1, 2]} and 'include_num_input_tokens_seen="all"' in str(report)
    assert collator.attention == "mask"


@pytest.mark.parametrize(
    ("extra", "is_finding"),
    [
        (lambda self, loss: self.optimizer.param_groups[0]["lr"], False),
        (lambda self, loss: torch.autograd.grad(loss, self.model.transformer.wpe.weight.detach())[0].sum(), False),
        (lambda self, loss: {}["weights"], True),
        (lambda self, loss: np.nan if self.model.training else 0, True),
    ],
)
def test_a_loss_that_fails_only_outside_training_is_no_finding(extra, is_finding):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = model(**inputs).loss
            return loss + extra(self, loss)

    report = audit(trainer_of(ROWS[:3], kind=Own))
    assert report.rows == ({"failed_step": [0, 1, 2]} if is_finding else {})
    assert is_finding or "outside training" in report.raise_for_findings().unchecked["failed_step"]


def test_a_training_step_of_its_own_may_do_what_the_loss_needs():
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            return super().training_step(model, {**inputs, "labels": inputs["input_ids"]}, *args)

    report = audit(trainer_of(ROWS[:3], Padding(T), kind=Own))
    assert report.rows == {} and "cannot find the targets" in report.unchecked["unreadable_batches"]
    assert "outside training" in report.unchecked["no_labels"]


@pytest.mark.parametrize("skips", [False, True])
def test_a_loss_may_take_nan_for_a_missing_label(skips):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            errors = (model(inputs["input_ids"]).logits[:, 0, 0] - inputs["labels"]).abs()
            return errors.nansum() if skips else errors.sum()

    rows = [ids(5, 6, 7, label=np.nan), ids(5, label=0.5), ids(6, label=1.0)]
    assert audit(trainer_of(rows, Padding(T), kind=Own)).rows == ({} if skips else {"bad_label": [0]})


@pytest.mark.parametrize("by", [None, "the loss", "checkpointing"])
def test_the_leak_check_calls_the_model_as_the_trainer_does(by):
    class Uncached(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs, use_cache=False).loss

    kind, flat = Uncached if by == "the loss" else transformers.Trainer, kit.DataCollatorWithFlattening()
    extras = {"processing_class": types.SimpleNamespace(tokenizer=T, decode=None), "eval_dataset": ROWS[4:6]}
    trainer = trainer_of(ROWS[:4], flat, kind=kind, extras=extras, gradient_checkpointing=by == "checkpointing")
    trainer.model.config.use_cache = True
    report = audit(trainer)
    assert report.rows == {None: {"leak": [0, 1, 2, 3]}, "the loss": {}, "checkpointing": {"leak": []}}[by]


@pytest.mark.slow
def test_sentence_transformers_and_a_repeated_positive(tmp_path):
    import sentence_transformers as library
    from sentence_transformers.losses import MultipleNegativesRankingLoss

    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    data = datasets.Dataset.from_dict({"anchor": ["a", "b", "c"], "positive": ["one", "two words", "one"]})
    settings = s.arguments(tmp_path, library.SentenceTransformerTrainingArguments)
    report = audit(library.SentenceTransformerTrainer(model, settings, data, loss=MultipleNegativesRankingLoss(model)))
    assert report.ok and not s.unchecked(report) and report.notes[0].startswith("2 rows have the same positive")


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_train_gives_the_model_the_special_tokens_of_the_trainers_tokenizer(has_tokenizer):
    tokenizer = tiny_tokenizer(transformers, eos_token="[SEP]")
    model = s.build("GPT2ForSequenceClassification", tokenizer, pad_token_id=7)
    extras = {"processing_class": tokenizer if has_tokenizer else None}
    trainer = s.trainer(model, Padding(tokenizer), [ids(5, label=0), ids(label=1)], extras=extras, max_steps=1)
    assert audit(trainer).rows == ({} if has_tokenizer else {"wrong_pad_token": [1]})
    trainer.train()
    assert model.config.pad_token_id == (0 if has_tokenizer else 7)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"packing": True}, ([0], {"joined_examples": [0]})),
        ({"packing": True, "eval_packing": False}, ([0], {})),
        ({"packing": False}, (None, {})),
    ],
)
def test_which_sets_trl_wraps(settings, expected):
    trainer = trainer_of(ROWS[:1], extras={"eval_dataset": ROWS[1:2]})
    vars(trainer.args).update(settings, packing_strategy="wrapped")
    report = audit(trainer)
    assert (report.rows.get("joined_examples"), report.eval_rows["eval"]) == expected


@pytest.mark.parametrize("collator", [Masking(T, min_masked=1, mask_replace_prob=1, random_replace_prob=0), Causal(T)])
def test_a_loss_of_its_own_may_train_a_causal_model_on_masks(collator):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    masks = isinstance(collator, Masking)
    for kind in (transformers.Trainer, Own):
        trainer = trainer_of(ROWS[:2], collator, tiny_model("causal" if masks else "masked"), kind=kind)
        assert audit(trainer).rows == ({} if masks and kind is Own else {"wrong_objective": [0, 1]})


@pytest.mark.slow
def test_a_trainer_that_generates_its_batches_is_reported_as_unchecked(tmp_path):
    import trl

    tokenizer, prompts = copy.deepcopy(s.gpt2()), datasets.Dataset.from_list(s.completions())
    config = s.arguments(tmp_path, trl.GRPOConfig, bf16=False)
    model = s.build("LlamaForCausalLM", tokenizer)
    report = audit(trl.GRPOTrainer(model, lambda **_: 1 / 0, config, prompts, processing_class=tokenizer))
    assert report.raise_for_findings().ok and {"leak", "no_labels"} < set(report.unchecked)
    assert str(report).startswith("24 rows: not checked. The trainer generates its batches while it trains.")
    assert not any(report.judged.values()) and "no findings" not in str(report)


def test_a_trainer_whose_tokens_cannot_be_found_does_not_pass_unless_that_is_accepted():
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(inputs_embeds=inputs["vectors"]).logits.mean()

    def collate(rows):
        return {"vectors": torch.ones(len(rows), 3, 32)}

    trainer = trainer_of(ROWS[:9], collate, kind=Own)
    report = audit(trainer, tokenizer=T)
    assert not report.ok and report.rows == {} and "no findings" not in str(report)
    assert report.judged["eos_not_learned"] == 0 and "cannot find the tokens" in report.unchecked["eos_not_learned"]
    with pytest.raises(ValueError, match=r"^9 rows: not checked\. The audit cannot find the tokens"):
        report.raise_for_findings()
    assert audit(trainer, tokenizer=T, ignore="unreadable_batches").raise_for_findings().ok

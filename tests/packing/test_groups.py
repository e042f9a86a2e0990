"""`group_by`: which examples share a row, and what a model makes of such rows."""

import copy
import itertools
import math
import pickle

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
import torch
import transformers

import collatekit
from collatekit import PackedDataset
from tests.chat.support import assistant, system, tokenizer_for, user
from tests.packing import by_the_page
from tests.packing.traces import agent_traces, sizes_of_trees, tokens_computed
from tests.releases.test_stored_pickles import modules_named_by
from tests.support import lists
from tests.training import arguments
from tests.unpadding.support import build, distance, examples, gradient
from tests.unpadding.support import packed as packed_row


def questions(documents=3, each=4, prefix=20):
    """The questions about one document do not stand together."""
    by_document = [examples([5] * each, prefix, seed) for seed in range(documents)]
    pairs = itertools.product(range(each), range(documents))
    return [{"input_ids": by_document[d][q], "document": d, "number": n} for n, (q, d) in enumerate(pairs)]


def numbers(packed):
    return sorted(row["number"] for row in packed)


def examples_in(row):
    return [part.tolist() for part in np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1])]


TOGETHER = [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_a_group_stays_in_one_row_that_counts_its_prefix_once_and_lacks_the_column():
    packed = PackedDataset(questions(), 40, group_by="document")
    assert numbers(packed) == TOGETHER
    assert all(list(row) == ["input_ids", "number", "seq_lengths"] and len(row["input_ids"]) == 100 for row in packed)
    assert repr(packed) == "PackedDataset(12 examples in 3 rows of 40 distinct tokens, 0.00% padding)"
    assert len(PackedDataset(questions(), 39, group_by="document")) == 6


@pytest.mark.parametrize(("prefix", "size"), [(15, 80), (16, 36)])
def test_only_a_prefix_that_unpad_shares_counts_once(prefix, size):
    rows = questions(1, prefix=prefix)
    assert [len(PackedDataset(rows, width, group_by="document")) for width in (size, size - 1)] == [1, 2]


def test_tokens_of_different_types_are_not_shared():
    rows = [row | {"token_type_ids": [row["number"] % 2] * 25} for row in questions(1)]
    assert numbers(PackedDataset(rows, 40, group_by="document")) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    "value",
    [
        str,
        float,
        np.int32,
        torch.tensor,
        lambda d: [7, d],
        lambda d: np.full(25, d),
        lambda d: [{"role": "system", "content": str(d)}],
    ],
)
def test_any_value_names_a_group(value):
    rows = [row | {"document": value(row["document"])} for row in questions()]
    packed = PackedDataset(rows, 40, group_by="document")
    assert numbers(packed) == TOGETHER and "document" not in packed[0]


@pytest.mark.parametrize(
    "store",
    [
        pandas.DataFrame,
        pyarrow.Table.from_pylist,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]).with_format("torch"),
    ],
)
@pytest.mark.parametrize("value", [int, str, lambda d: [d]])
def test_stored_examples_give_the_same_rows_and_a_missing_value_is_no_group(store, value):
    rows = [row | {"document": value(row["document"]) if row["document"] else None} for row in questions()]
    padded = [row | {"input_ids": [0, *row["input_ids"]], "attention_mask": [0] + [1] * 25} for row in rows]
    expected = PackedDataset(rows, 40, group_by="document")
    assert numbers(expected) == sorted([[0], [3], [6], [9], *TOGETHER[1:]])
    assert lists(list(PackedDataset(store(padded), 40, group_by="document"))) == lists(list(expected))


@pytest.mark.parametrize(
    ("column", "message"), [("record", "no column.*record_column"), ("input_ids", "training needs"), ("set", "row 0")]
)
def test_a_column_that_names_no_groups_is_refused(column, message):
    with pytest.raises(ValueError, match=message):
        PackedDataset([row | {"set": {1}} for row in questions()], 40, group_by=column)


def test_a_large_group_is_divided_where_that_repeats_the_least():
    """Filling the first row as far as it goes would repeat the long prefix of the last two."""
    tails = [[1] * 10, [2] * 30 + [3] * 10, [2] * 30 + [4] * 10]
    rows = [{"input_ids": [9] * 20 + tail, "record": 0, "number": number} for number, tail in enumerate(tails)]
    assert numbers(PackedDataset(rows, 75, group_by="record")) == [[0], [1, 2]]


def test_a_conversation_is_divided_between_its_turns_whatever_its_ids_are():
    turns = [[50] * (20 + 5 * turn) + [[1, 99][turn % 2]] * 20 for turn in range(6)]
    rows = [{"input_ids": ids, "record": 0, "number": number} for number, ids in enumerate(turns)]
    assert numbers(PackedDataset(rows, 105, group_by="record")) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(("overflow", "kept"), [("drop", []), ("truncate", [40]), ("split", [40, 10])])
def test_long_and_empty_examples_are_handled_as_without_groups(overflow, kept):
    rows = questions(1)
    rows += [rows[0] | {"input_ids": ids} for ids in ([], rows[0]["input_ids"] * 2)]
    with pytest.warns(collatekit.CollatekitWarning, match="PackedDataset"):
        packed = PackedDataset(rows, 40, overflow=overflow, group_by="document")
    assert sorted(length for row in packed for length in row["seq_lengths"]) == sorted([25] * 4 + kept)
    assert all(by_the_page.size_of(examples_in(row)) <= 40 for row in packed)


def test_no_examples_make_no_rows():
    assert len(PackedDataset([], 8, group_by="record")) == 0


@pytest.mark.parametrize("plan", ["tight", "mixed"])
def test_each_epoch_has_new_rows_and_a_pickle_goes_on_with_them(plan):
    packed, seen = PackedDataset(questions(12), 80, plan=plan, group_by="document"), []
    for epoch in range(3):
        packed.set_epoch(epoch)
        assert sorted(itertools.chain(*numbers(packed))) == list(range(48)) and numbers(packed) not in seen
        assert lists(list(pickle.loads(pickle.dumps(packed)))) == lists(list(packed))
        seen.append(numbers(packed))
    assert modules_named_by(packed) == modules_named_by(packed[0]) == {"collatekit.pickles"}
    assert pickle.loads(pickle.dumps(packed[0]))["seq_lengths"].is_grouped


def first_batch(model, **options):
    packed = PackedDataset(questions(), 40, group_by="document")
    collator = collatekit.DataCollatorForCausalLM(tokenizer_for("qwen3"), model=model, **options)
    return collator([packed[0], packed[1]])


@pytest.mark.parametrize(("name", "attention"), [("llama", None), ("llama", "mask"), ("gemma3_text", None)])
def test_the_model_refuses_the_first_batch_until_it_is_unpadded(name, attention):
    model = build(name, vocab_size=720)
    batch = pickle.loads(pickle.dumps(first_batch(model, attention=attention))).to("cpu")
    assert "document" not in batch
    with pytest.raises(ValueError, match=r"group_by.*unpad\(trainer\)"):
        model(**batch)
    handle = collatekit.unpad(model)
    model(**batch)
    assert (handle.tokens_given, handle.tokens_computed) == (200, 80)


def test_under_dropout_the_error_names_the_option_that_shares():
    model = build(vocab_size=720, attention_dropout=0.1)
    batch, handle = first_batch(model), collatekit.unpad(model)
    with pytest.raises(ValueError, match=r"dropout is active.*share_prefixes=True"):
        model(**batch)
    model.eval()(**batch)
    collatekit.unpad(model.train(), share_prefixes=True)
    model(**batch)
    assert handle.tokens_computed == 160


@pytest.mark.parametrize(
    ("name", "options", "inputs", "reason"),
    [
        ("llama", {"share_prefixes": False}, {}, "share_prefixes=False"),
        ("llama", {}, {"output_attentions": True}, "output_attentions"),
        ("bloom", {}, {}, "mode 'grouped'"),
    ],
)
def test_a_call_that_cannot_share_says_why(name, options, inputs, reason):
    model = build(name, vocab_size=720)
    collatekit.unpad(model, **options)
    with pytest.raises(ValueError, match=f"group_by.*{reason}"):
        model(**first_batch(model), **inputs)


def test_only_torch_can_share():
    with pytest.raises(ValueError, match="Only torch"):
        first_batch(None, attention="segments", return_tensors="np")


def conversations(count, kept):
    records = []
    for number in range(count):
        messages = [system(f"{number} is the number of this talk.")]
        for turn in range(2 + number % 3):
            messages += [user(f"Step {turn}?"), assistant("Done. " * (1 + number), reasoning_content=f"Try {turn}.")]
        records.append({"messages": messages, "source": f"log {number}", "id": number})
    return collatekit.tokenize_chats(records, tokenizer_for("qwen3"), record_column="record", keep_columns=kept)


def gradient_of_each_row_alone(model, rows):
    def loss(row):
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum")

    return gradient(model, sum(map(loss, rows)) / sum(label != -100 for row in rows for label in row["labels"]))


@pytest.mark.parametrize("plan", ["tight", "mixed"])
def test_an_epoch_has_the_gradient_of_each_row_alone(plan):
    rows, model = conversations(5, "id"), build("qwen3", vocab_size=720)
    rows += [rows[0], rows[1] | {name: rows[1][name][:-3] for name in ("input_ids", "labels")}]  # They add no token.
    expected, packed = gradient_of_each_row_alone(model, rows), PackedDataset(rows, 192, plan=plan, group_by="record")
    assert sum(len(set(row["id"])) for row in packed) > 5  # A conversation is divided.
    collator, handle = collatekit.DataCollatorForCausalLM(tokenizer_for("qwen3"), model=model), collatekit.unpad(model)
    batches = [collator([row]) for row in packed]
    targets = sum(int((batch["labels"] != -100).sum()) for batch in batches)
    loss = sum(model(**batch, num_items_in_batch=targets).loss for batch in batches)
    assert distance(gradient(model, loss), expected) < 2e-5
    sizes = [by_the_page.size_of(examples_in(row)) for row in packed]
    assert handle.tokens_computed == sum(sizes) < 0.8 * handle.tokens_given and max(sizes) <= 192


@pytest.mark.parametrize("group_by", ["record", None])
def test_a_step_of_the_trainer_has_that_gradient_and_other_columns_do_no_harm(tmp_path, group_by):
    rows, model, found = conversations(3, ["id", "source"]), build("qwen3", vocab_size=720), []
    expected = gradient_of_each_row_alone(copy.deepcopy(model), rows)

    class Gradient(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            found.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))

    packed = PackedDataset(datasets.Dataset.from_list(rows), 320, group_by=group_by)
    collator = collatekit.DataCollatorForCausalLM(tokenizer_for("qwen3"))
    args = transformers.TrainingArguments(tmp_path, report_to=[])
    trainer = transformers.Trainer(model, args, collator, packed, packed, callbacks=[Gradient()])
    handle = collatekit.unpad(trainer)
    trainer.train()
    assert distance(found[0], expected / max(1, expected.norm())) < 2e-5  # Trainer clips the gradient.
    assert handle.tokens_computed < 0.8 * handle.tokens_given and math.isfinite(trainer.evaluate()["eval_loss"])


def test_a_column_that_a_layer_reads_is_not_dropped():
    class Scaled(torch.nn.Module):
        def forward(self, states, **kwargs):
            return states * kwargs.get("scale", 1)

    model, batch = build(), packed_row(examples())
    model.model.layers[0] = Scaled()
    collatekit.unpad(model)
    model(**batch, unread=torch.ones(5))
    with pytest.raises(ValueError, match="These rows are packed"):
        model(**batch, scale=torch.ones(1, 79, 1))


@pytest.mark.slow
def test_a_compiled_model_shares_and_a_plain_one_refuses():
    model = build(vocab_size=720)
    batch, compiled = first_batch(model), torch.compile(model, backend="eager")
    with pytest.raises(Exception, match="group_by"):
        compiled(**batch)
    torch.compiler.reset()
    handle = collatekit.unpad(model)
    assert distance(compiled(**batch).loss, model(**batch).loss) < 1e-5 and handle.tokens_computed == 160


@pytest.mark.slow
def test_the_trainer_drops_other_columns_for_a_model_with_adapters(tmp_path):
    import peft

    model = peft.get_peft_model(build(vocab_size=720), peft.LoraConfig(task_type="CAUSAL_LM"))
    packed = PackedDataset([row | {"source": "web"} for row in questions()], 40, group_by="document")
    collator = collatekit.DataCollatorForCausalLM(tokenizer_for("qwen3"))
    trainer = transformers.Trainer(model, arguments(tmp_path, max_steps=1), collator, packed)
    handle = collatekit.unpad(trainer)
    trainer.train()
    assert handle.tokens_computed == 0.4 * handle.tokens_given > 0


def test_the_trainer_keeps_a_column_for_a_loss_of_the_user(tmp_path):
    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            seen.extend(inputs.pop("number").tolist())
            return super().compute_loss(model, inputs, **kwargs)

    seen, packed = [], PackedDataset(questions(), 40, group_by="document")
    collator = collatekit.DataCollatorForCausalLM(tokenizer_for("qwen3"))
    trainer = Weighted(build(vocab_size=720), arguments(tmp_path, max_steps=1), collator, packed)
    trainer.args.per_device_train_batch_size = 3
    collatekit.unpad(trainer)
    trainer.train()
    assert sorted(seen) == list(range(12))


def note_on_groups(dataset, model=None):
    collator = collatekit.DataCollatorForCausalLM(tokenizer_for("qwen3"), attention="positions")
    report = collatekit.audit(dataset, collator, model=model, batch_size=2, ignore=["eos_not_learned"])
    assert report.ok, report
    return next((note for note in report.notes if "group_by" in note), None)


def test_the_audit_notes_when_groups_would_save_more_than_a_fifth():
    def rows(prefix, own, documents=100):
        texts = [[10 + document] * prefix + [200 + n] * own for document in range(documents) for n in range(2)]
        return [{"input_ids": ids, "document": number // 2} for number, ids in enumerate(texts)]

    assert "about 25% fewer" in note_on_groups(rows(32, 32)) and note_on_groups(rows(32, 64)) is None
    assert "about 25% fewer" in note_on_groups(PackedDataset(rows(32, 32), 64))
    assert note_on_groups(PackedDataset(rows(32, 32), 96, group_by="document")) is None
    assert note_on_groups([{"input_ids": [10] * 64 + [20 + number] * 16} for number in range(200)]) is None


def test_the_audit_tells_whether_the_model_shares():
    model, packed = build(vocab_size=720), PackedDataset(questions(), 40, group_by="document")
    collator = collatekit.DataCollatorForCausalLM(tokenizer_for("qwen3"), model=model)
    report = collatekit.audit(packed, collator, model=model, ignore=["eos_not_learned"])
    assert list(report.rows) == ["eos_not_learned", "failed_step"] and "group_by" in str(report)
    collatekit.unpad(model)
    assert collatekit.audit(packed, collator, model=model, ignore=["eos_not_learned"]).raise_for_findings().ok


@pytest.mark.slow
def test_a_resumed_run_with_workers_ends_with_the_same_weights(tmp_path):
    def train(checkpoint):
        model, packed = build(vocab_size=720), PackedDataset(questions(12), 80, plan="mixed", group_by="document")
        args = arguments(tmp_path, max_steps=8, per_device_train_batch_size=2, dataloader_num_workers=1)
        args.set_save("steps", 4)
        collator = collatekit.DataCollatorForCausalLM(tokenizer_for("qwen3"), model=model)
        trainer = transformers.Trainer(model, args, collator, packed, callbacks=[collatekit.EpochCallback()])
        with pytest.raises(ValueError, match="group_by"):
            trainer.train()
        collatekit.unpad(trainer)
        trainer.train(checkpoint)
        return torch.cat([weight.flatten() for weight in model.parameters()])

    assert train(None).equal(train(str(tmp_path / "checkpoint-4")))


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["tight", "mixed"])
def test_agent_traces_cost_their_trees(plan):
    trees, packed = sizes_of_trees(agent_traces()), PackedDataset(agent_traces(), 16384, plan=plan, group_by="record")
    assert tokens_computed(packed) <= 1.05 * sum(trees)
    assert len(packed) <= 1.02 * len(by_the_page.best_fit(trees, 16384))

"""Real libraries around the overlay."""

import datasets
import pytest
import transformers

from tests.support import run_python, tiny_tokenizer
from tests.training import arguments, counting_rows, first_and_last_loss, tiny_model

pytestmark = pytest.mark.slow


def test_a_pipeline():
    classify = transformers.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    results = classify(["A wonderful, moving film.", "Dull."], batch_size=2)
    assert [result["label"] for result in results] == ["POSITIVE", "NEGATIVE"]


def test_trls_sft_trainer(tmp_path):
    import trl

    texts = datasets.Dataset.from_dict({"text": [f"w5 w6 w7 w{8 + index % 3}" for index in range(32)]})
    trainer = trl.SFTTrainer(
        tiny_model("causal"),
        arguments(tmp_path, trl.SFTConfig, max_steps=30, bf16=False),
        train_dataset=texts,
        processing_class=tiny_tokenizer(transformers, eos_token="[SEP]"),
    )
    first, last = first_and_last_loss(trainer)
    assert last < 0.8 * first and type(trainer.data_collator).__call__.__module__.startswith("collatekit.")


@pytest.mark.parametrize("rng", ["stream", "example"])
def test_a_second_run_of_datasets_map_hits_its_cache(tmp_path, rng):
    datasets.Dataset.from_list(counting_rows()).save_to_disk(tmp_path)
    code = f"""
        import datasets, os, transformers
        from tests.support import tiny_tokenizer
        collator = transformers.DataCollatorForLanguageModeling(tiny_tokenizer(transformers), seed=0, rng={rng!r})
        mapped = datasets.load_from_disk({str(tmp_path)!r}).map(lambda rows: collator(rows), batched=True, num_proc=2)
        assert any(label != -100 for row in mapped["labels"] for label in row)
        print([(file["filename"], os.stat(file["filename"]).st_mtime_ns) for file in mapped.cache_files])
    """
    first, second = (run_python(code=code).stdout for _ in range(2))
    assert first == second and "cache-" in first


@pytest.mark.parametrize("keras", ["keras", "tf_keras"])
def test_to_tf_dataset_and_a_plain_dict_go_into_fit(keras):
    code = f"""
        import datasets, transformers, {keras} as keras
        from tests.support import tiny_tokenizer
        rows = [{{"input_ids": [5 + index % 2] * (1 + index % 5), "label": index % 2}} for index in range(64)]
        collator = transformers.DataCollatorWithPadding(tiny_tokenizer(transformers), return_tensors="tf")
        columns = ["input_ids", "attention_mask"]
        batches = datasets.Dataset.from_list(rows).to_tf_dataset(8, columns, collate_fn=collator, label_cols="labels")

        keras.utils.set_random_seed(0)
        inputs = {{name: keras.Input([None], dtype="int64", name=name) for name in columns}}
        embedded = [keras.layers.Embedding(100, 2)(value) for value in inputs.values()]
        model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(keras.layers.Add()(embedded)))
        model.compile(keras.optimizers.Adam(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        losses = model.fit(batches, epochs=3, verbose=0).history["loss"]
        batch = collator(rows)
        labels = batch.pop("labels")
        print(losses[0], losses[-1], model.fit(dict(batch), labels, epochs=2, verbose=0).history["loss"][-1])
    """
    first, later, last = map(float, run_python(code=code).stdout.split())
    assert last < later < first


@pytest.mark.parametrize("kind", [transformers.DataCollatorWithPadding, transformers.DataCollatorForSeq2Seq])
def test_to_tf_dataset_without_labels_and_without_batches(kind):
    collator = kind(tiny_tokenizer(transformers), return_tensors="np")
    for batch_size, ids, expected in [(2, [[5, 6], [7]], [[[5, 6], [7, 0]]]), (None, [[5], [7]], [[5], [7]])]:
        batches = datasets.Dataset.from_dict({"input_ids": ids}).to_tf_dataset(batch_size, collate_fn=collator)
        assert [batch["input_ids"].numpy().tolist() for batch in batches] == expected

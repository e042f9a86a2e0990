"""With `rng="example"`, each example gets the same mask from every engine."""

import pickle
import warnings

import datasets
import pytest
from torch.utils.data import DataLoader

import collatekit
from tests.support import random_rows, run_python, tiny_tokenizer, torchrun, unpadded

ROWS = random_rows(48)


def collator(framework="np", epoch=2):
    made = collatekit.DataCollatorForLanguageModeling(
        tiny_tokenizer(collatekit), seed=5, rng="example", return_tensors=framework
    )
    if epoch is not None:
        made.set_epoch(epoch)
    return made


def assert_same_masks(batches, epoch=2):
    one_by_one = collator(epoch=epoch)
    expected = sorted(unpadded(one_by_one([row]))[0] for row in ROWS)
    assert sorted(example for batch in batches for example in unpadded(batch)) == expected


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_dataloader(workers):
    assert_same_masks(DataLoader(ROWS, 5 + workers, shuffle=True, collate_fn=collator("pt"), num_workers=workers))


@pytest.mark.slow
def test_datasets_map_in_two_processes():
    assert_same_masks([datasets.Dataset.from_list(ROWS).map(collator(), batched=True, batch_size=7, num_proc=2)[:]])


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 8])
def test_to_tf_dataset_whose_probe_sets_off_no_warning(batch_size):
    with warnings.catch_warnings(record=True, action="always") as caught:
        batches = datasets.Dataset.from_list(ROWS).to_tf_dataset(
            batch_size, collate_fn=collator(epoch=None), shuffle=True
        )
        assert_same_masks(batches, epoch=0)
    assert not [warning for warning in caught if "set_epoch" in str(warning.message)]


def test_tf_data():
    import tensorflow as tf

    masker = collator("tf")

    def mask(ids):
        inputs, labels = masker.mask(ids, epoch=2)
        return {"input_ids": inputs, "labels": labels, "attention_mask": ids != 0}

    rows = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([row["input_ids"] for row in ROWS])).map(
        lambda ids: ids
    )
    assert_same_masks(rows.shuffle(48).padded_batch(7).map(mask, num_parallel_calls=4, deterministic=False))


@pytest.mark.slow
def test_torchrun_with_two_ranks(tmp_path):
    torchrun(2, "tests.integration.on_rank", tmp_path)
    ranks = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(2)]
    assert_same_masks(ranks[0]["by example"] + ranks[1]["by example"])
    assert ranks[0]["stream"] != ranks[1]["stream"]


@pytest.mark.slow
def test_ray_data(tmp_path):
    code = f"""
        import itertools, pickle, ray, collatekit
        from tests.integration.test_engines import ROWS, collator
        from tests.support import lists
        ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
        masked = ray.data.from_items(ROWS, override_num_blocks=4).map_batches(collator(), batch_size=5).take_all()
        rows = [{{name: [value] for name, value in lists(row).items()}} for row in masked]
        pickle.dump(rows, open({str(tmp_path / "rows")!r}, "wb"))
        blocks = ray.data.from_items([row | {{"id": index}} for index, row in enumerate(ROWS)], override_num_blocks=2)
        for form in ("numpy", "pyarrow"):
            options = dict(fn_kwargs={{"max_length": 128}}, batch_size=None, batch_format=form)
            rows = blocks.map_batches(collatekit.pack, **options).take_all()
            found = {{i: list(row["input_ids"][end - n : end]) for row in rows for i, n, end in zip(
                row["id"], row["seq_lengths"], itertools.accumulate(row["seq_lengths"]))}}
            assert found == dict(enumerate(row["input_ids"] for row in ROWS)) and len(rows) < len(ROWS) / 2
        ray.shutdown()
    """
    # With clustering off, Ray keeps to the loopback address and does not look for the machine's own.
    local = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": str(tmp_path)}
    # Without this file in HOME, Ray asks the clouds' metadata addresses where it runs, even with reporting off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    run_python(code=code, env=local)
    assert_same_masks(pickle.loads((tmp_path / "rows").read_bytes()))

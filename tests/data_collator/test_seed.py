"""`seed`: a generator of the collator's own."""

import copy
import multiprocessing
import pickle
import random
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import collatekit
from collatekit import DataCollatorForLanguageModeling as Masking
from tests.support import lists, random_rows, run_python, tensor

ROWS = random_rows(4, 30, 30)
SEEDED = [Masking, collatekit.DataCollatorForWholeWordMask, collatekit.DataCollatorForPermutationLanguageModeling]


def global_draws(disturb):
    import tensorflow as tf

    for seed in (random.seed, np.random.seed, torch.manual_seed, tf.random.set_seed):
        seed(5)
    disturb()
    return random.random(), np.random.rand(), torch.rand(1).item(), float(tf.random.uniform(()))


@pytest.mark.parametrize("kind", SEEDED)
@pytest.mark.parametrize("seed", [0, 7])
def test_a_seed_neither_reads_nor_moves_a_global_generator(tokenizer, framework, kind, seed):
    def batches(seed):
        collator = kind(tokenizer, seed=seed, return_tensors=framework)
        return [lists(collator(ROWS)) for _ in range(2)]

    first = batches(seed)
    assert global_draws(lambda: batches(seed)) == global_draws(lambda: None)
    assert batches(seed) == first != batches(seed + 1) and first[0] != first[1]


def test_the_generator_is_the_frameworks(tokenizer, framework):
    import tensorflow as tf

    kind = {"pt": torch.Generator, "tf": tf.random.Generator}.get(framework, np.random.Generator)
    seeded, unseeded = (Masking(tokenizer, seed=seed, return_tensors=framework) for seed in (0, None))
    assert seeded.generator is None and isinstance(seeded.get_generator(1), kind)
    first = lists(seeded(ROWS))
    unseeded(ROWS)
    assert isinstance(seeded.generator, kind) and unseeded.generator is None
    seeded.create_rng()
    unseeded.generator = seeded.get_generator(0)
    assert lists(seeded(ROWS)) == lists(unseeded(ROWS)) == first


@pytest.mark.parametrize(("framework", "method"), [("pt", "torch_mask_tokens"), ("np", "numpy_mask_tokens")])
def test_mask_tokens_called_directly_uses_the_seed(tokenizer, framework, method):
    ids = [row["input_ids"] for row in ROWS]
    _, labels = getattr(Masking(tokenizer, seed=3), method)(tensor(ids, framework))
    assert lists(labels) == lists(Masking(tokenizer, seed=3)(ids, framework)["labels"])


def test_seeded_permutation_spans_are_never_too_long(tokenizer, framework):
    options = {"max_span_length": 1, "plm_probability": 0.25, "seed": 0, "return_tensors": framework}
    labels = np.asarray(
        collatekit.DataCollatorForPermutationLanguageModeling(tokenizer, **options)([[5] * 80])["labels"]
    )
    assert (labels.reshape(-1, 4) == 5).sum(1).tolist() == [1] * 20


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_each_worker_has_seed_plus_id_also_after_use_in_the_parent(tokenizer, context):
    collator = Masking(tokenizer, seed=10)
    collator(ROWS)
    loader = DataLoader(ROWS * 2, 4, collate_fn=collator, num_workers=2, multiprocessing_context=context)
    assert [lists(batch) for batch in loader] == [lists(Masking(tokenizer, seed=seed)(ROWS)) for seed in (10, 11)]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_any_other_child_process_is_refused_unless_masks_go_by_example(tokenizer, context):
    stream, example = (Masking(tokenizer, seed=1, return_tensors="np", rng=rng) for rng in ("stream", "example"))
    stream(ROWS)
    with ProcessPoolExecutor(1, multiprocessing.get_context(context)) as pool:
        with pytest.raises(ValueError, match=r'not a PyTorch DataLoader worker.*rng="example"'):
            pool.submit(stream, ROWS).result()
        assert lists(pool.submit(example, ROWS).result()) == lists(example(ROWS))


def test_threads_never_get_the_same_draws(tokenizer, framework):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for seed in range(5):
            shared, alone = (Masking(tokenizer, seed=seed, return_tensors=framework) for _ in range(2))
            barrier = threading.Barrier(4)
            with ThreadPoolExecutor(4) as pool:
                jobs = [pool.submit(lambda c=shared, b=barrier: (b.wait(), c(ROWS))[1]) for _ in range(4)]
            together = sorted(lists(job.result()["labels"]) for job in jobs)
            assert together == sorted(lists(alone(ROWS)["labels"]) for _ in range(4))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda collator: pickle.loads(pickle.dumps(collator))])
def test_a_copy_goes_on_from_the_same_place_by_itself(tokenizer, framework, clone):
    collator = Masking(tokenizer, seed=1, return_tensors=framework)
    collator.set_epoch(2)
    collator(ROWS)
    twin = clone(collator)
    expected = [lists(collator(ROWS)) for _ in range(2)]
    collator.set_epoch(3)
    assert [lists(twin(ROWS)) for _ in range(2)] == expected


def test_pickles_have_the_same_bytes_in_every_run():
    code = """
        import hashlib, pickle, collatekit
        from tests.support import tiny_tokenizer
        for framework in ("pt", "np"):
            collator = collatekit.DataCollatorForLanguageModeling(tiny_tokenizer(collatekit), seed=1)
            collator([[5, 6, 7]], framework)
            print(hashlib.sha256(pickle.dumps(collator)).hexdigest())
    """
    first, second = (run_python(code=code, env={"PYTHONHASHSEED": seed}).stdout for seed in "12")
    assert first == second and len(first.split()) == 2


def test_changes_to_the_tokenizer_after_the_first_batch_are_seen(tokenizer):
    collator = Masking(tokenizer, mlm_probability=1, mask_replace_prob=0, random_replace_prob=1, seed=0)
    assert collator([[5] * 2000, [6]])["input_ids"].max() == 99
    tokenizer.add_tokens([f"new{index}" for index in range(50)])
    tokenizer.pad_token, tokenizer.padding_side = "w9", "left"
    with warnings.catch_warnings(action="error"):
        batch = collator([[5] * 2000, [6]])
    assert batch["input_ids"].max() == 149 and lists(batch["input_ids"][1, :2]) == [9, 9]
    assert lists(batch["labels"][1, -2:]) == [-100, 6]

import functools
import json

import pytest

from tests.packing import train_packed
from tests.support import torchrun
from utils.releases import environment
from utils.remote import Remote

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", ["4.57.6", "5.27.1"])
def test_a_run_resumed_in_mid_epoch_ends_on_identical_weights(version, tmp_path):
    with Remote(environment(version, overlay=True) | {"OMP_NUM_THREADS": "1"}) as host:
        for workers, plan in [(0, "tight"), (2, "mixed")]:
            options = {"dataloader_num_workers": workers, "dataloader_persistent_workers": workers > 0}
            train = functools.partial(train_packed.train, plan=plan, **options)
            (whole, weights), resumed = (host(train, tmp_path, 1, at) for at in (None, str(tmp_path / "checkpoint-7")))
            assert resumed == (whole[7:], weights)
    steps = len(whole) // 3
    epochs = [sorted(row for step in whole[start:][:steps] for row in step) for start in (0, steps, 2 * steps)]
    targets = sorted(token for row in train_packed.ROWS for token in row["input_ids"][2:])
    assert 7 % steps and epochs[0] != epochs[1] != epochs[2]
    assert all(sorted(label for row in rows for label in row if label != -100) == targets for rows in epochs)


def test_a_run_stopped_on_two_ranks_goes_on_with_the_same_examples_on_one(tmp_path):
    torchrun(2, "tests.packing.train_packed", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    on_two = [first + second for first, second in zip(*ranks, strict=True)]
    on_one, _ = train_packed.train(tmp_path / "resumed", 1, str(tmp_path / "checkpoint-7"))
    # In an epoch's last step, accelerate evens out two ranks with rows from its start.
    assert len(on_one) > 5 and [sorted(two[: len(one)]) for one, two in zip(on_one, on_two[7:], strict=True)] == list(
        map(sorted, on_one)
    )

import copy
import itertools
import json

import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import collatekit
from collatekit import TokenBudgetSampler
from tests.packing.test_sampler import LENGTHS, sampler
from tests.support import torchrun
from utils.releases import CURRENT, LAST_4X, environment

INDICES = list(range(len(LENGTHS)))
BATCHES = len(sampler())
WORKERS = [
    pytest.param({}, id="no workers"),
    pytest.param({"num_workers": 2}, id="workers", marks=pytest.mark.slow),
    pytest.param({"num_workers": 2, "persistent_workers": True}, id="persistent", marks=pytest.mark.slow),
]


def loader_of(kind, batch_sampler=None, **options):
    return kind(INDICES, batch_sampler=batch_sampler or sampler(), collate_fn=list, **options)


def run(loader, first_epoch=0):
    """Yields each batch, and `None` after each epoch, with the epoch to go on with."""
    for epoch in range(first_epoch, 3):
        loader.batch_sampler.set_epoch(epoch)
        for batch in loader:
            yield batch, epoch
        yield None, epoch + 1


def test_collated_batches_keep_to_the_budget(tokenizer):
    rows = [{"input_ids": [5] * length} for length in LENGTHS]
    collator = collatekit.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)

    def largest(**options):
        loader = DataLoader(rows, batch_sampler=sampler(**options), collate_fn=collator)
        return max(batch["input_ids"].numel() for batch in loader)

    assert largest(pad_to_multiple_of=8) == 40 < largest()


@pytest.mark.parametrize("options", WORKERS)
def test_a_plain_loader_resumes_from_the_number_of_batches_used(options):
    stopped, resumed = loader_of(DataLoader, sampler(1), **options), loader_of(DataLoader, **options)
    next(iter(stopped))
    resumed.batch_sampler.load_state_dict(stopped.batch_sampler.state_dict() | {"batches": 1})
    assert [batch for batch, _ in run(resumed, 1) if batch] == list(sampler(1))[1:] + list(sampler(2))


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("stop", [1, BATCHES - 1, BATCHES, BATCHES + 1, BATCHES + 5])
def test_a_stateful_loader_resumes_twice_in_a_row(options, stop):
    loader, seen, epoch = loader_of(StatefulDataLoader, **options), [], 0
    for events in (stop, 2):
        running = run(loader, epoch)
        for _ in range(events):
            batch, epoch = next(running)
            seen.append(batch)
        state = copy.deepcopy(loader.state_dict())
        loader = loader_of(StatefulDataLoader, **options)
        loader.load_state_dict(state)
    seen += [batch for batch, _ in run(loader, epoch)]
    assert [batch for batch in seen if batch] == [batch for epoch in range(3) for batch in sampler(epoch)]


@pytest.mark.parametrize("options", WORKERS)
def test_a_state_from_before_the_first_batch_forgets_the_last_pass(options):
    loader, resumed = (loader_of(StatefulDataLoader, sampler(epoch), **options) for epoch in (1, None))
    list(loader)
    iter(loader)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(sampler(1))


@pytest.mark.slow
def test_sharding_by_accelerate_raises_where_it_would_lose_examples():
    from accelerate.data_loader import prepare_data_loader

    def seen(samplers):
        loaders = [
            prepare_data_loader(loader_of(DataLoader, each), num_processes=len(samplers), process_index=rank)
            for rank, each in enumerate(samplers)
        ]
        return [index for loader in loaders for batch in loader for index in batch]

    with pytest.raises(ValueError, match="among the ranks again"):
        seen([sampler(rank=rank, world_size=2) for rank in range(2)])
    assert len(seen([sampler()] * (BATCHES - 1))) > len(LENGTHS)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "world_size"), [(CURRENT, 1), (CURRENT, 2), (LAST_4X, 2)])
def test_the_recipe_for_accelerate_and_trainer(tmp_path, version, world_size):
    from tests.packing.on_rank import LENGTHS as lengths

    torchrun(world_size, "tests.packing.on_rank", tmp_path, env=environment(version, overlay=False))
    for rank in range(world_size):
        own, expected = TokenBudgetSampler(lengths, 128, rank=rank, world_size=world_size), []
        for epoch in range(3):
            own.set_epoch(epoch)
            expected += own
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert results == {"trainer": expected, "accelerate": expected, "resumes": True}


def test_accelerate_may_not_divide_the_batches_of_a_rank_again():
    def batches(world_size):
        loader = DataLoader(range(8), batch_sampler=TokenBudgetSampler([4] * 8, 8, world_size=world_size))
        return list(prepare_data_loader(loader, num_processes=2, process_index=0, even_batches=False))

    assert len(batches(world_size=1)) == 2
    with pytest.raises(ValueError, match=r"Do not pass the loader to accelerator\.prepare"):
        batches(world_size=2)


def test_the_state_leaves_out_what_the_workers_of_a_plain_loader_have_fetched_ahead():
    state, seen = None, []
    for stop in (2, 3, None):
        sampler = TokenBudgetSampler([4] * 16, 8)
        if state is not None:
            sampler.load_state_dict(state)
        loader = DataLoader(range(16), batch_sampler=sampler, num_workers=1, collate_fn=list)
        seen += itertools.islice(loader, stop)
        state = sampler.state_dict()
    assert seen == list(TokenBudgetSampler([4] * 16, 8))

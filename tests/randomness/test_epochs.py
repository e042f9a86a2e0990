import itertools
import multiprocessing
import textwrap
import time
import warnings
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from collatekit import DataCollatorForLanguageModeling as Masking
from tests.support import lists, random_rows, run_python, unpadded
from utils.releases import ROOT

ROWS = random_rows(32, 30, 30)


def examples(batches):
    return [example for batch in batches for example in unpadded(batch)]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_set_epoch_reaches_persistent_workers(tokenizer, context):
    collator, here = (Masking(tokenizer, seed=1, rng="example") for _ in range(2))
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(ROWS, 4, collate_fn=collator, **options)
    for epoch in (0, 1, 5):
        collator.set_epoch(epoch)
        here.set_epoch(epoch)
        assert examples(loader) == unpadded(here(ROWS))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_set_epoch_reaches_a_running_child_without_torch(tmp_path, context):
    (tmp_path / "program.py").write_text(f"""
import multiprocessing, sys
sys.modules["torch"] = None
import collatekit
from tests.support import lists, random_rows, tiny_tokenizer

def serve(collator, pipe):
    for _ in range(2):
        pipe.send(lists(collator(pipe.recv())))

if __name__ == "__main__":
    options = dict(seed=1, rng="example", return_tensors="np")
    collator = collatekit.DataCollatorForLanguageModeling(tiny_tokenizer(collatekit), **options)
    here, there = multiprocessing.Pipe()
    multiprocessing.get_context({context!r}).Process(target=serve, args=(collator, there)).start()
    for epoch in (1, 2):
        collator.set_epoch(epoch)
        here.send(random_rows(4))
        print(here.recv() == lists(collator(random_rows(4))))
""")
    assert run_python(tmp_path / "program.py", env={"PYTHONPATH": str(ROOT)}).stdout.split() == ["True", "True"]


@pytest.mark.parametrize("persistent", [False, True])
def test_each_epoch_worker_and_rank_has_its_own_stream(tokenizer, monkeypatch, persistent):
    def masks(rank, epochs):
        monkeypatch.setenv("RANK", str(rank))
        collator = Masking(tokenizer, seed=1)
        loader = DataLoader(ROWS[:1] * 2, collate_fn=collator, num_workers=2, persistent_workers=persistent)
        return [example for epoch in epochs if collator.set_epoch(epoch) is None for example in examples(loader)]

    later = masks(0, [1, 2]) + masks(1, [1, 2])
    upstream = [unpadded(Masking(tokenizer, seed=seed)(ROWS[:1]))[0] for seed in (1, 2)]
    assert len({*later, *upstream}) == 10
    assert masks(1, [0, 2, 2]) == upstream + later[6:] * 2


def test_a_forked_child_that_sets_its_epoch_leaves_the_parents(tokenizer):
    collator = Masking(tokenizer, seed=1, rng="example", return_tensors="np")
    collator.set_epoch(1)
    before = lists(collator(ROWS))
    child = multiprocessing.get_context("fork").Process(target=collator.set_epoch, args=(2,))
    child.start()
    child.join()
    assert child.exitcode == 0 and lists(collator(ROWS)) == before


@pytest.mark.parametrize("epoch", [-1, 1.5, None, 2**32])
def test_a_bad_epoch(tokenizer, epoch):
    with pytest.raises(ValueError, match=f"epoch={epoch}"):
        Masking(tokenizer, seed=1).set_epoch(epoch)


@pytest.mark.parametrize("rng", ["stream", "example"])
def test_workers_that_repeat_their_masks_warn_once_unless_the_epoch_is_set(rng):
    code = f"""
        import sys, warnings, collatekit
        from torch.utils.data import DataLoader
        from tests.support import random_rows, tiny_tokenizer
        warnings.simplefilter("always")
        for fixed in (False, True):
            collator = collatekit.DataCollatorForLanguageModeling(tiny_tokenizer(collatekit), seed=1, rng={rng!r})
            if fixed:
                collator.set_epoch(0)
            for epoch in range(3):
                print("EPOCH", file=sys.stderr, flush=True)
                list(DataLoader(random_rows(64), 8, shuffle=True, collate_fn=collator, num_workers=2))
    """
    epochs = run_python(code=code).stderr.split("EPOCH")[1:]
    assert [text.count("the same masks repeat. Call collator.set_epoch") for text in epochs] == [0, 1, 0, 0, 0, 0]


def warnings_from(tokenizer, batches):
    collator = Masking(tokenizer, seed=1, rng="example", return_tensors="np")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for batch in batches:
            collator(batch)
    return len(caught)


def batched(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@pytest.mark.parametrize(("count", "size"), [(2, 2), (32, 8), (64, 1), (30_000, 64)])
def test_a_second_pass_warns_once_and_the_first_does_not(tokenizer, count, size):
    rows = random_rows(count, 8, 8)
    assert warnings_from(tokenizer, batched(rows, size)) == 0
    assert warnings_from(tokenizer, batched(rows, size) + batched(rows[::-1], size) * 2) == 1


@pytest.mark.parametrize("size", [1, 2, 8])
def test_duplicate_rows_do_not_warn(tokenizer, size):
    rows = [*ROWS[:16], *ROWS[:3], *[ROWS[0]] * 16, *ROWS[16:], *ROWS[4:6]]
    assert warnings_from(tokenizer, batched(rows, size)) == 0


def in_program(tmp_path, code):
    (tmp_path / "program.py").write_text(
        textwrap.dedent("""
            import gc, multiprocessing, os, sys, warnings
            import collatekit
            from tests.support import lists, random_rows, tiny_tokenizer
            ROWS = random_rows(4)

            def masking(epoch=None, framework="np"):
                options = dict(seed=1, rng="example", return_tensors=framework)
                collator = collatekit.DataCollatorForLanguageModeling(tiny_tokenizer(collatekit), **options)
                if epoch is not None:
                    collator.set_epoch(epoch)
                return collator

            def serve(collator, pipe):
                while pipe.recv():
                    pipe.send(lists(collator(ROWS)))

            def start(method, collator):
                here, there = multiprocessing.Pipe()
                multiprocessing.get_context(method).Process(target=serve, args=(collator, there), daemon=True).start()
                return lambda epoch: (here.send(True), here.recv())[1] == lists(masking(epoch)(ROWS))
        """)
        + textwrap.dedent(code)
    )
    return run_python(tmp_path / "program.py", env={"PYTHONPATH": str(ROOT)})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_never_follows_another_collator(tmp_path, method):
    code = f"""
        if __name__ == "__main__":
            is_at = start({method!r}, masking(3))
            gc.collect()
            other = masking(9)
            print(start({method!r}, other)(9), is_at(3))
    """
    assert in_program(tmp_path, code).stdout == "True True\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_follow_a_rank_that_got_its_collator_from_a_launcher(tmp_path, method):
    code = f"""
        def rank(collator):
            is_at = start("fork", collator)
            print(is_at(0), collator.set_epoch(4) or is_at(4), flush=True)

        if __name__ == "__main__":
            collator = masking()
            process = multiprocessing.get_context({method!r}).Process(target=rank, args=(collator,))
            process.start()
            process.join()
            print(lists(collator(ROWS)) == lists(masking(0)(ROWS)))
    """
    assert in_program(tmp_path, code).stdout.split() == ["True"] * 3


def test_without_shared_memory_a_fork_follows_and_a_spawn_gets_one_warning(tmp_path):
    code = """
        if __name__ == "__main__":
            from multiprocessing import heap
            heap.Arena._dir_candidates = ["/no/such/folder"]
            warnings.simplefilter("always")
            forked, spawned = masking(1), masking(1)
            follows, stays = start("fork", forked), start("spawn", spawned)
            forked.set_epoch(2)
            print(follows(2), stays(1), "SET", file=sys.stderr)
            spawned.set_epoch(2), spawned.set_epoch(3)
    """
    before, after = in_program(tmp_path, code).stderr.split("SET")
    assert before == "True True " and after.count("cannot reach running workers") == 1


def test_collators_hold_no_memory_for_their_epoch(tokenizer):
    def mapped_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * 4096

    before, collators = mapped_bytes(), [Masking(tokenizer, seed=0) for _ in range(10_000)]
    for collator in collators:
        collator.set_epoch(1)
    assert mapped_bytes() - before < 60 * 2**20


def test_epochs_that_are_cut_short_start_their_streams_afresh(tokenizer):
    def slow(rows):
        time.sleep(0.02)  # so that batches of the old epoch are still to be made
        return collator(rows)

    def epochs(persistent):
        loader = DataLoader(ROWS, 2, collate_fn=slow, num_workers=2, persistent_workers=persistent)
        return [examples(itertools.islice(loader, 5)) for epoch in range(3) if collator.set_epoch(epoch) is None]

    collator = Masking(tokenizer, seed=0)
    assert epochs(persistent=True) == epochs(persistent=False)


def test_a_look_at_one_batch_and_two_loaders_are_no_repeats():
    code = """
        import itertools, warnings, collatekit
        from torch.utils.data import DataLoader
        from tests.support import random_rows, tiny_tokenizer
        warnings.filterwarnings("error", ".*masks repeat")
        for rng, workers, shuffle in itertools.product(["stream", "example"], [0, 2], [False, True]):
            collator = collatekit.DataCollatorForLanguageModeling(tiny_tokenizer(collatekit), seed=1, rng=rng)
            options = dict(shuffle=shuffle, collate_fn=collator, num_workers=workers)
            train, test = (DataLoader(random_rows(64, seed=seed), 8, **options) for seed in (0, 1))
            next(iter(train))
            print(len([*train, *test]))
    """
    assert run_python(code=code).stdout.split() == ["16"] * 8

"""What arrives from a DataLoader worker."""

import pytest
import torch
from torch.utils.data import DataLoader

import collatekit
from collatekit import BatchEncoding
from tests.support import run_python, tiny_tokenizer


def odd_batch(rows):
    batch = tiny_tokenizer(collatekit)(["w5 w6", "w7"], ["w8", "w9"], padding=True, return_tensors="pt")
    batch.update(twin=batch["input_ids"], text=["a"], nothing=None, count=3)
    return batch


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_batch_arrives_as_it_left(context):
    [arrived] = DataLoader([0], collate_fn=odd_batch, num_workers=1, multiprocessing_context=context)
    sent = odd_batch([0])
    assert type(arrived) is BatchEncoding and list(arrived) == list(sent)
    assert (arrived.word_ids(1), arrived.n_sequences) == (sent.word_ids(1), 2)
    for name, value in sent.items():
        if torch.is_tensor(value):
            assert (type(arrived[name]), arrived[name].dtype) == (torch.Tensor, value.dtype) and arrived[name].equal(
                value
            )
            assert arrived[name].is_shared(), name
        else:
            assert arrived[name] == value


KILLED_WORKER = """
    import os, signal, threading
    import numpy as np, torch
    import collatekit
    from tests.support import tiny_tokenizer

    rows = [{"input_ids": ids} for ids in np.random.default_rng(0).integers(0, 100_000, (64, 2048))]
    collator = collatekit.DataCollatorForCausalLM(tiny_tokenizer(collatekit))
    batches = iter(torch.utils.data.DataLoader(rows, 8, collate_fn=collator, num_workers=1, timeout=60))
    # Otherwise torch raises in the main thread, which does not help a thread that is stuck in reading.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    assert batches._data_queue._reader.poll(60)  # the worker has begun to send
    [worker] = batches._workers
    worker.kill()
    worker.join()

    def read():
        try:
            list(batches)
        except RuntimeError as error:
            print(error, flush=True)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    reader.join(20)
    os._exit(0)
"""


def test_a_worker_that_is_killed_while_it_sends_makes_the_reading_thread_raise():
    assert "exited unexpectedly" in run_python(code=KILLED_WORKER).stdout


def test_what_arrives_can_be_pinned(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    [arrived] = DataLoader([0], collate_fn=odd_batch, num_workers=1)
    pinned = torch.utils.data._utils.pin_memory.pin_memory(arrived)
    assert type(pinned) is BatchEncoding and pinned["input_ids"] is not arrived["input_ids"]
    assert (
        pinned["input_ids"].equal(arrived["input_ids"]) and pinned["input_ids"].is_pinned() == torch.cuda.is_available()
    )

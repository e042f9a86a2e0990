"""What arrives from a DataLoader worker."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader

import collatekit
from collatekit import BatchEncoding
from tests.support import tiny_tokenizer


def odd_batch(rows):
    batch = tiny_tokenizer(collatekit)(["w5 w6", "w7"], ["w8", "w9"], padding=True, return_tensors="pt")
    ranges = [(0, 1), (-100, 127), (-100, 32767), (0, 65535), (-100, 65535), (-(2**63), 2**63 - 1)]
    small = {f"{low} to {high}": torch.tensor([[low, high]] * 3) for low, high in ranges}
    small |= {str(dtype): torch.ones(2, dtype=dtype) for dtype in (torch.int32, torch.uint8, torch.bool, torch.half)}
    small |= {
        "sparse": torch.tensor([-100] * 20 + [70_000]),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2).long(),
    }
    batch.update(small, twin=batch["input_ids"], text=["a"], nothing=None, count=3)
    batch.update(
        shared_large=torch.arange(2**19), shared_bfloat16=torch.ones(2).bfloat16(), shared_strided=torch.eye(3)[:, 0]
    )
    return batch


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_batch_arrives_as_it_left_and_small_tensors_take_no_shared_memory(context):
    [arrived] = DataLoader([0], collate_fn=odd_batch, num_workers=1, multiprocessing_context=context)
    sent = odd_batch([0])
    assert type(arrived) is BatchEncoding and list(arrived) == list(sent) and arrived["twin"] is arrived["input_ids"]
    assert (arrived.word_ids(1), arrived.n_sequences) == (sent.word_ids(1), 2)
    for name, value in sent.items():
        if torch.is_tensor(value):
            assert (type(arrived[name]), arrived[name].dtype) == (torch.Tensor, value.dtype) and arrived[name].equal(
                value
            )
            assert arrived[name].is_shared() == name.startswith("shared"), name
        else:
            assert arrived[name] == value


def test_outside_a_worker_tensors_are_shared_and_pickles_stay_plain():
    batch = BatchEncoding({"input_ids": torch.tensor([5])})
    assert pickle.loads(ForkingPickler.dumps(batch))["input_ids"].is_shared()
    assert b"from_worker" not in pickle.dumps(batch)


def test_what_arrives_can_be_pinned(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    [arrived] = DataLoader([0], collate_fn=odd_batch, num_workers=1)
    pinned = torch.utils.data._utils.pin_memory.pin_memory(arrived)
    assert type(pinned) is BatchEncoding and pinned["input_ids"] is not arrived["input_ids"]
    assert (
        pinned["input_ids"].equal(arrived["input_ids"]) and pinned["input_ids"].is_pinned() == torch.cuda.is_available()
    )

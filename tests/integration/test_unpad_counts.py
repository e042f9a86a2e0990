"""What a step under `unpad` asks of its device. The plain call shows that each count can fail."""

import pytest
import torch

from tests.support import run_python
from utils.benchmark import counts
from utils.benchmark.training_data import Draw, Example
from utils.releases import ROOT


@pytest.mark.parametrize("under_trainer", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [Draw.chats, Draw.agent_trace])
def test_the_matrix_work_is_near_the_floor(kind, under_trainer):
    assert 0.99 < counts.work_over_the_floor(kind, unpads=True, under_trainer=under_trainer) <= 1.1


def test_the_floor_is_the_plain_work_where_nothing_can_be_saved():
    examples = [Example([], [first, *range(10, 40)]) for first in (2, 3)]
    assert counts.count_step(examples, unpads=False)["flops"] == counts.floor(counts.build(), examples)


def test_an_accelerator_waits_once_and_gets_no_call_for_each_example():
    few, many = (counts.count_on_an_accelerator(Draw(16).chats(size), unpads=True) for size in (8, 64))
    plain = counts.count_on_an_accelerator(Draw(16).chats(8), unpads=False)
    assert many["flops"] < 1.1 * counts.floor(counts.build(), Draw(16).chats(64))
    assert many["waits"] == few["waits"] <= plain["waits"] + 1
    assert many["copies"] == few["copies"] <= plain["copies"] + 1
    # Without a kernel for variable lengths, a layer makes a call for each of at most four groups.
    assert plain["attention"] == counts.LAYERS <= many["attention"] <= 4 * counts.LAYERS


@pytest.mark.parametrize(
    ("read", "waits"),
    [
        (lambda values: values[values > 1], 1),
        (lambda values: (values.tolist(), values.numpy(), bool(values.any()), values.nonzero()), 4),
        (lambda values: values.repeat_interleave(values), 1),
        (lambda values: (values[values - 1], values.repeat_interleave(values, output_size=6)), 0),
    ],
)
def test_the_counter_sees_what_waits_for_a_device(read, waits):
    counter, values = counts.Counter(), torch.tensor([1, 2, 3])
    with counter.counting():
        read(values)
    assert counter.counts["waits"] == waits


@pytest.mark.slow
def test_the_comparison_for_a_gpu_runs_shrunk_on_a_cpu():
    models = ("qwen3-4b-lora", "bert-base")
    printed = run_python("-m", "utils.benchmark.device", *models, env={"CUDA_VISIBLE_DEVICES": ""}, cwd=ROOT).stdout
    assert "these figures mean nothing" in printed
    assert printed.count("(meets ") + printed.count("(misses ") == 11

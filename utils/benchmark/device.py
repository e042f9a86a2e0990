"""The part of the benchmark that needs a GPU."""

import importlib
import statistics
import timeit
from collections.abc import Callable
from typing import Any

from . import pretrained, unpadding
from .workloads import MLM, Work, make_rows, tokenizer


def report() -> str:
    torch, collatekit = importlib.import_module("torch"), importlib.import_module("collatekit")
    if not torch.cuda.is_available():
        return "No CUDA device, so `unpad`, `.to` from pinned memory and `mask` were not timed on one."

    def milliseconds(call: Callable[[], Any]) -> float:
        return 1000 * statistics.median(timeit.repeat(lambda: (call(), torch.cuda.synchronize()), number=1, repeat=50))

    batch = collatekit.DataCollatorWithPadding(tokenizer())(make_rows(Work("", MLM)))
    pinned = {name: tensor.pin_memory() for name, tensor in batch.items()}
    collator = collatekit.DataCollatorForLanguageModeling(tokenizer(), seed=1, rng="example")
    on_cpu = batch["input_ids"], batch["attention_mask"]
    on_gpu = [tensor.cuda() for tensor in on_cpu]
    if not all(map(torch.equal, collator.mask(*on_cpu), (tensor.cpu() for tensor in collator.mask(*on_gpu)))):
        raise AssertionError("mask() gives other bits on the GPU")
    moving = milliseconds(lambda: collatekit.BatchEncoding(pinned).to("cuda", non_blocking=True))
    masking = milliseconds(lambda: collator.mask(*on_gpu))
    times = f".to {moving:.3f} ms; mask {masking:.3f} ms, with the CPU's bits"
    return "\n\n".join([f"{torch.cuda.get_device_name()}: {times}", unpadding.report(), pretrained.report()])

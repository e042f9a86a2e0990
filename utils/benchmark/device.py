"""Training steps on a GPU: `unpad` beside padded batches, and beside the best that a user could do without it.

The models have real shapes and random weights, in bfloat16. Without a GPU, the models and the batches shrink and Liger
is left out, which only shows that the code runs. `python -m utils.benchmark.device [MODEL ...]` prints the tables.
"""

import contextlib
import importlib
import math
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

import collatekit

from .passes import Pass, Setting, on_gpu, peak_bytes, seconds
from .tables import table
from .training_data import Draw, Example, Kind, padded, padding_free
from .workloads import MLM, Work, make_rows, tokenizer

_SIZE_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim", "vocab_size")
_SHRUNK = (64, 64, 1, 8, 8, 1000)
# The model type, and the sizes.
MODELS = {
    "qwen3-0.6b": ("qwen3", (1024, 3072, 28, 16, 128, 151936)),
    "llama-1b": ("llama", (2048, 8192, 16, 32, 64, 128256)),
    "qwen3-4b-lora": ("qwen3", (2560, 9728, 36, 32, 128, 151936)),
    "bert-base": ("bert", (768, 3072, 12, 12, 64, 30522)),
}


class Job(NamedTuple):
    title: str
    kind: Kind
    batches: int
    against_padded: float  # The target: so many times as fast.
    against_best: float | None = None


_JOBS = [
    Job("Chats", Draw.chats, 6, 2, 0.95),
    Job("Pairs", Draw.pairs, 6, 2, 1.1),
    Job("8 completions of one prompt", Draw.completions, 2, 3, 3),
    Job("An agent trace of 12 turns", Draw.agent_trace, 2, 6, 4),
    Job("Short rows", Draw.short_rows, 6, 0.97),
    Job("Rows without padding", Draw.full_rows, 2, 0.97),
]
_ENCODER_JOBS = [Job("Short sentences", Draw.sentences, 20, 0.97)]


def _build(name: str) -> Any:
    model_type, sizes = MODELS[name]
    settings: dict[str, object] = dict(zip(_SIZE_NAMES, sizes if on_gpu() else _SHRUNK, strict=True))
    if model_type != "bert":
        settings |= {"num_key_value_heads": 8 if on_gpu() else 2, "max_position_embeddings": 40960}
    config = transformers.AutoConfig.for_model(model_type, pad_token_id=0, tie_word_embeddings=True, **settings)
    head = (
        transformers.AutoModelForSequenceClassification if model_type == "bert" else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu() else "cpu"):
        model = head.from_config(config, dtype=torch.bfloat16).train()
    if model_type != "bert":
        importlib.import_module("trl.trainer.utils").add_fused_lm_head(model)
    if name.endswith("lora"):
        peft = importlib.import_module("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model)
        model.gradient_checkpointing_enable()
        model.enable_input_require_grads()
    return model


def _flash_attention(module: object, query: Any, key: Any, value: Any, mask: None, **options: Any) -> tuple[Any, None]:
    """What a padding-free batch gets from FlashAttention 2, through torch's own copy of that kernel."""
    edges, longest, scale = options["cu_seq_lens_q"], options["max_length_q"], options["scaling"]
    if on_gpu():
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        operator = torch.ops.aten._flash_attention_forward  # `varlen_attn` takes no grouped keys in torch 2.11.
        output, *_ = operator(query, key, value, edges, edges, longest, longest, 0.0, True, False, scale=scale)
        return output[None], None
    examples = zip(*(part.split(edges.diff().tolist(), 2) for part in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [attend(q, k, v, is_causal=True, scale=scale, enable_gqa=True) for q, k, v in examples]
    return torch.cat(outputs, 2).transpose(1, 2), None


@contextlib.contextmanager
def _with_flash_attention(model: Any) -> Iterator[None]:
    transformers.AttentionInterface.register("varlen", _flash_attention)
    model.config._attn_implementation = "varlen"
    try:
        yield
    finally:
        model.config._attn_implementation = "sdpa"


class Way(NamedTuple):
    lay_out: Callable[[list[Example]], dict[str, Any]]
    setting: Setting = contextlib.nullcontext
    with_trls_head: bool = False
    is_unpadded: bool = False


def _classified(examples: list[Example]) -> dict[str, Any]:
    return padded(examples) | {"labels": torch.tensor([example.ids[0] % 2 for example in examples])}


_WAYS = {
    "padded": Way(padded),
    "padded, trl's head": Way(padded, with_trls_head=True),
    "padding-free, trl's head": Way(padding_free, _with_flash_attention, with_trls_head=True),
    "unpad": Way(padded, is_unpadded=True),
    "unpad, trl's head": Way(padded, with_trls_head=True, is_unpadded=True),
}
_LIGER_WAYS = {"padding-free, Liger": Way(padding_free, _with_flash_attention), "unpad, Liger": _WAYS["unpad"]}
_ENCODER_WAYS = {"padded": Way(_classified), "unpad": Way(_classified, is_unpadded=True)}


class Result(NamedTuple):
    seconds: float = math.inf  # for a step; infinite if the memory did not suffice
    peak_bytes: float = math.inf
    loss: float = math.nan

    def __str__(self) -> str:
        figures = f"{1000 * self.seconds:,.1f} ms, {self.peak_bytes / 2**30:.2f} GiB, loss {self.loss:.3f}"
        return figures if math.isfinite(self.seconds) else "out of memory"


def _measure(plain: Any, unpadded: Any, job: Job, ways: Mapping[str, Way]) -> dict[str, Result]:
    draw, fitting = Draw(shrink=1 if on_gpu() else 40), {}
    batches = [job.kind(draw) for _ in range(job.batches if on_gpu() else 1)]
    for name, way in ways.items():
        options = {"fused_lm_head": True} if way.with_trls_head else {}
        model = unpadded if way.is_unpadded else plain
        work = Pass(model, [way.lay_out(examples) | options for examples in batches], way.setting)
        with contextlib.suppress(torch.OutOfMemoryError):
            fitting[name] = work, peak_bytes(work), work.losses()[0]
        model.zero_grad()
    times = seconds([work for work, _, _ in fitting.values()], rounds=2 if on_gpu() else 1) / len(batches)
    results = {name: Result(time, *fitting[name][1:]) for name, time in zip(fitting, times, strict=True)}
    return dict.fromkeys(ways, Result()) | results


def _beside(ratio: float, target: float) -> str:
    return f"{ratio:.2f} ({'meets' if ratio >= target else 'misses'} {target})"


def _ratios(job: Job, results: Mapping[str, Result]) -> list[str]:
    ours, plain = results["unpad"], results["padded"]
    if math.isfinite(plain.seconds):
        against_padded = _beside(plain.seconds / ours.seconds, job.against_padded)
    else:
        plain = results["padded, trl's head"]
        against_padded = _beside(plain.seconds / ours.seconds, job.against_padded) + ", which fit only with trl's head"
    if job.against_best is None:
        return [against_padded, "", ""]
    best = results["padding-free, trl's head"]
    if results.get("padding-free, Liger", Result()).seconds < best.seconds:  # Then both sides get Liger.
        best, ours = results["padding-free, Liger"], min(ours, results["unpad, Liger"])
    memory = f"{ours.peak_bytes / best.peak_bytes:.2f}" + " (the target is at most 1)" * (job.kind is Draw.chats)
    return [against_padded, _beside(best.seconds / ours.seconds, job.against_best), memory]


def compare(name: str) -> str:
    models = plain, unpadded = _build(name), _build(name)  # Their weights are equal.
    collatekit.unpad(unpadded)
    is_encoder = plain.config.model_type == "bert"
    jobs, ways = (_ENCODER_JOBS, _ENCODER_WAYS) if is_encoder else (_JOBS, _WAYS)
    results = {job: _measure(*models, job, ways) for job in jobs}
    if on_gpu() and not is_encoder:  # Liger cannot be taken off again, so it comes last.
        for model in models:
            importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model=model)
        results = {job: found | _measure(*models, job, _LIGER_WAYS) for job, found in results.items()}
    for job, found in results.items():
        losses = [result.loss for result in found.values() if math.isfinite(result.seconds)]
        if not all(math.isclose(loss, losses[0], rel_tol=0.02) for loss in losses):
            raise SystemExit(f"{name}, {job.title}: the losses differ, so the times mean nothing. {found}")
    figures = [[job.title, *map(str, found.values())] for job, found in results.items()]
    ratios = [[job.title, *_ratios(job, found)] for job, found in results.items()]
    columns = ["Times as fast as padded batches", "Times as fast as the best without us", "Peak memory over the best's"]
    return "\n\n".join([table([name, *results[jobs[0]]], figures), table([f"{name} with `unpad`", *columns], ratios)])


def _collating() -> str:
    def finished(call: Callable[[], object]) -> None:
        call()
        torch.cuda.synchronize()

    def milliseconds(call: Callable[[], object]) -> float:
        return 1000 * statistics.median(timeit.repeat(lambda: finished(call), number=1, repeat=50))

    batch = collatekit.DataCollatorWithPadding(tokenizer())(make_rows(Work("", MLM)))
    pinned = {name: tensor.pin_memory() for name, tensor in batch.items()}
    collator = collatekit.DataCollatorForLanguageModeling(tokenizer(), seed=1, rng="example")
    on_host = batch["input_ids"], batch["attention_mask"]
    on_device = [tensor.cuda() for tensor in on_host]
    if not all(map(torch.equal, collator.mask(*on_host), (tensor.cpu() for tensor in collator.mask(*on_device)))):
        raise AssertionError("mask() gives other bits on the GPU")
    moving = milliseconds(lambda: collatekit.BatchEncoding(pinned).to("cuda", non_blocking=True))
    masking = milliseconds(lambda: collator.mask(*on_device))
    return f"{torch.cuda.get_device_name()}: .to {moving:.3f} ms; mask {masking:.3f} ms, with the CPU's bits"


if __name__ == "__main__":
    print(_collating() if on_gpu() else "There is no GPU, so everything is shrunk, and these figures mean nothing.")
    for wanted in sys.argv[1:] or MODELS:
        print("\n" + compare(wanted), flush=True)

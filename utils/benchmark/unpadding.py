"""Forward and backward passes with and without `unpad`, on a CUDA device if there is one.

`python -m utils.benchmark.unpadding [FOLDER]` prints the tables. With a folder, it also writes the figures for packed
rows to `unpad.json` there, and draws them in `unpad.png`.
"""

import contextlib
import dataclasses
import importlib
import itertools
import json
import sys
import time
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import collatekit
from collatekit.backends import Array

VOCABULARY = 128
WIDTHS = (2048, 4096, 8192, 16384, 32768)
# Without unpad, one wider row takes a CPU minutes, and its masks take 10 GB.
_WIDEST_DENSE_ON_CPU = 8192
_TOKENIZER: Any = types.SimpleNamespace(pad_token_id=0, eos_token_id=1, all_special_ids=[0, 1], padding_side="right")

_CPU_SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
# On a GPU, the CPU's model would only measure how long kernels take to start.
_GPU_SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8, "num_attention_heads": 16}
_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
_SMOLLM2 |= {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}

Examples = list[list[int]]
Batches = list[dict[str, Any]]


@dataclasses.dataclass
class Work:
    """One pass over some batches."""

    model: Any
    batches: Batches
    unpads: bool = False

    def __post_init__(self) -> None:
        device = self.model.device
        self.batches = [
            {name: value.to(device) if hasattr(value, "to") else value for name, value in batch.items()}
            for batch in self.batches
        ]

    @contextlib.contextmanager
    def ready(self) -> Iterator[Callable[[], None]]:
        """The trial of `unpad` runs once in a whole training, so it is not timed."""
        with collatekit.unpad(self.model) if self.unpads else contextlib.nullcontext():
            self._run([{"input_ids": self.batches[0]["input_ids"][:1, :8]}], backward=False)
            yield lambda: self._run(self.batches)

    def _run(self, batches: Batches, backward: bool = True) -> None:
        for batch in batches:
            output = self.model(**batch | {"use_cache": False})
            if backward:
                output.loss.backward()
                self.model.zero_grad()


def _torch() -> Any:
    return importlib.import_module("torch")


def _on_gpu() -> bool:
    return bool(_torch().cuda.is_available())


def _now() -> float:
    if not _on_gpu():
        return time.process_time()
    _torch().cuda.synchronize()
    return time.perf_counter()


def seconds(works: Sequence[Work], rounds: int = 3) -> Array:
    """The best round of each. They take turns, since the speed of a machine changes."""

    def once(work: Work) -> float:
        with work.ready() as run:
            start = _now()
            run()
            return _now() - start

    return np.asarray(np.min([[once(work) for work in works] for _ in range(rounds)], 0))


def peak_bytes(work: Work) -> int:
    """The most that the tensors of a step hold at one time, beyond the weights and the batches."""
    torch = _torch()
    if _on_gpu():
        with work.ready() as run:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run()
        return int(torch.cuda.max_memory_allocated() - before)
    largest = max(work.batches, key=lambda batch: batch["input_ids"].numel())
    with (
        dataclasses.replace(work, batches=[largest]).ready() as run,
        torch.profiler.profile(profile_memory=True) as seen,
    ):
        run()
    events = (event for event in seen.profiler.kineto_results.events() if event.name() == "[memory]")
    return int(max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda at: at.start_ns()))))


def _model(kind: str = "llama", head: str = "CausalLM", **settings: object) -> Any:
    torch, transformers = _torch(), importlib.import_module("transformers")
    sizes = {"vocab_size": VOCABULARY, "pad_token_id": 0} | (_GPU_SIZES if _on_gpu() else _CPU_SIZES) | settings
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.device("cuda" if _on_gpu() else "cpu"):
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation="sdpa")
    return model.to(torch.bfloat16 if _on_gpu() else torch.float32).train()


def _examples(count: int, median: int, longest: int = 2048, seed: int = 0) -> Examples:
    """Their lengths are log-normal, with a sigma of 0.9."""
    draw = np.random.default_rng(seed)
    lengths = draw.lognormal(np.log(median), 0.9, count).astype(np.int64).clip(2, longest)
    return [draw.integers(2, VOCABULARY, length).tolist() for length in lengths]


def _padded(examples: Examples, size: int) -> Batches:
    return _collated([examples[start : start + size] for start in range(0, len(examples), size)])


def _collated(groups: Sequence[Examples]) -> Batches:
    collator = collatekit.DataCollatorForCausalLM(_TOKENIZER)
    return [dict(collator([{"input_ids": example} for example in group])) for group in groups]


def _classified(batches: Batches) -> Batches:
    return [batch | {"labels": batch["input_ids"][:, 0] % 2} for batch in batches]


def _padded_cases() -> Iterator[tuple[str, Any, Examples, int]]:
    """Each has a name, a model, its examples and a batch size."""
    llama, draw, more = _model(), np.random.default_rng(0), 4 if _on_gpu() else 1
    yield "Random padded batches of 8", llama, _examples(48 * more, 400), 8

    prompts = draw.integers(2, VOCABULARY, (2 * more, 800)).tolist()
    groups = [
        prompt + draw.integers(2, VOCABULARY, draw.integers(50, 151)).tolist() for prompt in prompts for _ in range(8)
    ]
    yield "8 completions of 50 to 150 tokens after one prompt of 800", llama, groups, 8

    prompts, answers = _examples(24 * more, 150, seed=1), _examples(48 * more, 200, seed=2)
    pairs = [prompts[index // 2] + answer for index, answer in enumerate(answers)]
    yield "Batches of 4 pairs, with prompts of median 150 and answers of median 200", llama, pairs, 8

    bert = _model("bert", "SequenceClassification")
    yield "A BERT classifier on batches of 32, of median 100 and at most 512", bert, _examples(64 * more, 100, 512), 32

    small = _model(**_SMOLLM2)
    small.gradient_checkpointing_enable()
    name = "SmolLM2-135M with gradient checkpointing, on batches of 8, of median 100 and at most 400"
    yield name, small, _examples(16 * more, 100, 400), 8

    yield "Batches without padding", llama, draw.integers(2, VOCABULARY, (16 * more, 512)).tolist(), 8


def padded_table() -> str:
    lines = ["| Work | Times as fast with `unpad` | Times as fast as each example alone |", "|---|---|---|"]
    for name, model, examples, size in _padded_cases():
        batches, alone = _padded(examples, size), _padded(examples, 1)
        if model.config.model_type == "bert":
            batches, alone = _classified(batches), _classified(alone)
        works = Work(model, batches), Work(model, batches, unpads=True), Work(model, alone)
        plain, ours, each = seconds(works, rounds=1 if name.startswith("SmolLM2") and not _on_gpu() else 3)
        lines.append(f"| {name} | {plain / ours:.2f} | {each / ours:.2f} |")
    return "\n".join(lines)


def _packed_by_us(examples: Examples, width: int) -> Batches:
    rows = collatekit.PackedDataset([{"input_ids": example} for example in examples], width)
    collator = collatekit.DataCollatorForCausalLM(_TOKENIZER, attention="positions")
    return [dict(collator([rows[index]])) for index in range(len(rows))]


def _packed_by_trl(examples: Examples, width: int) -> Batches:
    datasets, trl = importlib.import_module("datasets"), importlib.import_module("trl")
    datasets.disable_progress_bars()
    collator = importlib.import_module("trl.trainer.sft_trainer").DataCollatorForLanguageModeling(0, padding_free=True)
    rows = trl.pack_dataset(datasets.Dataset.from_dict({"input_ids": examples, "labels": examples}), width)
    return [dict(collator([row])) for row in rows]


def _by_length(examples: Examples, width: int) -> Batches:
    sampler = collatekit.TokenBudgetSampler(list(map(len, examples)), width)
    return _collated([[examples[index] for index in batch] for batch in sampler])


def packed_figures() -> list[dict[str, Any]]:
    """For each layout and number of tokens in a step: the speed against each example alone, and the peak memory."""
    model, examples, figures = _model(), _examples(1000, 400), []
    # They nearly fill the widest rows.
    fits = np.cumsum(list(map(len, examples))) <= WIDTHS[-1] * (3.98 if _on_gpu() else 1)
    examples = examples[: fits.sum()]
    for width in WIDTHS:
        packed = _packed_by_us(examples, width)
        works = {
            "each example alone": Work(model, _padded(examples, 1)),
            "packed, with unpad": Work(model, packed, unpads=True),
            "batches grouped by length": Work(model, _by_length(examples, width)),
        }
        if _on_gpu() or width <= _WIDEST_DENSE_ON_CPU:
            works["packed, without unpad"] = Work(model, packed)
            works["trl's packing"] = Work(model, _packed_by_trl(examples, width))
        times = seconds(list(works.values()), rounds=2)
        for (layout, work), taken in zip(works.items(), times, strict=True):
            measured = {"seconds": taken, "speed": times[0] / taken, "peak_bytes": peak_bytes(work)}
            figures.append({"layout": layout, "width": width} | measured)
    return figures


def packed_table(figures: Sequence[dict[str, Any]]) -> str:
    lines = ["| Tokens in a step | " + " | ".join(f"{width:,}" for width in WIDTHS) + " |", "|---" * 6 + "|"]
    for layout in dict.fromkeys(figure["layout"] for figure in figures):
        cells = dict.fromkeys(WIDTHS, "not run") | {
            figure["width"]: f"{figure['speed']:.2f}, {figure['peak_bytes'] / 2**20:,.0f} MiB"
            for figure in figures
            if figure["layout"] == layout
        }
        lines.append(f"| {layout} | {' | '.join(cells.values())} |")
    return "\n".join(lines)


def draw(figures: Sequence[dict[str, Any]], title: str, path: Path) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(10, 4), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    for layout, marker in zip(dict.fromkeys(entry["layout"] for entry in figures), ".os^x", strict=True):
        entries = [entry for entry in figures if entry["layout"] == layout]
        widths = [entry["width"] for entry in entries]
        time_axes.plot(widths, [entry["seconds"] for entry in entries], marker=marker, label=layout)
        memory_axes.plot(widths, [entry["peak_bytes"] / 2**30 for entry in entries], marker=marker)
    for axes, label in ((time_axes, "Seconds for the same examples"), (memory_axes, "Peak memory of a step, in GiB")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(WIDTHS, [f"{width:,}" for width in WIDTHS])
        axes.set(xlabel="Tokens in a step", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    time_axes.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def report(folder: Path | None = None) -> str:
    device = f"{_torch().cuda.get_device_name()}, bfloat16" if _on_gpu() else "CPU, float32"
    title, figures = f"Forward and backward under sdpa ({device})", packed_figures()
    if folder is not None:
        (folder / "unpad.json").write_text(json.dumps(figures, indent=1))
        draw(figures, title, folder / "unpad.png")
    legend = "Packed rows: times as fast as each example alone, and the peak memory of a step."
    return "\n\n".join([f"{title}:", padded_table(), legend, packed_table(figures)])


if __name__ == "__main__":
    print(report(*map(Path, sys.argv[1:2])))

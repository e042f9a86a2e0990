"""Forward and backward passes with and without `unpad`, on a CPU.

`python -m utils.benchmark.unpadding [FOLDER]` prints the tables, and draws the one for packed rows in that folder.
"""

import importlib
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import collatekit

from .passes import Batches, Pass, peak_bytes, seconds
from .planning import table

VOCABULARY = 128
WIDTHS = (2048, 4096, 8192, 16384, 32768)
# Without unpad, one wider row takes a CPU minutes, and its masks take 10 GB.
_WIDEST_DENSE = 8192
_TOKENIZER: Any = types.SimpleNamespace(pad_token_id=0, eos_token_id=1, all_special_ids=[0, 1], padding_side="right")

_SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
_SMOLLM2 |= {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}

Examples = list[list[int]]


def _model(kind: str = "llama", head: str = "CausalLM", **settings: object) -> Any:
    transformers = importlib.import_module("transformers")
    sizes = {"vocab_size": VOCABULARY, "pad_token_id": 0} | _SIZES | settings
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation="sdpa").train()


def _examples(count: int, median: int, longest: int = 2048, seed: int = 0) -> Examples:
    """Their lengths are log-normal, with a sigma of 0.9."""
    draw = np.random.default_rng(seed)
    lengths: list[int] = draw.lognormal(np.log(median), 0.9, count).astype(np.int64).clip(2, longest).tolist()
    return [draw.integers(2, VOCABULARY, length).tolist() for length in lengths]


def _padded(examples: Examples, size: int) -> Batches:
    return _collated(_chunks(examples, size))


def _chunks(examples: Examples, size: int) -> list[Examples]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def _collated(groups: Sequence[Examples]) -> Batches:
    collator = collatekit.DataCollatorForCausalLM(_TOKENIZER)
    return [dict(collator([{"input_ids": example} for example in group])) for group in groups]


def _classified(batches: Batches) -> Batches:
    return [batch | {"labels": batch["input_ids"][:, 0] % 2} for batch in batches]


class _Case(NamedTuple):
    name: str
    model: Any
    examples: Examples
    batch_size: int
    together: int = 1  # So many neighbours have to stay in one batch, as the two sides of a pair do.

    def sorted_by_length(self) -> Examples:
        groups = _chunks(self.examples, self.together)
        return [example for group in sorted(groups, key=lambda group: max(map(len, group))) for example in group]


def _padded_cases() -> Iterator[_Case]:
    llama, draw = _model(), np.random.default_rng(0)
    yield _Case("Random padded batches of 8", llama, _examples(48, 400), 8)

    prompts = draw.integers(2, VOCABULARY, (2, 800)).tolist()
    groups = [
        prompt + draw.integers(2, VOCABULARY, draw.integers(50, 151)).tolist() for prompt in prompts for _ in range(8)
    ]
    yield _Case("8 completions of 50 to 150 tokens after one prompt of 800", llama, groups, 8, together=8)

    prompts, answers = _examples(24, 150, seed=1), _examples(48, 200, seed=2)
    pairs = [prompts[index // 2] + answer for index, answer in enumerate(answers)]
    yield _Case("Batches of 4 pairs, with prompts of median 150 and answers of median 200", llama, pairs, 8, together=2)

    bert = _model("bert", "SequenceClassification")
    name = "A BERT classifier on batches of 32, of median 100 and at most 512"
    yield _Case(name, bert, _examples(128, 100, 512), 32)

    small = _model("llama", "CausalLM", **_SMOLLM2)
    small.gradient_checkpointing_enable()
    name = "SmolLM2-135M with gradient checkpointing, on batches of 8, of median 100 and at most 400"
    yield _Case(name, small, _examples(24, 100, 400), 8)

    yield _Case("Batches without padding", llama, draw.integers(2, VOCABULARY, (16, 512)).tolist(), 8)


def padded_table() -> str:
    lines = []
    for case in _padded_cases():
        name, model, examples, size, _ = case
        layouts = [_padded(examples, size), _padded(case.sorted_by_length(), size), _padded(examples, 1)]
        if model.config.model_type == "bert":
            layouts = list(map(_classified, layouts))
        works = [Pass(model, layouts[0], collatekit.unpad), *(Pass(model, batches) for batches in layouts)]
        ours, *others = seconds(works, rounds=1 if name.startswith("SmolLM2") else 3)
        lines.append([name, *(f"{other / ours:.2f}" for other in others)])
    return table(["`unpad` is this many times as fast as", "The same batches", "Sorted batches", "Each alone"], lines)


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
    fits = np.cumsum(list(map(len, examples))) <= WIDTHS[-1]
    examples = examples[: fits.sum()]
    for width in WIDTHS:
        packed = _packed_by_us(examples, width)
        works = {
            "each example alone": Pass(model, _padded(examples, 1)),
            "packed, with unpad": Pass(model, packed, collatekit.unpad),
            "batches grouped by length": Pass(model, _by_length(examples, width)),
        }
        if width <= _WIDEST_DENSE:
            works["packed, without unpad"] = Pass(model, packed)
            works["trl's packing"] = Pass(model, _packed_by_trl(examples, width))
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
        time_axes.plot(widths, [entry["seconds"] for entry in entries], marker=marker)
        memory_axes.plot(widths, [entry["peak_bytes"] / 2**30 for entry in entries], marker=marker, label=layout)
    for axes, label in ((time_axes, "Seconds for the same examples"), (memory_axes, "Peak memory of a step, in GiB")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(WIDTHS, [f"{width:,}" for width in WIDTHS])
        axes.set(xlabel="Tokens in a step", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    memory_axes.legend(loc="upper left")
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def report(folder: Path = Path("out")) -> str:
    title, figures = "Forward and backward under sdpa (CPU, float32)", packed_figures()
    folder.mkdir(exist_ok=True)
    draw(figures, title, plot := folder / "packed-rows-cpu.png")
    legend = f"Packed rows, drawn in {plot}: times as fast as each example alone, and the peak memory of a step."
    return "\n\n".join([f"{title}:", padded_table(), legend, packed_table(figures)])


if __name__ == "__main__":
    print(report(*map(Path, sys.argv[1:2])))

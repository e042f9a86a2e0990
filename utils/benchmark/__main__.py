"""Prints the docs' tables that need no GPU, as Markdown, and writes their plot."""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path

from utils.releases import CURRENT, LAST_4X, ROOT, environment
from utils.remote import Remote

from . import counts, drop_in, training, training_figures

_ONE_CPU_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1"
) | {"TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
_QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6"}
_Tables = Iterator[tuple[str, str]]  # each with the page that shows it


def _start(version: str, overlay: bool) -> Remote:
    return Remote(environment(version, overlay, tensorflow=True) | _ONE_CPU_THREAD | _QUIET_PROFILER)


def _training(ours: Remote, options: argparse.Namespace) -> _Tables:
    comparisons = ours(training.measure, options.shrunk)
    yield "docs/performance.md", training_figures.whole_table(comparisons)
    yield "README.md", training_figures.readme_table(comparisons)
    training_figures.plot(comparisons, options.plot)


def _counts(ours: Remote, options: argparse.Namespace) -> _Tables:
    yield "docs/reference/benchmark.md", ours(counts.report)


def _drop_in(ours: Remote, options: argparse.Namespace) -> _Tables:
    with _start(CURRENT, False) as current, _start(LAST_4X, False) as last_4x:
        yield "docs/performance.md", drop_in.report(ours, current, last_4x, options.shrunk)


_PARTS = {"training": _training, "counts": _counts, "drop-in": _drop_in}


def main() -> None:
    parser = argparse.ArgumentParser("python -m utils.benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(_PARTS)}; the default is all")
    parser.add_argument("--shrunk", action="store_true", help="only show that the code runs")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/training-cpu.png", help="the file for the plot")
    options = parser.parse_args()
    if unknown := set(options.parts) - _PARTS.keys():
        parser.error(f"There is no part {min(unknown)!r}. The parts are {', '.join(_PARTS)}.")
    if options.shrunk and options.plot == parser.get_default("plot"):
        parser.error("A shrunk run would overwrite the plot of the docs. Name another file with --plot.")

    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "torch", "transformers"))
    print(f"Python {platform.python_version()} on {platform.machine()}, {versions}")
    if options.shrunk:
        print("Everything is shrunk, so these times mean nothing.")
    with _start(CURRENT, True) as ours:
        for name in options.parts or _PARTS:
            for page, text in _PARTS[name](ours, options):
                print(f"\nFor {page}:\n\n{text}", flush=True)


if __name__ == "__main__":
    main()

"""The costs of training on a CPU, as the docs' tables and plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from .tables import table


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    work: float  # the matrix work, over the floor


class Comparison(NamedTuple):
    title: str
    padded: Cost
    best: Cost
    unpadded: Cost

    @property
    def costs(self) -> tuple[Cost, Cost, Cost]:
        return self.padded, self.best, self.unpadded


_SPEEDS = ["`unpad` on a CPU", "Times as fast as padded batches", "Times as fast as the best without us"]
_HEADLINES = 4
_COLOURS = {"Padded batches": "#bbbbbb", "The best without us": "#ee9944", "unpad": "#2266aa"}


def _speeds(found: Comparison) -> list[str]:
    return [found.title, *(f"{other.seconds / found.unpadded.seconds:.1f}" for other in (found.padded, found.best))]


def whole_table(comparisons: Sequence[Comparison]) -> str:
    header = [*_SPEEDS, "Peak MiB: padded, best, `unpad`", "Work over the floor: padded, best, `unpad`"]
    rows = [
        [
            *_speeds(found),
            " / ".join(f"{cost.peak_bytes / 2**20:,.0f}" for cost in found.costs),
            " / ".join(f"{cost.work:.2f}" for cost in found.costs),
        ]
        for found in comparisons
    ]
    return table(header, rows)


def readme_table(comparisons: Sequence[Comparison]) -> str:
    return table(_SPEEDS, list(map(_speeds, comparisons[:_HEADLINES])))


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    costs = np.array([found.costs for found in comparisons])  # by job, way and kind of cost
    panels = {
        "Time, as a share of padded batches": costs[..., 0] / costs[:, :1, 0],
        "Peak memory, as a share of padded batches": costs[..., 1] / costs[:, :1, 1],
        "Matrix work, as a multiple of the floor": costs[..., 2],
    }
    figure, places = Figure((12, 4.2), layout="constrained"), np.arange(len(comparisons))
    time, *others = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, values) in zip([time, *others], panels.items(), strict=True):
        for index, (way, colour) in enumerate(_COLOURS.items()):
            axes.barh(places + (index - 1) * 0.27, values[:, index], 0.27, color=colour, label=way)
        axes.set_xlabel(title)
        axes.spines[["top", "right"]].set_visible(False)
    others[-1].axvline(1, color="black", linestyle="--", linewidth=1, label="The floor")
    time.set_yticks(places, [found.title for found in comparisons])
    time.invert_yaxis()
    figure.legend(*others[-1].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)

"""`python -m utils.benchmark [PART ...]` prints the figures of the docs that need no GPU, as Markdown."""

import importlib.metadata
import platform
import sys
from collections.abc import Sequence

from utils.releases import CURRENT, LAST_4X, environment
from utils.remote import Remote

from . import counts, drop_in, training

_ONE_CPU_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1"
) | {"TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}


def _start(version: str, overlay: bool) -> Remote:
    return Remote(environment(version, overlay, tensorflow=True) | _ONE_CPU_THREAD)


def main(wanted: Sequence[str]) -> None:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "torch", "transformers"))
    print(f"Python {platform.python_version()} on {platform.machine()}, {versions}")
    with _start(CURRENT, True) as ours, _start(CURRENT, False) as current, _start(LAST_4X, False) as last_4x:
        parts = {
            "training": lambda: ours(training.report),
            "counts": lambda: ours(counts.report),
            "drop-in": lambda: drop_in.report(ours, current, last_4x),
        }
        if unknown := set(wanted) - parts.keys():
            raise SystemExit(f"There is no part {min(unknown)!r}. The parts are {', '.join(parts)}.")
        for name in wanted or parts:
            print("\n" + parts[name](), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

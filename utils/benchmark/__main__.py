"""`python -m utils.benchmark [PART ...]`, where the parts are the public methods of `Benchmark`."""

import contextlib
import importlib.metadata
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence

from utils.releases import CURRENT, LAST_4X, LIGER, environment
from utils.remote import Remote

from . import chats, counts, packing, plan, planning, pretrained, relative, unpadding, workloads
from .workloads import Work

ROUNDS, SECONDS = 11, 0.05
ONE_CPU_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1"
) | {"TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}


class Benchmark:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        def start(version: str, overlay: bool) -> Remote:
            return stack.enter_context(Remote(environment(version, overlay, tensorflow=True) | ONE_CPU_THREAD))

        self.upstream = {CURRENT: start(CURRENT, False), LAST_4X: start(LAST_4X, False)}
        self.on, self.off = start(CURRENT, True), start(CURRENT, False)

    def unpad(self) -> None:
        print("\n" + self.on(unpadding.report))

    def counts(self) -> None:
        print("\n" + self.on(counts.report))

    def pretrained(self) -> None:
        print("\n" + self.on(pretrained.report))

    def collators(self) -> None:
        self._compare(plan.MAIN)

    def floors(self) -> None:
        print("\n| Work | Only reading the rows, as a share of our time | torch's `pad_sequence` |\n|---|---|---|")
        for work in plan.FLOORS:
            shares = zip(*self.on(workloads.padding_shares, work), strict=True)
            cells = [f"{statistics.median(share):.2f} ({min(share):.2f} to {max(share):.2f})" for share in shares]
            print(f"| {work.title} | {' | '.join(cells)} |")

    def others(self) -> None:
        self._compare(plan.OTHERS)

    def _compare(self, works: Sequence[Work]) -> None:
        print("\n| Work | Upstream, ms | Ours, ms | Times as fast | With the overlay off |\n" + "|---" * 5 + "|")
        for work in works:
            removed = work.name in ("DataCollatorForWholeWordMask", "DataCollatorForSOP")
            upstream = self.upstream[LAST_4X if work.framework == "tf" or removed else CURRENT]
            # Upstream has no `rng`, JAX collators or words without offsets, so it runs its nearest equivalent.
            theirs = work._replace(
                options=tuple(option for option in work.options if option[0] != "rng"),
                framework="np" if work.framework == "jax" else work.framework,
                then_jax=work.framework == "jax",
                extra="offsets" if work.extra == "no offsets" else work.extra,
            )
            ours = [self.on] if work.name in ("pad", "call") else [self.on, self.off]
            expected = upstream(workloads.prepare, "transformers", theirs)
            digests = {process(workloads.prepare, "collatekit", work) for process in ours}
            same_job = (theirs.options, theirs.extra) == (work.options, work.extra)
            if len(digests | ({expected} if same_job else set())) != 1:
                raise SystemExit(f"{work.title}: the outputs differ, so their times mean nothing.")
            reference, *times = _medians([upstream, *ours])
            ratios = [f"{reference / time:.1f}" for time in times] + [""]
            cells = [work.title, f"{reference:.3f}", f"{times[0]:.3f}", *ratios[:2]]
            print(f"| {' | '.join(cells)} |")

    def scaling(self) -> None:
        print("\n| Work | Time at 10x rows | Time at 10x length | Peak memory over output |\n" + "|---" * 4 + "|")
        for work in plan.SCALING:
            times, sizes, peaks = [], [], []
            for sized in (work, work._replace(rows=640), work._replace(lengths=(1280, 5120))):
                self.on(workloads.prepare, "collatekit", sized)
                times += _medians([self.on])
                # NumPy output, because the allocation tracer sees NumPy's memory and not torch's.
                self.on(workloads.prepare, "collatekit", sized._replace(framework="np"))
                peak, size = self.on(workloads.memory)
                sizes.append(size)
                peaks.append(peak / size)
            growth = [f"{times[i] / times[0]:.1f}x for {sizes[i] / sizes[0]:.1f}x the output" for i in (1, 2)]
            print(f"| {work.title} | {growth[0]} | {growth[1]} | {max(peaks):.1f} |")

    def loader(self) -> None:
        print("\n| Rows from | Workers | Overlay off, million tokens/s | Overlay on |\n" + "|---" * 4 + "|")
        for workers in (0, 2):
            runs = [[process(workloads.loader_rates, workers) for process in (self.off, self.on)] for _ in range(3)]
            for index, source in enumerate(["a list", "`datasets`"]):
                off, on = (statistics.median(run[side][index] for run in runs) / 1e6 for side in (0, 1))
                print(f"| {source} | {workers} | {off:.2f} | {on:.2f} |")

    def plans(self) -> None:
        print("\n" + self.on(planning.report))

    def packed(self) -> None:
        print("\n" + self.on(packing.report))

    def chats(self) -> None:
        print("\n" + self.on(chats.report))

    def tasks(self) -> None:
        print("\n" + self.on(relative.report))

    def startup(self) -> None:
        def microseconds() -> int:
            command = [sys.executable, "-X", "importtime", "-c", "pass"]
            lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
            return next(int(line.split("|")[1]) for line in lines if line.endswith(" _collatekit_startup"))

        print(f"\nStart-up hook: {statistics.median(microseconds() for _ in range(21)) / 1000:.2f} ms")

    def gpu(self) -> None:
        print(flush=True)
        subprocess.run(
            [sys.executable, "-m", "utils.benchmark.device"], env=environment(LIGER, overlay=True), check=True
        )


def _medians(processes: Sequence[Remote]) -> list[float]:
    """In milliseconds. The machine's speed changes, so the processes take turns, and each round gives a ratio."""
    rounds = [[statistics.median(process(workloads.sample, SECONDS)) for process in processes] for _ in range(ROUNDS)]
    first = 1000 * statistics.median(times[0] for times in rounds)
    return [first * statistics.median(times[index] / times[0] for times in rounds) for index in range(len(processes))]


def main(parts: Sequence[str]) -> None:
    numpy = importlib.metadata.version("numpy")
    print(f"Python {platform.python_version()}, NumPy {numpy}, {platform.machine()}; transformers {CURRENT}, {LAST_4X}")
    with contextlib.ExitStack() as stack:
        benchmark = Benchmark(stack)
        for part in parts or [name for name in vars(Benchmark) if not name.startswith("_")]:
            run: Callable[[], None] = getattr(benchmark, part)
            run()


if __name__ == "__main__":
    main(sys.argv[1:])

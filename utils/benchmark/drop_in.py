"""Our collators beside those of transformers, each in a process of its own."""

import statistics

from utils.remote import Remote

from . import workloads
from .tables import table
from .workloads import MLM, Work

_SECONDS = 0.05
_FRAMEWORKS = ("pt", "np", "tf", "jax")
_SEEDED = (("seed", 1),)
_WHOLE_WORDS = (*_SEEDED, ("whole_word_mask", True), ("mask_replace_prob", 1.0), ("random_replace_prob", 0.0))
_PADDING = Work("Padding", "DataCollatorWithPadding")
# Each work, with the frameworks for which transformers cannot do it.
_WORKS = {
    _PADDING: (),
    _PADDING._replace(title="Padding, 8 short rows", rows=8, lengths=(32, 128)): (),
    Work("Seq2Seq", "DataCollatorForSeq2Seq", extra="targets"): (),
    Work("Token classification", "DataCollatorForTokenClassification", extra="tags"): (),
    Work("Flattening", "DataCollatorWithFlattening"): ("tf",),
    Work("Seeded masking", MLM, _SEEDED): (),
    Work("Whole-word masking", MLM, _WHOLE_WORDS, extra="offsets"): ("tf",),
    Work("The default collator", "DefaultDataCollator", extra="equal"): (),
    Work("The default collator, array rows", "DefaultDataCollator", extra="equal", container="array"): (),
}


def _times_as_fast(work: Work, ours: Remote, upstream: Remote, rounds: int) -> float:
    """The machine's speed changes, so the processes take turns, and each round gives a ratio."""
    theirs = work._replace(framework="np", then_jax=True) if work.framework == "jax" else work
    if upstream(workloads.prepare, "transformers", theirs) != ours(workloads.prepare, "collatekit", work):
        raise SystemExit(f"{work.title}: the outputs differ, so their times mean nothing.")

    def seconds(process: Remote) -> float:
        return float(statistics.median(process(workloads.sample, _SECONDS)))

    return statistics.median(seconds(upstream) / seconds(ours) for _ in range(rounds))


def _rounded(ratio: float) -> str:
    return f"{ratio:.{ratio < 10:d}f}"


def report(ours: Remote, current: Remote, last_4x: Remote, is_shrunk: bool) -> str:
    rounds = 1 if is_shrunk else 11

    def against_upstream(work: Work, framework: str) -> str:
        upstream = last_4x if framework == "tf" else current
        return _rounded(_times_as_fast(work._replace(framework=framework), ours, upstream, rounds))

    def row(work: Work, lacking: tuple[str, ...]) -> list[str]:
        work = work._replace(rows=4) if is_shrunk else work
        ratios = ["" if framework in lacking else against_upstream(work, framework) for framework in _FRAMEWORKS]
        by_hand, over_floor = ours(workloads.against_limits, work, rounds)
        return [work.title, *ratios, "" if by_hand is None else _rounded(by_hand), _rounded(over_floor)]

    header = ["Times as fast as transformers", *(f'`"{framework}"`' for framework in _FRAMEWORKS)]
    header += ["Times as fast as the best without us", "Time over the floor"]
    return table(header, [row(work, lacking) for work, lacking in _WORKS.items()])

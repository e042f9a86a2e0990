"""What has no upstream, against the causal collator or against collating."""

import functools
import importlib
import statistics
from collections.abc import Callable
from typing import Any

import collatekit

from .planning import best_seconds
from .workloads import MLM, Work, make_rows, tokenizer

Rows = list[dict[str, Any]]


def _line(work: str, ours: Callable[[], object], baseline: Callable[[], object], rounds: int) -> str:
    ratio = statistics.median(best_seconds(ours, rounds) / best_seconds(baseline, rounds) for _ in range(9))
    return f"| {work} | {ratio:.1f} |"


def objectives() -> list[str]:
    t5 = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
    infilling = importlib.import_module("docs.examples.text_infilling").TextInfilling
    denoisers = importlib.import_module("docs.examples.mixture_of_denoisers").MixtureOfDenoisers
    ids = [row["input_ids"] for row in make_rows(Work("", MLM))]
    rows: Rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids]
    halves = list(zip(ids[:32], ids[32:], strict=True))
    words = [row | {"word_ids": [at // 2 for at in range(len(row["input_ids"]))], "labels": [1] * 256} for row in rows]
    bert = tokenizer()
    cases: dict[str, tuple[Callable[[Rows], object], Rows]] = {
        "Preference": (
            collatekit.DataCollatorForPreference(bert),
            [{"chosen_ids": a, "rejected_ids": b} for a, b in halves],
        ),
        "Sequences": (collatekit.DataCollatorForSequences(bert, ["a", "b"]), [{"a": a, "b": [b]} for a, b in halves]),
        "Labels for words": (collatekit.DataCollatorForTokenClassification(bert, word_labels="first"), words),
        "Fill in the middle": (collatekit.DataCollatorForFillInTheMiddle(bert, marks=(1, 2, 3), seed=0), rows),
        "Masked diffusion": (collatekit.DataCollatorForMaskedDiffusion(bert, seed=0), rows),
        "BART's text infilling": (infilling(bert, seed=0), rows),
        "UL2's mixture of denoisers": (denoisers(t5, seed=0), rows),
    }
    causal = functools.partial(collatekit.DataCollatorForCausalLM(bert), rows)
    return [_line(name, functools.partial(call, given), causal, 20) for name, (call, given) in cases.items()]


def audits() -> list[str]:
    cases: dict[str, tuple[Callable[[Rows], object], Rows]] = {}
    kinds = {"causal": collatekit.DataCollatorForCausalLM, "masked": collatekit.DataCollatorForLanguageModeling}
    for lengths in ((32, 128), (128, 512)):
        rows = make_rows(Work("", MLM, rows=4000, lengths=lengths))
        cases |= {
            f"{name}, 4,000 rows of up to {lengths[1]}": (kind(tokenizer()), rows) for name, kind in kinds.items()
        }
    thirds = [(row["input_ids"][:64], row["input_ids"][64:], row["input_ids"][96:]) for row in rows]
    pairs = [{"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": other} for prompt, chosen, other in thirds]
    cases["4,000 pairs of up to 512"] = collatekit.DataCollatorForPreference(tokenizer()), pairs
    chat = importlib.import_module("transformers").AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    turns = [{"role": role, "content": "Some words of a turn. " * 10} for role in ("user", "assistant")]
    chats: Any = collatekit.tokenize_chats([{"messages": turns * 2}], chat)
    cases["4,000 conversations of four turns"] = collatekit.DataCollatorForCausalLM(chat), chats * 4000

    lines = []
    for work, (collator, rows) in cases.items():
        batches = [rows[start : start + 8] for start in range(0, len(rows), 8)]
        audit, collate = functools.partial(collatekit.audit, rows, collator), functools.partial(_all, collator, batches)
        lines.append(_line(f"`audit`, {work}, against collating them", audit, collate, 1))
    return lines


def _all(collator: Callable[[Rows], object], batches: list[Rows]) -> None:
    for batch in batches:
        collator(batch)


def report() -> str:
    return "\n".join(["| Work | Times as long |", "|---|---|", *objectives(), *audits()])

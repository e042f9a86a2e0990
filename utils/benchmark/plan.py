"""The benchmark's rows and their targets."""

from .workloads import MLM, Work

MOST_WORKER_COST = 2.2  # CPU time with two workers, against none

PADDING = "DataCollatorWithPadding"
SEEDED = (("seed", 1),)
BY_EXAMPLE = (*SEEDED, ("rng", "example"))
WHOLE_WORDS = (*SEEDED, ("whole_word_mask", True), ("mask_replace_prob", 1.0), ("random_replace_prob", 0.0))

_PADDING = Work("Padding", 20, PADDING)
_SEQ2SEQ = Work("Seq2Seq", 15, "DataCollatorForSeq2Seq", extra="targets")
_TAGGING = Work("Token classification", 15, "DataCollatorForTokenClassification", extra="tags")
_FLATTENING = Work("Flattening", 10, "DataCollatorWithFlattening")
_MASKING = Work("Seeded masking, upstream's bits", 12, MLM, SEEDED)
_BY_EXAMPLE = Work('Masking, rng="example"', 20, MLM, BY_EXAMPLE)
_WHOLE_WORDS = Work("Whole-word masking, from offsets", 15, MLM, WHOLE_WORDS, extra="offsets")
_OTHERS = [
    Work("Default", 1, "DefaultDataCollator", extra="equal"),
    Work("Default, array rows", 1, "DefaultDataCollator", extra="equal", form="array"),
    Work("mlm=False", 1, MLM, (("mlm", False),)),
    Work("Multiple choice", 1, "DataCollatorForMultipleChoice", extra="choices"),
    Work("Permutation", 1, "DataCollatorForPermutationLanguageModeling", rows=16),
    Work("Whole-word class", 1, "DataCollatorForWholeWordMask", SEEDED, rows=16),
]


def _small(work: Work, target: float = 5) -> Work:
    return work._replace(title=f"{work.title}, 8 rows of up to 128", target=target, rows=8, lengths=(32, 128))


def _has_reference(work: Work, framework: str) -> bool:
    broken = {"tf": ("Flattening", "Whole-word"), "np": ("Multiple",), "jax": ("Multiple",)}
    return not work.title.startswith(broken[framework])


TARGETS = [
    _PADDING,
    _PADDING._replace(title="Padding, array rows", target=40, form="array"),
    _PADDING._replace(title="Padding, tensor rows", target=40, form="tensor"),
    _PADDING._replace(title="Padding, NumPy output", target=6, framework="np"),
    _SEQ2SEQ,
    _TAGGING,
    _FLATTENING,
    _MASKING,
    _BY_EXAMPLE,
    _WHOLE_WORDS,
    _WHOLE_WORDS._replace(title="Whole-word masking, from ids alone", extra="no offsets"),
    _small(_PADDING),
    _small(_MASKING._replace(title="Seeded masking"), 6),
    _small(_BY_EXAMPLE),
]

NEVER_SLOWER = [
    *_OTHERS,
    Work("Default, tensor rows", 1, "DefaultDataCollator", extra="equal", form="tensor"),
    Work("Sentence order", 1, "DataCollatorForSOP", extra="order", form="tensor"),
    *(
        work._replace(title=f'{work.title}, "{framework}"', target=1, framework=framework)
        for framework in ("np", "tf", "jax")
        for work in (_PADDING, _SEQ2SEQ, _TAGGING, _FLATTENING, _MASKING, _WHOLE_WORDS, *_OTHERS)
        if _has_reference(work, framework) and (work, framework) != (_PADDING, "np")
    ),
    Work("pad, lists", 1, "pad", framework=None),
    Work(
        "pad, one example", 1, "pad", (("padding", "max_length"), ("max_length", 512)), None, rows=1, lengths=(99, 99)
    ),
    Work("pad, one example, no padding", 1, "pad", (("padding", False),), None, rows=1, lengths=(99, 99)),
    Work("Tokenizer call, one text", 1, "call", framework=None, rows=1),
    Work("Tokenizer call, 64 texts to tensors", 1, "call", (("padding", True),)),
]

SCALING = [_PADDING, _SEQ2SEQ, _TAGGING, _FLATTENING, _MASKING, _BY_EXAMPLE, _WHOLE_WORDS]

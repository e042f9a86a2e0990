"""The benchmark's rows."""

from .workloads import MLM, Work

PADDING = "DataCollatorWithPadding"
SEEDED = (("seed", 1),)
BY_EXAMPLE = (*SEEDED, ("rng", "example"))
WHOLE_WORDS = (*SEEDED, ("whole_word_mask", True), ("mask_replace_prob", 1.0), ("random_replace_prob", 0.0))

_PADDING = Work("Padding", PADDING)
_SEQ2SEQ = Work("Seq2Seq", "DataCollatorForSeq2Seq", extra="targets")
_TAGGING = Work("Token classification", "DataCollatorForTokenClassification", extra="tags")
_FLATTENING = Work("Flattening", "DataCollatorWithFlattening")
_MASKING = Work("Seeded masking, upstream's bits", MLM, SEEDED)
_BY_EXAMPLE = Work('Masking, rng="example"', MLM, BY_EXAMPLE)
_WHOLE_WORDS = Work("Whole-word masking, from offsets", MLM, WHOLE_WORDS, extra="offsets")
_OTHERS = [
    Work("Default", "DefaultDataCollator", extra="equal"),
    Work("Default, array rows", "DefaultDataCollator", extra="equal", form="array"),
    Work("mlm=False", MLM, (("mlm", False),)),
    Work("Multiple choice", "DataCollatorForMultipleChoice", extra="choices"),
    Work("Permutation", "DataCollatorForPermutationLanguageModeling", rows=16),
    Work("Whole-word class", "DataCollatorForWholeWordMask", SEEDED, rows=16),
]


def _small(work: Work) -> Work:
    return work._replace(title=f"{work.title}, 8 rows of up to 128", rows=8, lengths=(32, 128))


def _has_reference(work: Work, framework: str) -> bool:
    broken = {"tf": ("Flattening", "Whole-word"), "np": ("Multiple",), "jax": ("Multiple",)}
    return not work.title.startswith(broken[framework])


MAIN = [
    _PADDING,
    _PADDING._replace(title="Padding, array rows", form="array"),
    _PADDING._replace(title="Padding, tensor rows", form="tensor"),
    _PADDING._replace(title="Padding, NumPy output", framework="np"),
    _SEQ2SEQ,
    _TAGGING,
    _FLATTENING,
    _MASKING,
    _BY_EXAMPLE,
    _WHOLE_WORDS,
    _WHOLE_WORDS._replace(title="Whole-word masking, from ids alone", extra="no offsets"),
    _small(_PADDING),
    _small(_MASKING._replace(title="Seeded masking")),
    _small(_BY_EXAMPLE),
]

OTHERS = [
    *_OTHERS,
    Work("Default, tensor rows", "DefaultDataCollator", extra="equal", form="tensor"),
    Work("Sentence order", "DataCollatorForSOP", extra="order", form="tensor"),
    *(
        work._replace(title=f'{work.title}, "{framework}"', framework=framework)
        for framework in ("np", "tf", "jax")
        for work in (_PADDING, _SEQ2SEQ, _TAGGING, _FLATTENING, _MASKING, _WHOLE_WORDS, *_OTHERS)
        if _has_reference(work, framework) and (work, framework) != (_PADDING, "np")
    ),
    Work("pad, lists", "pad", framework=None),
    Work("pad, one example", "pad", (("padding", "max_length"), ("max_length", 512)), None, rows=1, lengths=(99, 99)),
    Work("pad, one example, no padding", "pad", (("padding", False),), None, rows=1, lengths=(99, 99)),
    Work("Tokenizer call, one text", "call", framework=None, rows=1),
    Work("Tokenizer call, 64 texts to tensors", "call", (("padding", True),)),
]

FLOORS = MAIN[:3]  # Padding from list, array and tensor rows.

SCALING = [_PADDING, _SEQ2SEQ, _TAGGING, _FLATTENING, _MASKING, _BY_EXAMPLE, _WHOLE_WORDS]

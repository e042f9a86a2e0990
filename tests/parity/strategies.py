"""Generated rows and settings."""

from hypothesis import strategies as st

from tests.support import CLS, FIRST_PIECE, MASK, PAD, SEP, UNK, VOCABULARY_SIZE

LONGEST = 14
sides = st.sampled_from(["left", "right"])
multiples = st.sampled_from([None, None, 1, 3, 8])
tokens = st.integers(0, VOCABULARY_SIZE - 1)
classes = st.integers(0, 9)
seeds = st.one_of(st.none(), st.integers(0, 2**31))
# Exact in float32, so that no framework's rounding tells two equal results apart.
scores = st.integers(-8, 8).map(lambda quarters: quarters / 4)


def of_length(values, length):
    return st.lists(values, min_size=length, max_size=length)


def forms(framework):
    """How the rows are stored: as lists, or as arrays that upstream can read for this framework."""
    kinds = ["np", framework] if framework in ("pt", "tf") else ["np"]
    return st.one_of(st.none(), st.tuples(st.sampled_from(kinds), st.sampled_from(["int64", "int32"])))


@st.composite
def id_rows(draw, length=None, shortest=1):
    lengths = st.integers(shortest, LONGEST) if length is None else st.just(length)
    rows = draw(st.lists(lengths.flatmap(lambda size: of_length(tokens, size)), min_size=1, max_size=5))
    framed = draw(st.booleans())
    return [[CLS, *row[1:-1], SEP] if framed and len(row) > 2 else row for row in rows]


@st.composite
def features(draw, length=None, optional=("attention_mask", "token_type_ids", "special_tokens_mask"), shortest=1):
    rows = [{"input_ids": ids} for ids in draw(id_rows(length, shortest))]
    for name in draw(st.lists(st.sampled_from(optional), unique=True)) if optional else ():
        for row in rows:
            row[name] = draw(of_length(st.integers(0, 1), len(row["input_ids"])))
    return rows


@st.composite
def padding_options(draw):
    """Every strategy, and the one length that rows need if nothing is padded."""
    padding = draw(st.sampled_from([True, "longest", "max_length", False, "do_not_pad"]))
    options = {"padding": padding, "pad_to_multiple_of": draw(multiples)}
    if padding == "max_length":
        options["max_length"] = draw(st.integers(LONGEST, LONGEST + 6))
    return options, draw(st.integers(1, LONGEST)) if padding in (False, "do_not_pad") else None


def are_labels_of_words(ids, labels, filler):
    """Whether there are fewer labels than ids, and one for each word of the tiny tokenizer."""
    special = [token in (PAD, CLS, SEP, MASK) for token in ids]
    ends_word = [True] + [is_special or token == UNK for is_special, token in zip(special, ids, strict=True)]
    starts = [not special[at] and (ids[at] < FIRST_PIECE or ends_word[at]) for at in range(len(ids))]
    return 0 < len(labels) < len(ids) and labels[0] != filler and len(labels) == sum(starts)


def several(batches):
    return st.lists(batches, min_size=1, max_size=3)


@st.composite
def replacement_shares(draw):
    hide, swap = draw(st.sampled_from([(0.8, 0.1), (1.0, 0.0), (0.5, 0.0), (0.0, 0.0), (0.3, 0.6), (0.0, 1.0)]))
    probability = draw(st.one_of(st.sampled_from([0.0, 0.15, 0.5, 1.0]), st.floats(0.01, 0.99)))
    return {"mlm_probability": probability, "mask_replace_prob": hide, "random_replace_prob": swap}

"""Fill in the middle, masked diffusion, and the two objectives in docs/examples, against plain loops."""

import collections
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import collatekit
from collatekit import DataCollatorForFillInTheMiddle as Middle
from collatekit import DataCollatorForMaskedDiffusion as Diffusion
from docs.examples.mixture_of_denoisers import DENOISERS, TAGS, MixtureOfDenoisers
from docs.examples.text_infilling import TextInfilling
from tests.collators.kinds import TOKENIZER, build, marked_tokenizer
from tests.randomness.test_named_draws import drawn
from tests.support import CLS, MASK, SEP, lists, random_rows, rows_of, tiny_tokenizer
from tests.training import tiny_model

PRE, SUF, MID = TOKENIZER.convert_tokens_to_ids(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
WITH_BOS = marked_tokenizer(bos_token="[CLS]")
shares = st.sampled_from([0, 0.5, 1])


def real(batch, name="input_ids"):
    return [row[mask == 1].tolist() for row, mask in zip(batch[name], batch["attention_mask"], strict=True)]


@given(
    rows=st.lists(st.tuples(st.booleans(), st.lists(st.integers(5, 99), max_size=9), st.booleans()), min_size=1),
    rate=shares,
    spm_rate=shares,
)
def test_fill_in_the_middle_as_a_loop_would(rows, rate, spm_rate):
    given = rows_of(input_ids=[[CLS] * bos + text + [SEP] * eos for bos, text, eos in rows])
    draws = drawn(given, lambda random: map(random.per_row, ["fim", "spm", "first cut", "second cut"]))
    expected = []
    for (bos, text, eos), fim, spm, *cuts in zip(rows, *draws, strict=True):
        first, second = sorted(int(cut * (len(text) + 1)) for cut in cuts)
        prefix, middle, suffix = text[:first], text[first:second], text[second:]
        if fim < rate:
            text = (
                [PRE, SUF, *suffix, MID, *prefix, *middle]
                if spm < spm_rate
                else [PRE, *prefix, SUF, *suffix, MID, *middle]
            )
        expected.append([CLS] * bos + text + [SEP] * eos)
    batch = build(Middle, WITH_BOS, rng="example", rate=rate, spm_rate=spm_rate)(given)
    assert real(batch) == real(batch, "labels") == expected


def test_the_cuts_are_uniform_and_other_columns_move_with_their_tokens():
    row = {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1], "token_type_ids": [5, 6, 7], "n": 1}
    batch = build(Middle, rate=1, spm_rate=0, marks=(8, 9, 10))([row] * 8000)
    ids = batch["input_ids"]
    counts = collections.Counter((row.index(9) - 1, 5 - row.index(10)) for row in ids.tolist())
    expected = [500 * (1 if middle == 0 else 2) for _, middle in counts]
    assert len(counts) == 10 and stats.chisquare(list(counts.values()), expected).pvalue > 1e-4
    assert (batch["labels"] == np.where(ids == 5, -100, ids)).all() and len(batch["n"]) == 8000
    assert (batch["token_type_ids"] == np.where(ids < 8, ids, 0)).all()


@pytest.mark.parametrize(
    "marks", [["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], ["\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"]]
)
def test_marks_are_found_under_their_usual_spellings(marks):
    tokenizer = tiny_tokenizer(collatekit)
    with pytest.raises(ValueError, match="marks="):
        Middle(tokenizer)
    tokenizer.add_tokens(marks)
    assert lists(Middle(tokenizer, rate=1)([{"input_ids": []}])["input_ids"]) == [[100, 101, 102]]


def test_diffusion_masks_each_token_with_its_examples_probability():
    batch = build(Diffusion)([{"input_ids": [5] * 600, "completion_mask": [0] * 100 + [1] * 500}] * 2000)
    masked, chance = batch["input_ids"] == MASK, batch["p_mask"]
    assert (batch["labels"] == np.where(masked, 5, -100)).all() and not masked[:, :100].any()
    assert (chance == chance[:, :1]).all() and stats.kstest(chance[:, 0], "uniform", (0.001, 0.999)).pvalue > 1e-4
    [t] = drawn([[5]], lambda random: [random.per_row("t")])
    assert build(Diffusion, rng="example")([[5]])["p_mask"][0, 0] == pytest.approx(0.001 + 0.999 * t[0])
    scores = (masked.sum(1) - 500 * chance[:, 0]) / np.sqrt(500 * chance[:, 0] * (1 - chance[:, 0]))
    assert abs(scores.mean()) < 0.1 and 0.9 < scores.std() < 1.1


@pytest.mark.parametrize("padding_free", [False, True])
def test_the_weighted_loss_is_that_of_each_row_alone(padding_free):
    model, rows = tiny_model("masked").eval(), random_rows(6)

    def weighted(batch):
        chance, labels = batch.pop("p_mask"), batch.pop("labels")
        losses = torch.nn.functional.cross_entropy(model(**batch).logits.transpose(1, 2), labels, reduction="none")
        return (losses / chance).sum().item()

    collator = build(Diffusion, rng="example", return_tensors="pt", model=model)
    alone = sum(weighted(collator([row])) for row in rows)
    collator.padding_free = padding_free
    assert weighted(collator(rows)) == pytest.approx(alone, rel=1e-5)


def test_text_infilling():
    text = list(range(1000, 1200))
    batch = build(TextInfilling)([[CLS, *text, SEP]] * 1500)
    lengths, masks = [], 0
    for row in real(batch):
        kept = [token for token in row[1:-1] if token != MASK]
        assert (row[0], row[-1], len(kept)) == (CLS, SEP, 140) and kept == sorted(set(kept))
        masks += row.count(MASK)
        gaps = [(a, mask, b) for a, mask, b in zip(row[1:], row[2:], row[3:-1], strict=False) if min(a, b) > MASK]
        lengths += [b - a - 1 for a, mask, b in gaps if mask == MASK and b < 1100]
        assert all(b - a == 1 for a, b in itertools.pairwise(row) if min(a, b) > MASK)
    assert (batch["labels"] == [CLS, *text, SEP]).all() and 20 < masks / 1500 < 21.2
    assert np.allclose(np.bincount(lengths)[:7] / len(lengths), stats.poisson(3).pmf(range(7)), atol=0.015)


def spans_of(labels):
    """The tokens behind each sentinel. Those of the text count from 1000."""
    spans = {}
    for token in labels[: labels.index(SEP)]:
        spans.setdefault(token, []) if token < 1000 else spans[max(spans)].append(token)
    return spans


def test_the_mixture_of_denoisers():
    text, first = list(range(1000, 1400)), TOKENIZER.convert_tokens_to_ids("<extra_id_0>")
    kinds = {TOKENIZER.convert_tokens_to_ids(tag): kind for kind, tag in TAGS.items()}
    batch, seen, suffixes = build(MixtureOfDenoisers)([[*text, SEP]] * 1400), collections.Counter(), []
    for (tag, *inputs, eos), labels in zip(real(batch), batch["labels"].tolist(), strict=True):
        spans = spans_of(labels)
        assert [kept for token in inputs for kept in spans.get(token, [token])] == text and eos == SEP
        assert list(spans) == list(range(first, first + len(spans))) and all(spans.values())
        noise = sum(map(len, spans.values()))
        suffixes += [noise] * (kinds[tag] == "S" and inputs[-1] == first)
        seen["S" if kinds[tag] == "S" else (kinds[tag], len(spans), noise)] += 1
    assert seen.keys() == {"S", *((kind, round(400 * rate / mean), 400 * rate) for kind, mean, rate in DENOISERS[:-1])}
    assert stats.chisquare(list(seen.values())).pvalue > 1e-4 and len(suffixes) == seen["S"]
    assert stats.kstest(suffixes, "uniform", (0, 400)).pvalue > 1e-4


@given(st.lists(st.tuples(st.integers(0, 40), st.booleans()), min_size=1, max_size=6))
def test_the_denoisers_lose_no_token_of_rows_of_any_length(shapes):
    texts = [list(range(1000 * row, 1000 * row + length)) for row, (length, _) in enumerate(shapes, 1)]
    batch = build(MixtureOfDenoisers)([text + [SEP] * eos for text, (_, eos) in zip(texts, shapes, strict=True)])
    for text, (_, *inputs), labels in zip(texts, real(batch), batch["labels"].tolist(), strict=True):
        spans = spans_of(labels)
        assert [kept for token in inputs for kept in spans.get(token, [token])] == [*text, SEP]
        assert bool(spans) == (len(text) > 1)

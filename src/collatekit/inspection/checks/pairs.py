"""Faults in preference pairs."""

import functools
from typing import NamedTuple

import numpy as np

from ...backends import Array
from ..batch_group import BatchGroup
from ..dataset_rows import Pair, Row
from .registry import Found, check


class Cut(NamedTuple):
    """What the collator took from a pair."""

    loses_answer: bool
    loses_prompt: bool  # all of it, on both sides
    has_two_prompts: bool


def cuts_of_pairs(group: BatchGroup) -> dict[int, Cut]:
    """For each pair that has fewer tokens in the batch than in the dataset."""
    cuts, lengths = {}, group.ids.rows.sizes
    for place, examples in group.sides.items():
        pair = group.pairs[place]
        if pair is not None and any(
            lengths[at] < len(pair.prompt) + len(side) for at, side in zip(examples, pair[1:], strict=True)
        ):
            cuts[place] = _cut(pair, [group.example(group.ids, example) for example in examples])
    return cuts


def _cut(pair: Pair, sides: list[Array]) -> Cut:
    # Some datasets have the prompt in a column of its own, and at the start of both answers too.
    is_repeated = all(_common_length(pair.prompt, answer) == len(pair.prompt) for answer in pair[1:])
    is_left_out = all(len(side) <= len(answer) for side, answer in zip(sides, pair[1:], strict=True))
    prompt = pair.prompt[:0] if is_repeated and is_left_out else pair.prompt
    wholes = [np.concatenate([prompt, answer]) for answer in pair[1:]]
    prompt_length = len(prompt) or _common_length(pair.chosen, pair.rejected)
    from_left, loses_answer = [], False
    for side, whole in zip(sides, wholes, strict=True):
        lost = max(len(whole) - len(side), 0)
        kept_its_end = _common_length(side, whole) < len(side) and np.array_equal(side, whole[lost:])
        from_left.append(lost if kept_its_end else 0)
        # A collator may also shorten the prompt alone, and keep the whole answer.
        answer = whole[prompt_length:]
        loses_answer |= len(side) < len(answer) or not np.array_equal(side[len(side) - len(answer) :], answer)
    loses_prompt = 0 < prompt_length <= min(from_left)
    return Cut(loses_answer, loses_prompt, from_left[0] != from_left[1] and not loses_prompt)


def _common_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@check(
    "different_prompts",
    "Truncation from the left gave the chosen and the rejected answer of these rows different prompts.",
    "Raise max_length, filter the rows out, or shorten the prompt itself before you collate.",
    objectives=["pairs"],
)
def different_prompts(group: BatchGroup) -> Found:
    yield [place for place, cut in cuts_of_pairs(group).items() if cut.has_two_prompts]


@check(
    "lost_prompt",
    "These rows have a prompt that does not reach the model.",
    "Store the prompt's tokens as 'prompt_ids', use a collator that reads them, and leave room for them in max_length.",
    objectives=["pairs"],
    unless=["dropped_column", "different_prompts"],
)
def lost_prompt(group: BatchGroup) -> Found:
    if any("prompt" in text.name for text in group.batches[0].texts):
        return  # The trainer joins the prompt and the answers itself.
    cuts = cuts_of_pairs(group)
    yield [place for place, cut in cuts.items() if cut.loses_prompt]
    for place, examples in group.sides.items():
        pair = group.pairs[place]
        if pair is not None and not len(pair.prompt) and place not in cuts:
            # The prompt is stored as text. If both sides begin with it, they share a token for each of its words.
            shared = _common_length(*(group.example(group.ids, example) for example in examples))
            yield [place] if shared < _words_in_prompt(group.stored[place]) - 1 else []


def _words_in_prompt(row: Row) -> int:
    prompt = row.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict):
        prompt = prompt[-1].get("content")
    return len(prompt.split()) if isinstance(prompt, str) else 0


@check(
    "equal_answers",
    "The chosen and the rejected answer of these rows are equal, so the pair teaches nothing.",
    "Filter the rows out.",
    objectives=["pairs"],
    unless=["truncated_targets", "no_targets"],
)
def equal_answers(group: BatchGroup) -> Found:
    lengths, ids = group.ids.rows.sizes, functools.partial(group.example, group.ids)
    yield [
        place
        for place, (chosen, rejected) in group.sides.items()
        if lengths[chosen] == lengths[rejected] and np.array_equal(ids(chosen), ids(rejected))
    ]
    others = ((place, pair) for place, pair in enumerate(group.pairs) if pair and place not in group.sides)
    yield [place for place, pair in others if np.array_equal(pair.chosen, pair.rejected)]

"""Faults in the labels of conversations, and of prompts with their answers."""

import numpy as np

from ...backends import Array
from ...chat.turns import Turn
from ..batch_group import BatchGroup
from ..failures import CannotCheck
from ..printing import decoded
from .cuts import continues_elsewhere
from .registry import Detail, Found, check

_ANSWER_COLUMNS = ("completion", "response", "answer", "output")
_STRAY_TOKENS = 2  # A mask may take in a line break or a header's first token without harm.
_COMPARED_TOKENS = 3


def _require_turns(group: BatchGroup) -> None:
    setup = group.setup
    template = getattr(setup.tokenizer, "chat_template", None)
    if template and setup.turn_reader is None and group.has_prompt.any():
        if hasattr(setup.tokenizer, "get_chat_template"):
            raise CannotCheck(
                "The chat template does not mark the roles with special tokens, so the turns cannot be found. Make the "
                "labels with tokenize_chats, or read some rows with show."
            )
        raise CannotCheck("This tokenizer cannot render its chat template. Pass transformers' own as tokenizer=.")


def scores_whole_chats(group: BatchGroup) -> bool:
    """Whether most conversations are scored from start to end."""
    return 2 * int(group.has_prompt[list(group.chats)].sum()) < len(group.chats)


@check(
    "scored_prompt",
    "The labels of these rows spare some turns, but they score a turn of the user, the system or a tool.",
    "Make the labels with tokenize_chats, which scores only what the assistant writes.",
    objectives=["causal", "pairs"],
    unless=["dropped_column", "ignored_loss_mask", "misaligned_labels", "joined_examples"],
)
def scored_prompt(group: BatchGroup) -> Found:
    _require_turns(group)
    all_scored, all_ends = group.ids.like(group.scored), group.ids.like(group.is_end)
    is_a_choice = scores_whole_chats(group)
    for index, turns in group.chats.items():
        if group.has_prompt[index] or not is_a_choice:
            scored, is_end = group.example(all_scored, index), group.example(all_ends, index)
            if turn := next((turn for turn in turns if _is_scored_prompt(turn, scored, is_end)), None):
                yield Detail([group.owners[index]], f"A turn of the {turn.role} is scored")


def _is_scored_prompt(turn: Turn, scored: Array, is_end: Array) -> bool:
    if turn.role == "assistant":
        return False
    # The reader may miss the next header, so only what comes before the turn's own end token is certain.
    ends = np.flatnonzero(is_end[turn.start + 1 : turn.end])
    end = turn.start + 2 + ends[0] if len(ends) else turn.end
    return int(scored[turn.start : end].sum()) > _STRAY_TOKENS


@check(
    "unscored_answer_start",
    "The first token of an answer is not scored in these rows, so the model does not learn how to begin.",
    "Make the labels with tokenize_chats. With a plain prompt, move a space at its end to the start of the answer.",
    objectives=["causal", "pairs"],
    unless=["only_eos_scored", "misaligned_labels", "truncated_targets", "joined_examples", "split_answer"],
)
def unscored_answer_start(group: BatchGroup) -> Found:
    tokenizer, added = group.setup.tokenizer, group.setup.added_tokens.values()
    for index, turn, ids, scored in group.answers():
        if not scored[turn.words] and (group.objective == "causal" or _differs_at_once(group, index)):
            skipped = ids[turn.words : turn.words + int(scored[turn.words :].argmax())]
            text = decoded(tokenizer, skipped).strip()
            # A mask may leave out reasoning, or a tag that the prompt opens.
            if text and "<" not in text and set(skipped.tolist()).isdisjoint(added):
                yield Detail([group.owners[index]], f"{text[:40]!r} is not scored")
    yield _merged_with_the_prompt(group)
    _require_turns(group)


def _differs_at_once(group: BatchGroup, index: int) -> bool:
    """trl moves the words that both answers of a pair begin with into the prompt, where they would cancel out."""
    return "chosen" not in group.stored[group.owners[index]]


def _merged_with_the_prompt(group: BatchGroup) -> list[int]:
    """For rows that still have the answer's text: those where it begins one token before the scored ones."""
    name = next((name for name in _ANSWER_COLUMNS if isinstance(group.stored[0].get(name), str)), None)
    if name is None or group.objective != "causal":
        return []

    def spelled(ids: Array) -> str:
        return "".join(decoded(group.setup.tokenizer, ids).split())

    places, all_scored = [], group.ids.like(group.scored)
    for index in np.flatnonzero(group.has_prompt & (group.target_counts > 0)).tolist():
        place = group.owners[index]
        answer = "".join(str(group.stored[place].get(name)).split())
        ids, first = group.example(group.ids, index), int(group.example(all_scored, index).argmax())
        last = first + min(_COMPARED_TOKENS, int(group.target_counts[index]) - 1)
        if not answer.startswith(spelled(ids[first:last])) and answer.startswith(spelled(ids[first - 1 : last])):
            places.append(place)
    return places


@check(
    "missing_answer",
    "These rows end with the header of an answer, and it is scored. The model learns to start a turn that never comes.",
    "Pass add_generation_prompt=False to apply_chat_template, or make the rows with tokenize_chats. If the answer was "
    "cut off, raise max_length.",
    objectives=["causal"],
    unless=["truncated_targets", "misaligned_labels", "joined_examples", "split_answer"],
)
def missing_answer(group: BatchGroup) -> Found:
    if not group.chats or group.is_cut_into_blocks:
        return
    all_scored, goes_on = group.ids.like(group.scored), continues_elsewhere(group)
    for index, (*_, last) in group.chats.items():
        scored = group.example(all_scored, index)
        if last.role == "assistant" and last.words >= len(scored) and scored[-1] and not goes_on[index]:
            yield [group.owners[index]]


@check(
    "unknown_stop_token",
    "The answers in these rows end with a token that is not in the model's generation_config.eos_token_id, so "
    "generate will not stop there.",
    "Add the token's id to model.generation_config.eos_token_id, which may be a list.",
    objectives=["causal", "pairs"],
    training_only=True,
)
def unknown_stop_token(group: BatchGroup) -> Found:
    setup = group.setup
    if not group.chats or setup.classifies:
        return
    if setup.generation_stops is None:
        raise CannotCheck(
            "There is no model with a generation_config. Pass model=model to audit, or call audit(trainer)."
        )
    for index, turn, ids, scored in group.answers():
        # The model may go on to a token that does stop it, if that is scored too.
        ending = ids[turn.end - 1 : turn.end + 2][scored[turn.end - 1 : turn.end + 2]]
        if turn.stopped and scored[turn.end - 1] and set(ending.tolist()).isdisjoint(setup.generation_stops):
            stop = ids[turn.end - 1 : turn.end]
            text = f"The answer ends with {decoded(setup.tokenizer, stop)}, which has the id {stop[0]}"
            yield Detail([group.owners[index]], text)

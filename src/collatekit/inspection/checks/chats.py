"""Faults in the labels of conversations, and of prompts with their answers."""

import numpy as np

from ...backends import Array
from ...chat.turns import Turn
from ..block import Block
from ..probes import CannotCheck
from ..text import decoded
from .base import Detail, Found, check
from .cuts import continues_elsewhere

_ANSWER_COLUMNS = ("completion", "response", "answer", "output")
_STRAY_TOKENS = 2  # A mask may take in a line break or a header's first token without harm.
_COMPARED_TOKENS = 3


def _require_turns(block: Block) -> None:
    subject = block.subject
    template = getattr(subject.tokenizer, "chat_template", None)
    if template and subject.turn_reader is None and block.has_prompt.any():
        if hasattr(subject.tokenizer, "get_chat_template"):
            raise CannotCheck(
                "The chat template does not mark the roles with special tokens, so the turns cannot be found. Make the "
                "labels with tokenize_chats, or read some rows with show."
            )
        raise CannotCheck("This tokenizer cannot render its chat template. Pass transformers' own as tokenizer=.")


def scores_whole_chats(block: Block) -> bool:
    """Whether most conversations are scored from start to end."""
    return 2 * int(block.has_prompt[list(block.chats)].sum()) < len(block.chats)


@check(
    "scored_prompt",
    "The labels of these rows spare some turns, but they score a turn of the user, the system or a tool.",
    "Make the labels with tokenize_chats, which scores only what the assistant writes.",
    objectives=["causal", "pairs"],
    unless=["dropped_column", "ignored_loss_mask", "misaligned_labels", "joined_examples"],
)
def scored_prompt(block: Block) -> Found:
    _require_turns(block)
    all_scored, all_ends = block.ids.like(block.scored), block.ids.like(block.is_end)
    is_a_choice = scores_whole_chats(block)
    for index, turns in block.chats.items():
        if block.has_prompt[index] or not is_a_choice:
            scored, is_end = block.example(all_scored, index), block.example(all_ends, index)
            if turn := next((turn for turn in turns if _is_scored_prompt(turn, scored, is_end)), None):
                yield Detail([block.owners[index]], f"A turn of the {turn.role} is scored")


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
def unscored_answer_start(block: Block) -> Found:
    tokenizer, added = block.subject.tokenizer, block.subject.added_tokens.values()
    for index, turn, ids, scored in block.answers():
        if not scored[turn.words] and (block.objective == "causal" or _differs_at_once(block, index)):
            skipped = ids[turn.words : turn.words + int(scored[turn.words :].argmax())]
            text = decoded(tokenizer, skipped).strip()
            # A mask may leave out reasoning, or a tag that the prompt opens.
            if text and "<" not in text and set(skipped.tolist()).isdisjoint(added):
                yield Detail([block.owners[index]], f"{text[:40]!r} is not scored")
    yield _merged_with_the_prompt(block)
    _require_turns(block)


def _differs_at_once(block: Block, index: int) -> bool:
    """trl moves the words that both answers of a pair begin with into the prompt, where they would cancel out."""
    return "chosen" not in block.stored[block.owners[index]]


def _merged_with_the_prompt(block: Block) -> list[int]:
    """For rows that still have the answer's text: those where it begins one token before the scored ones."""
    name = next((name for name in _ANSWER_COLUMNS if isinstance(block.stored[0].get(name), str)), None)
    if name is None or block.objective != "causal":
        return []

    def spelled(ids: Array) -> str:
        return "".join(decoded(block.subject.tokenizer, ids).split())

    places, all_scored = [], block.ids.like(block.scored)
    for index in np.flatnonzero(block.has_prompt & (block.target_counts > 0)).tolist():
        place = block.owners[index]
        answer = "".join(str(block.stored[place].get(name)).split())
        ids, first = block.example(block.ids, index), int(block.example(all_scored, index).argmax())
        last = first + min(_COMPARED_TOKENS, int(block.target_counts[index]) - 1)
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
def missing_answer(block: Block) -> Found:
    if not block.chats or block.is_cut_into_blocks:
        return
    all_scored, goes_on = block.ids.like(block.scored), continues_elsewhere(block)
    for index, (*_, last) in block.chats.items():
        scored = block.example(all_scored, index)
        if last.role == "assistant" and last.words >= len(scored) and scored[-1] and not goes_on[index]:
            yield [block.owners[index]]


@check(
    "unknown_stop_token",
    "The answers in these rows end with a token that is not in the model's generation_config.eos_token_id, so "
    "generate will not stop there.",
    "Add the token's id to model.generation_config.eos_token_id, which may be a list.",
    objectives=["causal", "pairs"],
    training_only=True,
)
def unknown_stop_token(block: Block) -> Found:
    subject = block.subject
    if not block.chats or subject.has_head("Classification"):
        return
    if subject.generation_stops is None:
        raise CannotCheck(
            "There is no model with a generation_config. Pass model=model to audit, or call audit(trainer)."
        )
    for index, turn, ids, scored in block.answers():
        # The model may go on to a token that does stop it, if that is scored too.
        ending = ids[turn.end - 1 : turn.end + 2][scored[turn.end - 1 : turn.end + 2]]
        if turn.stopped and scored[turn.end - 1] and set(ending.tolist()).isdisjoint(subject.generation_stops):
            stop = ids[turn.end - 1 : turn.end]
            text = f"The answer ends with {decoded(subject.tokenizer, stop)}, which has the id {stop[0]}"
            yield Detail([block.owners[index]], text)

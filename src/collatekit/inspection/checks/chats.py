"""Whether each row is a conversation of the tokenizer's chat template, and whether its answers are what is scored."""

import itertools
import re

import numpy as np

from ...backends import Array
from ...chat.turns import Turn
from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..by_example import token_at
from ..column_names import ANSWERED
from ..dataset_rows import letters, text_of, texts_in
from ..faults import CannotCheck, Fault
from ..printing import decoded
from ..sample import record_of
from .packing import continues_elsewhere
from .registry import Found, check, targets, tokens

_STRAY_TOKENS = 2  # A mask may take in a line break or a header's first token without harm.
_CONTROL_TEXT = re.compile(r"<\|\w+\|>|\[/?INST\]|<(?:start|end)_of_turn>|\{['\"](?:role|content)['\"]: ")
_BROKEN = "truncated_targets misaligned_labels joined_examples split_answer malformed_chat"


def _chats(group: BatchGroup) -> Array | None:
    """Plain texts have no turns, even if their tokenizer has a template."""
    setup, has_messages = group.setup, any(path[2:] == ("content",) for path, _ in texts_in(group.stored[0]))
    if setup.turn_reader is None and setup.template and (group.has_prompt.any() or has_messages):
        if hasattr(setup.tokenizer, "get_chat_template"):
            raise CannotCheck("The chat template does not mark its roles with special tokens. Read some rows.")
        raise CannotCheck("This tokenizer cannot render its chat template. Pass transformers' own as tokenizer=.")
    return group.owners[list(group.chats)] if group.chats or (has_messages and setup.template) else None


def scores_whole_chats(group: BatchGroup) -> bool:
    """Whether most conversations are scored from start to end."""
    return 2 * int(group.has_prompt[list(group.chats)].sum()) < len(group.chats)


@check(lambda group: tokens(group) if group.setup.turn_reader else _chats(group), "causal", "pairs")
def malformed_chat(group: BatchGroup) -> Found:
    """These rows are not conversations of the tokenizer's chat template. Fix: {remake}"""
    setup, reader, count = group.setup, group.setup.turn_reader, min(len(group.ids), 16)
    for index, start in enumerate(group.ids.rows.starts.tolist()):
        if reader is not None and (found := reader.misplaced_header(group.inputs.example(index))):
            cause, fix = f"The template does not know the role {found[1]!r}", "Name the roles user and assistant."
            if found[1] is None:
                cause, fix = "A header stands inside another turn", "Keep the template's tokens out of the texts."
            yield group.inputs.at([start + found[0]], cause, fix)
    for index, turns in group.chats.items():
        yield from _odd_turns(group, index, turns)
    # What each of the first rows has is a part of their format.
    texts = (decoded(setup.tokenizer, setup.words(group.inputs.example(index)[:512])) for index in range(count))
    for text in sorted(set.intersection(*(set(_CONTROL_TEXT.findall(text)) for text in texts))):
        if (text in setup.added_tokens or text not in str(setup.template)) and not (text[0] == "{" and group.chats):
            yield Fault(group.places, f"The rows have {text} as plain text, from another format")


def _odd_turns(group: BatchGroup, index: int, turns: list[Turn]) -> Found:
    ids, start = group.inputs.example(index), group.ids.rows.starts[index]
    own = [(turn.role, ids[turn.first : turn.end].tobytes()) for turn in turns]
    if again := [turns[at] for at in range(1, len(turns)) if own[at] == own[at - 1] and turns[at].role != "tool"]:
        yield group.inputs.at([start + again[0].start], "A turn stands twice", "Keep each message in one place.")
    follows = [turn for before, turn in itertools.pairwise(turns) if before.role == turn.role == "assistant"]
    # A whole message ends with a sign, and a chunk ends anywhere.
    texts = (
        decoded(group.setup.tokenizer, group.setup.words(ids[turn.first : turn.end]))
        for turn in turns
        if turn.role == "assistant"
    )
    if len(follows) > 1 and 2 * sum(text.rstrip()[-1:].isalnum() for text in texts) > len(follows):
        yield group.inputs.at([start + follows[0].start], "An answer is split into many turns", "Join its chunks.")


@check(_chats, "causal", "pairs", unless=f"{_BROKEN} lost_prompt")
def missing_answer(group: BatchGroup) -> Found:
    """These conversations have no answer, or they end with the header of one that never comes.
    Fix: Check that each question has an answer with the role assistant, or filter the rows out."""
    goes_on = continues_elsewhere(group)
    for index, turns in group.chats.items():
        ids, end, last = group.inputs.example(index), group.ids.rows.ends[index] - 1, turns[-1]
        roles = [turn.role for turn in turns if turn.role != "system"]
        if not goes_on[index] and turns[0].start <= _STRAY_TOKENS:  # Otherwise it is a piece of a conversation.
            if "assistant" not in roles:
                yield group.inputs.at([end], "No turn is the assistant's")
            elif roles[0] == "assistant" and roles[-1] == "user":
                yield group.inputs.at([end], "The assistant begins, and the user has the last word", "Swap the roles.")
        # trl adds EOS after such a header.
        follows_an_answer = roles[-2:-1] == ["assistant"]
        is_header = last.words >= len(ids) or (follows_an_answer and group.setup.is_blank(ids[last.words :]))
        if last.role == "assistant" and is_header and group.scored[end] and not goes_on[index]:
            fix = "Pass add_generation_prompt=False to apply_chat_template."
            yield group.inputs.at([end], "The header at the end is scored", fix)


def _with_prompts(group: BatchGroup) -> Array | None:
    chats = _chats(group)
    return group.owners[group.has_prompt] if chats is None and group.has_prompt.any() else chats


@check(_with_prompts, "causal", "pairs", unless=f"{_BROKEN} dropped_column ignored_loss_mask")
def scored_prompt(group: BatchGroup) -> Found:
    """The labels of these rows spare some turns, but they score a turn of the user, the system or a tool.
    Fix: {remake}"""
    if not group.chats and not group.is_cut_into_blocks:
        text = group.labels.keep(~group.is_end)
        is_inverted = (token_at(text, 1) != IGNORED_LABEL) & (token_at(text, -1) == IGNORED_LABEL) & group.has_prompt
        if (is_inverted & (token_at(text, -2) == IGNORED_LABEL)).sum() > 0.9 * len(text):
            fix = "Invert the mask: it is 1 on the answer, and 0 on the prompt."
            yield group.inputs.at_ends(is_inverted, "The beginning of the row is scored, and its end is not", fix)
    is_a_choice = scores_whole_chats(group)
    for index, turns in group.chats.items():
        for turn in turns if group.has_prompt[index] or not is_a_choice else ():
            start, end = group.ids.rows.starts[index] + np.array([turn.start, turn.end])
            # The reader may miss the next header, so only what comes before the turn's own end token is certain.
            end = min([end, *(start + 2 + np.flatnonzero(group.is_end[start + 1 : end]))])
            if turn.role != "assistant" and len(scored := np.flatnonzero(group.scored[start:end])) > _STRAY_TOKENS:
                yield group.inputs.at([start + scored[0]], f"A turn of the {turn.role} is scored")


@check(targets, "causal", "pairs", unless=f"{_BROKEN} only_eos_scored")
def unscored_answer_start(group: BatchGroup) -> Found:
    """The first token of an answer is not scored in these rows, so the model does not learn how to begin.
    Fix: {remake}"""
    setup, row = group.setup, group.stored[0]
    # trl moves the words that both answers of a pair begin with into the prompt, where they would cancel out.
    for start, turn, ids, scored in () if "chosen" in row else group.answers():
        skipped = ids[turn.words : turn.words + int(scored[turn.words :].argmax())]
        # A mask may leave out reasoning, or a tag that the prompt opens.
        text = decoded(setup.tokenizer, skipped).strip()
        if text and "<" not in text and setup.control_ids.isdisjoint(skipped):
            yield group.inputs.at([start + turn.words], f"{text[:40]!r} is not scored")
    name = next((name for name in (*ANSWERED, "answer") if isinstance(record_of(group, 0).get(name), str)), "")
    for index in np.flatnonzero(group.has_prompt & (group.target_counts > 1) & bool(name)).tolist():
        start, ids = group.ids.rows.starts[index], group.inputs.example(index)
        first = int(group.scored[start:][: len(ids)].argmax())
        answer = letters(text_of(record_of(group, group.owners[index]), name))
        missed = answer.find(setup.letters(ids[first : first + min(8, group.target_counts[index] - 1)]))
        # A mask may leave out reasoning, which ends with a sign. A few letters or a header may fit by chance.
        before = decoded(setup.tokenizer, ids[:first]) if missed > 0 and index not in group.chats else ""
        is_clear = missed > 3 or missed == len(setup.letters(ids[first - 1 : first]))
        if before.rstrip()[-1:].isalnum() and is_clear and letters(before).endswith(answer[:missed]):
            fix = "Tokenize the prompt and the answer apart, with any space at the start of the answer."
            yield group.inputs.at([start + first - 1], f"The beginning of {name!r} counts as part of the prompt", fix)


@check(lambda group: None if group.setup.classifies else _chats(group), "causal", "pairs", training_only=True)
def unknown_stop_token(group: BatchGroup) -> Found:
    """The answers in these rows end with a token at which generate will not stop.
    Fix: Add the token's id to model.generation_config.eos_token_id, which may be a list."""
    if not group.setup.has_generation_config:
        raise CannotCheck("No model has a generation_config. Pass model=model to audit, or call audit(trainer).")
    for start, turn, ids, scored in group.answers():
        # The model may go on to a token that does stop it, if that is scored too.
        ending = ids[turn.end - 1 : turn.end + 2][scored[turn.end - 1 : turn.end + 2]]
        if turn.stopped and scored[turn.end - 1] and set(ending.tolist()).isdisjoint(group.setup.generation_stops):
            yield group.inputs.at([start + turn.end - 1], f"The token has the id {ids[turn.end - 1]}")

"""Finds an answer's text where the finished turn does not start with its prompt."""

import re
from dataclasses import replace

from .messages import THINK_END, THINK_START, Message
from .refusal import Cause, Refusal
from .template_probe import ANSWER, ASKS, MARKER, Probe
from .text import after

OPEN_THINK_BLOCK = re.compile(rf"{THINK_START}(\s*)\Z")


def aligned_answer(probe: Probe, history: list[Message], answer: Message, tools: list[object], prompt: str) -> str:
    """Compares only what follows the previous message, since a template may rewrite anything before it."""
    if not history:
        raise _cannot_open()
    previous = replace(history[-1], content=history[-1].content + MARKER, result=None)
    marked_prompt = probe.text_of([*history[:-1], previous], tools, as_prompt=True)
    marked_chat = probe.text_of([*history[:-1], previous, answer], tools)
    if MARKER not in marked_prompt:
        reason = f"The chat template drops this {previous.role} message."
        raise Refusal(Cause.DROPPED, reason, previous.place)
    opening, turn = after(marked_prompt, MARKER), after(marked_chat, MARKER)
    is_comparable = marked_prompt.count(MARKER) == marked_chat.count(MARKER) == 1
    if is_comparable and (history[-1].result is not None or prompt.endswith(opening.lstrip())):
        rest = _continuation(probe, opening, turn)
        if rest is not None:
            return rest
    if OPEN_THINK_BLOCK.search(opening) and not answer.reasoning:
        raise needs_reasoning()
    reason = (
        f"The chat template's prompt ends with {opening[-80:]!r}, but in the finished turn that place has "
        f"{turn[:100]!r}. The model could not write this answer after that prompt."
    )
    raise Refusal(Cause.NOT_CONTINUED, reason)


def opening_prompt(probe: Probe, tools: list[object]) -> str:
    """The prompt of an answer that opens the conversation. Most templates cannot render one without any message."""
    header = probe.render(ASKS, as_prompt=True).removeprefix(probe.render(ASKS))
    before, found, _ = probe.text_of([probe.answers], tools).partition(ANSWER)[0].rpartition(header or MARKER)
    if not found:
        raise _cannot_open()
    return before + header


def _cannot_open() -> Refusal:
    reason = (
        "The chat template has no prompt for an answer that opens the conversation. Put a system message before it, "
        "or give it a weight of 0."
    )
    return Refusal(Cause.NOT_CONTINUED, reason)


def needs_reasoning() -> Refusal:
    reason = (
        "The chat template's prompt opens a think block, but this answer has no reasoning. "
        "Give the message a 'reasoning_content'."
    )
    return Refusal(Cause.NOT_CONTINUED, reason)


def _continuation(probe: Probe, opening: str, turn: str) -> str | None:
    """What is left of `turn` after the generation prompt `opening`, or `None` if it does not continue that."""
    if turn.startswith(opening):
        return turn[len(opening) :]
    ends_closed = opening.rstrip().endswith(tuple(probe.think_ends))

    # Skip the control tokens that both have. The whitespace between them may differ.
    token = re.compile(f"{THINK_START}|{THINK_END}|{probe.encoder.added.pattern}")
    while (ours := token.search(opening)) and (theirs := token.search(turn)):
        if ours[0] != theirs[0] or opening[: ours.start()].strip() != turn[: theirs.start()].strip():
            break
        opening, turn = opening[ours.end() :], turn[theirs.end() :]
    if turn.startswith(opening):
        return turn[len(opening) :]
    if not ends_closed:
        return None

    # The prompt ends with an empty think block, which the finished turn lacks or spells differently.
    header = token.split(opening)[0]
    if header.strip() and not turn.startswith(header):
        return None
    turn = turn.removeprefix(header).removeprefix(THINK_END)
    return None if any(end in turn for end in probe.think_ends) else turn


def answer_with_think_block(
    probe: Probe, history: list[Message], answer: Message, tools: list[object], prompt: str
) -> str:
    """For a template that knows reasoning only as think tags, and may strip it even from the last turn."""
    bare = replace(answer, content=MARKER + answer.content, think_block="")
    before, marker, rest = probe.text_of([*history, bare], tools).partition(MARKER)
    block = answer.think_block or f"{THINK_START}\n{answer.reasoning}\n{THINK_END}\n\n"
    if opened := OPEN_THINK_BLOCK.search(prompt):
        prompt = prompt[: opened.start()]
        block = block.lstrip().removeprefix(THINK_START).removeprefix(opened[1])
    is_closed = prompt.rstrip().endswith(THINK_END)
    # Some templates put an empty think block where the reasoning was.
    before = re.sub(rf"({THINK_START})?\s*{THINK_END}\s*\Z", "", before) if opened else before
    if not marker or is_closed or before != prompt:
        raise Refusal(Cause.DROPPED, "The chat template has no place for this message's reasoning, and would drop it.")
    return block + rest

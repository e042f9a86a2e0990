"""Turns a record into the text of its prompts and answers."""

import contextlib
import copy
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from .alignment import OPEN_THINK_BLOCK
from .encoder import Encoder, Exchange
from .exchanges import ExchangeWriter
from .image_prompts import ImagePrompts
from .keys import unknown_keys, unread
from .messages import THINK_END, THINK_START, Message, Role
from .options import TRL_COLUMNS, Options, no_template
from .records import Chat, PlainText, read_record
from .refusal import Cause, Refusal
from .spelled_tokens import has_joint, message_with_joints, with_joints
from .stored import Record
from .template import Sources, Template, keywords_of
from .template_probe import ASKS, Probe
from .text import any_of
from .traces import Trace
from .trl_pairs import written_for_trl

_MOST_PROBES = 64  # each record may have keywords of its own
_CAUSES_THAT_A_SWITCH_MAY_MEND = (Cause.NOT_CONTINUED, Cause.DROPPED, Cause.TEMPLATE_RAISES, Cause.NO_STOP)


@dataclass
class Draft:
    """A record that is ready to be tokenized. A pair has one exchange for each side."""

    exchanges: list[Exchange]
    is_plain_text: bool = False
    for_trl: dict[str, object] | None = None  # the row itself, if trl is to tokenize it
    start: list[int] = field(default_factory=list)  # what a tokenizer or a processor puts first, such as BOS


class DraftWriter:
    def __init__(self, options: Options, encoder: Encoder) -> None:
        self.options, self._encoder = options, encoder
        self._control_token = any_of(encoder.control_tokens - {THINK_START, THINK_END})
        self._writers: dict[tuple[bool, str], ExchangeWriter] = {}
        self._advised: set[Cause] = set()
        self._images = None
        if options.processor is not None and options.sources is not None:
            self._images = ImagePrompts(options.processor, options.sources.plain, encoder)

    def draft(self, record: Record) -> Draft:
        content = read_record(record, self.options)
        if not isinstance(content, PlainText):
            return self._chat_draft(content)
        exchanges = self._plain_exchanges(content)
        if self.options.is_for_trl:
            return Draft([], for_trl=dict.fromkeys(TRL_COLUMNS) | {"prompt": content.prompt} | content.answers)
        return Draft(exchanges, is_plain_text=True, start=self._encoder.start_ids)

    def _plain_exchanges(self, text: PlainText) -> list[Exchange]:
        eos = self.options.tokenizer.eos_token
        if eos is None:
            raise ValueError("A plain-text completion ends in EOS, but the tokenizer has none. Set its eos_token.")
        exchanges = []
        for column, answer in text.answers.items():
            words = answer.rstrip().removesuffix(eos) if answer.rstrip().endswith(eos) else answer
            if not words.strip():
                raise _empty_answer(column)
            if eos in words:
                reason = f"The answer contains the stop token {eos!r}, so the model would stop there. Remove it."
                raise Refusal(Cause.EARLY_STOP, reason, column)
            exchanges.append(Exchange(text.prompt, words + eos, eos, column))
        return exchanges

    def _chat_draft(self, chat: Chat) -> Draft:
        sources = self.options.sources
        if sources is None:
            raise no_template()
        scored = [len(chat.messages)] if self.options.pairs else self._scored_turns(chat.messages)
        for message in chat.sides or [chat.messages[index] for index in scored]:
            if not message.content.strip() and not message.calls:
                for key in unknown_keys(message.other_keys):
                    raise unread("message", key, message.other_keys[key], message.place)
                raise _empty_answer(message.place)
        # A dataset may carry keywords for other models' templates.
        own = {name: value for name, value in chat.template_kwargs.items() if name in sources.keywords()}
        kwargs = self.options.template_kwargs | own
        try:
            return self._write(chat, scored, sources, kwargs)
        except Refusal as refusal:
            if refusal.cause in _CAUSES_THAT_A_SWITCH_MAY_MEND and refusal.cause not in self._advised:
                self._advised.add(refusal.cause)  # only the first record of each cause is shown
                refusal.reason += self._advice(chat, scored, sources, kwargs)
            raise

    def _scored_turns(self, messages: list[Message]) -> list[int]:
        """A greeting that opens the conversation has no prompt, so it is context unless it is marked."""
        answers = [at for at, one in enumerate(messages) if one.role == "assistant" and (at or one.is_scored)]
        scored = [index for index in answers if messages[index].is_scored is not False]
        if not scored:
            why = "all of them are context" if answers else f"the roles are {[one.role for one in messages][:8]}"
            raise Refusal(Cause.NO_ANSWER, f"There is no assistant turn to score: {why}.")
        return scored[-1:] if self.options.turns == "last" else scored

    def _write(self, chat: Chat, scored: list[int], sources: Sources, kwargs: dict[str, object]) -> Draft:
        key = bool(chat.tools), repr(kwargs)
        if key not in self._writers:
            if len(self._writers) >= _MOST_PROBES:
                self._writers.clear()
            template = Template(self.options.tokenizer, sources.with_tools if chat.tools else sources.plain, kwargs)
            probe = Probe(template, self._encoder, bool(chat.tools))
            self._writers[key] = ExchangeWriter(probe, self.options.stop_tokens)
        writer = self._writers[key]
        chat = self._with_text_kept(_with_sampled_reasoning(chat, writer.probe), writer)
        conversations = [[*chat.messages, side] for side in chat.sides] or [chat.messages]
        exchanges = [
            one for messages in conversations for one in Trace(writer, messages, scored, chat.tools).exchanges()
        ]
        if self._images is not None:
            so_far = [[], *itertools.accumulate(message.images for message in chat.messages)]
            exchanges, start = self._images.expanded(exchanges, [so_far[at] for at in scored] * len(conversations))
            return Draft(exchanges, start=start)
        if not self.options.is_for_trl:
            return Draft(exchanges)
        if any(has_joint(one.prompt + one.answer) for one in exchanges):
            reason = (
                "The text spells a control token, and trl would turn it into that token. Remove it or, if you mean "
                "the token, pass allow_control_tokens=True."
            )
            raise Refusal(Cause.TOKENIZER, reason)
        return Draft([], for_trl=written_for_trl(chat, writer.probe))

    def _advice(self, chat: Chat, scored: list[int], sources: Sources, kwargs: dict[str, object]) -> str:
        """Names a switch with which the record works. The user has to choose it, since it must match inference."""
        for name, value in _thinking_switches(sources.with_tools if chat.tools else sources.plain):
            try:
                self._write(chat, scored, sources, kwargs | {name: value})
            except Refusal:
                continue
            where = " in its chat_template_kwargs" if name in chat.template_kwargs else ""
            return f" This record works with {name}={value!r}{where}. Use that if you will run the model with it."
        return ""

    def _with_text_kept(self, chat: Chat, writer: ExchangeWriter) -> Chat:
        """The chat, changed so that text which spells a control token stays text."""
        messages, tokens = chat.messages + chat.sides, self._control_token
        texts = [
            text for one in messages for text in (one.content, one.reasoning, one.result, one.other_keys, one.calls)
        ]
        spelled = set(tokens.findall("\n".join(map(str, filter(None, [*texts, chat.tools])))))
        if not spelled or self.options.allow_control_tokens:
            return chat
        for token in sorted(spelled):
            self._encoder.check_stays_text(token)
        for message in messages:
            if message.role == "assistant" and message.content.rstrip().endswith(tuple(writer.stops)):
                reason = "The answer ends with a stop token, but the chat template adds that. Remove it."
                raise Refusal(Cause.EARLY_STOP, reason, message.place)
        tags = self._encoder.in_template - _marks_of_turns(writer) - (self._images.tokens if self._images else set())
        in_answers = any_of(spelled - tags)
        kept = [message_with_joints(message, tokens, in_answers) for message in messages]
        count = len(chat.messages)
        return replace(chat, messages=kept[:count], sides=kept[count:], tools=with_joints(chat.tools, tokens))


def _with_sampled_reasoning(chat: Chat, probe: Probe) -> Chat:
    """Where the prompt opens the think block, the model writes only the tag that closes it."""
    if not any(map(_is_half_tagged, chat.messages + chat.sides)):
        return chat
    if OPEN_THINK_BLOCK.search(probe.render(ASKS, as_prompt=True)):
        chat = copy.deepcopy(chat)
        for message in filter(_is_half_tagged, chat.messages + chat.sides):
            message.take_think_block(is_opened=True)
    return chat


def _is_half_tagged(message: Message) -> bool:
    before, closes, _ = message.content.partition(THINK_END)
    return message.role == "assistant" and not message.reasoning and bool(closes) and THINK_START not in before


def _marks_of_turns(writer: ExchangeWriter) -> set[str]:
    """The control tokens that the template prints around plain messages, as opposed to the tags of calls."""
    probe, texts = writer.probe, []
    roles: list[Role] = ["system", "user", "assistant", "user"]
    for first in (0, 1):  # Some templates refuse a system message.
        with contextlib.suppress(Refusal):
            texts.append(probe.text_of([Message(role, "a") for role in roles[first:]], [], as_prompt=True))
    marks = {*probe.encoder.added.findall("".join(texts)), *writer.stops, probe.encoder.tokenizer.eos_token or ""}
    return marks if texts else probe.encoder.in_template


def _empty_answer(place: str) -> Refusal:
    return Refusal(Cause.EMPTY_ANSWER, "The answer is empty, so the model would learn to say nothing.", place)


def _thinking_switches(source: str) -> Iterable[tuple[str, object]]:
    """The template's keywords about reasoning, each with the values that it may take. The main switch comes first."""
    names = sorted(name for name in keywords_of(source) if re.search("think|reason", name))
    for name in sorted(names, key=lambda name: not re.fullmatch("(enable_)?(thinking|reasoning)", name)):
        words = dict.fromkeys(re.findall(rf"""\b{name}\s*[=!]=\s*['"](\w+)['"]""", source))
        yield from zip(itertools.repeat(name), words or (False, True))

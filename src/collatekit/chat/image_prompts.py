"""Gives each prompt the placeholders of its images, as the processor writes them at inference.

The processor is called on the prompt, and the text that it hands to its tokenizer becomes the new prompt. So the rest
of the work is that for text, and a message that spells a placeholder still stays text.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

from ..rows.image_files import StoredImage, open_image
from ..rows.processors import Processor, process, processor_facts
from .encoder import Encoder, Exchange
from .refusal import Cause, Refusal
from .template import ChatTokenizer
from .text import any_of


class _RecordingTokenizer:
    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer, self.last_text = tokenizer, ""

    def __getattr__(self, name: str) -> object:
        return getattr(self._tokenizer, name)

    def __call__(self, text: str | Sequence[str], *args: object, **kwargs: object) -> object:
        self.last_text = text if isinstance(text, str) else text[0]
        return self._tokenizer(text, *args, **kwargs)


class ImagePrompts:
    def __init__(self, processor: Processor, template: str, encoder: Encoder) -> None:
        self._facts, self._tokenizer = processor_facts(processor, template), processor.tokenizer
        self._processor = copy.copy(processor)
        vars(self._processor)["tokenizer"] = self._recorder = _RecordingTokenizer(processor.tokenizer)
        self.tokens = {token for token, index in encoder.added_ids.items() if index in self._facts.image_ids}
        self._any_token = any_of(self.tokens)

    def expanded(self, exchanges: list[Exchange], images: list[list[StoredImage]]) -> tuple[list[Exchange], list[int]]:
        """`images` has those in the prompt of each exchange. It also returns the ids that the processor puts first."""
        done: list[Exchange] = []
        texts: list[str] = []  # Together they are the whole prompt.
        heads: dict[str, str] = {}  # a prompt through its last image, and what the processor makes of that
        start: list[int] = []
        for exchange, shown in zip(exchanges, images, strict=True):
            if token := self._any_token.search(exchange.answer):
                reason = f"The answer holds {token[0]!r}, which stands for an image and cannot be scored. Remove it."
                raise Refusal(Cause.BAD_IMAGE, reason, exchange.place)
            texts = [*texts, exchange.prompt[exchange.repeats :]] if exchange.repeats else [exchange.prompt]
            if exchange.repeats and len(shown) == len(done[-1].images) and not self._any_token.search(texts[-1]):
                done.append(replace(exchange, images=shown))
            else:
                prompt = "".join(texts)
                end = self._end_of_images(prompt, len(shown), exchange.place)
                head, rest = prompt[:end], prompt[end:]
                if head in heads:
                    prompt = heads[head] + rest
                else:
                    prompt, start = self._processed(prompt, shown, exchange.place)
                    heads |= {head: prompt.removesuffix(rest)} if prompt.endswith(rest) else {}
                done.append(replace(exchange, prompt=prompt, repeats=0, images=shown))
            texts.append(exchange.answer)
        return done, start

    def _end_of_images(self, prompt: str, count: int, place: str) -> int:
        markers = self._facts.markers
        if (found := min(map(prompt.count, markers), default=0)) != count:
            reason = (
                f"The messages before this answer have {count} images, but its prompt has places for {found}. Many "
                "chat templates drop an image that is not in a message of the user."
            )
            raise Refusal(Cause.DROPPED, reason, place)
        return max(prompt.rfind(marker) + len(marker) for marker in markers) if count else 0

    def _processed(self, prompt: str, images: list[StoredImage], place: str) -> tuple[str, list[int]]:
        bos = self._tokenizer.bos_token
        options = {"add_special_tokens": False} if bos and prompt.startswith(bos) else {}  # as apply_chat_template
        try:
            opened = list(map(open_image, images))
        except ValueError as error:
            raise Refusal(Cause.BAD_IMAGE, f"{error}.", place) from None
        try:
            outputs = process(self._processor, [prompt], [opened], **options)
            self._facts.check_follows_ids(outputs)
        except Exception as error:  # A processor may raise anything.
            reason = f"The processor cannot take this prompt ({type(error).__name__}: {error!s:.300})."
            raise Refusal(Cause.BAD_IMAGE, reason, place) from error
        text, ids = self._recorder.last_text, outputs["input_ids"][0].tolist()
        own = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if not own or ids[-len(own) :] != own:
            reason = "The processor adds tokens to the end or the middle of a prompt after it has tokenized it."
            raise Refusal(Cause.TOKENIZER, f"{reason} Call it on each example yourself.", place)
        return text, ids[: -len(own)]

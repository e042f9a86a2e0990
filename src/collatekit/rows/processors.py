"""The processor of a vision-language model. A trial with one image shows its tokens and its outputs."""

import contextlib
import importlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..backends import Array
from .values import to_numbers

_OF_THE_TEXT = ("input_ids", "attention_mask", "labels")
_TRIAL_IMAGE = (224, 224)


class Processor(Protocol):
    @property
    def tokenizer(self) -> Any: ...
    @property
    def image_processor(self) -> object: ...
    @property
    def __call__(self) -> Callable[..., Mapping[str, object]]: ...


def is_processor(value: object) -> bool:
    return {"image_processor", "tokenizer"} <= getattr(value, "__dict__", {}).keys()


def tokenizer_of(value: Any) -> Any:
    """The tokenizer of a processor. Anything else is returned as it is."""
    return value.tokenizer if is_processor(value) else value


def template_of(processor: Processor, chosen: str | None = None) -> str | None:
    """The text of the processor's chat template. Its tokenizer often has another one, which drops images."""
    own = getattr(processor, "chat_template", None)
    return own.get(chosen or "default", chosen) if isinstance(own, dict) else chosen or own


def prompt_for_images(processor: Processor, count: int, template: str | None = None) -> str:
    """A short text with places for this many images."""
    template = template or template_of(processor) or processor.tokenizer.chat_template
    if not template:
        return str(getattr(processor, "image_token", "")) * count + "a"
    message = {"role": "user", "content": [*[{"type": "image"}] * count, {"type": "text", "text": "a"}]}
    return str(processor.tokenizer.apply_chat_template([message], chat_template=template, tokenize=False))


def process(processor: Processor, texts: list[str], images: Sequence[object], **options: object) -> dict[str, Array]:
    """The processor's batch. `images` has a list for each text."""
    padding = {"padding": True} if len(texts) > 1 else {}
    outputs = processor(text=texts, images=list(images) if any(images) else None, **padding, **options)
    return {name: to_numbers(name, 0, value) for name, value in outputs.items() if value is not None}


@dataclass(frozen=True)
class ProcessorFacts:
    markers: tuple[str, ...]  # the tokens that the chat template prints for an image
    placeholders: tuple[int, ...]  # those that the processor then adds
    image_ids: tuple[int, ...]  # both, and the placeholders of video and sound
    token_types: Mapping[str, Mapping[int, int]]  # outputs that mark tokens by their id, and are 0 for all other ids
    by_token: tuple[str, ...]  # all outputs that have an entry for each token
    axes: Mapping[str, int]  # the other outputs, with their number of axes
    by_example: tuple[str, ...]  # those of them that have an entry also for an example without images

    def types_of(self, ids: Array) -> dict[str, Array]:
        return {name: _looked_up(types, ids) for name, types in self.token_types.items()}

    def check_follows_ids(self, outputs: Mapping[str, Array]) -> None:
        """Rows store only ids and images, so the collator must be able to make all other outputs from those."""
        derived = self.types_of(outputs["input_ids"])
        for name in filter(outputs.__contains__, self.by_token):
            if name not in derived or not np.array_equal(derived[name], outputs[name]):
                raise ValueError(
                    f"This processor gives {name!r}, which does not follow from the token ids. Call the processor on "
                    "each example yourself, and give the collator rows with its outputs"
                )


def _looked_up(types: Mapping[int, int], ids: Array) -> Array:
    found = np.zeros(ids.shape, np.int64)
    for index, kind in types.items():
        found[ids == index] = kind
    return found


_known: weakref.WeakKeyDictionary[Processor, dict[str, ProcessorFacts]] = weakref.WeakKeyDictionary()


def processor_facts(processor: Any, template: str | None = None) -> ProcessorFacts:
    known, key = _known.setdefault(processor, {}), str(template or template_of(processor))
    if key not in known:
        try:
            known[key] = _try(processor, template)
        except Exception as error:  # A processor may raise anything.
            raise ValueError(
                f"The {type(processor).__name__} fails on one image with a short prompt ({type(error).__name__}: "
                f"{error!s:.300}). Check that its chat template prints images. For text alone, pass its tokenizer."
            ) from error
    return known[key]


def _try(processor: Processor, template: str | None) -> ProcessorFacts:
    tokenizer, image = processor.tokenizer, importlib.import_module("PIL.Image").new("RGB", _TRIAL_IMAGE, "teal")
    bare, prompt = (prompt_for_images(processor, count, template) for count in (0, 1))
    outputs = process(processor, [prompt], [[image]])
    longer = process(processor, [prompt + " a" * 3], [[image]])
    ids, in_bare, in_prompt = outputs["input_ids"], tokenizer(bare)["input_ids"], tokenizer(prompt)["input_ids"]
    added = tokenizer.added_tokens_decoder
    new = [index for index in dict.fromkeys([*in_prompt, *ids[0].tolist()]) if index in added and index not in in_bare]
    new = [index for index in new if added[index].content.strip()]
    named = (getattr(processor, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))

    others = {name: value for name, value in outputs.items() if name not in _OF_THE_TEXT}
    by_token = tuple(name for name, value in others.items() if value.shape != longer[name].shape)
    token_types = {}
    for name in (name for name in by_token if others[name].shape == ids.shape):
        types = {index: kind for index in new if (kind := int(others[name][ids == index].max(initial=0)))}
        if np.array_equal(_looked_up(types, ids), others[name]):
            token_types[name] = types
    axes = {name: value.ndim for name, value in others.items() if name not in by_token}
    by_example: tuple[str, ...] = ()
    with contextlib.suppress(Exception):  # It takes no batch in which only some texts have images.
        mixed = process(processor, [prompt, bare], [[image], []])
        by_example = tuple(name for name in axes if (len(outputs[name]), len(mixed[name])) == (1, 2))
    return ProcessorFacts(
        markers=tuple(added[index].content for index in new if index in in_prompt),
        placeholders=tuple(index for index in new if (ids == index).sum() > in_prompt.count(index)),
        image_ids=tuple(dict.fromkeys([*new, *(index for index in named if isinstance(index, int))])),
        token_types=token_types,
        by_token=by_token,
        axes=axes,
        by_example=by_example,
    )

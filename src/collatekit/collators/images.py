"""What the steps of a collator do in addition when it has a processor in place of a tokenizer."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends import Array, Backend
from ..errors import TRAINER_DROPS_IT, bad_value
from ..layout.media import has_media
from ..layout.padded import Layout
from ..rows.conventions import IGNORED_LABEL
from ..rows.image_files import IMAGES, open_image
from ..rows.processors import process, processor_facts, prompt_for_images, tokenizer_of
from ..rows.values import is_sequence, to_numbers
from .batch import Batch
from .preparing import Steps, count_tokens
from .returned import Columns

if TYPE_CHECKING:
    from collatekit import Collator


class ImageSteps(Steps):
    """A row has `images`, which the processor gets here, or the outputs that the processor gave for that row."""

    def __init__(self, collator: "Collator", backend: Backend) -> None:
        super().__init__(collator, backend)
        self._processor: Any = collator.tokenizer
        self._facts, self.tokenizer = processor_facts(self._processor), tokenizer_of(collator.tokenizer)
        self.image_ids = self._facts.image_ids
        self.fillers = dict.fromkeys(self._facts.by_token, 0) | self.fillers
        self.pad_values = {**dict.fromkeys(self._facts.by_token, 0), **self.pad_values}
        self.concat_columns = list(dict.fromkeys([IMAGES, *self._facts.axes, *(self.concat_columns or ())]))

    def transform(self, batch: Batch) -> Columns:
        columns = super().transform(batch)
        if (labels := columns.aligned.get("labels")) is None or labels.values.shape != columns.ids.values.shape:
            return columns
        scored = np.where(np.isin(columns.ids.values, self.image_ids), IGNORED_LABEL, labels.values)
        return columns._replace(aligned=columns.aligned | {"labels": labels.like(scored)})

    def truncate(self, columns: Columns) -> Columns:
        """The pixels are made only now, once the tokens are known to be good."""
        cut, table = super().truncate(columns), self.batch.table
        table.media = self._with_outputs_joined(dict(table.media), count_tokens(cut.ids, self._facts.placeholders))
        return cut

    def _token_arrays(self, columns: Columns, layout: Layout) -> dict[str, Array]:
        arrays = super()._token_arrays(columns, layout)
        return arrays | self._facts.types_of(arrays["input_ids"]) | arrays

    def _with_outputs_joined(self, media: dict[str, list[object]], placeholders: Array) -> dict[str, list[object]]:
        images = media.pop(IMAGES, [])
        stored = {name: media[name] for name in self._facts.axes if any(map(has_media, media.get(name, ())))}
        if stored:
            has_outputs = np.array([any(map(has_media, entries)) for entries in zip(*stored.values(), strict=True)])
            self._refuse_missing_images(placeholders * ~np.resize(has_outputs, len(placeholders)))
            return media | {name: [self._joined(name, rows)] for name, rows in stored.items()}
        opened = [self._opened(index, entry) for index, entry in enumerate(images)]
        self._refuse_missing_images(placeholders * np.resize([not one for one in opened or [[]]], len(placeholders)))
        if not any(opened):
            return media
        outputs = process(self._processor, [prompt_for_images(self._processor, len(one)) for one in opened], opened)
        self._check_placeholders(outputs, placeholders)
        return media | {name: [outputs[name]] for name in self._facts.axes if name in outputs}

    def _opened(self, example: int, entry: Any) -> list[object]:
        is_list = is_sequence(entry) and not isinstance(entry, (Mapping, str, bytes))
        try:
            return [open_image(one) for one in (entry if is_list else [entry]) if one is not None]
        except ValueError as error:
            row = self.batch.row_of(np.arange(example + 1) == example)
            raise ValueError(f"Column {IMAGES!r}, row {row}: {error}. Mend that image, or remove the row.") from None

    def _refuse_missing_images(self, placeholders: Array) -> None:
        if placeholders.any():
            raise ValueError(
                f"Row {self.batch.row_of(placeholders > 0)} has the placeholders of an image, but no image. Give all "
                f"such rows {IMAGES!r}, or give them all the processor's {list(self._facts.axes)}. {TRAINER_DROPS_IT}"
            )

    def _check_placeholders(self, outputs: Mapping[str, Array], found: Array) -> None:
        """Most models count only those of the whole batch, so one row could get a part of another row's image."""
        self._facts.check_follows_ids(outputs)
        expected = np.resize(np.isin(outputs["input_ids"], self._facts.placeholders).sum(1), len(found))
        if (differs := found != expected).any():
            raise ValueError(
                f"Row {self.batch.row_of(differs)} has {found[differs][0]} placeholders, but the processor makes "
                f"{expected[differs][0]} for its images. Tokenize with the same processor and settings, and do not cut "
                "or split such rows. With PackedDataset, pass overflow='drop' or a larger max_length."
            )

    def _joined(self, name: str, rows: list[object]) -> Array:
        """Processors pad the other axes with zeros, such as the one that counts the tiles of an image."""
        axes, arrays = self._facts.axes[name], {}
        for index, row in enumerate(rows):
            if has_media(row):
                array = to_numbers(name, index, row)
                if array.ndim not in (axes - 1, axes):
                    fix = f"Store what the processor gives for that row, which has {axes} axes."
                    raise bad_value(name, index, array.shape, "is its shape", fix)
                arrays[index] = array if array.ndim == axes else array[None]
        if name in self._facts.by_example:
            first = next(iter(arrays.values()))
            arrays = {index: arrays.get(index, first[:1] * 0) for index in range(len(rows))}
        parts = list(arrays.values())
        shape = sum(map(len, parts)), *np.max([part.shape for part in parts], 0)[1:]
        dtype = np.result_type(*parts)
        joined, start = np.zeros(shape, np.float32 if dtype == np.float64 else dtype), 0  # Lists lose their dtype.
        for part in parts:
            joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
            start += len(part)
        return joined


@functools.cache
def with_images(steps: type) -> type[Steps]:
    return type(steps.__name__, (ImageSteps, steps), {})

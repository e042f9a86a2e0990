"""T5's objective."""

import bisect
import contextlib
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends import Array, Backend, collator_framework, get_backend
from ..errors import bad_length, check_count, check_probability, plain_number
from ..objectives.spans import corrupt_spans, noise_counts
from ..randomness.named import Random
from ..randomness.source import Source
from ..rehearsal import is_rehearsal
from ..rows.ragged import Ragged
from .base import Collator
from .batch import Batch, Value
from .preparing import truncates_left


@dataclass
class DataCollatorForSpanCorruption(Collator):
    """T5's objective. Sentinels replace random spans of each row, and the labels spell those spans out.

    Of a row's L tokens, without a final EOS, n = round(L * noise_density) are noise, held between 1 and L - 1. They
    form s = round(n / mean_span_length) spans, held between 1 and min(n, L - n). Ties round to even. Clean and noisy
    runs alternate, so a row always ends in noise. The inputs have L - n + s + 1 tokens, and the labels n + s + 1.

    Args:
        tokenizer: It needs an EOS token, and the sentinels `<extra_id_0>`, `<extra_id_1>` and so on.
        noise_density: The share of the tokens that goes into spans.
        mean_span_length: The mean number of tokens in a span.

    The other arguments are those of `Collator`.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> batch = collatekit.DataCollatorForSpanCorruption(tokenizer, seed=0)([tokenizer("The cat is on the mat")])
        >>> tokenizer.decode(batch["input_ids"][0]), tokenizer.decode(batch["labels"][0])
        ('The cat is on the<extra_id_0></s>', '<extra_id_0> mat</s>')
    """

    noise_density: float = 0.15
    mean_span_length: float = 3.0

    own_width = ("labels",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._counts(np.zeros(0, np.int64))
        if self.tokenizer.eos_token_id is None or not len(self._sentinels(1)):
            raise ValueError(
                "Span corruption needs an eos_token and the sentinels <extra_id_0>, <extra_id_1> and so on. "
                "Use T5's tokenizer, or add them with tokenizer.add_special_tokens and resize the model's embeddings."
            )

    def transform(self, batch: Batch, random: Random) -> dict[str, Value]:
        ids = self._texts(batch["input_ids"])
        noise, spans = self._counts(ids.lengths)
        sentinels = self._sentinels(int(spans.max()))
        if len(sentinels) < spans.max():
            row = int(spans.argmax())
            problem = f"which makes {spans[row]} spans, but the tokenizer has {len(sentinels)} sentinels"
            fix = "Shorten the rows, raise mean_span_length, lower noise_density, or add <extra_id_N> tokens."
            raise bad_length("input_ids", row, ids.lengths[row], problem, fix)
        # These draws have no name, since the masks are stored data that is older than names.
        priorities, eos_id = random._draw(ids, for_each_token=True), self.tokenizer.eos_token_id or 0
        inputs, labels = corrupt_spans(priorities, ids, noise, spans, sentinels, eos_id)
        return {
            "input_ids": Ragged(inputs, ids.lengths - noise + spans + 1),
            "labels": Ragged(labels, noise + spans + 1),
        }

    def _texts(self, ids: Ragged) -> Ragged:
        """Without padding and their final EOS, and cut beforehand so that inputs and labels agree."""
        pad_id, eos_id = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        if pad_id not in (None, eos_id) and (pads := ids.values == pad_id).any():
            ids = ids.keep(~pads)
        lasts = ids.rows.ends[ids.lengths > 0] - 1
        kept = np.ones(len(ids.values), bool)
        kept[lasts] = ids.values[lasts] != eos_id
        ids = ids.keep(kept)
        if (limit := self.max_length) is None:
            return ids
        most = self.raw_length(limit)
        return ids.slice(np.maximum(ids.lengths - most, 0)) if truncates_left(self.tokenizer) else ids.slice(0, most)

    def raw_length(self, input_length: int) -> int:
        """The most tokens that a row can have, without its EOS, so that its inputs fit in `input_length` tokens."""
        limit = check_count("input_length", input_length)

        def corrupted_length(length: int) -> int:
            noise, spans = self._counts(np.array([length]))
            return int(length - noise[0] + spans[0] + 1)

        return bisect.bisect_right(range(2**40), limit, key=corrupted_length) - 1

    def _counts(self, lengths: Array) -> tuple[Array, Array]:
        mean: object = self.mean_span_length
        if not isinstance(mean, numbers.Real) or not float(mean) > 0:
            raise ValueError(f"mean_span_length={mean!r} is not valid. Pass a number above 0.")
        density = check_probability("noise_density", self.noise_density)
        if density in (0, 1):
            raise ValueError(
                f"noise_density={self.noise_density} would hide no token or all tokens. Pass a number in between."
            )
        return noise_counts(lengths, density, float(mean))

    def _sentinels(self, count: int) -> Array:
        """The first `count` sentinels, or as many as there are."""
        ids = self.tokenizer.convert_tokens_to_ids([f"<extra_id_{number}>" for number in range(count)])
        unknown = (None, self.tokenizer.unk_token_id)
        return np.array(ids[: next((place for place, index in enumerate(ids) if index in unknown), count)], np.int64)

    # As in the masking collators of transformers, a program may read, replace and restart the generator.

    @property
    def generator(self) -> Any:
        """The generator of the random stream. With a seed, it is made on first use."""
        return self._collatekit_source.generator

    @generator.setter
    def generator(self, generator: object) -> None:
        self._collatekit_source.generator = generator

    def get_generator(self, seed: int, return_tensors: str | None = None) -> Any:
        """Return a new generator with this `seed`, for the framework `return_tensors`. JAX uses NumPy's generator."""
        return self._backend(return_tensors).stream.new_generator(plain_number(seed))

    def create_rng(self, return_tensors: str | None = None) -> None:
        """Start the random stream of this epoch, worker and rank in `generator`, for the framework `return_tensors`."""
        if self.seed is not None:
            backend, source = self._backend(return_tensors), self._collatekit_source
            source.start(backend, self.get_generator(source.stream_seed(plain_number(self.seed)), backend.name))

    def _backend(self, return_tensors: str | None) -> Backend:
        return get_backend(collator_framework(return_tensors or self.return_tensors))

    def _generator(self, backend: Backend, seed: int | None) -> contextlib.AbstractContextManager[object]:
        if not is_rehearsal():
            if seed is None:
                return contextlib.nullcontext(self.generator)
            with Source.lock:
                if self._collatekit_source.needs_start(backend):
                    self.create_rng(backend.name)
        return super()._generator(backend, seed)

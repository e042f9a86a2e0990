import random
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._mirror.calls import Batched, on_device_of_rows
from ..._mirror.masking.grid import Grid, write_back
from ..._mirror.masking.reading import ids_grid
from ..._mirror.masking.seeded import Drawing, SeededCollator, StreamDraws
from ..._mirror.subclassing.options import added, mirrored
from ...backends import NUMPY, Array, Backend, Native, get_backend
from ...errors import check_count, check_probability
from ...layout.padded import check_size
from ...objectives.permutation import UNORDERED, draw_ranks, draw_spans, identity_mapping, permutation_mask
from ...objectives.vocabulary import required_mask_id
from ...randomness.source import Rng
from ...rows.conventions import IGNORED_LABEL
from ...rows.table import Features, deliver, read_table
from ...tokenizer_protocol import Tokenizer

if TYPE_CHECKING:
    from ...backends.tensorflow import TfTensor
    from ...backends.torch import TorchTensor

_OUTPUTS = ("input_ids", "perm_mask", "target_mapping", "labels")


@mirrored
@dataclass
class DataCollatorForPermutationLanguageModeling(SeededCollator):
    """Masks spans and draws an order to predict them in, which is XLNet's objective.

    The rows are padded to an even width. The batch has `input_ids`, `perm_mask`, `target_mapping` and `labels`.

    Args:
        tokenizer: The tokenizer that made the rows. Masking needs it to have a mask token.
        plm_probability: About this share of each row is masked.
        max_span_length: The most tokens in one masked span.
        return_tensors: The framework of the batch: "pt", "tf", "np" or "jax".
        seed: The seed of the collator's own random generator. Without one, it uses the global generator.
        rng: With "stream", masks come from a generator, as in transformers. With "example", a mask depends only on the
            seed, the epoch (see `set_epoch`) and the example.
        id_column: With rng="example", the column that identifies an example. By default its tokens do.

    Example:
        >>> from collatekit import DataCollatorForPermutationLanguageModeling, PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> rows = [tokenizer("the cat sat on the mat")]
        >>> collator = DataCollatorForPermutationLanguageModeling(tokenizer, 0.5, 2, "np", seed=0, rng="example")
        >>> batch = collator(rows)
        >>> tokenizer.decode(batch["input_ids"][0]), batch["perm_mask"].shape
        ('[CLS] the [MASK] [MASK] on the [MASK] [SEP]', (1, 8, 8))
    """

    tokenizer: Tokenizer
    plm_probability: float = 1 / 6
    max_span_length: int = 5
    return_tensors: str = "pt"
    _: KW_ONLY
    seed: int | None = added(None)
    rng: Rng = added("stream")
    id_column: str | None = added(None)

    def __post_init__(self) -> None:
        _Permuting(self)

    if TYPE_CHECKING:

        def __call__(self, features: Features, return_tensors: str | None = None) -> dict[str, Any]: ...

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        permuting, table = _Permuting(self, backend), read_table(features)
        grid, _ = ids_grid(permuting, table, multiple=2)
        outputs = permuting.call_own(own, grid) if (own := permuting.own_mask_tokens()) else permuting.permute(grid)
        return deliver(on_device_of_rows(dict(zip(_OUTPUTS, outputs, strict=True)), table, backend), backend, table)

    def torch_mask_tokens(self, inputs: "TorchTensor") -> "tuple[TorchTensor, TorchTensor, TorchTensor, TorchTensor]":
        """Mask `inputs`, of even width, in place. Return them with `perm_mask`, `target_mapping` and the labels."""
        return _Permuting(self, get_backend("pt")).permute_tensor(inputs)

    def tf_mask_tokens(self, inputs: "TfTensor") -> "tuple[TfTensor, TfTensor, TfTensor, TfTensor]":
        """Mask `inputs`, of even width. Return the new ids with `perm_mask`, `target_mapping` and the labels."""
        return _Permuting(self, get_backend("tf")).permute_tensor(inputs)

    def numpy_mask_tokens(self, inputs: Array) -> tuple[Array, Array, Array, Array]:
        """Mask `inputs`, of even width, in place. Return them with `perm_mask`, `target_mapping` and the labels."""
        return _Permuting(self).permute_tensor(inputs)


class _SpanDraws(StreamDraws):
    def row_integers(self, row: int) -> Callable[[int], int]:
        """Upstream's unseeded NumPy and TensorFlow spans come from Python's `randint`, which includes its bound."""
        return super().row_integers(row) if self.stream.generator is not None else lambda high: random.randint(0, high)


class _Permuting(Drawing[DataCollatorForPermutationLanguageModeling]):
    def __init__(self, collator: DataCollatorForPermutationLanguageModeling, backend: Backend = NUMPY) -> None:
        super().__init__(collator, backend)
        self.stream_draws = StreamDraws if backend.name == "pt" else _SpanDraws
        self.probability = check_probability("plm_probability", collator.plm_probability)
        if self.probability == 0:
            raise ValueError("plm_probability=0 leaves nothing to predict. Pass a number above 0.")
        self.longest_span = check_count("max_span_length", collator.max_span_length)

    def permute(self, grid: Grid) -> tuple[Array, Array, Array, Array]:
        mask_id = required_mask_id(self.tokenizer)
        count, width = grid.ids.shape
        if width % 2:
            raise ValueError(
                f"Column 'input_ids' has the odd width {width}, but XLNet needs an even width. Pad the ids."
            )
        check_size("perm_mask", (count, width, width), count * width * (2 * 4 * width + 2 * 8))
        examples = self.examples(grid)
        special = examples.special_or_padding()
        with self.draws(examples) as draws:
            targets = draw_spans(draws, examples.rows, self.probability, self.longest_span) & ~special
            ranks = draw_ranks(draws, examples.rows)
        # Ordinary tokens that are no targets come before everything else.
        ranks = examples.scatter(np.where(targets | special, ranks, UNORDERED), UNORDERED)
        targets = examples.scatter(targets, False)
        ids = grid.ids.astype(np.int64, copy=False)
        inputs, labels = np.where(targets, mask_id, ids), np.where(targets, ids, IGNORED_LABEL)
        return inputs, permutation_mask(ranks, targets), identity_mapping(count, width), labels

    def permute_tensor(self, inputs: Native) -> tuple[Native, Native, Native, Native]:
        backend, arrays = self.backend_for(inputs), self.permute(Grid.of(inputs))
        written, _ = write_back(backend, inputs, arrays[0], arrays[-1])
        # The results are int64 whatever the input is.
        same = backend.to_numpy(written).dtype == np.int64
        ids, mask, mapping, labels = (backend.beside(array, written) for array in arrays)
        return written if same else ids, mask, mapping, labels

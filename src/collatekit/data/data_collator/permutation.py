from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._mirror.calls import Batched, beside_rows
from ..._mirror.grid import Grid, written_back
from ..._mirror.masked_batch import ids_grid
from ..._mirror.options import added, mirrored
from ..._mirror.seeded import Drawing, SeededCollator
from ..._mirror.stream_draws import InclusiveSpanDraws
from ...backends import NUMPY, Array, Backend, Tensor, get_backend
from ...columns.container import deliver
from ...columns.conventions import IGNORED_LABEL
from ...columns.errors import check_count, check_probability, check_size
from ...columns.layout import round_up
from ...columns.ragged import Ragged
from ...columns.stacking import row_lengths
from ...columns.table import Features, read_table
from ...objectives.permutation import UNORDERED, draw_ranks, draw_spans, identity_mapping, permutation_mask
from ...objectives.vocabulary import required_mask_id
from ...randomness.draws import Draws
from ...randomness.source import Rng
from ...tokenizer_protocol import Tokenizer

_OUTPUTS = ("input_ids", "perm_mask", "target_mapping", "labels")


@mirrored
@dataclass
class DataCollatorForPermutationLanguageModeling(SeededCollator):
    """XLNet's objective: spans of up to `max_span_length` cover about `plm_probability` of each row.

    Rows are padded to an even width. `seed`, `rng` and `id_column` are as for `DataCollatorForLanguageModeling`.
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
        permuting = _Permuting(self)
        table = read_table(features)
        id_rows = table.require("input_ids")
        _check_size(len(id_rows), round_up(max(row_lengths(id_rows) or [0]), 2))
        grid, _ = ids_grid(permuting, table, backend, multiple=2)
        override = permuting.override(backend)
        if override is None:
            outputs = permuting.permute(grid, backend)
        else:
            method, speaks = override
            with grid.in_progress(), permuting.generator(backend):
                outputs = method(speaks.from_numpy(grid.ids))
        return deliver(beside_rows(dict(zip(_OUTPUTS, outputs, strict=True)), id_rows, backend), backend, table)

    def torch_mask_tokens(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Mask padded ids of even width in place, and return them with `perm_mask`, `target_mapping` and labels."""
        return _Permuting(self).permute_tensor(get_backend("pt"), inputs)

    def tf_mask_tokens(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return _Permuting(self).permute_tensor(get_backend("tf"), inputs)

    def numpy_mask_tokens(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return _Permuting(self).permute_tensor(NUMPY, inputs)


def _check_size(count: int, width: int) -> None:
    check_size("perm_mask", (count, width, width), count * width * (2 * 4 * width + 2 * 8))


class _Permuting(Drawing[DataCollatorForPermutationLanguageModeling]):
    def __init__(self, collator: DataCollatorForPermutationLanguageModeling) -> None:
        super().__init__(collator)
        self.probability = check_probability("plm_probability", collator.plm_probability)
        if self.probability == 0:
            raise ValueError("plm_probability=0 leaves nothing to predict. Pass a number above 0.")
        self.longest_span = check_count("max_span_length", collator.max_span_length)

    def stream_draws(self, backend: Backend, generator: object) -> Draws:
        if generator is None and backend.name != "pt":
            return InclusiveSpanDraws(backend.stream(None))
        return super().stream_draws(backend, generator)

    def permute(self, grid: Grid, backend: Backend) -> tuple[Array, Array, Array, Array]:
        mask_id = required_mask_id(self.tokenizer)
        count, width = grid.ids.shape
        if width % 2:
            raise ValueError(f"Column 'input_ids' has the odd width {width}, but XLNet needs two equal halves. Pad it.")
        _check_size(count, width)
        examples = self.examples(grid)
        special = examples.special_or_padding()
        with self.draws(backend, Ragged(examples.ids, examples.rows), grid.names) as draws:
            targets = draw_spans(draws, examples.rows, self.probability, self.longest_span) & ~special
            ranks = draw_ranks(draws, examples.rows)
        # Ordinary tokens that are no targets come before everything else.
        ranks = examples.scatter(np.where(targets | special, ranks, UNORDERED), UNORDERED)
        targets = examples.scatter(targets, False)
        ids = grid.ids.astype(np.int64, copy=False)
        inputs, labels = np.where(targets, mask_id, ids), np.where(targets, ids, IGNORED_LABEL)
        return inputs, permutation_mask(ranks, targets), identity_mapping(count, width), labels

    def permute_tensor(self, backend: Backend, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        masked, mask, mapping, labels = self.permute(Grid.of(inputs), backend)
        written, _ = written_back(backend, inputs, masked, labels)
        # The results are int64 whatever the input is.
        same = backend.to_numpy(written).dtype == np.int64
        ids, mask, mapping, labels = (backend.beside(array, written) for array in (masked, mask, mapping, labels))
        return written if same else ids, mask, mapping, labels

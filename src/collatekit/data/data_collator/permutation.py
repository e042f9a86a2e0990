from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..._mirror.calls import deliver, read_batch
from ..._mirror.grid import Grid, written_back
from ..._mirror.masked_batch import ids_grid
from ..._mirror.overrides import stock
from ..._mirror.seeded import SeededCollator
from ..._mirror.stream_draws import InclusiveSpanDraws
from ...backends import NUMPY, Array, Backend, get_backend
from ...columns.conventions import IGNORED_LABEL
from ...columns.errors import check_count, check_probability, check_size
from ...objectives.permutation import UNORDERED, draw_ranks, draw_spans, identity_mapping, permutation_mask
from ...objectives.vocabulary import required_mask_id
from ...randomness.draws import Draws

_OUTPUTS = ("input_ids", "perm_mask", "target_mapping", "labels")


@stock
@dataclass
class DataCollatorForPermutationLanguageModeling(SeededCollator):
    """XLNet's objective: spans of up to `max_span_length` cover about `plm_probability` of each row.

    Rows are padded to an even width. `seed`, `rng` and `id_column` are as for `DataCollatorForLanguageModeling`.
    """

    tokenizer: Any
    plm_probability: float = 1 / 6
    max_span_length: int = 5
    return_tensors: str = "pt"
    _: KW_ONLY
    seed: int | None = None
    rng: str = "stream"
    id_column: str | None = None

    def __post_init__(self) -> None:
        self._by_example()
        self._span_settings()

    def _span_settings(self) -> tuple[float, int]:
        if check_probability("plm_probability", self.plm_probability) == 0:
            raise ValueError("plm_probability=0 leaves nothing to predict. Pass a number above 0.")
        return float(self.plm_probability), check_count("max_span_length", self.max_span_length)

    def _stream_draws_for(self, backend: Backend, generator: Any) -> Draws:
        if generator is None and backend.name != "pt":
            return InclusiveSpanDraws(backend.stream(None))
        return super()._stream_draws_for(backend, generator)

    def _collate(self, features: Any, backend: Backend) -> Any:
        table = read_batch(features, self)
        grid, _ = ids_grid(self, table, backend, multiple=2)
        override = self._override(backend)
        if override is None:
            outputs = self._permute(grid, backend)
        else:
            method, speaks = override
            with grid.in_progress(), self._generator_for(backend):
                outputs = method(speaks.from_numpy(grid.ids))
        return deliver(dict(zip(_OUTPUTS, outputs, strict=True)), backend, table)

    def _permute(self, grid: Grid, backend: Backend) -> tuple[Array, Array, Array, Array]:
        settings, mask_id = self._span_settings(), required_mask_id(self.tokenizer)
        count, width = grid.ids.shape
        if width % 2:
            raise ValueError(f"Column 'input_ids' has the odd width {width}, but XLNet needs two equal halves. Pad it.")
        check_size("perm_mask", (count, width, width), 2 * 4 * count * width * width)
        examples = self._examples(grid)
        special = examples.special_or_padding()
        with self._draws(backend, examples.ids, examples.rows, grid.names) as draws:
            targets = draw_spans(draws, examples.rows, *settings) & ~special
            ranks = draw_ranks(draws, examples.rows)
        # Ordinary tokens that are no targets come before everything else.
        ranks = examples.scatter(np.where(targets | special, ranks, UNORDERED), UNORDERED)
        targets = examples.scatter(targets, False)
        ids = grid.ids.astype(np.int64, copy=False)
        inputs, labels = np.where(targets, mask_id, ids), np.where(targets, ids, IGNORED_LABEL)
        return inputs, permutation_mask(ranks, targets), identity_mapping(count, width), labels

    def _permute_tensor(self, backend: Backend, inputs: Any) -> tuple[Any, Any, Any, Any]:
        masked, mask, mapping, labels = self._permute(Grid.of(inputs), backend)
        written, _ = written_back(backend, inputs, masked, labels)
        # The results are int64 whatever the input is.
        same = backend.to_numpy(written).dtype == np.int64
        ids, mask, mapping, labels = (backend.beside(array, written) for array in (masked, mask, mapping, labels))
        return written if same else ids, mask, mapping, labels

    def torch_mask_tokens(self, inputs: Any) -> tuple[Any, Any, Any, Any]:
        """Mask padded ids of even width in place, and return them with `perm_mask`, `target_mapping` and labels."""
        return self._permute_tensor(get_backend("pt"), inputs)

    def tf_mask_tokens(self, inputs: Any) -> tuple[Any, Any, Any, Any]:
        return self._permute_tensor(get_backend("tf"), inputs)

    def numpy_mask_tokens(self, inputs: Any) -> tuple[Any, Any, Any, Any]:
        return self._permute_tensor(NUMPY, inputs)

"""Keeping NEFTune's noise as it is. NEFTune is a hook on the embeddings that scales its noise by the row's width."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from .model_call import ModelCall


class NoiseOfBatch:
    """The embeddings run on the batch as it was given, and each call of the body picks its cells from the result."""

    def __init__(self, embeddings: nn.Module, call: ModelCall) -> None:
        self._embeddings, self._call, self._thread = embeddings, call, threading.get_ident()
        self._clean: Tensor
        self._noisy: Tensor | None = None
        # A packed example gets the noise for its own length.
        cells, lengths = call.cells, np.full(call.size, call.shape[1])
        lengths[cells.values] = cells.spread(cells.lengths)
        self._lengths = call.upload.add(lengths) if call.is_packed else None

    @contextlib.contextmanager
    def picking(self, cells: Tensor) -> Iterator[None]:
        """The hooks leave the calls of other threads alone."""

        def embed_the_batch(module: nn.Module, inputs: object) -> tuple[Tensor] | None:
            is_first = threading.get_ident() == self._thread and self._noisy is None
            return (self._call.arguments["input_ids"].as_subclass(Tensor),) if is_first else None

        def keep_clean(module: nn.Module, inputs: object, output: Tensor) -> None:
            if threading.get_ident() == self._thread and self._noisy is None:
                self._clean = output.flatten(0, 1)

        def pick(module: nn.Module, inputs: object, output: Tensor) -> Tensor | None:
            if threading.get_ident() != self._thread:
                return None
            if self._noisy is None:
                self._noisy = self._as_if_alone(output.flatten(0, 1))
            return self._noisy[cells.to(self._noisy.device)]

        with (
            self._embeddings.register_forward_pre_hook(embed_the_batch),
            self._embeddings.register_forward_hook(keep_clean, prepend=True),
            self._embeddings.register_forward_hook(pick),
        ):
            yield

    def _as_if_alone(self, noisy: Tensor) -> Tensor:
        if self._lengths is None:
            return noisy
        scales = (self._call.shape[1] / self._lengths.on(noisy.device)).sqrt().to(noisy.dtype)
        return self._clean + (noisy - self._clean) * scales[:, None]

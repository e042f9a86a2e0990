"""Keeping NEFTune's noise as it is. NEFTune is a hook on the embeddings that scales its noise by the row's width."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from ..backends import Tensor
from .call import Call
from .patch import Module


def noisy_embeddings(modules: list[Module]) -> Module | None:
    """The embeddings, if NEFTune adds noise to them now."""
    return next((module for module in modules if "neftune_noise_alpha" in vars(module) and module.training), None)


class NoiseOfBatch:
    """The embeddings run on the batch as it was given, and each call of the body picks its cells from the result."""

    def __init__(self, embeddings: Module, call: Call) -> None:
        self._embeddings, self._call = embeddings, call
        self._clean: Tensor = None
        self._noisy: Tensor = None

    @contextlib.contextmanager
    def picking(self, cells: Tensor) -> Iterator[None]:
        def pick(module: Module, inputs: object, output: Tensor) -> Tensor:
            if self._noisy is None:
                self._noisy = self._as_if_alone(output.flatten(0, 1))
            return self._noisy[cells.to(self._noisy.device)]

        def keep_clean(module: Module, inputs: object, output: Tensor) -> None:
            self._clean = output.flatten(0, 1)

        embeddings, ids = self._embeddings, self._call.arguments["input_ids"]
        with contextlib.ExitStack() as stack:
            if self._noisy is None:
                stack.enter_context(embeddings.register_forward_pre_hook(lambda module, inputs: (ids,)))
                stack.enter_context(embeddings.register_forward_hook(keep_clean, prepend=True))
            else:  # Later groups draw nothing, so the generator moves as in the plain call.
                embeddings.training = False
                stack.callback(setattr, embeddings, "training", True)
            stack.enter_context(embeddings.register_forward_hook(pick))
            yield

    def _as_if_alone(self, noisy: Tensor) -> Tensor:
        """A packed example gets the noise for its own length."""
        if not self._call.is_packed:
            return noisy
        cells, scales = self._call.cells, np.ones(self._call.size)
        scales[cells.values] = cells.spread(np.sqrt(self._call.shape[1] / cells.lengths))
        return self._clean + (noisy - self._clean) * torch.as_tensor(scales[:, None]).to(noisy)

"""The one probe of a model: a short example, whose outputs are watched while its input changes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..backends import Array
from ..objectives.vocabulary import vocabulary_size
from ..tokenizer_protocol import Tokenizer
from .facts import reserved_ids, text_config

if TYPE_CHECKING:
    from .runner import ModelRunner

PROBE = 7  # tokens


class ModelProbe:
    """Use it on a twin or a borrowed model. The constructor raises whatever a model raises that cannot run."""

    def __init__(self, runner: "ModelRunner", tokenizer: Tokenizer) -> None:
        self._runner, self._tokens = runner, ordinary_tokens(runner, tokenizer)
        self._probe = {"input_ids": self._tokens[None, :PROBE]}
        if getattr(runner.config, "is_encoder_decoder", False):
            self._probe["decoder_input_ids"] = self._tokens[None, :2]
        self.alone = runner.outputs(self._probe)
        self.has_token_outputs = self.alone.ndim >= 3 and self.alone.shape[1] == PROBE

    def looks_ahead(self) -> bool:
        return self._affects_the_rest(np.arange(PROBE)[None] >= PROBE // 2)

    def looks_back(self) -> bool:
        return self._affects_the_rest(np.arange(PROBE)[None] < PROBE // 2)

    def _affects_the_rest(self, changed: Array) -> bool:
        return reaches(self._runner, self._tokens, self._probe, self.alone, changed, ~changed)

    def start_matters(self, start: int) -> bool:
        """Whether positions that count from `start` give other outputs than the model's own positions."""
        return self._differs_with(np.ones(PROBE), position_ids=np.arange(start, start + PROBE)[None])

    def left_padding_matters(self, pad_id: int) -> bool:
        """Whether masked padding on the left changes the outputs, when there are no position ids."""
        ids = np.pad(self._probe["input_ids"], ((0, 0), (PROBE, 0)), constant_values=pad_id)
        return self._differs_with(np.arange(2 * PROBE) >= PROBE, input_ids=ids)

    def _differs_with(self, mask: Array, **inputs: Array) -> bool:
        found = self._runner.outputs(self._probe | inputs | {"attention_mask": mask[None].astype(np.int64)})
        is_by_token = self.alone.ndim == 3 or self.alone.shape != found.shape
        cells = np.s_[:, -PROBE:] if is_by_token else np.s_[:]
        # The mask and the shape change the kernel too, so this allows for the rounding of both calls.
        return distance(found[cells], self.alone[cells]) > 2 * self._runner.rounding


def distance(found: Array, expected: Array) -> float:
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))


def ordinary_tokens(runner: "ModelRunner", tokenizer: Tokenizer) -> Array:
    """64 ids that mean nothing special to the model."""
    size = runner.vocabulary_size or getattr(text_config(runner.config), "vocab_size", 0) or vocabulary_size(tokenizer)
    reserved = reserved_ids(runner.config) | set(getattr(tokenizer, "all_special_ids", ()))
    ordinary = np.setdiff1d(np.arange(min(size, 4000)), list(reserved))
    return ordinary[np.arange(1, 65) * 7919 % len(ordinary)]


def reaches(
    runner: "ModelRunner", tokens: Array, inputs: Mapping[str, Array], outputs: Array, changed: Array, watched: Array
) -> bool:
    """Whether other `tokens` in the `changed` cells move the outputs in the `watched` cells by even one bit."""
    others = np.where(changed, np.resize(tokens[::-1], changed.shape), inputs["input_ids"])
    error = distance(runner.outputs({**inputs, "input_ids": others})[watched], outputs[watched])
    if error == 0 or not error <= runner.rounding:
        return error != 0
    # Experts round by how many tokens they get. A gradient is exactly zero where nothing leaks.
    return runner.gradient_reaches(inputs, watched, changed)

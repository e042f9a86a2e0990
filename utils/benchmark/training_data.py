"""Batches of random tokens, with the lengths and the shared prefixes of real kinds of training."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, SupportsInt

import numpy as np
import torch


class Example(NamedTuple):
    prompt: list[int]  # It is not scored.
    answer: list[int]

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.answer


class Draw:
    """Each public method draws one batch. All lengths are divided by `shrink`."""

    def __init__(self, shrink: int = 1) -> None:
        self._random, self._shrink = np.random.default_rng(0), shrink

    def _tokens(self, count: SupportsInt) -> list[int]:
        tokens: list[int] = self._random.integers(2, 500, max(int(count) // self._shrink, 2)).tolist()
        return tokens

    def _length(self, median: int, longest: int) -> float:
        return min(self._random.lognormal(np.log(median), 0.9), longest)

    def _chats(self, count: int, median: int, longest: int) -> list[Example]:
        lengths = [self._length(median, longest) for _ in range(count)]
        return [Example(self._tokens(0.4 * length), self._tokens(0.6 * length)) for length in lengths]

    def chats(self, count: int = 8) -> list[Example]:
        return self._chats(count, 400, 2048)

    def short_rows(self) -> list[Example]:
        return self._chats(8, 100, 512)

    def sentences(self) -> list[Example]:
        return self._chats(32, 20, 128)

    def full_rows(self) -> list[Example]:
        return [Example(self._tokens(2), self._tokens(1022)) for _ in range(8)]

    def pairs(self) -> list[Example]:
        prompts = [self._tokens(self._length(150, 1024)) for _ in range(4)]
        return [Example(prompt, self._tokens(self._length(200, 1024))) for prompt in prompts for _ in range(2)]

    def completions(self) -> list[Example]:
        prompt = self._tokens(2000)
        return [Example(prompt, self._tokens(self._random.integers(100, 400))) for _ in range(8)]

    def agent_trace(self) -> list[Example]:
        """Each turn has a row of its own, since later turns do not see its reasoning."""
        history, turns = self._tokens(1500), []
        for _ in range(12):
            turns.append(Example(history, self._tokens(self._random.integers(100, 300))))
            history = history + self._tokens(self._random.integers(200, 700))
        return turns


Kind = Callable[[Draw], list[Example]]


def _labels(example: Example) -> list[int]:
    return [-100] * len(example.prompt) + example.answer


def padded(examples: list[Example]) -> dict[str, Any]:
    def pad(rows: Iterable[list[int]], value: int) -> Any:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)

    ids = pad((example.ids for example in examples), 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": pad(map(_labels, examples), -100)}


def padding_free(examples: list[Example]) -> dict[str, Any]:
    def row(parts: Iterable[Iterable[int]]) -> Any:
        return torch.tensor([[value for part in parts for value in part]])

    lengths = [len(example.ids) for example in examples]
    return {
        "input_ids": row(example.ids for example in examples),
        "labels": row(map(_labels, examples)),
        "position_ids": row(map(range, lengths)),
        "cu_seq_lens_q": torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32),
        "max_length_q": max(lengths),
    }

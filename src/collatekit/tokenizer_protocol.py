"""What collators need of a tokenizer. Those of transformers have it, and so does ours."""

from typing import Protocol


class Tokenizer(Protocol):
    @property
    def pad_token_id(self) -> int | None: ...

    @property
    def eos_token_id(self) -> int | None: ...

    @property
    def padding_side(self) -> str: ...

"""The public function."""

import datetime
from collections.abc import Iterable
from typing import Any, Literal

from ..errors import check_count
from .containers import is_dataset, tokenize_dataset, tokenize_in_memory
from .options import read_options
from .template import ChatTokenizer


def tokenize_chats(
    data: Any,
    tokenizer: ChatTokenizer,
    *,
    turns: Literal["all", "last"] = "all",
    stop_tokens: str | int | Iterable[str | int] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    keep_columns: str | Iterable[str] = (),
    record_column: str | None = None,
    date: datetime.date | str | None = None,
    num_proc: int | None = None,
    allow_control_tokens: bool = False,
    **template_kwargs: Any,
) -> Any:
    """Tokenizes conversations with the tokenizer's chat template, so that only the assistant's turns are scored.

    Each turn follows exactly the tokens that the model is given at inference, and is scored from its first token
    through its stop token. A conversation is one row, or several where the template rewrites earlier turns.

    Args:
        data: A list of records, a dict of columns, a data frame, an Arrow table or a `datasets.Dataset`. A record has
            `messages`, `conversations`, `prompt` and `completion`, `chosen` and `rejected`, or `instruction` and
            `output`. It may also have `system`, `tools` and `chat_template_kwargs`.
        tokenizer: A tokenizer of transformers.
        turns: `"all"` scores every answer, and `"last"` only the last. A message with `weight: 0` is never scored.
        stop_tokens: The tokens that end a turn, as text or ids. By default they are found from the template.
        on_error: `"raise"` stops at the first bad record. `"skip"` leaves bad records out, and warns once.
        keep_columns: Columns to copy from a record to each of its rows.
        record_column: The name of a new column that gets the record's number, from 0, in each of its rows.
        date: The date for templates that print one. The default is today.
        num_proc: The number of processes for a `datasets.Dataset`.
        allow_control_tokens: A message that spells a control token gets that token. By default its text stays text.
        **template_kwargs: `chat_template`, `tools`, and keywords that the template reads, such as `enable_thinking`.

    Returns:
        The same kind of container as `data`, with `input_ids` and `labels`. Pairs have `prompt_ids`, `chosen_ids` and
        `rejected_ids` instead.

    Example:
        >>> from transformers import AutoTokenizer
        >>> from collatekit import tokenize_chats
        >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> messages = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "It is 4."}]
        >>> (row,) = tokenize_chats([{"messages": messages}], tokenizer)
        >>> tokenizer.decode([label for label in row["labels"] if label != -100])
        'It is 4.<|im_end|>'
    """
    options = read_options(
        tokenizer,
        template_kwargs,
        turns,
        stop_tokens,
        on_error,
        keep_columns,
        date,
        allow_control_tokens,
        record_column,
    )
    num_proc = None if num_proc is None else check_count("num_proc", num_proc)
    if is_dataset(data):
        rows, notes, total = tokenize_dataset(data, options, num_proc)
    elif num_proc not in (None, 1):
        raise ValueError("num_proc works only for a datasets.Dataset. Convert the data to one, or remove num_proc.")
    else:
        rows, notes, total = tokenize_in_memory(data, options)
    notes.warn(total)
    return rows

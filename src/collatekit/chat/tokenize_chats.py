"""The public functions."""

import datetime
from collections.abc import Iterable
from typing import Any, Literal

from ..rows.processors import Processor, is_processor
from .containers import rows_of
from .options import Options, warn_of_another_template
from .template import ChatTokenizer
from .trl_pairs import as_trl_dataset


def tokenize_chats(
    data: object,
    tokenizer: ChatTokenizer | Processor,
    *,
    turns: Literal["all", "last"] = "all",
    stop_tokens: str | int | Iterable[str | int] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    keep_columns: str | Iterable[str] = (),
    record_column: str | None = None,
    ignore_keys: str | Iterable[str] = (),
    date: datetime.date | str | None = None,
    num_proc: int | None = None,
    allow_control_tokens: bool = False,
    **template_kwargs: object,
) -> Any:
    """Tokenizes conversations with the tokenizer's chat template, so that only the assistant's turns are scored.

    Each turn follows exactly the tokens that the model is given at inference, and is scored from its first token
    through its stop token. A conversation is one row, or several where the template rewrites earlier turns.

    Args:
        data: The path of a JSON Lines, JSON or CSV file, a list of records, a dict of columns, a data frame, an Arrow
            table or a `datasets.Dataset`. A record has `messages`, `conversations`, `prompt` and `completion`,
            `chosen` and `rejected`, or `instruction` and `output`. It may also have `system`, `tools` and
            `chat_template_kwargs`.
        tokenizer: A tokenizer of transformers, or the processor of a vision-language model. With a processor, messages
            may have images: as parts or in a column `images`, as PIL images or paths. No URL is fetched.
        turns: `"all"` scores every answer, and `"last"` only the last. A message with `weight: 0` or `loss: false`
            is never scored.
        stop_tokens: The tokens that end a turn, as text or ids. By default they are found from the template. If the
            template prints none of them, the first is appended.
        on_error: `"raise"` stops at the first bad record. `"skip"` leaves bad records out, and warns once.
        keep_columns: Columns to copy from a record to each of its rows.
        record_column: The name of a new column that gets the record's number, from 0, in each of its rows. A batched
            `map` would count from 0 in each batch, so keep a column of ids there instead.
        ignore_keys: Columns, and keys of messages, parts and calls, that are not to be read. Without this, a key that
            we do not know is an error.
        date: The date for templates that print one. The default is today, so set it to get the same rows on any day.
        num_proc: The number of processes for a file or a `datasets.Dataset`.
        allow_control_tokens: A message that spells a control token gets that token. By default its text stays text.
        **template_kwargs: `chat_template`, `tools`, and keywords that the template reads, such as `enable_thinking`.

    Returns:
        The same kind of container as `data`, with `input_ids` and `labels`. Pairs have `prompt_ids`, `chosen_ids` and
        `rejected_ids` instead. A file gives a `datasets.Dataset`, or a list if that library is not installed.
        With a processor, a row also has `images`. It holds files or their paths, and the collator makes the pixels.

    Example:
        >>> from transformers import AutoTokenizer
        >>> from collatekit import tokenize_chats
        >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> messages = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "It is 4."}]
        >>> (row,) = tokenize_chats([{"messages": messages}], tokenizer)
        >>> tokenizer.decode([label for label in row["labels"] if label != -100])
        'It is 4.<|im_end|>'
    """
    shared = on_error, keep_columns, ignore_keys, allow_control_tokens  # `pairs_for_trl` takes these too.
    options = Options(tokenizer, template_kwargs, *shared, turns, stop_tokens, record_column, date)
    warn_of_another_template(tokenizer, template_kwargs.get("chat_template"))
    return rows_of(data, options, num_proc)


def pairs_for_trl(
    data: object,
    tokenizer: ChatTokenizer,
    *,
    on_error: Literal["raise", "skip"] = "raise",
    keep_columns: str | Iterable[str] = (),
    ignore_keys: str | Iterable[str] = (),
    num_proc: int | None = None,
    allow_control_tokens: bool = False,
    **template_kwargs: object,
) -> Any:
    """Turns pairs in any format of `tokenize_chats` into a dataset for trl's `DPOTrainer` and `RewardTrainer`.

    Those trainers tokenize for themselves. The messages are written as the tokenizer's chat template reads them, and a
    pair of which it would drop a part is refused.

    Args:
        data: A file, or any container that `tokenize_chats` takes.
        tokenizer: The tokenizer that the trainer gets.
        on_error: `"raise"` stops at the first bad record. `"skip"` leaves bad records out, and warns once.
        keep_columns: Columns to copy, such as `margin`.
        ignore_keys: Columns, and keys of messages, parts and calls, that are not to be read.
        num_proc: The number of processes for a file or a `datasets.Dataset`.
        allow_control_tokens: trl turns text that spells a control token into that token, so such a pair needs this.
        **template_kwargs: `tools`, and keywords that the template reads, such as `enable_thinking`.

    Returns:
        A `datasets.Dataset` with `prompt`, `chosen` and `rejected`. Messages also get `tools` and
        `chat_template_kwargs`.

    Example:
        >>> from transformers import AutoTokenizer
        >>> from collatekit import pairs_for_trl
        >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> pairs = pairs_for_trl([{"instruction": "Add 2 and 2.", "chosen": "4", "rejected": "5"}], tokenizer)
        >>> pairs[0]["chosen"]
        [{'role': 'assistant', 'content': '4'}]
    """
    if is_processor(tokenizer):
        raise ValueError(
            "pairs_for_trl takes only text. For pairs with images, use tokenize_chats and DataCollatorForPreference, "
            "or give trl your dataset as it is. For text, pass processor.tokenizer with the processor's chat template."
        )
    if "chat_template" in template_kwargs:
        raise ValueError("trl uses the tokenizer's template. Set tokenizer.chat_template, and remove chat_template=.")
    options = Options(tokenizer, template_kwargs, on_error, keep_columns, ignore_keys, allow_control_tokens)
    options.is_for_trl = True
    return as_trl_dataset(rows_of(data, options, num_proc))

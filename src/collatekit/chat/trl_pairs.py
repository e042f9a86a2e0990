"""Writes a pair as the trainers of trl take it. They apply the chat template themselves."""

import importlib
import json
from dataclasses import replace

from .dropped import check_answer
from .options import TRL_COLUMNS
from .records import Chat
from .refusal import Cause, Refusal
from .template_probe import Probe


def written_for_trl(chat: Chat, probe: Probe) -> dict[str, object]:
    """Each column as JSON text. Arrow would fill in `None` for the keys that only some messages have."""
    decode = importlib.import_module("datasets").Json().decode_example
    conversations = [[*chat.messages, side] for side in chat.sides]
    texts = [probe.text_of(one, chat.tools) for one in conversations]
    for side, text in zip(chat.sides, texts, strict=True):
        check_answer(side, text)
    # datasets reads 0.3 as 0.30000000000000004, but leaves it alone in arguments that are text.
    for forms in (probe.forms, replace(probe.forms, arguments_as_text=True)):
        chosen, rejected = (list(map(forms.write, one)) for one in conversations)
        stored = [json.dumps(part) for part in (chosen[:-1], chosen[-1:], rejected[-1:])]
        prompt, *sides = map(decode, stored)
        if probe.template.render([prompt + side for side in sides], chat.tools, False) == texts:
            schema = importlib.import_module("transformers.utils").get_json_schema
            tools = [schema(tool) if callable(tool) else tool for tool in chat.tools]
            return dict(zip(TRL_COLUMNS, [*stored, json.dumps(tools), json.dumps(probe.template.kwargs)], strict=True))
    reason = (
        "A datasets.Dataset would change a number in this pair's calls or results. Write that number as text, or "
        "train on the rows of tokenize_chats with DataCollatorForPreference."
    )
    raise Refusal(Cause.BAD_VALUE, reason)


def as_trl_dataset(rows: object) -> object:
    """Messages are read back from their JSON text. A pair of plain texts has no `tools`, and stays as it is."""
    datasets = importlib.import_module("datasets")
    dataset = rows if isinstance(rows, datasets.Dataset) else datasets.Dataset.from_list(rows)
    if not len(dataset):
        raise ValueError("The data holds no pair that can be used.")
    plain = dataset.with_format("arrow")["tools"].null_count
    if plain == len(dataset):
        return dataset.remove_columns(["tools", "chat_template_kwargs"])
    if plain:
        raise ValueError(
            f"{plain} of the {len(dataset)} pairs are plain text, and the others are messages, but trl takes only one "
            "kind. Give each prompt as a list of messages."
        )
    as_json = {name: datasets.Json() for name in TRL_COLUMNS if name != "tools"}
    return dataset.cast(datasets.Features({**dataset.features, **as_json}))

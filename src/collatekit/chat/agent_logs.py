"""Respells the items of agents' logs as chat messages. Other keys are passed on, and checked later."""

from typing import Any, TypeAlias

from .stored import is_blank

Item: TypeAlias = dict[str, Any]

# These two roles are pieces of one turn of the assistant. ms-swift writes the first of them itself.
CALL_PIECE, REASONING_PIECE = "tool_call", "reasoning"
_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool"}


def as_chat_messages(item: Item) -> list[Item]:
    if "role" not in item and "from" not in item:
        return _from_responses(item) or _from_langchain(item)
    return _from_anthropic(_without(item, "type") if item.get("type") == "message" else item)


def _without(item: Item, *keys: str) -> Item:
    return {key: value for key, value in item.items() if key not in keys and value is not None}


def _from_anthropic(item: Item) -> list[Item]:
    """The results of tools are blocks of a user's message. Each becomes a message of its own."""
    blocks = item.get("content")
    if not isinstance(blocks, list) or not any(map(_is_result, blocks)):
        return [item]
    results = []
    for block in filter(_is_result, blocks):
        content = block.get("content") or ""
        says_it_all = not block.get("is_error") or not is_blank(content)  # Other formats have only the error's text.
        own = _without(block, "type", "tool_use_id", *["is_error"] * says_it_all)
        results.append(item | own | {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})
    rest = [block for block in blocks if not _is_result(block)]
    return [*results, item | {"content": rest}] if rest else results


def _is_result(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_result"


def _from_responses(item: Item) -> list[Item]:
    """In OpenAI's Responses API, each call, each result and the reasoning is an item beside the messages."""
    kind = item.get("type")
    if kind == "function_call":
        call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
        return [_without(item, "type", "call_id", *call) | {"role": CALL_PIECE, "content": call}]
    if kind == "function_call_output":
        result = {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        return [_without(item, "type", "call_id", "output") | result]
    if kind == "reasoning":  # The summary stands in for reasoning that the API has not shown.
        parts = item.get("content") or item.get("summary") or []
        return [_without(item, "type", "summary") | {"role": REASONING_PIECE, "content": parts}]
    return []


def _from_langchain(item: Item) -> list[Item]:
    """`model_dump` gives the fields themselves. `messages_to_dict` and `dumpd` wrap them."""
    wrapper = next((key for key in ("data", "kwargs") if isinstance(item.get(key), dict)), None)
    fields = _without(item, wrapper, "lc", "id") | _without(item[wrapper]) if wrapper else item
    role = _LANGCHAIN_ROLES.get(str(fields.get("type")))
    if role is None:
        return [item]
    extra = fields.get("additional_kwargs") or {}  # It repeats the calls, as the provider spelled them.
    message = _without(extra, "__openai_role__") | {"content": fields.get("content")}
    # The model is never shown an artifact.
    own = _without(fields, "type", "additional_kwargs", "example", "artifact")
    return _from_anthropic(message | {key: value for key, value in own.items() if value != []} | {"role": role})

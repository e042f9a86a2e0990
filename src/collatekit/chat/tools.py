"""Reads tool definitions and tool calls."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .keys import UnreadKeys
from .refusal import Cause, Refusal, quoted
from .stored import as_list, check_json, from_json, is_blank

SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, object]
    id: str | None = None


class ToolReader:
    """Reads the tools of one record, and then its calls."""

    takes_images = False  # Whether the record's messages may have any.

    def __init__(self, stored: object, column: str, ignored: Collection[str], nulls_are_real: bool) -> None:
        """`nulls_are_real` says that the record is as a file has it, and never went through Arrow."""
        self.ignored, self.nulls_are_real = ignored, nulls_are_real
        definitions = from_json(stored, column) if isinstance(stored, str) else _without_gaps(stored)
        self.tools = [self._definition(tool, column) for tool in as_list(definitions)]

    def calls(self, stored: object, place: str) -> list[ToolCall]:
        """ShareGPT writes calls as JSON text, where every null is real."""
        calls = [] if is_blank(stored) else as_list(from_json(stored, place))
        return [self._call(call, place, keep_nulls=isinstance(stored, str)) for call in calls]

    def _definition(self, stored: object, column: str) -> object:
        if callable(stored):  # apply_chat_template makes the schema of a Python function
            return stored
        tool = from_json(stored, column)
        function = _function_of(tool, column)
        check_json(tool, column)
        if "function" in tool:
            return {"type": "function", **tool}
        own = {"parameters" if key in SCHEMA_KEYS else key: value for key, value in function.items()}
        return {"type": "function", "function": dict(UnreadKeys(own, ("type", "cache_control"), column))}

    def _call(self, stored: object, place: str, keep_nulls: bool) -> ToolCall:
        call, keep_nulls = from_json(stored, place), keep_nulls or isinstance(stored, str)
        function = _function_of(call, place)
        outer = UnreadKeys(call, self.ignored, place)
        keys = outer if function is call else UnreadKeys(outer.take("function"), self.ignored, place)
        arguments = keys.take("arguments", "parameters", "args", "input")
        call_id = outer.get("call_id") or outer.get("id") or outer.get("tool_call_id")
        for rest in (keys, outer):
            rest.take("type")
            rest.refuse_the_rest("call")
        if is_blank(arguments):
            arguments = {}
        is_text = keep_nulls or isinstance(arguments, str)  # Arrow cannot have added a null to JSON text.
        arguments = self._as_written(from_json(arguments, place), self._schema(function["name"]), place, is_text)
        if not isinstance(arguments, dict):
            reason = f"The arguments of the call are {quoted(arguments)}. They must be a dict or a JSON object."
            raise Refusal(Cause.BAD_VALUE, reason, place)
        check_json(arguments, place)
        return ToolCall(function["name"], arguments, call_id)

    def _schema(self, name: str) -> object:
        functions = (tool["function"] for tool in self.tools if isinstance(tool, dict))
        return next((one.get("parameters") or {"type": "object"} for one in functions if one["name"] == name), None)

    def _as_written(self, value: object, schema: object, place: str, keep_nulls: bool) -> object:
        """Arrow fills in `None` for the keys of other calls, and pandas turns 3 into 3.0. The schema undoes both."""
        schema = schema if isinstance(schema, dict) else {}
        if isinstance(value, list):
            return [self._as_written(item, schema.get("items"), place, keep_nulls) for item in value]
        if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
            return int(value)
        if not isinstance(value, dict):
            return value
        properties, kept = schema.get("properties", {} if schema.get("type") == "object" else None), {}
        for key, item in value.items():
            own = properties.get(key) if isinstance(properties, dict) else None
            may_be_null = properties is None or _allows_null(own)
            is_real = keep_nulls or key in as_list(schema.get("required")) or (self.nulls_are_real and may_be_null)
            if item is not None or is_real:
                kept[key] = self._as_written(item, own, place, keep_nulls)
            elif may_be_null:
                reason = (
                    f"The argument {key!r} is None. That may be a real null, or a missing key that Arrow has filled "
                    "in, and no schema in 'tools' rules out either. Store the arguments as JSON text, or remove it."
                )
                raise Refusal(Cause.BAD_VALUE, reason, place)
        return kept


def _function_of(item: object, place: str) -> dict[str, Any]:
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        reason = f"A tool or a tool call must be a dict with the function's 'name', but this one is {quoted(item)}."
        raise Refusal(Cause.BAD_VALUE, reason, place)
    return function


def _allows_null(schema: object) -> bool:
    if not isinstance(schema, dict):
        return False
    if schema.get("nullable") or "null" in as_list(schema.get("type")) or None in as_list(schema.get("enum")):
        return True
    return any(map(_allows_null, as_list(schema.get("anyOf") or schema.get("oneOf"))))


def _without_gaps(tools: object) -> object:
    """Arrow fills missing keys with `None`. In a schema, only the default of a value that may be null is a real one."""
    if not isinstance(tools, dict):
        return [_without_gaps(item) for item in tools] if isinstance(tools, list) else tools
    real = ("default",) if _allows_null(tools) else ()
    return {key: _without_gaps(item) for key, item in tools.items() if item is not None or key in real}

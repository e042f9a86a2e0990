"""Reads tool definitions and tool calls."""

from dataclasses import dataclass
from typing import Any

from .refusal import Cause, Refusal, quoted
from .stored import check_json, from_json, is_blank, without_nulls


@dataclass
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


class ToolReader:
    """Reads the tools of one record, and then its calls. `dropped_nulls` says whether a `None` was left out."""

    def __init__(self, stored: Any) -> None:
        self.dropped_nulls = False
        self.tools: list[Any] = []
        if not is_blank(stored):
            definitions = self._read(stored, "tools") or []
            self.tools = [self._definition(tool) for tool in _as_list(definitions)]

    def calls(self, stored: Any, place: str) -> list[Call]:
        return [] if is_blank(stored) else [self._call(call, place) for call in _as_list(from_json(stored, place))]

    def calls_in_text(self, text: str, place: str) -> list[Call]:
        """ShareGPT writes calls as JSON text, where every null is real."""
        return [self._call(call, place, keep_nulls=True) for call in _as_list(from_json(text, place))]

    def _read(self, stored: Any, place: str) -> Any:
        """Arrow cannot have added a null to JSON text, so such text keeps its nulls."""
        if isinstance(stored, str):
            return from_json(stored, place)
        cleaned = without_nulls(stored)
        self.dropped_nulls |= cleaned != stored
        return cleaned

    def _definition(self, stored: Any) -> Any:
        if callable(stored):  # apply_chat_template makes the schema of a Python function
            return stored
        tool = from_json(stored, "tools")
        function = _function_of(tool, "tools")
        check_json(tool, "tools")
        if "function" in tool:
            return {"type": "function", **tool}
        return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}

    def _call(self, stored: Any, place: str, keep_nulls: bool = False) -> Call:
        call = from_json(stored, place)
        function = _function_of(call, place)
        arguments = function.get("arguments")
        if arguments is None:
            arguments = function.get("parameters")
        if is_blank(arguments):
            arguments = {}
        arguments = from_json(arguments, place) if keep_nulls else self._read(arguments, place)
        if not isinstance(arguments, dict):
            reason = f"The arguments of the call are {quoted(arguments)}. They must be a dict or a JSON object."
            raise Refusal(Cause.BAD_VALUE, reason, place)
        check_json(arguments, place)
        return Call(function["name"], _with_integers(arguments, self._schema(function["name"])), call.get("id"))

    def _schema(self, name: str) -> object:
        functions = (tool["function"] for tool in self.tools if isinstance(tool, dict))
        return next((function.get("parameters") for function in functions if function["name"] == name), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _function_of(item: Any, place: str) -> dict[str, Any]:
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        reason = f"A tool or a tool call must be a dict with the function's 'name', but this one is {quoted(item)}."
        raise Refusal(Cause.BAD_VALUE, reason, place)
    return function


def _with_integers(value: Any, schema: object) -> Any:
    """pandas turns 3 into 3.0 when other calls lack that argument. The tool's schema says which one is meant."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        return {key: _with_integers(item, properties.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item, schema.get("items")) for item in value]
    is_integer = isinstance(value, float) and value.is_integer() and schema.get("type") == "integer"
    return int(value) if is_integer else value

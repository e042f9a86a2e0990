"""The one place that knows Arrow's tables and the data frames of pandas and polars. It imports none of them."""

from collections.abc import Mapping
from typing import Any


def is_arrow_table(data: object) -> bool:
    return hasattr(data, "to_pydict")


def is_frame(data: object) -> bool:
    """An Arrow table or record batch, or a data frame."""
    return is_arrow_table(data) or (hasattr(data, "columns") and hasattr(data, "to_dict"))


def columns_of_frame(frame: Any, as_lists: bool = True) -> dict[str, object]:
    """The columns of a frame or of a mapping. Without `as_lists`, Arrow's columns stay in their buffers."""
    if isinstance(frame, Mapping):
        return dict(frame)
    if not is_arrow_table(frame):
        return {name: frame[name].to_list() for name in frame.columns}
    return dict(frame.to_pydict()) if as_lists else dict(zip(frame.column_names, frame.columns, strict=True))


def frame_like(frame: Any, columns: Mapping[str, object]) -> object:
    """These columns in the same kind of container as `frame`. Any mapping gives a dict."""
    if isinstance(frame, Mapping):
        return columns
    return type(frame).from_pydict(columns) if is_arrow_table(frame) else type(frame)(columns)

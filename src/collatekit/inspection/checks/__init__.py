"""The checks of the audit. Each one stands beside its code, its meaning and its fix."""

# They run in this order, and the report keeps it.
from . import loading, lost, chats, labels, inputs, padding, packing, model, counts, learning  # noqa: F401, I001
from .registry import CHECKS, Check

__all__ = ["CHECKS", "Check"]

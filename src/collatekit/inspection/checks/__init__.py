"""The checks of the audit. Each one stands beside its code, its meaning and its fix."""

# They run in this order, and the report keeps it.
from . import loading, lost, chats, labels, inputs, padding, packing, model, counts  # noqa: F401, I001
from . import sources, columns, preferences, changed_labels, texts, dependence, learning, loss  # noqa: F401
from .registry import CHECKS, Check

__all__ = ["CHECKS", "Check"]

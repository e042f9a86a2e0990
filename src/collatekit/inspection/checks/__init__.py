"""The checks of the audit. Each one stands beside its code, its meaning and its fix."""

from . import chats, cuts, inputs, labels, loading, model, padding, pairs
from .registry import CHECKS, Check

__all__ = ["CHECKS", "Check", "chats", "cuts", "inputs", "labels", "loading", "model", "padding", "pairs"]

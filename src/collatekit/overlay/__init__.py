"""Swapping collatekit's classes into transformers, as the start-up hook hands over its modules."""

from .swap import apply, report

__all__ = ["apply", "report"]

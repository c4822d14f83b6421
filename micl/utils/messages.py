"""Formatting for log and error messages."""

from collections.abc import Iterable


def format_list(names: Iterable[str], limit: int = 8) -> str:
    """Joins the first `limit` names, followed by the number of omitted ones."""
    items = list(names)
    return ", ".join(items[:limit]) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")

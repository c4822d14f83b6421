"""The exception for invalid user input."""

from collections.abc import Iterable
from difflib import get_close_matches

MIN_SIMILARITY = 0.66
"""The difflib ratio from which a name is suggested. One wrong letter in three is just above it."""
MAX_LISTED_NAMES = 30


class InputError(Exception):
    """Invalid user input. The message gives the cause and the fix, and the command exits with status 2."""


def make_unknown_name_error(kind: str, name: str, known: Iterable[str], prefix: str = "") -> InputError:
    """Returns the error for a `name` that is not in `known`. It lists them, and suggests a close match.

    Args:
        kind: What `name` is, such as "recipe".
        name: The invalid name.
        known: The valid names.
        prefix: The dotted path of a key's parent. It is shown, but excluded from the comparison.
    """
    names = list(known)
    message = f"Unknown {kind} '{prefix}{name}'."
    by_casefold = {candidate.casefold(): candidate for candidate in names}
    if matches := get_close_matches(name.casefold(), by_casefold, n=1, cutoff=MIN_SIMILARITY):
        message += f" Did you mean '{prefix}{by_casefold[matches[0]]}'?"
    if names:
        omitted = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
        message += f" Valid names: {', '.join(names[:MAX_LISTED_NAMES])}{omitted}."
    return InputError(message)

"""Decodes user-supplied text files."""

import json
from pathlib import Path

from micl.errors import InputError


def read_text(path: Path, encoding: str | None = None, hint: str = "Save it as UTF-8.") -> str:
    """Decodes `encoding`, by default UTF-8, UTF-16 or UTF-32. `hint` ends the message of a decoding error."""
    try:
        content = path.read_bytes()
        return content.decode(encoding or json.detect_encoding(content)).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding or 'UTF-8'} text. {hint}") from error
    except LookupError as error:
        raise InputError(f"Unknown encoding '{encoding}'. Specify one such as cp1252.") from error

"""Hydra's sweep syntax: `0,1`, `range(3)`, `glob(*)` and `interval(0,1)`."""

import os
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString, Transformer
from hydra.errors import HydraException

from micl.config.arguments import Override, expand_user
from micl.config.hydra_loader import ConfigLoader
from micl.errors import InputError


def is_swept(override: Override) -> bool:
    """Whether `override` has several values. An existing path is one value, even if it has a comma."""
    if override.is_hydra_setting or override.key == "out" or not override.is_unparsed:
        return False
    if os.path.exists(expand_user(override.value)):  # noqa: PTH110  # Path raises on long names.
        return False
    parsed = _parse(override.value)
    return parsed.is_sweep_override() if parsed else _is_plain_enumeration(override.value)


def list_values(override: Override, loader: ConfigLoader, is_grid: bool) -> list[str]:
    """Returns the distinct values of `override`, as text. Unless `is_grid`, a range gives its bounds only."""
    if (parsed := _parse(override.value)) is None:
        if not is_grid:
            raise InputError(
                f"{override}: the sweeper cannot parse this. Quote each value: {override.key}='a','b'."
            )
        return list(dict.fromkeys(override.value.split(",")))
    if not parsed.is_sweep_override():
        return [override.value]
    if parsed.is_interval_sweep():
        if is_grid:
            raise InputError(f"{override} requires a sweeper plugin, such as hydra/sweeper=optuna.")
        return [str(parsed.value().start), str(parsed.value().end)]
    parsed.config_loader, parsed.key_or_group = loader, override.key.partition("@")[0].replace(".", "/")
    items = list(parsed.sweep_iterator())
    # Hydra formats any item except a quoted string, whose quotes would become part of a path.
    texts = [item.text if isinstance(item, QuotedString) else Transformer.str(item) for item in items]
    if not texts:
        raise InputError(f"{override} has no values.")
    return list(dict.fromkeys(texts if is_grid or not parsed.is_range_sweep() else (texts[0], texts[-1])))


def unquote(text: str) -> str:
    """Returns a value that a sweeper formatted in Hydra's grammar without its quotes and escapes."""
    parsed = _parse(text)
    return parsed.value() if parsed and isinstance(parsed.value(), str) else text


def _parse(text: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def _is_plain_enumeration(text: str) -> bool:
    """Whether `text` is like `猫,犬`, which Hydra's grammar rejects only for its non-ASCII letters."""
    return "," in text and all(item.replace("_", "").isalnum() for item in text.split(","))

"""Decides, without importing anything, whether a stored config names only micl's own components.

A model or run directory may come from someone else, and importing a module executes it.
"""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from micl.errors import InputError

PACKAGE_PARENT = Path(__file__).parents[2]
BUILTIN_TARGET = re.compile(
    r"(micl\.(?:backbones|boosting|data|models|ops|proposals)(?:\.[a-z]\w*)+)\.([A-Z]\w*)"
)
"""The module and class of an architecture's or data source's component. Other packages can launch jobs."""
REGISTRY_NAME = re.compile(r"[\w.-]+")
"""A name in timm's registry. `hf-hub:` and `local-dir:` names load a config from a third party."""


def check_builtin_components(node: Any, path: Path) -> None:
    """Raises `InputError` if `node`, read from `path`, names a component outside micl at any depth."""
    if isinstance(node, Mapping):
        if "_target_" in node and (name := _find_custom_name(node)) is not None:
            raise InputError(
                f"{path} names {name!r}, which is not a built-in micl component, so loading it could run "
                "arbitrary code. If you trust the source of this file, pass allow_custom_code=true "
                "(allow_custom_code=True in Python)."
            )
        node = list(node.values())
    for child in node if isinstance(node, list | tuple) else ():
        check_builtin_components(child, path)


def _find_custom_name(component: Mapping[str, Any]) -> str | None:
    target = str(component["_target_"])
    if not _is_builtin_dataclass(target):
        return target
    if target.startswith("micl.backbones.") and "name" in component:
        return None if REGISTRY_NAME.fullmatch(name := str(component["name"])) else name
    return None


def _is_builtin_dataclass(target: str) -> bool:
    """Reads the module's source, because its attributes also include everything that it imports."""
    if not (match := BUILTIN_TARGET.fullmatch(target)):
        return False
    source_path = PACKAGE_PARENT / f"{match[1].replace('.', '/')}.py"
    return source_path.is_file() and any(
        isinstance(statement, ast.ClassDef)
        and statement.name == match[2]
        and any(ast.unparse(decorator).startswith("dataclass") for decorator in statement.decorator_list)
        for statement in ast.parse(source_path.read_bytes()).body
    )

"""A composed config as nested dictionaries, edited with the help of the schema's annotations."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf

from micl.config import components, signatures
from micl.config.arguments import Override, expand_user
from micl.config.hydra_loader import Layer, split_list
from micl.errors import InputError, make_unknown_name_error

INSTANCE_KEY = "_instance_"
"""In the config of an object that a Python caller passed: its index in `ConfigTree.instances`."""


@dataclass(frozen=True)
class GroupOption:
    """The value of an override that names an option of a config group."""

    name: Any
    """The value if the key takes text, such as a user's `detector.backbone: str`."""
    config: Any


class ConfigTree:
    """An unresolved config.

    Attributes:
        schema: The dataclass of the command's settings.
        root: The nested dictionaries and lists. Strings use OmegaConf's interpolation syntax.
        instances: The objects that a Python caller passed as values.
    """

    def __init__(self, schema: type, root: dict[str, Any]) -> None:
        self.schema = schema
        self.root = map_strings(root, lambda text: None if text == MISSING else text)
        self.instances: list[Any] = []

    def remove_inherited_keys(self, layers: Sequence[Layer]) -> None:
        """Where a config file sets `_target_`, removes the keys that were meant for another class.

        These are the keys that the new class lacks, and that come from an earlier file, or from one of
        micl's files if a user's file sets the class. Any other unknown key is reported later.
        """
        explicit_keys: dict[str, set[str]] = {}
        has_builtin_class = {}
        for layer in layers:
            for key, node in iterate_nodes(layer.content):
                if isinstance(node, dict) and "_target_" in node:
                    explicit_keys[key], has_builtin_class[key] = set(node), layer.is_builtin
                elif isinstance(node, dict) and key in explicit_keys:
                    is_for_class = has_builtin_class[key] or not layer.is_builtin
                    explicit_keys[key].update(node if is_for_class else ())
        for key, node in list(iterate_nodes(self.root)):
            if isinstance(node, dict) and "_target_" in node and key in explicit_keys:
                _remove_unknown_keys(node, node.keys() - explicit_keys[key], key)

    def apply_overrides(self, overrides: Sequence[Override]) -> None:
        """Applies `overrides`. Apart from the two rules below, later ones win."""

        def get_priority(override: Override) -> tuple[int, int]:
            # A class determines the keys of its node, so it is set first, outermost first.
            sets_class = override.key.endswith("._target_") or _has_class(override.value)
            return (0, override.key.removesuffix("._target_").count(".")) if sets_class else (1, 0)

        # A key below an interpolation edits a copy of the referenced node, so that node is edited first.
        deferred = []
        for override in sorted(overrides, key=get_priority):
            if self._is_below_interpolation(override.key):
                deferred.append(override)
            else:
                self._apply_override(override)
        for override in sorted(deferred, key=lambda item: (get_priority(item), item.key.count("."))):
            self._apply_override(override)

    def resolve(self) -> dict[str, Any]:
        """Returns `root` with all interpolations resolved."""
        resolved: Any = OmegaConf.to_container(OmegaConf.create(self.root), resolve=True)
        return resolved

    def restore_instances(self, node: Any) -> Any:
        """Returns the resolved `node` with the caller's objects substituted for their configs."""
        if isinstance(node, list):
            return [self.restore_instances(item) for item in node]
        if not isinstance(node, dict):
            return node
        if INSTANCE_KEY in node:
            return self.instances[node[INSTANCE_KEY]]
        return {name: self.restore_instances(child) for name, child in node.items()}

    def _is_below_interpolation(self, key: str) -> bool:
        node = self.root
        for name in key.split(".")[:-1]:
            node = node.get(name) if isinstance(node, dict) else None
            if is_interpolation(node):
                return True
        return False

    def _apply_override(self, override: Override) -> None:
        parent, name, annotation = self._locate(override)
        if override.prefix == "~":
            self._delete(parent, name, annotation, override)
            return
        value = _parse_value(override, annotation)
        if isinstance(value, GroupOption):
            parent[name] = value.name if _takes_text(annotation, value.name) else value.config
        elif name == "_target_":
            parent[name] = value
            _remove_unknown_keys(parent, parent.keys(), override.key.rpartition(".")[0])
        elif isinstance(value, Mapping) and "_target_" in value:
            parent[name] = {}
            for key in sorted(value, key=lambda key: key != "_target_"):
                self._apply_override(Override(f"{override.key}.{key}", value[key], "++"))
        elif isinstance(value, Mapping) and isinstance(parent, dict) and parent.get(name):
            for key, item in value.items():
                self._apply_override(Override(f"{override.key}.{key}", item, override.prefix))
        else:
            parent[name] = self._encode_value(value)

    def _delete(self, parent: Any, name: Any, annotation: Any, override: Override) -> None:
        if isinstance(parent, dict) and name not in parent:  # The key already has its default.
            return
        if override.is_unparsed and _parse_value(override, annotation) != parent[name]:
            raise InputError(f"~{override.key}={override.value} does not match the value {parent[name]}.")
        del parent[name]

    def _locate(self, override: Override) -> tuple[Any, Any, Any]:
        """Returns the container of `override.key`, the key's name or index in it, and its annotation."""
        names = override.key.split(".")
        node, annotation = self.root, self.schema
        for depth, name in enumerate(names):
            path = ".".join(names[:depth])
            index: Any = name
            if isinstance(node, list):
                if not name.isdecimal() or (index := int(name)) >= len(node):
                    raise InputError(f"{override.key}: {path} is a list of {len(node)} items.")
            elif INSTANCE_KEY in node:  # The object is rebuilt from its config with the override.
                node |= escape(components.to_config(self.instances[node.pop(INSTANCE_KEY)]))
            annotation = self._get_child_annotation(node, annotation, replace(override, key=path), name)
            if depth < len(names) - 1:
                child = node[index] if isinstance(node, list) else node.get(name)
                if is_interpolation(child):
                    child = OmegaConf.select(OmegaConf.create(self.root), ".".join(names[: depth + 1]))
                    child = OmegaConf.to_container(child) if OmegaConf.is_config(child) else None
                node[index] = child if isinstance(child, dict | list) else {}
                node = node[index]
        return node, index, annotation

    def _get_child_annotation(self, node: Any, annotation: Any, parent: Override, name: str) -> Any:
        if name in components.RESERVED_KEYS and parent.key:
            return str if name == "_target_" else bool
        target = find_class(node, annotation, parent.key)
        parameters = signatures.get_parameters(target) if target else {}
        if name in parameters:
            return parameters[name].annotation
        for member in () if target else signatures.split_union(annotation):
            if get_origin(member) in (dict, Mapping) and (parent.prefix != "~" or name in node):
                return get_args(member)[1]
        if isinstance(node, list) or name in node or (name and parent.prefix.startswith("+")):
            return Any
        known = [key for key in {**parameters, **node} if key not in components.RESERVED_KEYS]
        error = make_unknown_name_error("key", name, known, f"{parent.key}." if parent.key else "")
        if elsewhere := [key for key, _ in iterate_nodes(self.root) if key.endswith(f".{name}")]:
            raise InputError(f"{error} The config has {', '.join(elsewhere[:3])}.")
        if target and signatures.accepts_any_keyword(target):
            raise InputError(
                f"{error} To pass it to the **kwargs of {target.__name__}, prefix the key with +."
            )
        raise error

    def _encode_value(self, value: Any) -> Any:
        """Returns a Python value in a form that OmegaConf can store."""
        if isinstance(value, list | tuple):
            return [self._encode_value(item) for item in value]
        if isinstance(value, Mapping):
            return {name: self._encode_value(item) for name, item in value.items()}
        if isinstance(value, str):
            return value
        if not components.is_instance(value) or _is_reconstructible(value):
            return escape(components.to_config(value))
        self.instances.append(value)
        return escape(components.to_config(value, strict=False)) | {INSTANCE_KEY: len(self.instances) - 1}


def _remove_unknown_keys(node: dict[str, Any], names: Iterable[str], key: str) -> None:
    """Removes those of `names` from `node` that are not parameters of the class that it names."""
    for name in set(names) - set(components.RESERVED_KEYS):
        if name not in signatures.get_parameters(components.resolve_target(node, key)):
            del node[name]


def _takes_text(annotation: Any, text: str) -> bool:
    members = signatures.split_union(annotation)
    return any(
        member is str or (get_origin(member) is Literal and text in get_args(member)) for member in members
    )


def _has_class(value: Any) -> bool:
    return "_target_" in value if isinstance(value, Mapping) else components.is_instance(value)


def _is_reconstructible(instance: Any) -> bool:
    """Whether `instance` is immutable and importable, so a validated copy can replace it."""
    parameters = getattr(type(instance), "__dataclass_params__", None)
    return parameters is not None and parameters.frozen and "<locals>" not in type(instance).__qualname__


def find_class(node: Any, annotation: Any, key: str) -> Any:
    """Returns the class that the config `node` of type `annotation` describes, or None."""
    if not isinstance(node, dict):
        return None
    if "_target_" in node:
        return components.resolve_target(node, key)
    return next(filter(is_dataclass, signatures.split_union(annotation)), None)


def _parse_value(override: Override, annotation: Any) -> Any:
    """Returns the value of `override`. Paths and text are literal, and all else uses Hydra's grammar."""
    value = override.value
    if isinstance(value, DictConfig | ListConfig):
        return escape(OmegaConf.to_container(value, resolve=True))
    if not isinstance(value, str | Path):
        return value
    members = {signatures.strip_constraints(member) for member in signatures.split_union(annotation)}
    if override.is_unparsed and (value == "" or (value == "null" and NoneType in members)):
        return None
    if isinstance(value, Path) or Path in members:
        is_url = "://" in str(value)  # Path would collapse the slashes of a logger's `s3://bucket`.
        return escape(str(value if is_url else expand_user(value)))
    if members - {NoneType} == {str}:
        return value if re.fullmatch(r"\$\{\w+(\.\w+)+\}", value) else escape(value)
    if not override.is_unparsed:
        return value
    if value.startswith("[") and members - {NoneType} <= {tuple[str, ...], list[str]}:
        return escape(split_list(value))
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException as error:
        if (Any in members or str in members) and not value.startswith(("[", "{")):
            return escape(value)
        raise InputError(
            f"{override.key}={value}: the value cannot be parsed. Write a list as [a,b]."
        ) from error
    if parsed.is_sweep_override():
        raise InputError(
            f"{override.key}={value} has several values. Write a list as [a,b], or add -m to sweep."
        )
    return parsed.value()


def is_interpolation(node: Any) -> bool:
    return isinstance(node, str) and node.startswith("${")


def escape(node: Any) -> Any:
    """Returns `node` with each `${` escaped, so that OmegaConf does not interpolate it."""
    return map_strings(node, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def map_strings(node: Any, convert: Callable[[str], Any]) -> Any:
    if isinstance(node, dict):
        return {name: map_strings(child, convert) for name, child in node.items()}
    if isinstance(node, list):
        return [map_strings(item, convert) for item in node]
    return convert(node) if isinstance(node, str) else node


def iterate_nodes(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of every descendant of `node`, parents first."""
    for name, child in node.items():
        yield f"{prefix}{name}", child
        if isinstance(child, dict):
            yield from iterate_nodes(child, f"{prefix}{name}.")

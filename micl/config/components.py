"""Validated instantiation of components, and its inverse.

A component is an instance of any class whose constructor parameters are its config keys. In a config or a
saved model it is a mapping with a `_target_`. `instantiate` imports and calls whatever class that names, so
a caller that reads an untrusted file must check the names first.
"""

import functools
import inspect
import operator
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from micl.config import signatures
from micl.config.arguments import expand_user
from micl.errors import InputError, make_unknown_name_error

Fraction = Annotated[float, Field(ge=0, le=1)]
"""The type of a key that is a ratio or a probability."""

RESERVED_KEYS = ("_target_", "_partial_")
_KEYWORDS_ATTRIBUTE = "_micl_init_keywords"
"""The attribute in which a component that is not a dataclass keeps its constructor keywords."""


class Partial:
    """A class and some of its constructor keywords. Calling it supplies the run-time arguments.

    Attributes:
        target: The class.
        keywords: The keywords, as config values.
    """

    def __init__(self, target: type, keywords: Mapping[str, Any] | None = None) -> None:
        self.target = target
        self.keywords: dict[str, Any] = to_config(keywords or {})

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Returns `target(*arguments, **self.keywords, **keywords)`. `keywords` take precedence."""
        return self.target(*arguments, **self.build_keywords() | keywords)

    def build_keywords(self, key: str = "") -> dict[str, Any]:
        """Returns `keywords` with each nested `_target_` instantiated. `key` prefixes error messages.

        A nested class that lacks a required argument, such as a scheduler's optimizer, becomes a `Partial`.
        """
        return {name: _build_nested(value, f"{key}.{name}") for name, value in self.keywords.items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partial) and (self.target, self.keywords) == (other.target, other.keywords)

    def __hash__(self) -> int:
        return hash((self.target, frozenset(self.keywords)))

    def __repr__(self) -> str:
        return f"Partial({_get_target_name(self.target)}, {self.keywords})"


def instantiate(config: Mapping[str, Any], key: str) -> Any:
    """Returns the component that `config` describes. `key` is its dotted path in error messages."""
    if config.get("_partial_"):
        return _instantiate_partial(config, key)
    return instantiate_class(resolve_target(config, key), _get_keywords(config), key)


def resolve_target(config: Mapping[str, Any], key: str) -> type:
    """Imports the class that `config["_target_"]` names."""
    name = config["_target_"]
    try:
        target = pkgutil.resolve_name(str(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{key}._target_: cannot import '{name}' ({error}).") from error
    if not isinstance(target, type):
        raise InputError(f"{key}._target_: '{name}' must be a class.")
    return target


def instantiate_class(target: Any, values: Mapping[str, Any], key: str = "") -> Any:
    """Returns `target(**values)`, with `values` validated against the annotations of the constructor."""
    prefix = f"{key}." if key else ""
    parameters = signatures.get_parameters(target)
    _check_keyword_names(target, values, prefix)
    if missing := _list_missing_keywords(target, values):
        raise _make_unset_error(prefix + missing[0])
    keywords = {
        name: _convert(value, parameters[name].annotation if name in parameters else Any, prefix + name)
        for name, value in values.items()
    }
    try:
        component = target(**keywords)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key or 'config'}: {target.__name__} cannot be constructed: {error}") from error
    if not signatures.is_generated_init(target) and hasattr(component, "__dict__"):
        defaults = {name: item.default for name, item in parameters.items() if _is_plain(item.default)}
        vars(component)[_KEYWORDS_ATTRIBUTE] = to_config(defaults | keywords)
    return component


def _instantiate_partial(config: Mapping[str, Any], key: str) -> Partial:
    target, keywords = resolve_target(config, key), _get_keywords(config)
    _check_keyword_names(target, keywords, f"{key}.")
    partial = Partial(target, keywords)
    partial.build_keywords(key)  # Reports an invalid nested component before any work starts.
    return partial


def _build_nested(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_build_nested(item, f"{key}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if "_target_" not in value:
        return {name: _build_nested(item, f"{key}.{name}") for name, item in value.items()}
    is_incomplete = _list_missing_keywords(resolve_target(value, key), value)
    return _instantiate_partial(value, key) if is_incomplete else instantiate(value, key)


def _list_missing_keywords(target: type, values: Mapping[str, Any]) -> list[str]:
    parameters = signatures.get_parameters(target).items()
    return [name for name, item in parameters if item.default is signatures.REQUIRED and name not in values]


def _get_keywords(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in RESERVED_KEYS}


def _check_keyword_names(target: type, names: Iterable[str], prefix: str) -> None:
    parameters = signatures.get_parameters(target)
    for name in names:
        if name not in parameters and not signatures.accepts_any_keyword(target):
            raise make_unknown_name_error("key", str(name), parameters, prefix)


def _make_unset_error(key: str) -> InputError:
    return InputError(f"'{key}' is not set. Add {key}=VALUE.")


def _convert(value: Any, annotation: Any, key: str) -> Any:
    """Returns the config value `value` as an instance of `annotation`."""
    members = signatures.split_union(annotation)
    if value is None and NoneType in members:
        return None
    if isinstance(value, Mapping) and "_target_" in value:
        if Partial in members:
            return _instantiate_partial(value, key)
        return _check_interface(instantiate(value, key), members, key)
    if is_instance(value):
        return _adopt_instance(value, members, key)
    for member in map(signatures.strip_constraints, members):
        origin, arguments = get_origin(member), get_args(member)
        if origin is Literal and str(value) in arguments:  # `precision=32` is parsed as an integer.
            return str(value)
        if isinstance(value, Mapping) and is_dataclass(member):
            return instantiate_class(member, value, key)
        if isinstance(value, Mapping) and (origin in (dict, Mapping) or member is Any):
            item_type = arguments[1] if arguments else Any
            return {name: _convert(item, item_type, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list | tuple) and _is_component_sequence(member):
            item_type = arguments[0] if arguments else Any
            items = [_convert(item, item_type, f"{key}.{index}") for index, item in enumerate(value)]
            return tuple(items) if origin in (tuple, Sequence) else items
    return _validate(value, members, key)


def _is_component_type(annotation: Any) -> bool:
    return annotation is Partial or signatures.is_interface(annotation)


def _is_component_sequence(annotation: Any) -> bool:
    if get_origin(annotation) not in (tuple, list, Sequence):
        return annotation is Any
    item_types = signatures.split_union(get_args(annotation)[0])
    return any(_is_component_type(item) or is_dataclass(item) or item is Any for item in item_types)


def _validate(value: Any, members: Sequence[Any], key: str) -> Any:
    """Validates a value that is not a component against the members of a union."""
    value_types = [member for member in members if member is not NoneType and not _is_component_type(member)]
    if not value_types:
        raise InputError(f"'{key}' must be a component. Select a config for it, or set {key}._target_.")
    try:
        (validated,) = _build_validator(functools.reduce(operator.or_, value_types)).validate_python((value,))
    except ValidationError as error:
        if value is None:
            raise _make_unset_error(key) from error
        alternative = f", or set {key}._target_" if any(map(_is_component_type, members)) else ""
        raise InputError(f"{key}={value}: {error.errors()[0]['msg']}{alternative}.") from error
    return expand_user(validated) if isinstance(validated, Path) else validated


@functools.cache
def _build_validator(annotation: Any) -> TypeAdapter:
    # Pydantic rejects `config` for a dataclass, but not for a tuple that contains one.
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return TypeAdapter(tuple[annotation], config=config)


def _adopt_instance(instance: Any, members: Sequence[Any], key: str) -> Any:
    """Validates an object that a Python caller passed instead of a config."""
    if Partial not in members:
        to_config(instance)  # Raises now if the run could not record it later.
        return _check_interface(instance, members, key)
    if isinstance(instance, Partial):
        return instance
    is_live = any(member in type(instance).__mro__ for member in members)
    keywords = _get_keywords(to_config(instance, strict=not is_live))
    if isinstance(instance, type | functools.partial):
        target = instance.func if isinstance(instance, functools.partial) else instance
        _check_keyword_names(target, keywords, f"{key}.")  # type: ignore[arg-type]
        return Partial(target, keywords)  # type: ignore[arg-type]
    if not is_live:
        return Partial(type(instance), keywords)
    # A callback or a logger does not affect results, so an incomplete record of its keywords is enough.
    vars(instance).setdefault(_KEYWORDS_ATTRIBUTE, keywords)
    return instance


def _check_interface(component: Any, members: Sequence[Any], key: str) -> Any:
    """Returns `component` if it implements one of `members`. A dataclass is not an interface."""
    reason = "this key takes a value, not a component"
    for member in map(signatures.strip_constraints, members):
        if signatures.is_interface(member):
            if not (violations := signatures.list_interface_violations(component, member)):
                return component
            reason = f"it does not implement {_get_target_name(member)}: {'; '.join(violations)}"
        elif member is Any or is_dataclass(member) or member in type(component).__mro__:
            return component
    raise InputError(f"{key}: {_get_target_name(type(component))} cannot be used, because {reason}.")


def is_instance(value: Any) -> bool:
    """Whether `value` is an object that `to_config` writes with a `_target_`."""
    is_array = hasattr(value, "tolist") and not isinstance(value, type)
    return not (is_array or isinstance(value, Mapping | Sequence | set | Path | Enum) or _is_plain(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, NoneType | int | float | str | Path)


def to_config(value: Any, strict: bool = True) -> Any:
    """Returns the JSON-serializable form of `value` that `instantiate` reads.

    Args:
        value: A component, a container or a scalar.
        strict: Whether a constructor keyword that cannot be read back from an object is an error.
            If false, it is omitted.
    """
    if isinstance(value, Mapping):
        return {name: to_config(item, strict) for name, item in value.items()}
    if isinstance(value, list | tuple | range | set):
        return [to_config(item, strict) for item in (sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if not is_instance(value):
        return value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, type):
        value = Partial(value)
    elif isinstance(value, functools.partial) and isinstance(value.func, type) and not value.args:
        value = Partial(value.func, value.keywords)
    if isinstance(value, Partial):
        return {"_target_": _get_target_name(value.target), "_partial_": True} | to_config(value.keywords)
    if inspect.isroutine(value) or isinstance(value, functools.partial):
        raise InputError(f"{value!r} cannot be stored in a config. Pass an instance of a class instead.")
    return {"_target_": _get_target_name(type(value))} | to_config(_read_keywords(value, strict), strict)


def _read_keywords(component: Any, strict: bool) -> Mapping[str, Any]:
    """Returns the constructor keywords of `component`, as recorded or from attributes of the same names."""
    if _KEYWORDS_ATTRIBUTE in getattr(component, "__dict__", {}):
        return vars(component)[_KEYWORDS_ATTRIBUTE]
    target: Any = type(component)
    names = signatures.get_parameters(target)
    if not strict and not signatures.is_generated_init(target):
        # Only stored attributes are read: a logger's properties create directories and remote runs.
        attributes = getattr(component, "__dict__", {})
        return {name: attributes[name] for name in names if _is_plain(attributes.get(name, component))}
    if missing := [name for name in names if not hasattr(component, name)]:
        raise InputError(
            f"{target.__name__} does not store its constructor argument '{missing[0]}' as self.{missing[0]}, "
            "so the run cannot record it. Add that attribute, or configure the class with _target_."
        )
    return {name: getattr(component, name) for name in names}


def _get_target_name(target: type) -> str:
    return f"{target.__module__}.{target.__qualname__}"

"""Introspection of component classes: their constructor parameters and the interfaces that they implement."""

import dataclasses
import inspect
from abc import ABC, ABCMeta
from collections.abc import Iterator
from functools import cache
from types import UnionType
from typing import Annotated, Any, Generic, NamedTuple, Protocol, Union, get_args, get_origin, get_type_hints

REQUIRED = inspect.Parameter.empty


class Parameter(NamedTuple):
    annotation: Any
    default: Any
    """`REQUIRED` if the parameter has no default."""


def is_generated_init(target: type) -> bool:
    """Whether `@dataclass` wrote the constructor of `target`. An undecorated subclass may define its own."""
    owner = next(base for base in target.__mro__ if "__init__" in vars(base))
    return getattr(vars(owner).get("__dataclass_params__"), "init", False)


@cache
def get_parameters(target: Any) -> dict[str, Parameter]:
    """Returns the constructor parameters of the class `target` that can be passed by keyword."""
    if is_generated_init(target):
        annotations = _get_annotations(target)
        return {
            field.name: Parameter(annotations.get(field.name, Any), _get_default(field))
            for field in dataclasses.fields(target)
            if field.init
        }
    annotations = _get_annotations(target.__init__)
    return {
        parameter.name: Parameter(annotations.get(parameter.name, Any), parameter.default)
        for parameter in _list_init_parameters(target)
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def accepts_any_keyword(target: type) -> bool:
    """Whether the constructor of `target` has `**kwargs`."""
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _list_init_parameters(target))


def _list_init_parameters(target: Any) -> list[inspect.Parameter]:
    # These constructors declare *args and **kwargs, but reject every argument.
    if getattr(target.__init__, "__module__", None) in (None, "typing", "torch.nn.modules.module"):
        return []
    return list(inspect.signature(target.__init__).parameters.values())[1:]


def _get_annotations(owner: Any, undefined_names: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns the type hints of `owner`. A name that is imported under TYPE_CHECKING only counts as `Any`."""
    try:
        return get_type_hints(owner, localns=dict.fromkeys(undefined_names, Any) or None, include_extras=True)
    except NameError as error:
        return _get_annotations(owner, (*undefined_names, str(error.name)))
    except (AttributeError, TypeError):  # Such a name is a module or is subscripted.
        return {}


def _get_default(field: dataclasses.Field) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default


def split_union(annotation: Any) -> tuple[Any, ...]:
    """Returns the members of a union, or `annotation` alone if it is not one."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def strip_constraints(annotation: Any) -> Any:
    """Returns `X` for `Annotated[X, ...]`, and any other annotation unchanged."""
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def is_interface(annotation: Any) -> bool:
    """Whether `annotation` is a Protocol or an abstract base class of components."""
    return (
        isinstance(annotation, ABCMeta)
        and (getattr(annotation, "_is_protocol", False) or inspect.isabstract(annotation))
        and annotation.__module__ not in ("collections.abc", "os")
    )


def list_interface_violations(component: Any, interface: type) -> list[str]:
    """Describes each public member of `interface` that `component` lacks or defines with another arity."""
    violations = []
    for name, member in dict(_iterate_members(interface)).items():
        is_method = inspect.isfunction(member)
        signature = inspect.signature(member) if is_method else inspect.Signature()
        parameters = list(signature.parameters.values())[1:]
        expected = f"{name}({', '.join(parameter.name for parameter in parameters)})"
        # A property is looked up on the class, because evaluating it may read files.
        if not hasattr(type(component), name) and not hasattr(component, name):
            violations.append(f"the method {expected} is missing" if is_method else f"'{name}' is missing")
        elif is_method and not _accepts_parameters(getattr(component, name), parameters):
            violations.append(f"{name} cannot be called as {expected}")
    return violations


def _iterate_members(interface: type) -> Iterator[tuple[str, Any]]:
    for base in reversed(interface.__mro__):
        if isinstance(base, ABCMeta) and base not in (ABC, Generic, Protocol):
            members = dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
            yield from ((name, member) for name, member in members.items() if not name.startswith("_"))


def _accepts_parameters(method: Any, parameters: list[inspect.Parameter]) -> bool:
    """Whether `method` can be called both with all of `parameters` and with the required ones alone."""
    if not callable(method):
        return False
    for passed in (parameters, [parameter for parameter in parameters if parameter.default is REQUIRED]):
        arguments = [None for parameter in passed if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        keywords = {parameter.name: None for parameter in passed if parameter.kind is parameter.KEYWORD_ONLY}
        try:
            inspect.signature(method).bind(*arguments, **keywords)
        except TypeError:
            return False
    return True

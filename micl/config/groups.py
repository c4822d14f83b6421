"""Separates config group choices from value overrides, and has Hydra compose the former.

Hydra itself requires `+` for a group that is not in the defaults list, forbids it otherwise, and has no
dotted form. Here `+experiment=a` equals `experiment=a`, and `method.loss=isr` equals `loss@method.loss=isr`.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from omegaconf import DictConfig, OmegaConf

from micl.config.arguments import SEARCHPATH_KEY, Override
from micl.config.hydra_loader import ConfigLoader, format_override, split_list
from micl.config.tree import GroupOption
from micl.errors import InputError, make_unknown_name_error


def compose_groups(
    loader: ConfigLoader, config_name: str, overrides: Sequence[Override], path_keys: Collection[str] = ()
) -> tuple[DictConfig, list[Override]]:
    """Returns the config that the group choices in `overrides` compose, and the remaining value overrides.

    Args:
        loader: The loader.
        config_name: The primary config.
        overrides: All overrides, in order.
        path_keys: Keys that take a path, even if the search path has a directory of the same name.
    """
    _check_single_experiment(overrides)
    hydra_overrides, value_overrides, choices = [], [], {}
    for override in overrides:
        if override.is_hydra_setting:
            hydra_overrides.append(format_override(override))
        elif override.key == SEARCHPATH_KEY:  # The loader has applied it.
            continue
        elif override.key not in path_keys and (choice := _parse_choice(loader, override)):
            choices[choice.key] = choice
        else:
            value_overrides.append(replace(override, key=override.key.replace("/", ".")))

    # A choice can add groups to the defaults list, so matching repeats until it finds no more.
    while choices and (matches := _match_defaults(loader, config_name, hydra_overrides, choices)):
        for default_key, choice in matches.items():
            hydra_overrides.append(format_override(replace(choice, key=default_key)))
            choices.pop(choice.key, None)

    replacements = []
    for choice in choices.values():
        group, _, package = choice.key.partition("@")
        addition = format_override(replace(choice, prefix="+"))
        first_option = choice.value[0] if isinstance(choice.value, list) else choice.value
        key = package or group.replace("/", ".")
        if choice.prefix == "~":
            replacements.append(Override(key, None, "++"))
        elif key == "_global_" or (not package and loader.has_package_header(f"{group}/{first_option}")):
            hydra_overrides.append(addition)
        else:  # Hydra would merge the option into the present node, and keep the keys of the previous class.
            node = OmegaConf.to_container(OmegaConf.select(loader.compose(None, [addition]), key))
            replacements.append(Override(key, GroupOption(choice.value, node), "++"))
    return loader.compose(config_name, hydra_overrides), replacements + value_overrides


def _check_single_experiment(overrides: Sequence[Override]) -> None:
    """A second `+experiment=` looks additive but would replace the first, so it is an error."""
    names = dict.fromkeys(str(override.value) for override in overrides if override.key == "experiment")
    if len(names) > 1:
        raise InputError(f"Give several experiments as one list: '+experiment=[{','.join(names)}]'.")


def _parse_choice(loader: ConfigLoader, override: Override) -> Override | None:
    """Returns `override` with a key of the form `group[@package]`, or None if it sets a value."""
    key, _, package = override.key.partition("@")
    group, last_name = key.replace(".", "/"), key.rpartition(".")[2]
    options = loader.list_options(group)
    if not options and not package and "." in key and override.prefix != "~":
        group, package, options = last_name, key, loader.list_options(last_name)
        if not isinstance(override.value, str) or override.value not in options:
            return None
    if not options:
        if package:
            raise InputError(f"{override.key}: there is no config group '{key}'.")
        return None

    choice = Override(f"{group}@{package}" if package else group, override.value)
    if override.prefix == "~":
        return replace(choice, prefix="~")
    if override.value in (None, False, []) or (
        override.is_unparsed and override.value in ("null", "false", "[]")
    ):
        return replace(choice, prefix="~", value=None)
    if isinstance(override.value, str) and override.value.startswith(("{", "${", "[{")):
        return None
    names = split_list(override.value) if isinstance(override.value, str) else override.value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return None
    for name in names:
        subdirectory, _, stem = f"{group}/{name}".removesuffix(".yaml").rpartition("/")
        if stem not in loader.list_options(subdirectory):
            if "," in name:
                raise InputError(
                    f"{key}={name} has several values. Write a list as [a,b], or add -m to sweep."
                )
            raise make_unknown_name_error(key, name, options)
    return replace(choice, value=names[0] if len(names) == 1 else list(names))


def _match_defaults(
    loader: ConfigLoader, config_name: str, hydra_overrides: Sequence[str], choices: dict[str, Override]
) -> dict[str, Override]:
    """Maps each entry of the defaults list to the choice that selects it.

    A group without a package that is not in the list itself selects all of its entries that have one:
    in `micl boost`, `loss=isr` selects `loss@method.loss`.
    """
    default_keys = loader.list_default_groups(config_name, hydra_overrides)
    matches = {key: choices[key] for key in default_keys if key in choices}
    for key in default_keys:
        group = key.partition("@")[0]
        if key not in matches and group in choices and group not in default_keys:
            matches[key] = choices[group]
    return matches

"""From a command's arguments to its validated settings.

Hydra composes the config groups. Value overrides are applied afterwards, with the schema's annotations:
Hydra's grammar would reject or reinterpret many paths, and does not know a dataclass's default keys.
"""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from micl.config import components, migrations, replay, signatures
from micl.config.arguments import CONFIG_DIRECTORY, Arguments, Override, expand_user, parse_arguments
from micl.config.groups import compose_groups
from micl.config.hydra_loader import ConfigLoader, open_loader, translate_config_errors
from micl.config.tree import INSTANCE_KEY, ConfigTree, find_class, iterate_nodes
from micl.errors import InputError, make_unknown_name_error

__all__ = ["CONFIG_DIRECTORY", "compose_config", "compose_settings", "format_config", "open_composition"]


def compose_settings(
    command: str, schema: type, overrides: Sequence[str], keywords: Mapping[str, Any]
) -> Any:
    """Returns an instance of the dataclass `schema`, from `conf/<command>.yaml` and the overrides."""
    arguments = parse_arguments(overrides, keywords)
    for override in arguments.overrides:
        if override.is_hydra_setting:
            raise InputError(
                f"{override.key} only affects sweeps. Add -m, or remove it. `out` is the run directory."
            )
    tree, config = _compose_tree(command, schema, arguments)
    if "experiment" in config:
        raise InputError("An experiment file must begin with the line `# @package _global_`.")
    parameters = signatures.get_parameters(schema)
    values = {
        name: node for name, node in config.items() if name in parameters or not _is_auxiliary(tree, name)
    }
    return components.instantiate_class(schema, tree.restore_instances(values))


def compose_config(command: str, schema: type, arguments: Arguments) -> dict[str, Any]:
    """Returns the resolved config with the defaults of the schema. Values are not validated."""
    config = _compose_tree(command, schema, arguments)[1]
    config.pop("shared", None)
    return _add_defaults(config, schema)


def format_config(command: str, schema: type, arguments: Arguments) -> str:
    """Returns the YAML text that `--cfg` prints."""
    config: Any = compose_config(command, schema, arguments) if arguments.cfg != "hydra" else {}
    if arguments.cfg != "job":
        with open_composition(command, schema, arguments) as (_, composed, _):
            config |= yaml.safe_load(OmegaConf.to_yaml({"hydra": composed.hydra}))
    for name in filter(None, (arguments.package or "").removeprefix("_global_").split(".")):
        if not isinstance(config, dict) or name not in config:
            raise make_unknown_name_error("package", name, config if isinstance(config, dict) else ())
        config = config[name]
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True).removesuffix("...\n")


@contextmanager
def open_composition(
    command: str, schema: type, arguments: Arguments
) -> Iterator[tuple[ConfigLoader, DictConfig, list[Override]]]:
    """Yields the loader, Hydra's composition of the config groups, and the value overrides left to apply."""
    path_keys = [
        name
        for name, parameter in signatures.get_parameters(schema).items()
        if Path in signatures.split_union(parameter.annotation)
    ]
    with translate_config_errors():
        resolved = replay.read_resolved_config(arguments)
        with open_loader(replace(arguments, config_name=None) if resolved else arguments) as loader:
            config_name = arguments.config_name or command
            if resolved:
                config_name = replay.register_resolved_config(loader, command, resolved)
            yield loader, *compose_groups(loader, config_name, arguments.overrides, path_keys)


def _compose_tree(command: str, schema: type, arguments: Arguments) -> tuple[ConfigTree, dict[str, Any]]:
    with open_composition(command, schema, arguments) as (loader, composed, overrides):
        root: Any = OmegaConf.to_container(composed)
        del root["hydra"]
        tree = ConfigTree(schema, root)
        tree.remove_inherited_keys(loader.layers)
        tree.apply_overrides(overrides)
        if "${hydra:" in repr(tree.root):  # The resolver reads this copy, which takes time to make.
            HydraConfig.instance().set_config(composed)
        config = tree.resolve()
        user_keys = [override.key for override in overrides]
        for layer in loader.layers:
            user_keys += [] if layer.is_builtin else migrations.flatten_config(layer.content)
        if stored_defaults := _read_stored_defaults(config, schema, user_keys):
            keys = ", ".join(stored_defaults)
            print(f"The run in {config['out']} keeps its stored defaults of {keys}.", file=sys.stderr)
            tree.apply_overrides([Override(key, value, "++") for key, value in stored_defaults.items()])
            config = tree.resolve()
        return tree, config


def _read_stored_defaults(config: dict[str, Any], schema: type, user_keys: Sequence[str]) -> dict[str, Any]:
    """Returns the values that the run in `out` has, for the defaults that have changed since it started."""
    try:
        stored = yaml.safe_load((expand_user(config["out"]) / "config.yaml").read_bytes())
    except (KeyError, TypeError, OSError, yaml.YAMLError):  # `out` is unset, new, or not a run directory.
        return {}
    if not isinstance(stored, dict) or "training_data" not in stored:
        return {}
    return migrations.list_stored_defaults(stored, _add_defaults(config, schema), user_keys)


def _is_auxiliary(tree: ConfigTree, name: str) -> bool:
    """Whether a top-level key that is not in the schema has a use. Any other is reported as unknown."""
    reference = re.compile(rf"\$\{{(oc\.\w+:)?{re.escape(name)}[.,}}\[]")
    return name in replay.AUXILIARY_KEYS or any(
        reference.search(str(node)) for _, node in iterate_nodes(tree.root) if not isinstance(node, dict)
    )


def _add_defaults(node: Any, annotation: Any, key: str = "") -> Any:
    if isinstance(node, list):
        return [_add_defaults(item, Any, key) for item in node]
    if not isinstance(node, dict):
        return node
    target = None if INSTANCE_KEY in node else find_class(node, annotation, key)
    node = {name: child for name, child in node.items() if name != INSTANCE_KEY}
    parameters = signatures.get_parameters(target) if target and signatures.is_generated_init(target) else {}
    for name, parameter in parameters.items():
        if name not in node and parameter.default is not signatures.REQUIRED:
            node[name] = components.to_config(parameter.default)
    return {
        name: _add_defaults(child, parameters[name].annotation if name in parameters else Any, name)
        for name, child in node.items()
    }

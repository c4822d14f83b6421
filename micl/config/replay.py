"""Makes a resolved config, such as a run's `config.yaml`, usable as the primary config.

Such a file has a copy of a shared node wherever `conf/` has an interpolation. Unless the interpolations
are restored, `backbone.size=224` changes only the top-level node, which nothing reads.
"""

from contextlib import suppress
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from micl.config import migrations
from micl.config.arguments import Arguments
from micl.config.hydra_loader import ConfigLoader
from micl.config.tree import escape, is_interpolation, iterate_nodes

REPLAY_CONFIG_NAME = "micl_replay"
AUXILIARY_KEYS = ("shared", "optimized_metric")
"""Top-level keys of `conf/` that are not settings, and that a run does not store."""


def read_resolved_config(arguments: Arguments) -> dict[str, Any] | None:
    """Returns the content of the file that `--config-name` names, unless that has a defaults list."""
    directories = filter(None, (arguments.config_path, *arguments.config_dir))
    paths = (directory / f"{arguments.config_name}.yaml" for directory in directories)
    if not arguments.config_name or not (path := next((path for path in paths if path.is_file()), None)):
        return None
    stored = yaml.safe_load(path.read_bytes())
    if not isinstance(stored, dict) or "defaults" in stored:
        return None
    if "training_data" not in stored:
        config: Any = OmegaConf.to_container(OmegaConf.load(path))
        return config
    config = migrations.migrate_run_config(stored)
    # A run's strings are literal, except for the references from `pipeline` to top-level nodes.
    references = {f"${{{name}}}" for name in config}
    pipeline = config.get("pipeline") or {}
    links = {
        name: value for name, value in pipeline.items() if is_interpolation(value) and value in references
    }
    config = escape({name: node for name, node in config.items() if name not in migrations.RECORD_KEYS})
    if links:
        config["pipeline"] |= links
    return config


def register_resolved_config(loader: ConfigLoader, command: str, config: dict[str, Any]) -> str:
    """Restores the interpolations in `config`, registers it with Hydra, and returns its config name."""
    defaults: Any = OmegaConf.to_container(loader.compose(command, []))
    del defaults["hydra"]
    config = {name: defaults[name] for name in AUXILIARY_KEYS if name in defaults} | config
    links = {key: node for key, node in iterate_nodes(defaults) if is_interpolation(node)}
    for key, node in iterate_nodes(config):  # Other recipes and a user's roles have links of their own.
        name = key.rpartition(".")[2]
        if key != name and isinstance(node, dict) and name in config:
            links.setdefault(key, f"${{{name}}}")
    _restore_links(config, links)
    ConfigStore.instance().store(REPLAY_CONFIG_NAME, config)
    return REPLAY_CONFIG_NAME


def _restore_links(config: dict[str, Any], links: dict[str, str]) -> None:
    """Sets each key of `links` to its interpolation, if the key exists and its resolved value is the same."""
    nodes = dict(iterate_nodes(config))
    pairs = {key: [f"${{{key}}}", interpolation] for key, interpolation in links.items() if key in nodes}
    comparisons = OmegaConf.create(config | {"_pairs_": pairs})["_pairs_"]
    for key in pairs:
        with suppress(OmegaConfBaseException):  # The interpolation refers to a key that `config` lacks.
            pair: Any = OmegaConf.to_container(comparisons[key], resolve=True)
            if pair[0] == pair[1]:
                parent_key, _, name = key.rpartition(".")
                nodes.get(parent_key, config)[name] = links[key]

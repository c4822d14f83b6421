"""`micl COMMAND --help`. It reads `conf/` as plain YAML, because importing a command takes seconds."""

import re
from collections.abc import Iterable, Iterator

from micl.cli.usage import format_usage
from micl.config.arguments import CONFIG_DIRECTORY, Arguments, build_parser

_TRAINING_KEYS = {
    "data.root": "the data set's directory",
    "data.classes": "such as [cat,dog]; null: all",
    "curriculum.max_rounds": "the number of segmenter and detector rounds",
    "backbone.size": "the input size in pixels of a DINOv2 backbone",
    "trainer.accelerator": "such as auto, cpu or cuda",
    "trainer.devices": "the number of processes per node",
    "trainer.precision": "such as auto, 32 or bf16-mixed",
    "store.root": "the cache directory for features and proposals",
}
NESTED_KEYS = dict.fromkeys(("train", "demo", "prepare"), _TRAINING_KEYS)
"""By command: the keys worth listing that its primary config does not have at the top level."""


def format_command_help(name: str, arguments: Arguments) -> str:
    """Returns the help of the command `name`. It includes the options in the config directories given."""
    directories = [CONFIG_DIRECTORY, *filter(None, (arguments.config_path, *arguments.config_dir))]
    groups = {
        group.replace("/", "."): ", ".join(
            sorted({path.stem for directory in directories for path in (directory / group).glob("*.yaml")})
        )
        for group in _iterate_groups(name)
    }
    keys = dict(_iterate_keys(name)) | NESTED_KEYS.get(name, {})
    sections = [
        format_usage(name),
        _format_table("Config groups (GROUP=CHOICE):", [row for row in groups.items() if row[1]]),
        _format_table("Main keys (KEY=VALUE; --cfg job prints all of them):", keys.items()),
        build_parser().format_help().strip(),
    ]
    return "\n\n".join(filter(None, sections))


def _format_table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = [f"  {name:<26}{description}".rstrip() for name, description in rows]
    return "\n".join([title, *lines]) if lines else ""


def _read_defaults(name: str) -> list[str | dict[str, str]]:
    import yaml

    return yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_bytes()).get("defaults", [])


def _list_config_names(name: str) -> list[str]:
    """Returns the configs that the primary config `name` includes, and then `name`."""
    included = [entry for entry in _read_defaults(name) if isinstance(entry, str) and entry != "_self_"]
    return [*(nested for entry in included for nested in _list_config_names(entry)), name]


def _iterate_groups(name: str) -> Iterator[str]:
    for config_name in _list_config_names(name):
        yield from (
            group for entry in _read_defaults(config_name) if isinstance(entry, dict) for group in entry
        )


def _iterate_keys(name: str) -> Iterator[tuple[str, str]]:
    """Yields each top-level scalar key of the primary config, with its comment and its default."""
    for config_name in _list_config_names(name):
        text = (CONFIG_DIRECTORY / f"{config_name}.yaml").read_text(encoding="utf-8")
        for key, default, comment in re.findall(r"^(\w+): ([^#{\s]\S*)(?: +# (.*))?$", text, re.MULTILINE):
            yield key.removesuffix("_"), comment if default == "null" else f"{comment} [{default}]".lstrip()

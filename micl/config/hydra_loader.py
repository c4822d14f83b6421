"""Hydra's config loader, and every use of Hydra's private modules.

The public compose API has one config directory, no access to groups, and no sweeps. `@hydra.main` parses
`sys.argv` itself and exits the process. pyproject.toml therefore pins Hydra's minor version.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import yaml
from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from micl.config.arguments import CONFIG_DIRECTORY, SEARCHPATH_KEY, Arguments, Override
from micl.errors import InputError, make_unknown_name_error


class Layer(NamedTuple):
    """One of the configs that a composition merges."""

    content: dict[str, Any]
    is_builtin: bool


class ConfigLoader(ConfigLoaderImpl):
    """A loader that is independent of `GlobalHydra`, which a calling Hydra application may own.

    Attributes:
        layers: The configs of the latest composition, in the order in which they were merged.
    """

    def __init__(self, arguments: Arguments, extra_paths: Sequence[str] = ()) -> None:
        search_path = create_config_search_path(str(CONFIG_DIRECTORY))
        if arguments.config_path:
            search_path.prepend("--config-path", f"file://{arguments.config_path}", SearchPathQuery("main"))
        for path in [*(f"file://{directory}" for directory in arguments.config_dir), *extra_paths]:
            search_path.prepend("user", path, SearchPathQuery("schema"))
        super().__init__(search_path)
        self.layers: list[Layer] = []
        self._file_cache: Any = None

    def compose(self, config_name: str | None, overrides: Sequence[str]) -> DictConfig:
        """Returns the composed config, including its `hydra` node."""
        self.layers = []
        config = self.load_configuration(config_name, list(overrides), RunMode.RUN)
        self._file_cache = None  # The composition has modified the cached configs.
        return config

    def _parse_overrides_and_create_caching_repo(self, config_name: Any, overrides: list[str]) -> Any:
        """Lets `compose` reuse the files that `list_default_groups` parsed, which is half of its time."""
        parsed, empty_cache = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        self._file_cache = self._file_cache or empty_cache
        return parsed, self._file_cache

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        result = super()._load_single_config(default, repo)
        if not default.config_path.startswith("hydra/"):
            content: Any = OmegaConf.to_container(result.config)
            self.layers.append(Layer(content, result.provider == "main"))
        return result

    def list_default_groups(self, config_name: str, overrides: Sequence[str]) -> list[str]:
        """Returns the `group` or `group@package` of each entry of the final defaults list."""
        defaults = self.compute_defaults_list(config_name, list(overrides), RunMode.MULTIRUN)
        return [key for key in defaults.overrides.known_choices if not key.startswith("hydra/")]

    def list_options(self, group: str) -> list[str]:
        return self.repository.get_group_options(group) if group.strip("/") else []

    def has_package_header(self, config_name: str) -> bool:
        result = self.repository.load_config(config_name)
        return result is not None and result.header["package"] is not None

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Records `sweep_overrides` without applying them, because each job composes its own config."""
        config = copy.deepcopy(master_config)
        config.hydra.overrides.task = list(sweep_overrides)
        return config

    def run_sweeper(self, config: DictConfig, job: Callable[[list[str]], Any], sweeps: Sequence[str]) -> None:
        """Runs the sweeper and launcher of `config.hydra`, which call `job` with each job's overrides."""
        callbacks = Callbacks(config)
        callbacks.on_multirun_start(config=config, config_name=config.hydra.job.config_name)
        sweeper = Plugins.instance().instantiate_sweeper(
            config=config,
            hydra_context=HydraContext(config_loader=self, callbacks=callbacks),
            task_function=lambda _: job(list(HydraConfig.get().overrides.task)),
        )
        sweeper.sweep(arguments=list(sweeps))
        callbacks.on_multirun_end(config=config, config_name=config.hydra.job.config_name)


@contextmanager
def open_loader(arguments: Arguments) -> Iterator[ConfigLoader]:
    """Yields a loader for the search path of `arguments`."""
    # The caller may be a Hydra application, whose global state must be the same after this block.
    versions, current = version.VersionBase.instance(), HydraConfig.instance()
    outer_state = versions.version_base, current.cfg
    version.setbase("1.3")
    setup_globals()
    try:
        loader = ConfigLoader(arguments)
        if extra_paths := _read_searchpath(loader, arguments):
            loader = ConfigLoader(arguments, extra_paths)
        for source in loader.get_sources():
            if source.provider == "user" and not source.available():
                raise InputError(f"hydra.searchpath: {source.full_path()} does not exist.")
        yield loader
    finally:
        versions.version_base, current.cfg = outer_state


def _read_searchpath(loader: ConfigLoader, arguments: Arguments) -> list[str]:
    paths: Any = []
    if arguments.config_name and (primary := loader.repository.load_config(arguments.config_name)):
        paths = OmegaConf.select(primary.config, SEARCHPATH_KEY, default=[])
    for override in arguments.overrides:
        if override.key == SEARCHPATH_KEY:
            paths = split_list(override.value) if override.is_unparsed else override.value
    return [str(path) for path in ([paths] if isinstance(paths, str) else paths or ())]


@contextmanager
def translate_config_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise _convert_error(error) from error


def _convert_error(error: Exception) -> InputError:
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return make_unknown_name_error(group, option, error.options)
    message = str(error) or str(error.__cause__)
    if isinstance(error, OmegaConfBaseException):
        message = f"{error.full_key}: {message.splitlines()[0]}"
    return InputError(f"Invalid config: {message.partition('Config search path:')[0].strip()}")


def split_list(text: str) -> list[str]:
    """Returns the items of `[a,'b,c']` as strings, or `[text]` if `text` is not a list.

    YAML's flow syntax is used because Hydra's grammar rejects unquoted non-ASCII text and parentheses.
    """
    if not text.startswith("["):
        return [text]
    try:
        items = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        items = OverridesParser.create().parse_override(f"key={text}").value()
    if not isinstance(items, list) or any(isinstance(item, list | dict) for item in items):
        raise InputError(
            f"{text} is not a list of strings. Quote items that contain punctuation: ['a: b',c]."
        )
    return [str(item) for item in items]


def format_override(override: Override) -> str:
    """Returns `override` in Hydra's grammar."""
    if override.prefix == "~" and override.value is None:
        return f"~{override.key}"
    text = override.value if override.is_unparsed else _format_value(override.value)
    return f"{override.prefix}{override.key}={text}"


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, int | float | None):
        return "null" if value is None else str(value)
    return QuotedString(str(value), Quote.single).with_quotes()

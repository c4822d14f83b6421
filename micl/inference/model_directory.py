"""The `model/` directory: safetensors weights, and a JSON file with the format, classes and architecture."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pydantic import FiniteFloat, TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file

from micl.config import components
from micl.config.migrations import migrate_config
from micl.config.trust import check_builtin_components
from micl.errors import InputError
from micl.utils.files import write_json, write_tensors
from micl.utils.garbage_collection import pause_garbage_collection

FORMAT = 2
MODEL_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"


class Architecture(Protocol):
    """A dataclass that configures a complete detector."""

    def build(self, class_count: int, /) -> Any:
        """Returns an `nn.Module` whose weights are still to be loaded. It downloads nothing.

        The module has `place(trainer_config)`, which moves it to the configured device and dtype, and
        `detect(images: Sequence[PIL.Image]) -> list[Detections]`, in each image's pixels and on the CPU.
        """


@dataclass(frozen=True)
class ModelMetadata:
    """The content of `model.json`, which is read without importing or building the network."""

    classes: tuple[str, ...]
    thresholds: list[FiniteFloat]
    architecture: dict[str, Any]
    """The config of the `Architecture`, migrated to the current format."""
    trained_on: list[str]

    def __post_init__(self) -> None:
        if len(self.thresholds) != len(self.classes):
            raise ValueError(f"{len(self.thresholds)} thresholds for {len(self.classes)} classes")


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    network: Any
    classes: tuple[str, ...]
    thresholds: Sequence[float]
    """For each class, the minimum score of a confident detection."""
    trained_on: Sequence[str]
    """The content hashes of the training images, in the order of `pseudo_labels.json`."""

    def save(self, directory: Path) -> None:
        write_tensors(directory / WEIGHTS_FILE, self.network.state_dict())
        content = {
            "format": FORMAT,
            "classes": self.classes,
            "thresholds": self.thresholds,
            "architecture": components.to_config(self.architecture),
            "trained_on": self.trained_on,
        }
        write_json(directory / MODEL_FILE, content)

    @staticmethod
    @pause_garbage_collection()
    def load(path: Path, allow_custom_code: bool = False) -> "Model":
        """Loads a run directory or its `model` directory.

        Unless `allow_custom_code`, an architecture that names code outside micl is rejected unimported.
        """
        directory, metadata = find_model_directory(path), read_model_metadata(path)
        with _translate_format_errors(directory):
            if not allow_custom_code:
                check_builtin_components(metadata.architecture, directory / MODEL_FILE)
            architecture = components.instantiate(metadata.architecture, "architecture")
            if not hasattr(architecture, "build"):
                raise TypeError(f"{type(architecture).__name__} is not an architecture")
            network = architecture.build(len(metadata.classes))
            network.load_state_dict(load_file(directory / WEIGHTS_FILE))
        return Model(architecture, network.eval(), metadata.classes, metadata.thresholds, metadata.trained_on)


def find_model_directory(path: Path) -> Path:
    """Returns the directory of `model.json`, given a run directory or its `model` directory."""
    for directory in (path, path / "model"):
        if (directory / MODEL_FILE).is_file():
            return directory
    raise InputError(f"{path} contains no model. Give the `out` directory of a finished run.")


def read_model_metadata(path: Path) -> ModelMetadata:
    """Reads `model.json` of a run directory or its `model` directory."""
    directory = find_model_directory(path)
    with _translate_format_errors(directory):
        content = json.loads((directory / MODEL_FILE).read_bytes())
        if content["format"] > FORMAT:
            raise InputError(f"{directory} is in model format {content['format']}. Upgrade micl to open it.")
        content["architecture"] = migrate_config(content["architecture"], content["format"])
        return TypeAdapter(ModelMetadata).validate_python(content)


@contextmanager
def _translate_format_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError, FileNotFoundError) as error:
        raise InputError(
            f"The model in {directory} is damaged ({error}). Copy it again, or train again."
        ) from error

"""Train an object detector from image tags alone.

A function named after a command takes that command's config keys, as `"key=value"` overrides or as keywords:
`micl.train("data.root=VOCdevkit", data="voc07", out="runs/a")`.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from micl.commands import dispatch
from micl.errors import InputError
from micl.utils.garbage_collection import pause_garbage_collection

if TYPE_CHECKING:
    from micl.inference.predictor import Predictor

__version__ = "0.2.0"

__all__ = [
    "InputError",
    "__version__",
    "boost",
    "demo",
    "evaluate",
    "export",
    "load",
    "predict",
    "prepare",
    "propose",
    "train",
]


def train(*overrides: str, **keywords: Any) -> "Predictor":
    """Trains a detector, or resumes the run in `out`, and returns the detector."""
    return dispatch.run_command("train", overrides, keywords)


def demo(*overrides: str, **keywords: Any) -> "Predictor":
    """Trains the `fast` recipe on synthetic scenes."""
    return dispatch.run_command("demo", overrides, keywords)


def boost(*overrides: str, **keywords: Any) -> "Predictor":
    """Trains a boosted detector of one class."""
    return dispatch.run_command("boost", overrides, keywords)


def prepare(*overrides: str, **keywords: Any) -> None:
    """Downloads data and weights and fills the cache, so that training needs no network access."""
    dispatch.run_command("prepare", overrides, keywords)


def predict(*overrides: str, **keywords: Any) -> Path:
    """Writes the detections of an image or a directory to a JSON or CSV file, and returns its path."""
    return dispatch.run_command("predict", overrides, keywords)


def evaluate(*overrides: str, **keywords: Any) -> dict[str, Any]:
    """Scores a model or a file of detections, and returns the metrics."""
    return dispatch.run_command("evaluate", overrides, keywords)


def export(*overrides: str, **keywords: Any) -> Path:
    """Writes a run's boxes as a COCO, VOC or YOLO data set, or its detector as ONNX, and returns the path."""
    return dispatch.run_command("export", overrides, keywords)


def load(run: str | Path, *, allow_custom_code: bool = False, **trainer: Any) -> "Predictor":
    """Returns the detector of a run directory or its `model` directory.

    Args:
        allow_custom_code: Import the components outside micl that the model names, which executes their code.
        trainer: `accelerator` and `precision`, as in training.
    """
    with pause_garbage_collection():
        from micl.config import components
        from micl.inference.predictor import Predictor
        from micl.utils.devices import TrainerConfig

    if not isinstance(allow_custom_code, bool):  # The string "false" is truthy.
        raise InputError(f"allow_custom_code={allow_custom_code!r} must be True or False.")
    trainer_config = components.instantiate_class(TrainerConfig, trainer)
    return Predictor.load(Path(run).expanduser(), trainer_config, allow_custom_code)


def propose(image: Any, mode: str = "fast") -> Any:
    """Returns the Selective Search proposals of one image: (N, 4) xyxy boxes, highest rank first."""
    with pause_garbage_collection():
        from micl.commands import proposals

    return proposals.propose(image, mode)
